"""`job_stats()` counts a process and all its workers, whatever becomes of them."""

import json
import logging
import multiprocessing
import os
import pickle
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import safeclient
from safeclient._http import metrics
from safeclient._job import job_counters
from testbed import faults
from tests.interrupts import interrupt_at_each_step
from tests.processes import (
    DEADLINE,
    START_METHODS,
    eventually,
    in_background,
    in_child,
    in_children,
    in_threads,
)

URL = "s3://bucket/key"
pytestmark = pytest.mark.usefixtures("no_hedges")


@pytest.fixture
def since(scripted):
    scripted.put("key", bytes(1000))
    before = safeclient.job_stats()
    return lambda: safeclient.job_stats().since(before)


def read(endpoint, count=5):
    fetcher = safeclient.S3Fetcher(endpoint)
    for _ in range(count):
        fetcher.get(URL)
    return safeclient.job_stats().requests


@pytest.mark.parametrize("method", START_METHODS)
def test_killed_workers_of_any_kind_are_counted(scripted, since, method):
    read(scripted.endpoint, 1)
    for _ in range(2):  # the second pair goes on in the rows of the first
        assert in_children(2, read, scripted.endpoint, method=method) == [5, 5]
    assert (since().requests, since().bytes, len(scripted.requests)) == (21, 21_000, 21)


def test_a_rank_counts_its_own_workers_and_no_other_ranks(scripted, since):
    together = multiprocessing.Barrier(2)

    def rank():
        in_children(2, read, scripted.endpoint)
        together.wait(DEADLINE)
        return safeclient.job_stats().requests

    for _ in range(2):
        assert in_children(2, rank) == [10, 10]
    assert since().requests == 40


def test_a_program_that_only_imports_us_counts_what_spawned_workers_do_at_import(
    scripted, since, tmp_path
):
    (tmp_path / "job.py").write_text(f"""
import multiprocessing, safeclient
if __name__ != "__main__":
    safeclient.S3Fetcher().get({URL!r})
else:
    (child := multiprocessing.get_context("spawn").Process()).start()
    child.join()
    print(safeclient.job_stats().requests)
""")
    assert (
        subprocess.check_output([sys.executable, tmp_path / "job.py"], timeout=DEADLINE) == b"1\n"
    )


def test_each_kind_of_event_has_its_count(scripted, since, tmp_path):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb"))
    scripted.then(faults.error(503, "SlowDown"), faults.error(500, "InternalError"))
    in_child(lambda: [fetcher.get(URL) for _ in range(3)])
    assert not fetcher.exists("s3://bucket/absent")
    with pytest.raises(safeclient.NotFoundError):
        fetcher.get("s3://bucket/absent")
    expected = {"requests": 5, "bytes": 1000, "retries": 2, "throttles": 1, "errors": 1}
    expected |= {"cache_hits": 2, "cache_misses": 1, "hedges": 0, "replaced_samples": 0}
    assert expected.items() < since().to_dict().items()
    assert fetcher.stats().requests == 2


def test_a_hedge_is_counted(scripted, since, no_hedges):
    fetcher = safeclient.S3Fetcher()
    [fetcher.get(URL) for _ in range(40)]
    no_hedges.undo()  # on a busy machine, the reads above would have used them up
    scripted.then(faults.silence())
    fetcher.get(URL)
    assert since().hedges == fetcher.stats().hedges > 0


def test_the_dict_is_flat_and_the_latencies_are_of_the_interval(scripted, since):
    assert not any("latency" in name for name in since().to_dict())
    read(scripted.endpoint, 20)
    middle, fetcher = safeclient.job_stats(), safeclient.S3Fetcher()
    scripted.always(faults.delay(0.2))
    fetcher.get(URL)
    slow = safeclient.job_stats().since(middle)
    assert slow.latency_p50 == pytest.approx(fetcher.stats().latency_p50, rel=0.1)
    assert since().latency_p50 < slow.latency_p50 <= since().latency_p99
    flat = slow.to_dict("io/")
    assert json.loads(json.dumps(flat)) == flat and flat["io/latency_p99"] == slow.latency_p99
    with pytest.raises(safeclient.InvalidArgumentError, match="later reading"):
        middle.since(safeclient.job_stats())


def test_a_stored_reading_still_loads():
    stats = pickle.loads(Path(__file__).with_name("job-stats-v1.pickle").read_bytes())
    assert (stats.requests, stats.cache_hits, stats.since(stats).requests) == (3, 4, 0)
    assert (stats.written_bytes, stats.save_wait_seconds) == (0, 0)


