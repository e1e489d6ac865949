"""The CPU that the cache adds to `get_many`, alone and with many workers on one folder.

python -m benchmarks.cache_cpu [stored] [miss] [hit] [workers]
"""

import functools
import multiprocessing
import os
import random
import statistics
import tempfile
import time

from benchmarks._harness import in_fresh_process, medians_in_turns, report, run_parts, show
from benchmarks.fetcher import minio_with
from safeclient import Cache, S3Fetcher
from testbed.environment import isolate
from testbed.slow_link import slow_link

DATA, BATCH = os.urandom(100 * 1024), 32


def urls(count):
    return [f"s3://bucket/{number}" for number in range(count)]


def microseconds(read, wanted, data=DATA):
    """For each object, when they are read a batch at a time."""
    spent = 0.0
    for start in range(0, len(wanted), BATCH):
        batch = wanted[start : start + BATCH]
        started = time.process_time()
        bodies = list(read(batch))
        spent += time.process_time() - started
        assert bodies == [data] * len(batch)
    return spent / len(wanted) * 1e6


def stored(folder):
    """Misses through an empty cache with room for all, beside downloads that are saved plainly."""
    everything = urls(2560)

    def cost(make_reader):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            read = make_reader(scratch)
            microseconds(read, everything[: 2 * BATCH])  # opens the connections
            return microseconds(read, everything[2 * BATCH :])

    def save(scratch, fetcher, batch):
        for url, data in zip(batch, fetcher.get_many(batch), strict=True):
            path = f"{scratch}/{url.rpartition('/')[2]}"
            with open(f"{path}.part", "wb") as file:
                file.write(data)
            os.rename(f"{path}.part", path)
            yield data

    readers = {
        "a download": lambda scratch: S3Fetcher().get_many,
        "and a plain file": lambda scratch: functools.partial(save, scratch, S3Fetcher()),
        "a stored miss": lambda scratch: S3Fetcher(cache=Cache(scratch, "1gb")).get_many,
    }
    with minio_with(dict.fromkeys(map(str, range(len(everything))), DATA), folder / "minio"):
        spent = medians_in_turns({n: functools.partial(cost, r) for n, r in readers.items()}, 7)
    show("CPU for 100 KiB in get_many, µs", spent)
    ratio = spent["a stored miss"] / spent["and a plain file"]
    return report("a stored miss / a download and a plain file", ratio, at_most=1.5)


def miss(folder):
    """Shuffled epochs through a cache of a fifth. The hits' CPU is put down to the misses."""
    everything = urls(2560)

    def costs(is_cached):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            cache = Cache(scratch, len(everything) * len(DATA) // 5) if is_cached else None
            read, found = S3Fetcher(cache=cache).get_many, []
            for epoch in range(3 if is_cached else 1):
                order = random.Random(epoch).sample(everything, len(everything))
                before = cache.stats().misses if cache else 0
                spent = microseconds(read, order) * len(order)
                found.append(spent / (cache.stats().misses - before if cache else len(order)))
            return found

    with minio_with(dict.fromkeys(map(str, range(len(everything))), DATA), folder / "minio"):
        turns = [
            in_fresh_process(lambda: costs(False)) + in_fresh_process(lambda: costs(True))
            for _ in range(3)
        ]
    medians = list(map(statistics.median, zip(*turns, strict=True)))
    names = "no cache", "first epoch", "second epoch", "third epoch"
    show("CPU for a 100 KiB miss in get_many, µs", dict(zip(names, medians, strict=True)))
    none, first, *later = medians
    filling = f"{first / none:.2f} in the first, which fills the cache"
    return report("later epochs / no cache", max(later) / none, filling, at_most=2.5)


def hit(folder):
    wanted = urls(1024)
    with minio_with(dict.fromkeys(map(str, range(len(wanted))), DATA), folder / "minio"):
        fetcher = S3Fetcher(cache=Cache(folder / "cache", "1gb"))
        microseconds(fetcher.get_many, wanted)
        ways = {"get": functools.partial(map, fetcher.get), "get_many": fetcher.get_many}
        turns = [[microseconds(read, wanted) for read in ways.values()] for _ in range(21)]
    assert fetcher.cache.stats().misses == len(wanted)
    medians = map(statistics.median, zip(*turns, strict=True))
    show("CPU for a 100 KiB hit, µs", dict(zip(ways, medians, strict=True)))
    ratio = statistics.median(many / one for one, many in turns)
    return report("get_many / get", ratio, at_most=1.3)


def workers(folder):
    """Files of 8 KiB on the slow link, through a cache of a fifth of them."""
    data, everything = DATA[:8192], urls(512 * BATCH)
    (source := folder / "source").mkdir()
    for number in range(len(everything)):
        (source / str(number)).write_bytes(data)
    fork = multiprocessing.get_context("fork")

    def cost(count):
        def work(share):
            # The first batches start the threads and open the connections.
            microseconds(fetcher.get_many, share[: 2 * BATCH], data)
            results.put(microseconds(fetcher.get_many, share[2 * BATCH :], data))

        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fetcher = S3Fetcher(cache=Cache(scratch, len(everything) * len(data) // 5))
            results, shares = fork.Queue(), [everything[n::count] for n in range(count)]
            processes = [fork.Process(target=work, args=[share]) for share in shares]
            for process in processes:
                process.start()
            spent = statistics.mean(results.get(timeout=280) for _ in processes)
            for process in processes:
                process.join(30)
            return spent

    with slow_link(source) as endpoint:
        isolate(endpoint)
        spent = medians_in_turns({f"{n} workers": functools.partial(cost, n) for n in (2, 32)}, 3)
    show("CPU for an 8 KiB file through one cache, µs", spent)
    return report("32 workers / 2", spent["32 workers"] / spent["2 workers"], at_most=1.3)


if __name__ == "__main__":
    run_parts(stored, miss, hit, workers)
