"""The cost of opening, a hit and a miss with eviction, at 500,000 entries against 50,000.

Each turn runs in a new process. The two caches take 2.5 GiB and a minute or two to fill.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

import psutil

from benchmarks._harness import report
from safeclient import Cache
from safeclient._cache import maintenance
from safeclient._cache.entry import PROBATION, RESIDENT, Entry, digest_of
from tests.cache import support

COUNTS = 50_000, 500_000
SIZE = 4096
READS = 2000
TURNS = 5
TARGET = 1.5


def limit_for(count):
    return count * (SIZE + 410)  # with the overhead


def fill(directory, count):
    """Load the objects in bulk, several times faster than misses would, then settle with misses."""
    cache = Cache(directory, limit_for(count))
    os.makedirs(cache._store.layout.subdirectory(0), exist_ok=True)

    def load(txn):
        txn.is_repairing = True
        first = txn.header.misses
        txn.header.misses = min(first + 10_000, count)
        for number in range(first, txn.header.misses):
            data = support.content(str(number), SIZE)
            state = RESIDENT if number % 25 else PROBATION
            entry = Entry(digest_of(str(number)), SIZE, zlib.crc32(data), 0, 0, state)
            entry = entry._replace(used=time.time(), tick=number)
            with open(entry.path(txn.layout.root), "wb", buffering=0) as file:
                file.write(data)
            txn.restore(entry)
        txn.finish_repair()

    while cache.stats().misses < count:
        maintenance.run(cache._store, load)
    support.fill(cache, READS, SIZE)


def turn(directory, count, number):
    began = time.perf_counter()
    cache = Cache(directory, limit_for(count))
    opening = time.perf_counter() - began
    before = cache.stats()
    names = list(map(str, random.Random(number).sample(range(count), READS)))
    hits = []
    for name in names:
        began = time.perf_counter()
        if cache._store.peek(name):
            hits.append(time.perf_counter() - began)
    began = time.perf_counter()
    for miss in range(READS):
        support.get(cache, f"{before.misses}-{miss}", SIZE)
    missing = (time.perf_counter() - began) / READS
    assert len(hits) >= READS / 4  # earlier turns have evicted some
    assert cache.stats().evictions - before.evictions >= 0.99 * READS
    return {
        "open, µs": opening * 1e6,
        "hit, µs": statistics.mean(hits) * 1e6,
        "miss with eviction, µs": missing * 1e6,
        "resident memory, MiB": psutil.Process().memory_info().rss / 2**20,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="fill this folder, and reuse it in later runs")
    keep = parser.parse_args().keep
    turns = {count: [] for count in COUNTS}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {count: (keep or Path(scratch)) / str(count) for count in COUNTS}
        for count, folder in folders.items():
            fill(folder, count)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for number in range(TURNS):
                for count, folder in folders.items():
                    turns[count].append(pool.apply(turn, (folder, count, number)))
    met = True
    for label in turns[COUNTS[0]][0]:
        small, large = (statistics.median(one[label] for one in turns[count]) for count in COUNTS)
        detail = f"{small:.1f} at {COUNTS[0]:,} entries, {large:.1f} at {COUNTS[1]:,}"
        most = 1.02 if "memory" in label else TARGET
        met &= report(f"{label}, ratio", large / small, detail, at_most=most)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
