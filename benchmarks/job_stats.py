"""What counting for `job_stats()` adds to a GET."""

import time
import timeit

import safeclient
from benchmarks._harness import in_fresh_process, report, run_parts, show
from safeclient._http.metrics import Metrics
from safeclient._job.job_counters import waiting
from testbed.environment import isolate
from testbed.servers import Minio


def counting():
    """All that a GET does to count, with the fetcher's own counts. Whole GETs vary by more."""
    metrics = Metrics()

    @waiting
    def get():
        metrics.requested()
        metrics.answered(0.025)
        metrics.received(65_536)
        metrics.received(36_864)

    return timeit.timeit(get, number=100_000) * 10


def cpu_of_a_get(url):
    (fetcher := safeclient.S3Fetcher()).get(url)
    return timeit.timeit(lambda: fetcher.get(url), timer=time.process_time, number=2000) * 500


def cost(folder):
    with Minio(folder) as server:
        isolate(server.endpoint)
        url = server.new_bucket().put("sample", bytes(100 * 1024))
        figures = {"a GET of 100 KiB": in_fresh_process(lambda: cpu_of_a_get(url))}
    figures["counting"] = in_fresh_process(counting)
    show("Microseconds of CPU", figures)
    return report(
        "counting, % of a GET", 100 * figures["counting"] / figures["a GET of 100 KiB"], at_most=2
    )


if __name__ == "__main__":
    run_parts(cost)
