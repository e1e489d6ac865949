"""What a batch of reads costs the worker that makes it: CPU, threads and memory.

python -m benchmarks.batches [cpu] [threads] [dropped]
"""

import asyncio
import concurrent.futures
import functools
import os
import random
import statistics
import threading
import time

import obstore
import psutil

import safeclient
from benchmarks import _peers
from benchmarks._harness import in_fresh_process, report, run_parts, show
from benchmarks.fetcher import minio_with
from testbed.tls import Certificates

BATCH = 32
MIB = 2**20


def objects(size):
    return {f"{size}/{n}": random.Random(n).randbytes(size) for n in range(BATCH)}


def readers():
    """Each gives the bodies of a list of keys."""
    fetcher, peer = safeclient.S3Fetcher(), _peers.Obstore()
    loop, threads = asyncio.new_event_loop(), concurrent.futures.ThreadPoolExecutor(BATCH)

    async def get(key):
        return await (await obstore.get_async(peer.store, key)).bytes_async()

    async def gather(keys):
        return await asyncio.gather(*map(get, keys))

    return {
        "safeclient": lambda keys: list(fetcher.get_many(map(url_of, keys), BATCH)),
        "obstore, async": lambda keys: loop.run_until_complete(gather(keys)),
        "obstore, threads": lambda keys: list(threads.map(peer.get, keys)),
    }


def url_of(key):
    return f"s3://bucket/{key}"


def microseconds_in_turns(stored, turns=25):
    def turn(read):
        spent = 0.0
        for _ in range(4):
            started = time.process_time()
            bodies = read(list(stored))
            spent += time.process_time() - started
            assert list(map(bytes, bodies)) == list(stored.values())
        return spent / 4 / len(stored) * 1e6

    contestants = readers()
    costs = [[turn(read) for read in contestants.values()] for _ in range(turns + 1)][1:]
    return dict(zip(contestants, map(statistics.median, zip(*costs, strict=True)), strict=True))


def cpu(folder):
    met, by_size = [], {size: objects(size * 1024) for size in (8, 100)}
    for label, certificates in {"HTTP": None, "TLS": Certificates(folder / "tls")}.items():
        with minio_with(by_size[8] | by_size[100], folder / label, certificates):
            if certificates:
                os.environ["SSL_CERT_FILE"] = certificates.ca
                os.environ.pop("SSL_CERT_DIR", None)
            for size, stored in by_size.items():
                cost = in_fresh_process(functools.partial(microseconds_in_turns, stored))
                title = f"CPU for {size} KiB in a batch of {BATCH}, {label}, µs"
                show(title, cost, panel=f"batch-{size}-{label}")
                ours, least = cost.pop("safeclient"), 1.5 if certificates else 2
                met.append(report("obstore / ours", min(cost.values()) / ours, at_least=least))
    return all(met)


def threads(folder):
    def most_threads(cache):
        fetcher, counts = safeclient.S3Fetcher(cache=cache), []
        for _ in range(20):
            for _ in fetcher.get_many(map(url_of, stored), BATCH):
                counts.append(threading.active_count())
        return max(counts)

    stored = objects(100 * 1024)
    caches = {"no cache": None, "a cache of a third": safeclient.Cache(folder / "cache", "1mb")}
    print("\nThreads of a process that reads small objects, with its main one")
    with minio_with(stored, folder):
        counts = {
            k: in_fresh_process(functools.partial(most_threads, c)) for k, c in caches.items()
        }
    met = [report(name, count, at_most=6) for name, count in counts.items()]
    return all(met)


def dropped(folder):
    def mebibytes_left():
        fetcher, process = safeclient.S3Fetcher(), psutil.Process()
        fetcher.get(url_of("large"), 0, 1)
        before = process.memory_info().rss
        for _ in range(24):
            batch = fetcher.get_many([url_of("large")] * 16)
            assert next(batch) == data
            batch.close()
        time.sleep(2)  # for the cancelled parts to end
        return (process.memory_info().rss - before) / MIB

    data = random.Random(0).randbytes(24 * MIB)
    print("\nRSS that 24 dropped batches of 24 MiB objects leave, MiB")
    with minio_with({"large": data}, folder):
        return report("safeclient", in_fresh_process(mebibytes_left), at_most=150)


if __name__ == "__main__":
    run_parts(cpu, threads, dropped)