@pytest.mark.parametrize("size", [500, 3500])
@pytest.mark.parametrize("way", ["put", "upload_file", "open"])
def test_a_save_counts_its_bytes_once_and_its_time_only_where_it_blocks_training(
    scripted, since, small_upload_parts, no_pauses, tmp_path, way, size
):
    def save():
        if way == "open":
            with fetcher.open(URL, "wb") as file:
                file.write(bytes(size))
        elif way == "put":
            fetcher.put(URL, bytes(size))
        else:
            fetcher.upload_file(tmp_path / "file", URL)

    fetcher = safeclient.S3Fetcher()
    (tmp_path / "file").write_bytes(bytes(size))
    scripted.always(faults.on("put" if size < 1000 else "part", faults.error(500, "InternalError")))
    in_background(save).result(DEADLINE)
    assert (since().written_bytes, since().retries, since().save_wait_seconds) == (size, 1, 0)
    save()
    assert (since().written_bytes, since().wait_seconds) == (2 * size, 0)
    assert since().save_wait_seconds > 0


@pytest.mark.parametrize("way", ["get", "get_many", "open", "download_file", "local_path"])
def test_a_wait_shows_while_it_lasts_and_threads_count_once(scripted, since, tmp_path, way):
    fetcher, go = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb")), threading.Event()
    call = {
        "get_many": lambda: list(fetcher.get_many([URL] * 4)),
        "download_file": lambda: fetcher.download_file(URL, tmp_path / "file"),
        "local_path": lambda: fetcher.local_path(URL).__enter__(),
    }.get(way, lambda: getattr(fetcher, way)(URL))
    scripted.always(lambda request, reply: go.wait(DEADLINE))
    began, waiting = time.monotonic(), in_background(in_threads, 3, call)
    eventually(lambda: since().wait_seconds > 0.3)
    go.set(), waiting.result(DEADLINE)
    assert 0.3 < since().wait_seconds == since().wait_seconds < time.monotonic() - began


def test_a_prefetch_is_no_wait_and_a_killed_waiter_stops_waiting(scripted, since):
    (fetcher := safeclient.S3Fetcher()).prefetch([URL])
    eventually(lambda: since().bytes)
    assert since().wait_seconds == 0
    scripted.always(faults.silence())
    (child := multiprocessing.get_context("fork").Process(target=fetcher.get, args=(URL,))).start()
    eventually(lambda: since().wait_seconds > 0.1)
    child.kill(), child.join(DEADLINE)
    assert since().wait_seconds == since().wait_seconds


def test_no_signal_leaves_a_wait_open():
    work = job_counters.waiting(lambda: None)

    def is_settled():
        work()
        assert safeclient.job_stats().wait_seconds == safeclient.job_stats().wait_seconds

    assert interrupt_at_each_step(work, is_settled) > 3


def test_forks_beside_counting_threads_lose_no_count_and_leave_nothing(since):
    stop, table = threading.Event(), job_counters.own_row.get().place[0]

    def count(times=10_000):
        for _ in range(times):
            job_counters.add(0)
        return times

    def count_on():
        return sum(count(100) for _ in iter(stop.is_set, True))

    rows, counting = len(table.read()), in_background(in_threads, 2, count_on)
    in_children_total = sum(sum(in_children(4, count)) for _ in range(4))
    stop.set()
    assert sum(counting.result(DEADLINE)) + in_children_total == since().requests
    assert len(table.read()) <= rows + 4
    assert os.readlink(f"/proc/self/fd/{table.fd}").startswith("/memfd:")


@pytest.mark.parametrize("harm", ["no file may grow", "its descriptor is used again"])
def test_without_a_table_a_process_counts_for_itself(scripted, since, tmp_path, harm):
    def work():
        table = job_counters._parent[0][0]
        if harm == "no file may grow":
            job_counters._parent.clear()
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        else:
            os.dup2(os.open(tmp_path / "other", os.O_RDWR | os.O_CREAT), table.fd)
        return read(scripted.endpoint)

    assert (in_child(work), since().requests) == (5, 0)


def test_lasting_throttling_is_warned_of_once_by_all_workers(
    scripted, since, tmp_path, monkeypatch
):
    def suffer():
        logging.getLogger("safeclient").addHandler(logging.FileHandler(tmp_path / "log"))
        for _ in range(12):
            metrics.Metrics().throttled("S3")

    in_child(suffer), in_child(suffer)
    assert not (tmp_path / "log").read_text()  # a burst
    monkeypatch.setattr(metrics, "_LASTING_SECONDS", 0)
    for _ in range(2):
        scripted.then(faults.error(503, "SlowDown"))
        in_child(
            lambda: logging.basicConfig(filename=tmp_path / "log", force=True) or read(None, 1)
        )
    (warning,) = (tmp_path / "log").read_text().splitlines()
    assert "S3 has throttled 25" in warning and "more prefixes" in warning
