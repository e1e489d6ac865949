"""The probe's false alarms on healthy synthetic series, and its misses on leaking ones."""

import argparse
import collections
import sys

from benchmarks import _harness
from safeclient.probe._results import make_report
from tests.probe import synthetic


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=1000)
    parser.add_argument("--leaking", type=int, default=400)
    parser.add_argument("--seconds", type=float, default=synthetic.SECONDS)
    parser.add_argument("--seed", type=int, default=1_000_000, help="the first seed")
    arguments = parser.parse_args()

    healthy = collections.defaultdict(collections.Counter)
    for seed in range(arguments.seed, arguments.seed + arguments.healthy):
        name, t, mib = synthetic.healthy(seed, arguments.seconds)
        verdict = make_report(synthetic.heap_recording(t, mib)).verdict
        healthy[name.split()[0]][verdict] += 1
    healthy_total = show("healthy", healthy, ("stable", "inconclusive", "leak"))

    leaking = collections.defaultdict(collections.Counter)
    for seed in range(arguments.seed, arguments.seed + arguments.leaking):
        name, t, mib, rate = synthetic.leaking(seed, arguments.seconds)
        report = make_report(synthetic.heap_recording(t, mib))
        leaking[name][report.verdict] += 1
        for finding in report.findings:
            leaking[name]["rate ±20%"] += abs(finding.rate / rate - 1) <= 0.2
            leaking[name]["in interval"] += finding.interval[0] <= rate <= finding.interval[1]
    show("leaking", leaking, ("stable", "inconclusive", "leak", "rate ±20%", "in interval"))

    false_alarms = healthy_total["leak"] / max(arguments.healthy, 1)
    return not _harness.report("% of false alarms", false_alarms * 100, at_most=0.9)


def show(title, counts, columns):
    total = sum(counts.values(), collections.Counter())
    print(f"{title:20}" + "".join(f"{column:>14}" for column in columns))
    for name, row in (*counts.items(), ("all", total)):
        print(f"  {name:18}" + "".join(f"{row[column]:14}" for column in columns))
    return total


if __name__ == "__main__":
    sys.exit(main())
