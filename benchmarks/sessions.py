"""What one more thread with an S3 client costs, and what 1,000 short-lived ones leave behind."""

import functools
import sys
import tempfile
import threading
from pathlib import Path

import boto3
import psutil

import safeclient
from benchmarks._harness import in_fresh_process, medians_in_turns, report, show
from testbed.environment import isolate
from testbed.servers import Minio
from testbed.tls import Certificates

THREADS = 32
MAKERS = {
    "safeclient.client": lambda: safeclient.client("s3"),
    "safeclient.get_session": lambda: safeclient.get_session().client("s3"),
    "boto3.Session": lambda: boto3.Session().client("s3"),
}


def heap_mebibytes():
    """Not USS, which in this forked process also grows as the parent's pages are touched."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def read(make):
    s3 = make()
    assert s3.get_object(Bucket="bucket", Key="key")["Body"].read() == b"value"
    return s3


def per_thread(make):
    has_read = threading.Semaphore(0)

    def work():
        _kept = read(make)
        has_read.release()
        threading.Event().wait(300)

    def add_threads(count):
        for _ in range(count):
            threading.Thread(target=work, daemon=True).start()
            assert has_read.acquire(timeout=60)
        return heap_mebibytes()

    before = add_threads(4)
    return (add_threads(THREADS) - before) / THREADS * 1024


def left_by_short_lived_threads():
    def run_threads(count):
        for _ in range(count):
            thread = threading.Thread(target=read, args=[MAKERS["safeclient.client"]])
            thread.start()
            thread.join()
        return heap_mebibytes(), psutil.Process().num_fds()

    before, after = run_threads(100), run_threads(1000)
    return after[0] - before[0], after[1] - before[1]


def main():
    with tempfile.TemporaryDirectory() as name:
        certificates = Certificates(Path(name) / "tls")
        with Minio(Path(name) / "s3", certificates) as server:
            server.new_bucket("bucket").put("key", b"value")
            isolate(server.endpoint, certificates)
            contestants = {n: functools.partial(per_thread, make) for n, make in MAKERS.items()}
            cost = medians_in_turns(contestants, rounds=1)
            memory, descriptors = in_fresh_process(left_by_short_lived_threads)
    show("Anonymous memory of a further thread that has read over TLS, KiB", cost)
    met = [report(f"{name}, KiB", cost[name], at_most=1024) for name in list(MAKERS)[:2]]
    met.append(report("MiB left by 1,000 short-lived threads", memory, at_most=2))
    met.append(report("descriptors left by them", descriptors, at_most=0))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
