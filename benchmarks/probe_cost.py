"""What the probe costs: its CPU and memory while it watches, and how --explain slows a job."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks._harness import report
from safeclient._util.sizes import format_size
from safeclient.probe._recording import read_recording

PROBE = (sys.executable, "-m", "safeclient", "probe")
# Processes, and the MiB that they all map.
TREES = ((1, 300), (7, 600), (200, 100))
IDLE_TREE = """
import mmap, os, sys
memory = mmap.mmap(-1, int(sys.argv[2]) << 20, mmap.MAP_PRIVATE)
memory[::4096] = bytes(len(memory) // 4096)
for _ in range(int(sys.argv[1]) - 1):
    if not os.fork():
        break
else:
    print(flush=True)
sys.stdin.read()
"""
# Each prints how often its statement ran in 3 s, once tracing has begun.
TIMED = """
import json, time, numpy as np
matrix = np.ones((300, 300))
record = json.dumps([{{"id": n, "tags": ["a", "b"]}} for n in range(99)])
time.sleep(1.5)
count, end = 0, time.monotonic() + 3
while time.monotonic() < end:
    {}
    count += 1
print(count)
"""
STATEMENTS = {"matrix products": "matrix @ matrix", "parsing JSON": "json.loads(record)"}


def watching(seconds: float, folder: Path) -> bool:
    paths = [folder / f"{count}.jsonl" for count, _ in TREES]
    probes = [
        subprocess.Popen(
            [*PROBE, "--record", path, sys.executable, "-c", IDLE_TREE, str(count), str(mib)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for path, (count, mib) in zip(paths, TREES, strict=True)
    ]
    for probe in probes:
        probe.stdout.readline()
    processes = [psutil.Process(probe.pid) for probe in probes]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(seconds)
    after = [(sum(process.cpu_times()[:2]), process.memory_info().rss) for process in processes]
    for probe in probes:
        probe.communicate(timeout=120)

    shares = [(cpu - start) / seconds for (cpu, _), start in zip(after, before, strict=True)]
    for (count, mib), path, share, (_, rss) in zip(TREES, paths, shares, after, strict=True):
        samples = read_recording(path).samples
        deep = sum("memory_left" in sample.job for sample in samples)
        print(
            f"{count:3} processes of {mib} MiB: {share:.2%} of a core, {format_size(rss)},"
            f" {len(samples)} samples, {deep} with PSS"
        )
    return report("% of a core", max(shares) * 100, at_most=2)


def explaining(turns: int) -> None:
    def count(statement: str, *flags: str) -> int:
        command = [*PROBE, *flags, sys.executable, "-c", TIMED.format(statement)]
        return int(subprocess.run(command, capture_output=True, timeout=120).stdout)

    for name, statement in STATEMENTS.items():
        ratios = [count(statement) / count(statement, "--explain") for _ in range(turns)]
        print(f"--explain, {name}: {statistics.median(ratios):.2f} times as long")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of watching; 0 to skip")
    parser.add_argument("--turns", type=int, default=3, help="of --explain; 0 to skip")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = not arguments.seconds or watching(arguments.seconds, Path(folder))
    if arguments.turns:
        explaining(arguments.turns)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
