"""What a second job pays to learn that the cached data is still current."""

import os
import time

from benchmarks._harness import report, run_parts, show
from safeclient import Cache, S3Fetcher
from testbed.servers import Minio

OBJECTS = 2000
SIZE = 100 * 1024
TURNS = 15


def epoch(fetcher, urls):
    """Its requests, its downloaded bytes and its CPU in µs, each for an object."""
    before, began = fetcher.stats(), time.process_time()
    assert sum(map(len, fetcher.get_many(urls, 32))) == len(urls) * SIZE
    spent, after = time.process_time() - began, fetcher.stats()
    requests = after.requests - after.hedges - (before.requests - before.hedges)
    return [each / len(urls) for each in (requests, after.bytes - before.bytes, spent * 1e6)]


def seconds_for_hits(fetcher, urls):
    began = time.perf_counter()
    for url in urls:
        fetcher.get(url)
    return time.perf_counter() - began


def second_job(folder):
    with Minio(folder / "s3") as server:
        bucket = server.new_bucket()

        def new_job(revalidate_after="once"):
            cache = Cache(folder / "cache", "1gb", revalidate_after=revalidate_after)
            return S3Fetcher(server.endpoint, cache=cache)

        urls, uploader = [bucket.url(f"train/{n:08}") for n in range(OBJECTS)], new_job()
        for url in urls:
            uploader.put(url, os.urandom(SIZE))
        cold = epoch(new_job(), urls)
        job = new_job()
        checked, later = epoch(job, urls), epoch(job, urls)
        job, began = new_job(), time.process_time()
        assert len(list(job.list(bucket.url("train/")))) == OBJECTS
        listing = (time.process_time() - began) / OBJECTS * 1e6
        listed = epoch(job, urls)
        unchecked = new_job(revalidate_after=None)
        ratios = sorted(
            seconds_for_hits(job, urls) / seconds_for_hits(unchecked, urls) for _ in range(TURNS)
        )
    figures = {
        "a first job": cold[2],
        "a second job": checked[2],
        "the same, with its listing": listing + listed[2],
        "a later epoch": later[2],
    }
    show("CPU for a 100 KiB object, µs", figures)
    return all(
        [
            report("bytes downloaded again, for an object", checked[1] + listed[1], at_most=0),
            report("requests for an object, in two epochs", checked[0] + later[0], at_most=1),
            report("requests for an object after a listing", listed[0], at_most=0),
            report("a hit / a hit with checks off", ratios[TURNS // 2], at_most=1.05),
        ]
    )


if __name__ == "__main__":
    run_parts(second_job)
