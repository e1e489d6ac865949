"""Hit rates of the cache on real folders, beside LRU, diskcache and fsspec's simplecache.

python -m benchmarks.cache_hit_rates [PART ...]
"""

import argparse
import logging
import random
import sys
import tempfile
import warnings
from pathlib import Path

import diskcache
import fsspec

from benchmarks._harness import report
from safeclient import Cache
from testbed.environment import isolate
from testbed.slow_link import slow_link
from tests.cache import support
from tests.cache.simulation import MOVING_SETS, moving_set, shuffled, with_validation

OBJECTS = 2048
SIZE = 100 * 1024
DEADLINE = 1000


def safeclient_reader(directory, limit, policy="auto"):
    """A look-up that says whether it was a hit, and what follows a miss."""
    cache = Cache(directory, limit, policy)
    return (
        lambda name: cache._store.peek(name) is not None,
        lambda name, size: support.get(cache, name, size),
    )


def lru_reader(directory, limit):
    return safeclient_reader(directory, limit, "lru")


def diskcache_reader(directory, limit):
    cache = diskcache.Cache(directory, size_limit=limit)
    cache.close()  # it connects again in each process
    return (
        lambda name: cache.get(name) is not None,
        lambda name, size: cache.set(name, support.content(name, size)),
    )


PEERS = {"LRU": lru_reader, "diskcache": diskcache_reader}


def hit_rates(reader, limit, epochs, processes=1, size=lambda name: SIZE):
    """Each epoch's share of bytes that were hits.

    Ranks are in lock step, and a step's hits all come before its misses, as over a network. So
    one process that plays all the ranks gives the cache the same order of reads as many do.
    """
    barrier = support.FORK.Barrier(processes, timeout=DEADLINE)
    hits = support.FORK.Array("q", len(epochs))

    def work(process):
        for number, steps in enumerate(epochs):
            for step in steps:
                batch = step[process::processes]
                missed = [name for name in batch if not look_up(name)]
                with hits.get_lock():
                    hits[number] += sum(map(size, batch)) - sum(map(size, missed))
                barrier.wait()
                for name in missed:
                    fetch(name, size(name))
                barrier.wait()

    with tempfile.TemporaryDirectory() as directory:
        look_up, fetch = reader(directory, int(limit))
        support.in_parallel(processes, work, deadline=DEADLINE)
    totals = [sum(size(name) for step in steps for name in step) for steps in epochs]
    return [hit / total for hit, total in zip(hits, totals, strict=True)]


def peer_rates(limit, epochs, **options):
    return {name: hit_rates(reader, limit, epochs, **options)[-1] for name, reader in PEERS.items()}


def judge(work, rate, target, peers=None):
    detail = ", ".join(f"{name} {value * 100:.1f}" for name, value in (peers or {}).items())
    return report(f"% of hits, {work}", rate * 100, detail, round(target * 100, 1))


def judge_epochs(work, best, limit, epochs, **options):
    """Three epochs, and then perhaps three of new data."""
    rates = hit_rates(safeclient_reader, limit, epochs, **options)
    peers = peer_rates(limit, epochs[:2], **options)
    yield judge(f"{work}: epochs 2 and 3", min(rates[1:3]), 0.9 * best, peers)
    if rates[3:]:
        yield judge(f"{work}: new data, epochs 2 and 3", min(rates[4:]), 0.9 * best)


def lock_step(share, ranks, batch, processes=1):
    count = max(OBJECTS, 2 * ranks * batch)
    epochs = [shuffled(data, count, ranks * batch, n) for n, data in enumerate("aaabbb")]
    work = f"cache {share:.0%}, {ranks} x batch {batch}"
    return judge_epochs(work, share, share * count * SIZE, epochs, processes=processes)


def main_case():
    return lock_step(0.25, 8, 64, processes=8)


def other_steps():
    for case in (0.25, 1, 1), (0.1, 8, 64), (0.5, 8, 64), (0.25, 8, 512):
        yield from lock_step(*case)


def mixed_sizes():
    chance = random.Random(0)
    sizes = {
        f"a/{n}": min(int(chance.lognormvariate(10.5, 1.5)), 4 << 20) + 1 for n in range(OBJECTS)
    }
    epochs = [shuffled("a", OBJECTS, 512, seed) for seed in range(3)]
    limit = sum(sizes.values()) / 4
    yield from judge_epochs("cache 25%, mixed sizes, by bytes", 0.25, limit, epochs, size=sizes.get)


