"""The checks on the journals and recordings of all the job's lives."""

import collections
import itertools
import json
import math
import subprocess
import sys

from safeclient.probe._recording import COLUMNS, read_recording
from soak.whole_job import journal, plan
from testbed.disk import BLOCK

STALL_SECONDS = 30
LARGEST_RISE = 2**20


def on_disk(size):
    return -(-size // BLOCK) * BLOCK


def _events(lives, node, kind):
    return [event for life in lives for event in journal.events(life.folders[node], kind)]


def history(lives, steps_of):
    """The steps that the last model has taken, and each lost step beside its second taking."""
    kept, lost = [], []
    for life in lives:
        resumed = max((each["step"] for each in _events([life], 0, "resumed")), default=0)
        lost += [step for step in kept if step["step"] > resumed]
        kept = [step for step in kept if step["step"] <= resumed] + steps_of(life)
    by_number = {step["step"]: step for step in kept}
    return kept, [(step, by_number.get(step["step"], {})) for step in lost]


def exact_epochs(check, steps, samples):
    epochs = collections.defaultdict(list)
    for step in steps:
        epochs[step["epoch"]] += step["ids"]
    count = max(epochs) + 1  # an epoch with no steps counts too
    bad = {n: len(epochs[n]) for n in range(count) if sorted(epochs[n]) != list(range(samples))}
    statement = f"{count - len(bad)} of {count} epochs had every sample exactly once"
    check(not bad, statement + f"; the others' sizes: {bad}" * bool(bad))


def samples(check, lives):
    steps, repeats = [], []
    for node in range(plan.NODES):
        kept, repeated = history(lives, lambda life, node=node: _events([life], node, "step"))
        steps += kept
        repeats += repeated
    exact_epochs(check, steps, plan.CLIPS)
    wrong = sum(step["wrong"] for step in steps)
    check(not wrong, f"{wrong} wrong hashes")
    same = sum(all(a[key] == b.get(key) for key in ("ids", "loss")) for a, b in repeats)
    statement = f"{same} of {len(repeats)} steps that were taken again had the same clips and loss"
    check(0 < same == len(repeats), statement)


def faults(check, spoiler):
    was_bad = all(spoiler.counts[fault] for fault in ("cut", "delayed", "throttled"))
    check(was_bad, f"requests: {dict(spoiler.counts)}")


def pauses(check, lives):
    longest = 0
    for life in lives:
        for a, b in itertools.pairwise(step["time"] for step in _events([life], 0, "step")):
            stopped = sum(max(0, min(b, end) - max(a, start)) for start, end in life.suspensions)
            longest = max(longest, b - a - stopped)
    check(longest < STALL_SECONDS, f"longest wait for a step {longest:.1f} s, suspensions apart")


def hits(check, lives, sizes, limit):
    """An epoch reads a clip once, so the optimum is the cache's share of the node's bytes."""
    for node in range(plan.NODES):
        own = {number for step in _events(lives, node, "step") for number in step["ids"]}
        best = limit / sum(on_disk(sizes[number]) for number in own)
        first, *_, last = _events(lives, node, "epoch")
        hit, missed = (last[key] - first[key] for key in ("hits", "misses"))
        rate = hit / (hit + missed)
        statement = f"node {node}: hits after epoch {first['epoch']} {rate:.1%}"
        check(abs(rate / best - 1) <= 0.1, f"{statement}, {rate / best:.3f} of the optimum")


def downloads(check, life, served):
    """The hit rate is the caches' own count, so the store has to bear it out."""
    misses = sum(_events([life], node, "epoch")[-1]["misses"] for node in range(plan.NODES))
    statement = f"the store served {served:,} clips for the caches' {misses:,} misses"
    check(abs(served / misses - 1) <= 0.05, statement)


def memory(check, life):
    recordings, merged = [f / "recording.jsonl" for f in life.folders], life.folders[0] / "all.json"
    report = [sys.executable, "-m", "safeclient", "report", f"--json={merged}", *recordings]
    subprocess.run(report, timeout=120, capture_output=True)
    found = json.loads(merged.read_text())
    check(found["verdict"] == "stable", f"merged verdict {found['verdict']}: {found['reason']}")
    for node, path in enumerate(recordings):
        times = [step["time"] for step in _events([life], node, "step")]
        for role in "rank", "worker":
            readings = list(_bytes_in_use(read_recording(path), role))
            # The first quarter is warm-up. The lowest reading has no batch or save in flight.
            early, late = (_lowest(readings, times, quarter) for quarter in (1, 3))
            figures = f"{early / 2**20:.1f} MiB, then {late / 2**20:.1f}"
            check(late - early < LARGEST_RISE, f"node {node}: the {role} had in use {figures}")


def _bytes_in_use(recording, role):
    columns = [COLUMNS.index(name) for name in ("malloc_used", "python_used")]
    for sample in recording.samples:
        for row, process in enumerate(sample.ids):
            used = sum(sample.values[row * len(COLUMNS) + column] for column in columns)
            if recording.processes[process].role == role and not math.isnan(used):
                yield recording.started + sample.time, used


def _lowest(readings, times, quarter):
    start, end = (times[(len(times) - 1) * n // 4] for n in (quarter, quarter + 1))
    return min((used for time, used in readings if start <= time <= end), default=math.nan)
