"""What the probe costs: its CPU and memory while it watches, and how its agent slows a job."""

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
# Each prints how often its statement ran, in a heap of many objects and holes.
TIMED = """
import json, os, time, torch
torch.set_num_threads(1)
holes = [bytes(600 + n % 999) for n in range(100_000)][::2]
matrix = torch.ones(300, 300)
record = json.dumps([{{"id": n, "tags": ["a", "b"]}} for n in range(99)])
time.sleep(1.5)
count, end = 0, time.monotonic() + 15
threads = lambda: [t for t in os.listdir("/proc/self/task") if int(t) != os.getpid()]
ran = lambda thread: int(open(f"/proc/self/task/{{thread}}/schedstat").read().split()[0])
others = lambda: sum(map(ran, threads()))
before = others()
while time.monotonic() < end:
    {}
    count += 1
print(count, (others() - before) / 15e9)
"""
STATEMENTS = {"matrix products": "matrix @ matrix", "parsing JSON": "json.loads(record)"}


def cpu_seconds(probe: psutil.Process) -> float:
    """With its finished children, which are its checks of the running job."""
    return sum(probe.cpu_times()[:4])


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
    before = list(map(cpu_seconds, processes))
    time.sleep(seconds)
    after = [(cpu_seconds(process), process.memory_info().rss) for process in processes]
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


def slowing(turns: int) -> bool:
    def run(statement: str, flag: str) -> tuple[float, ...]:
        job = [sys.executable, "-c", TIMED.format(statement)]
        output = subprocess.run(
            [*PROBE, "--warn-within=0", *flag.split(), *job], capture_output=True, timeout=120
        )
        return tuple(map(float, output.stdout.split()))

    met = True
    for name, statement in STATEMENTS.items():
        runs = [
            [run(statement, flag) for flag in ("--no-agent", "", "--explain")] for _ in range(turns)
        ]
        agent, explain = ([turn[at][0] / turn[0][0] for turn in runs] for at in (1, 2))
        print(f"{name}: speed with the agent", *(f"{ratio:.3f}" for ratio in agent))
        share = statistics.median(turn[1][1] - turn[0][1] for turn in runs)
        met &= report(f"{name}: the agent's % of a core", share * 100, at_most=1)
        met &= report(f"{name}: speed under --explain", statistics.median(explain), at_least=0.5)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of watching; 0 to skip")
    parser.add_argument("--turns", type=int, default=3, help="of the timed jobs; 0 to skip")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = not arguments.seconds or watching(arguments.seconds, Path(folder))
    if arguments.turns:
        met &= slowing(arguments.turns)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
