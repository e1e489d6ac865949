"""`safeclient metrics`: what `top` shows, for Prometheus. No worker ever loads its library."""

import argparse
import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._job import counter_table as fields
from safeclient._monitor.activity import EXPLANATIONS, JobActivity, activity
from safeclient._monitor.jobs import ProcessReading, read_node
from safeclient._util.text import printable

_LABELS = "job_id", "program", "rank", "process"  # Prometheus has a `job` of its own
_BUCKETS_MERGED = 4  # each bound is twice the last
_SHORTEST_INTERVAL = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=9470, help="0 takes any (default: %(default)s)")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; 0.0.0.0 lets anyone ask (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.port <= 65535:
        raise InvalidArgumentError(f"--port must be from 0 to 65535, not {arguments.port}")
    registry, host = CollectorRegistry(), arguments.host.strip().strip("[]")
    registry.register(_NodeCollector())
    try:
        server, _ = start_http_server(arguments.port, host, registry)
    except OSError as error:
        raise from_os_error(error, f"cannot listen on {host}, port {arguments.port}") from None
    print(
        f"Serving http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics",
        flush=True,
    )
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            signal.pause()
    return 0


class _NodeCollector(Collector):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._earlier, self._earlier_at = read_node(), time.monotonic()
        self._jobs: list[JobActivity] = []
        self._highest: dict[tuple[int, int], list[float]] = {}

    def _never_falling(self, readings: list[ProcessReading]) -> list[ProcessReading]:
        """A killed worker takes its last wait with it, which Prometheus would take for a reset."""
        for each in readings:
            before = self._highest.get((each.family, each.row.number), each.row.counts)
            each.row.counts[:] = list(map(max, before, each.row.counts))
        self._highest = {(each.family, each.row.number): each.row.counts for each in readings}
        return readings

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            readings = self._never_falling(read_node())
            if (seconds := time.monotonic() - self._earlier_at) >= _SHORTEST_INTERVAL:
                self._jobs = activity(self._earlier, readings, seconds)
                self._earlier, self._earlier_at = readings, time.monotonic()
            jobs = self._jobs
        labelled = [(_labels(each), each) for each in readings]
        for field, (_, meaning, name) in enumerate(fields.COUNTERS):
            counter = CounterMetricFamily(f"safeclient_{name}", meaning, labels=_LABELS)
            for labels, each in labelled:
                counter.add_metric(labels, each.row.counts[field])
            yield counter
        yield _latencies(labelled)
        memory = GaugeMetricFamily(
            "safeclient_memory_bytes", "Proportional set size", labels=_LABELS
        )
        for labels, each in labelled:
            if each.memory is not None:
                memory.add_metric(labels, each.memory)
        yield memory
        text = "1 for what the job has waited for since the last scrape"
        waits = GaugeMetricFamily("safeclient_bottleneck", text, labels=[*_LABELS[:2], "cause"])
        for job, cause in itertools.product(jobs, EXPLANATIONS):
            waits.add_metric(
                [printable(job.name), printable(job.program), cause], job.bottleneck == cause
            )
        yield waits


def _labels(reading: ProcessReading) -> list[str]:
    """By row and not by pid, so that each epoch's new workers make no new series."""
    rank = "" if reading.rank is None else str(reading.rank)
    process = f"{reading.family}-{reading.row.number}"
    return [printable(reading.job), printable(reading.program), rank, process]


def _latencies(labelled: list[tuple[list[str], ProcessReading]]) -> Metric:
    name, text = "safeclient_first_byte_seconds", "Time to a GET's first byte"
    histogram = HistogramMetricFamily(name, text, labels=_LABELS)
    for labels, each in labelled:
        *totals, count = itertools.accumulate(each.row.counts[fields.FIRST_BUCKET :])
        buckets = list(zip(map(repr, fields.LATENCY_BOUNDS), totals, strict=True))
        seconds = each.row.counts[fields.LATENCY_SECONDS]
        histogram.add_metric(labels, [*buckets[::_BUCKETS_MERGED], ("+Inf", count)], seconds)
    return histogram
