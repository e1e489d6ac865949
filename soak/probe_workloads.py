"""Run jobs whose behaviour is known under the probe, and check verdict, cause, place and rate.

Several run at once, so each also has the others as noisy neighbours. The programs of real libraries
run twice more: without the probe for their truth, and the sick ones under --explain.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safeclient.probe._recording import read_recording
from safeclient.probe._results import make_report
from soak.probe_jobs import JOBS, Job, libraries, loaders, plain  # noqa: F401

RATE_TOLERANCE = 0.2
MIN_TRUE_LEAK = 0.06  # MiB/s
MIN_TRUE_FRAGMENTATION = 0.5


def command(name: str, seconds: float) -> list[str]:
    words = ["-m", "soak.probe_jobs", name, str(seconds)]
    if ranks := JOBS[name].ranks:
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        launch = [f"--nproc-per-node={ranks}", *rendezvous, "--local-addr=127.0.0.1"]
        words = ["-m", "torch.distributed.run", *launch, *words]
    return [sys.executable, *words]


def runs_of(name: str) -> list[str]:
    job = JOBS[name]
    of_library = job.run.__module__ == libraries.__name__
    return ["plain", *["truth"] * of_library, *["explain"] * bool(job.holder)]


def run(name: str, kind: str, folder: Path) -> None:
    output, seconds = folder / f"{name}.{kind}", JOBS[name].seconds
    flags = ["--record", output, *["--explain"] * (kind == "explain"), "--"]
    probe = [] if kind == "truth" else [sys.executable, "-m", "safeclient", "probe", *flags]
    environment = os.environ | ({} if probe else {"PROBE_JOB_TRUTH": str(output)})
    with open(f"{output}.log", "w") as log:
        words = [*probe, *command(name, seconds)]
        subprocess.run(words, stdout=log, stderr=log, env=environment, timeout=3 * seconds + 120)


def is_right(job: Job, report) -> bool:
    if report.job_status or job.note not in " ".join(report.notes):
        return False
    if not job.cause:
        return report.verdict == "stable"
    findings = list(report.findings)
    if job.cause == "heap":  # what is kept may pin holes as well
        holes = ("fragmentation", job.role, job.rank)
        findings = [f for f in findings if (f.cause, f.role, f.rank) != holes]
    return [(f.cause, f.role, f.rank) for f in findings] == [(job.cause, job.role, job.rank)] and (
        job.rate is None or abs(findings[0].rate / job.rate - 1) <= RATE_TOLERANCE
    )


def check(name: str, kind: str, folder: Path) -> tuple[bool, str]:
    job, output = JOBS[name], folder / f"{name}.{kind}"
    if kind == "truth":
        rates = json.loads(output.read_text())
        right = (rates["kept"] > MIN_TRUE_LEAK) == (job.cause == "heap")
        if job.cause == "fragmentation":  # each hole keeps the pages at its ends
            right = rates["free"] > max(MIN_TRUE_FRAGMENTATION, 10 * rates["kept"])
        return right, "keeps {kept:.3f} MiB/s, and leaves {free:.2f} free".format_map(rates)
    report = make_report(read_recording(output))
    holders = [hint.source for hint in report.hints if hint.kind == "holder"]
    # The hint on a known pattern names its holder in its message.
    named = job.holder in holders or any(f"`{job.holder}`" in h.message for h in report.hints)
    right = is_right(job, report) and (kind == "plain" or named)
    found = [f"{f.cause} in {f.role}, {f.rate:g} {f.unit}" for f in report.findings]
    planted = f" (planted {job.rate:g})" if job.rate else ""
    text = f"{report.verdict:14}{'; '.join(found + holders)}{planted}"
    return right, text if right else f"{text}\n{report}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(JOBS)}")
    parser.add_argument("--kinds", nargs="+", default=["plain", "truth", "explain"])
    parser.add_argument("--at-once", type=int, default=5)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep recordings, and reuse those found there"
    )
    arguments = parser.parse_args()
    names = arguments.names or list(JOBS)
    if unknown := set(names) - JOBS.keys():
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    runs = [(name, kind) for name in names for kind in runs_of(name) if kind in arguments.kinds]

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        missing = [(name, kind) for name, kind in runs if not (folder / f"{name}.{kind}").exists()]
        for alone, at_once in ((False, arguments.at_once), (True, 1)):
            batch = [each for each in missing if JOBS[each[0]].alone == alone]
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(lambda each: run(*each, folder), batch))

        wrong = 0
        for name, kind in runs:
            right, text = check(name, kind, folder)
            wrong += not right
            print(f"{'right' if right else 'WRONG'}  {name:34}{kind:9}{text}")
    print(f"{len(runs) - wrong} of {len(runs)} right")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