def validation_set():
    count, times, room = OBJECTS // 20, 10, OBJECTS // 4
    validation = shuffled("validation", count, 64, 0)
    epochs = [with_validation(shuffled("a", OBJECTS, 64, n), validation, times) for n in range(3)]
    best = (count * times + room - count) / (OBJECTS + count * times)
    yield from judge_epochs(f"cache 25%, validation, best {best:.1%}", best, room * SIZE, epochs)


def zipf():
    names = [f"zipf/{number}" for number in range(OBJECTS)]
    for exponent in 0.8, 1.0, 1.2:
        weights = [rank**-exponent for rank in range(1, OBJECTS + 1)]
        epochs = [[[name] for name in random.Random(0).choices(names, weights, k=5 * OBJECTS)]]
        limit = OBJECTS * SIZE / 10
        peers = peer_rates(limit, epochs)
        (rate,) = hit_rates(safeclient_reader, limit, epochs)
        yield judge(f"cache 10%, Zipf {exponent}", rate, peers["LRU"], peers)


def moving_sets():
    """A working set moves through the data, which is where LRU is at its best."""
    limit = OBJECTS * SIZE / 4
    for pattern in MOVING_SETS:
        for size in 48, 256:
            epochs = [moving_set(pattern, OBJECTS, size, 4, seed) for seed in range(2)]
            ours, lru = (hit_rates(each, limit, epochs) for each in (safeclient_reader, lru_reader))
            worst = min((1 - other) / (1 - rate) for rate, other in zip(ours, lru, strict=True))
            work = f"cache 25%, {pattern.__name__.replace('_', ' ')} of {size}"
            detail = f"hits {ours[-1]:.1%}, LRU {lru[-1]:.1%}"
            yield report(f"LRU's downloads over ours, {work}: worst epoch", worst, detail, 0.8)


def streaming_files():
    # Importing torch takes longer than some of the other parts.
    from safeclient.streaming import StreamingFileDataset
    from tests.streaming.support import file_arguments, in_child, loader, write_files

    def rates(endpoint, local, workers):
        isolate(endpoint)
        dataset = StreamingFileDataset(
            **file_arguments("s3://bucket", local),
            extra_cache_limit=OBJECTS * SIZE // 4,
            batch_size=8,
            shuffle=True,
            transform=lambda sample: sample["id"],
        )
        batches, hits = loader(dataset, workers, 8, persistent_workers=True), []
        for _ in range(3):
            assert sum(map(len, batches)) == OBJECTS
            hits.append(dataset.cache.stats().hits)
        return (hits[1] - hits[0]) / OBJECTS, (hits[2] - hits[1]) / OBJECTS

    with tempfile.TemporaryDirectory() as scratch:
        source = write_files(Path(scratch, "source"), OBJECTS, SIZE, size_limit=1 << 20)
        with slow_link(source) as endpoint:
            for workers in 2, 32:
                found = in_child(rates, endpoint, f"{scratch}/{workers}", workers, seconds=DEADLINE)
                work = f"cache 25%, StreamingFileDataset, {workers} workers: epochs 2 and 3"
                yield judge(work, min(found), 0.225)


def simplecache():
    """It has no limit, so it has no hit rate to compare: report what it takes instead."""
    with tempfile.TemporaryDirectory() as remote, tempfile.TemporaryDirectory() as local:
        cached = fsspec.filesystem("simplecache", target_protocol="file", cache_storage=local)
        for number in range(OBJECTS):
            Path(remote, str(number)).write_bytes(bytes(SIZE))
            cached.cat_file(f"{remote}/{number}")
        share = support.folder_size(local) / (OBJECTS * SIZE)
    print(f"simplecache has no limit, and took {share:.0%} of the data's size")
    return []


PARTS = {
    "ranks": main_case,
    "steps": other_steps,
    "mixed": mixed_sizes,
    "validation": validation_set,
    "zipf": zipf,
    "moving": moving_sets,
    "files": streaming_files,
    "simplecache": simplecache,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS])
    logging.getLogger("safeclient").setLevel(logging.ERROR)  # LRU thrashes, as the table shows
    warnings.filterwarnings("ignore", "This DataLoader")
    results = [met for name in parser.parse_args().parts or PARTS for met in PARTS[name]()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
