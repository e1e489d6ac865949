"""Contestants that take turns, each in a fresh process, and figures held against targets."""

import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from testbed.environment import isolate

PANELS = Path(__file__).parents[1] / "build/benchmarks"
_FORK = multiprocessing.get_context("fork")


def run_parts(*parts):
    """Those named on the command line, or all. Each takes a folder, and gives its verdict."""
    by_name, met = {part.__name__: part for part in parts}, []
    for name in sys.argv[1:] or by_name:
        isolate()
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
            met.append(by_name[name](Path(folder)))
    sys.exit(not all(met))


def in_fresh_process(function, seconds=300):
    def run():
        try:
            theirs.send((True, function()))
        except Exception:
            theirs.send((False, traceback.format_exc()))

    ours, theirs = _FORK.Pipe()
    process = _FORK.Process(target=run)
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise TimeoutError(f"no result in {seconds} s")
        succeeded, value = ours.recv()
        process.join(10)
    finally:
        process.kill()
        process.join()
    if not succeeded:
        raise RuntimeError(value)
    return value


def medians_in_turns(contestants, rounds=5):
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, function in contestants.items():
            results[name].append(in_fresh_process(function))
    return {name: statistics.median(values) for name, values in results.items()}


def extra_mebibytes(action):
    """How far this process's resident memory rises while it runs."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def show(title, figures, panel=None):
    """With `panel`, the figures are also kept under that name for `_plot.py`."""
    if panel:
        PANELS.mkdir(parents=True, exist_ok=True)
        (PANELS / f"{panel}.json").write_text(json.dumps([title, figures]))
    print(f"\n{title}")
    for name, value in figures.items():
        print(f"  {name:<28}{value:>12,.1f}", flush=True)


def report(name, value, detail="", at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    verdict = "ok  " if met else "MISS"
    print(f"{verdict} {name}: {value:.2f} ({target}){'; ' * bool(detail)}{detail}", flush=True)
    return met
