"""What a 100 KiB hit through `fetcher.get` costs, beside a plain read and other caches.

One of those is this library at `LEAN_COMMIT`, whose hits made no checks for changed data and fed no
job counters. It is taken from the repository's history.
"""

import contextlib
import functools
import multiprocessing
import operator
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import diskcache
import fsspec

from benchmarks._harness import report, run_parts, show
from testbed.scripted import ScriptedS3

OBJECTS, TURNS = 1000, 101
DATA = os.urandom(100 * 1024)
LEAN_COMMIT = "97da496"
_FORK = multiprocessing.get_context("fork")


def plain_read(path):
    with open(path, "rb") as file:
        return file.read()


def ours(endpoint, folder, commit=None):
    if commit:
        folder.mkdir()
        archive = subprocess.check_output(
            ["git", "archive", commit, "src"], cwd=Path(__file__).parents[1]
        )
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        sys.path.insert(0, str(folder / "src"))
        for name in [name for name in sys.modules if name.partition(".")[0] == "safeclient"]:
            del sys.modules[name]
    import safeclient

    assert not commit or Path(safeclient.__file__).is_relative_to(folder)
    return safeclient.S3Fetcher(endpoint, cache=safeclient.Cache(folder, "1gb")).get


def filled_diskcache(folder, names):
    cache = diskcache.Cache(folder)
    for name in names:
        cache.set(name, DATA)
    return cache.get


def simplecache(folder):
    options = {"target_protocol": "file", "cache_storage": str(folder)}
    return fsspec.filesystem("simplecache", **options).cat_file


@contextlib.contextmanager
def contestant(make, names):
    """Yields a function that times one turn. Each has a process of its own, all on one core."""

    def serve():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        read = make()
        theirs.send(all(read(name) == DATA for name in names))
        while theirs.recv():
            began = time.process_time()
            for name in names:
                read(name)
            theirs.send((time.process_time() - began) / len(names) * 1e6)

    mine, theirs = _FORK.Pipe()
    process = _FORK.Process(target=serve)
    process.start()
    theirs.close()
    try:
        assert mine.recv(), "wrong bytes"
        yield lambda: mine.send(True) or mine.recv()
    finally:
        process.kill()
        process.join()


def hit(folder):
    paths = [f"{folder}/{number:08}.jpg" for number in range(OBJECTS)]
    for path in paths:
        Path(path).write_bytes(DATA)
    with ScriptedS3() as server, contextlib.ExitStack() as stack:
        urls = [server.put(f"train/{number:08}.jpg", DATA) for number in range(OBJECTS)]
        fetching = functools.partial(ours, server.endpoint)
        readers = {
            "open().read()": (lambda: plain_read, paths),
            "safeclient": (lambda: fetching(folder / "ours"), urls),
            LEAN_COMMIT: (lambda: fetching(folder / "lean", LEAN_COMMIT), urls),
            "diskcache": (lambda: filled_diskcache(folder / "diskcache", paths), paths),
            "simplecache": (lambda: simplecache(folder / "simplecache"), paths),
        }
        timers = [stack.enter_context(contestant(*each)) for each in readers.values()]
        requests = len(server.requests)
        turns = [[timer() for timer in timers] for _ in range(TURNS)]
        assert len(server.requests) == requests
    times = dict(zip(readers, zip(*turns, strict=True), strict=True))
    show("CPU for a 100 KiB hit, µs", {name: statistics.median(times[name]) for name in times})

    def ratio(peer):
        return statistics.median(map(operator.truediv, times["safeclient"], times[peer]))

    targets = {"open().read()": 2, LEAN_COMMIT: 1}
    met = [report(f"ours / {peer}", ratio(peer), at_most=most) for peer, most in targets.items()]
    return all(met)


if __name__ == "__main__":
    run_parts(hit)
