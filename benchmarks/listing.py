"""Listing: its CPU on MinIO, and a wide prefix from a server that takes 100 ms for each page.

python -m benchmarks.listing [cpu] [wide]
"""

import bisect
import contextlib
import functools
import hashlib
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import boto3

import safeclient
from benchmarks import _peers
from benchmarks._harness import medians_in_turns, report, run_parts, show
from safeclient.torch import S3Dataset
from testbed.environment import isolate
from testbed.scripted import Reply, ScriptedS3
from testbed.servers import Minio

COUNT, PAGE_SECONDS = 100_000, 0.1
NAMES = {
    "numbered": lambda n: f"image_{n:08}.jpg",
    "hashed": lambda n: hashlib.sha256(b"%d" % n).hexdigest(),
    "classes": lambda n: f"n{1440764 + n // 1300 * 2777:08}/{n % 1300 * 7}.JPEG",
}
FIELDS = (
    f"<LastModified>2025-01-01T00:00:00.000Z</LastModified><ETag>{'0' * 32}</ETag><Size>9</Size>"
)


class Listings(ScriptedS3):
    def _list(self, request):
        time.sleep(PAGE_SECONDS)
        prefix, keys = request.query["prefix"], self.keys[request.query["prefix"]]
        after = request.query.get("continuation-token") or request.query.get("start-after", prefix)
        page = keys[(start := bisect.bisect_right(keys, after)) : start + 1000]
        xml = "".join(f"<Contents><Key>{key}</Key>{FIELDS}</Contents>" for key in page)
        if goes_on := start + 1000 < len(keys):
            xml += f"<NextContinuationToken>{page[-1]}</NextContinuationToken>"
        return Reply.xml(
            "ListBucketResult", f"{xml}<IsTruncated>{str(goes_on).lower()}</IsTruncated>"
        )


@contextlib.contextmanager
def serving():
    server = Listings()
    server.keys = {
        f"{k}/": sorted(f"{k}/{name(n)}" for n in range(COUNT)) for k, name in NAMES.items()
    }
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
    process.start()
    try:
        yield server.endpoint
    finally:
        process.kill()


def keys_per_second(count_keys):
    began = time.perf_counter()
    assert count_keys() == COUNT
    return COUNT / (time.perf_counter() - began)


def by_boto3():
    pages = boto3.client("s3").get_paginator("list_objects_v2")
    return sum(
        len(each["Contents"]) for each in pages.paginate(Bucket="bucket", Prefix="numbered/")
    )


def wide(folder):
    ways = {
        "boto3": by_boto3,
        "page by page": lambda: len(list(safeclient.S3Fetcher().list("s3://bucket/numbered/"))),
    }
    ways |= {k: lambda k=k: len(S3Dataset.from_prefix(f"s3://bucket/{k}/")) for k in NAMES}
    with serving() as endpoint:
        isolate(endpoint)
        rate = medians_in_turns({k: lambda w=w: keys_per_second(w) for k, w in ways.items()}, 1)
    show("Keys listed a second", rate)
    met = [report(f"{k} / page by page", rate[k] / rate["page by page"], at_least=2) for k in NAMES]
    return all(met)


def cpu(folder):
    keys = [f"data/{NAMES['numbered'](n)}" for n in range(10_000)]
    listers = {
        "safeclient": lambda peer: [
            each.url.removeprefix("s3://bucket/") for each in peer.fetcher.list("s3://bucket/data/")
        ],
        "boto3": lambda peer: [
            each["Key"]
            for page in peer.client.get_paginator("list_objects_v2").paginate(
                Bucket="bucket", Prefix="data/"
            )
            for each in page.get("Contents", ())
        ],
        "obstore": lambda peer: [
            each["path"] for page in peer.store.list("data/", chunk_size=1000) for each in page
        ],
        "s3torchconnector": lambda peer: [
            each.key
            for page in peer.client.list_objects("bucket", "data/")
            for each in page.object_info
        ],
        "multi-storage-client": lambda peer: [each.key for each in peer.client.list("data/")],
    }

    def microseconds(name):
        peer = _peers.READERS[name]()
        peer.get(keys[0])
        started = time.process_time()
        listed = listers[name](peer)
        spent = time.process_time() - started
        assert listed == keys
        return spent / len(keys) * 1e6

    with Minio(folder) as server:
        server.new_bucket("bucket")
        isolate(server.endpoint)
        put = safeclient.S3Fetcher().put
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda key: put(f"s3://bucket/{key}", b"x"), keys))
        cost = medians_in_turns({k: functools.partial(microseconds, k) for k in listers}, 3)
    show("Client CPU for a listed key, µs", cost, panel="listing")
    return report("boto3 / ours", cost["boto3"] / cost["safeclient"], at_least=6)


if __name__ == "__main__":
    run_parts(cpu, wide)
