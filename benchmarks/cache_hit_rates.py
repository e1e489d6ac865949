"""Hit rates of the cache on real folders, beside LRU, diskcache and fsspec's simplecache."""

import argparse
import itertools
import logging
import random
import sys
import tempfile
from pathlib import Path

import diskcache
import fsspec

from benchmarks._harness import report
from safeclient import Cache
from tests.cache import support

OBJECTS = 2000
SIZE = 100 * 1024


def safeclient_reader(directory, limit, policy="auto"):
    cache = Cache(directory, limit, policy)
    return lambda name: not support.get(cache, name, SIZE)


def lru_reader(directory, limit):
    return safeclient_reader(directory, limit, "lru")


def diskcache_reader(directory, limit):
    cache = diskcache.Cache(directory, size_limit=limit)
    cache.close()  # it connects again in each process

    def read(name):
        if cache.get(name) is not None:
            return True
        cache.set(name, support.content(name, SIZE))
        return False

    return read


READERS = {"auto": safeclient_reader, "lru": lru_reader, "diskcache": diskcache_reader}


def hit_rate(read, names, processes):
    hits = support.FORK.Array("q", processes)

    def work(number):
        hits[number] = sum(map(read, names[number::processes]))

    support.in_parallel(processes, work, deadline=1000)
    return sum(hits) / len(names)


def epochs(dataset, count):
    chance = random.Random(dataset)
    names = [f"{dataset}/{number}" for number in range(OBJECTS)]
    return [chance.sample(names, OBJECTS) for _ in range(count)]


def measure(rounds, share, processes):
    rates = {}
    for label, reader in READERS.items():
        with tempfile.TemporaryDirectory() as directory:
            read = reader(directory, int(share * OBJECTS * SIZE))
            rates[label] = [hit_rate(read, names, processes) for names in rounds]
    return rates


def simplecache_share():
    """It has no limit, so it has no hit rate to compare: report what it takes instead."""
    with tempfile.TemporaryDirectory() as remote, tempfile.TemporaryDirectory() as local:
        cached = fsspec.filesystem("simplecache", target_protocol="file", cache_storage=local)
        for number in range(OBJECTS):
            Path(remote, str(number)).write_bytes(bytes(SIZE))
            cached.cat_file(f"{remote}/{number}")
        return support.folder_size(local) / (OBJECTS * SIZE)


def judge(work, rates, target):
    peers = f"LRU {rates['lru'] * 100:.1f}, diskcache {rates['diskcache'] * 100:.1f}"
    return report(f"% of hits, {work}", rates["auto"] * 100, peers, round(target * 100, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", type=float, nargs="*", default=[0.1, 0.25, 0.5])
    parser.add_argument("--zipf", type=float, nargs="*", default=[0.8, 1.0, 1.2])
    arguments = parser.parse_args()
    logging.getLogger("safeclient").setLevel(logging.ERROR)  # LRU thrashes, as the table shows
    met = []
    for share, processes in itertools.product(arguments.shares, (1, 8)):
        rates = measure(epochs("first", 3) + epochs("second", 3), share, processes)
        setting = f"cache {share:.0%}, {processes} process{'es' * (processes > 1)}"
        worst = {label: min(values[1:3]) for label, values in rates.items()}
        met.append(judge(f"{setting}: epochs 2 and 3", worst, 0.9 * share))
        third = {label: values[5] for label, values in rates.items()}
        met.append(judge(f"{setting}: new data, epoch 3", third, 0.9 * share))
    names = epochs("zipf", 1)[0]
    for exponent in arguments.zipf:
        weights = [rank**-exponent for rank in range(1, OBJECTS + 1)]
        reads = random.Random(0).choices(names, weights, k=5 * OBJECTS)
        rates = {label: values[0] for label, values in measure([reads], 0.1, 1).items()}
        met.append(judge(f"cache 10%, Zipf {exponent}", rates, 0.95 * rates["lru"]))
    print(f"simplecache has no limit, and took {simplecache_share():.0%} of the data's size")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
