"""Memory is freed by reference counts alone, so each of these runs with the collector off."""

import contextlib
import gc
import itertools
import threading
import tracemalloc

import psutil
import pytest

import safeclient
from safeclient._fetcher import base
from safeclient._http.connection import Connection, _spare_buffers
from testbed import faults
from tests.memory import start_tracing
from tests.processes import DEADLINE, eventually, in_child, in_threads

MIB = 2**20
SIZE = MIB  # which comes in parts here


@pytest.fixture
def large(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._transfer.download.ONE_REQUEST_SIZE", SIZE // 2)
    monkeypatch.setattr("safeclient._transfer.shortcut.LARGEST_JOINED", SIZE // 2)
    monkeypatch.setattr("safeclient._transfer.download._PART_SIZES", (SIZE // 4,) * 2)
    monkeypatch.setattr(base, "GET_MANY_BUDGET", 4 * SIZE)
    data = bytes(SIZE)
    return [scripted.put(f"large/{number}", data) for number in range(16)]


def measured(function):
    """In a child, so that the server's memory is not counted."""

    def run():
        gc.disable()
        start_tracing()
        return function()

    return in_child(run)


def big_batch(fetcher, urls):
    assert len(list(fetcher.get_many(urls))) == 16


def errors_raised(fetcher, urls):
    with contextlib.suppress(safeclient.NotFoundError):
        list(fetcher.get_many([*urls[:4], "s3://bucket/absent", *urls]))


def errors_as_values(fetcher, urls):
    got = list(fetcher.get_many(["s3://bucket/absent", 5, *urls[:4]], return_exceptions=True))
    assert len(got) == 6


def dropped_early(fetcher, urls):
    next(fetcher.get_many(urls))


def failing_iterable(fetcher, urls):
    with contextlib.suppress(ZeroDivisionError):
        list(fetcher.get_many(url for number, url in enumerate(urls) if 1 / (3 - number)))


def failing_part(fetcher, urls):
    with contextlib.suppress(safeclient.AccessDeniedError):
        fetcher.get("s3://bucket/spoilt")


def retried(fetcher, urls):
    fetcher.get("s3://bucket/cut")


def files_and_ranges(fetcher, urls):
    fetcher.open(urls[0]).read(10)
    fetcher.get_ranges(urls[0], [(0, 10), (SIZE - 10, None)])


def refused_connection(fetcher, urls):
    with contextlib.suppress(safeclient.NoProgressError):
        safeclient.S3Fetcher("http://127.0.0.1:9", timeout=0.05).get(urls[0])


def spoil(request, reply):
    if request.key == "spoilt" and "Range" in request.headers:
        reply.become_error(403, "AccessDenied")
    elif request.key == "cut" and "Range" not in request.headers:
        faults.cut(1000)(request, reply)


@pytest.mark.sampled
@pytest.mark.parametrize("route", ["direct", "cached", "botocore"])
@pytest.mark.parametrize(
    "work",
    [
        big_batch,
        errors_raised,
        errors_as_values,
        dropped_early,
        failing_iterable,
        failing_part,
        retried,
        files_and_ranges,
        refused_connection,
    ],
)
def test_memory_stays_flat(scripted, large, tmp_path, work, route):
    scripted.put("spoilt", bytes(SIZE)), scripted.put("cut", bytes(SIZE))
    scripted.always(spoil)
    cache = safeclient.Cache(tmp_path, "10mb") if route == "cached" else None
    fetcher = safeclient.S3Fetcher(cache=cache, direct=route != "botocore")

    def step(fetcher):
        callers_batch = bytearray(4 * SIZE)  # a cycle through any frame would keep this too
        work(fetcher, large)
        return len(callers_batch)

    def steps():
        fetcher.get(large[0])
        tracemalloc.clear_traces()
        for _ in range(3):
            step(fetcher)
        # Cancelled jobs take a moment to end. Receive buffers are smaller, and are kept.
        eventually(lambda: not [t for t in tracemalloc.take_snapshot().traces if t.size >= SIZE])

    measured(steps)


def test_no_call_leaves_work_for_the_collector(scripted, large):
    fetcher = safeclient.S3Fetcher()
    scripted.put("spoilt", bytes(SIZE)), scripted.put("cut", bytes(SIZE))
    scripted.always(spoil)
    works = [big_batch, errors_raised, errors_as_values, dropped_early, failing_part, retried]

    def garbage():
        gc.freeze()  # collections need not walk what earlier tests left
        found = {}
        for work in works * 2:
            gc.collect()
            work(fetcher, large)
            found[work.__name__] = gc.collect()
        return found

    assert set(in_child(lambda: gc.disable() or garbage()).values()) == {0}


@pytest.mark.parametrize("cached", [False, True], ids=["from the server", "from a warm cache"])
def test_get_many_holds_no_more_than_its_budget(large, tmp_path, monkeypatch, cached):
    monkeypatch.setattr(base, "GET_MANY_BUDGET", 2 * SIZE)
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "50mb") if cached else None)
    big_batch(fetcher, large)

    def most_objects_held():
        counts = []
        for _ in itertools.islice(fetcher.get_many(large), 8):
            fetcher.stat(large[0])  # a step, in which the others can arrive
            counts.append(sum(t.size >= SIZE for t in tracemalloc.take_snapshot().traces))
        return max(counts)

    assert 2 <= measured(most_objects_held) <= 4  # the budget, the next one and the caller's


def test_a_kept_error_holds_no_buffer(scripted, large):
    scripted.put("spoilt", bytes(SIZE))
    scripted.always(spoil)
    fetcher = safeclient.S3Fetcher()

    def keep_errors():
        kept = list(fetcher.get_many(["s3://bucket/spoilt"] * 2, return_exceptions=True))
        with pytest.raises(safeclient.AccessDeniedError) as raised:
            fetcher.get("s3://bucket/spoilt")
        eventually(lambda: not [t for t in tracemalloc.take_snapshot().traces if t.size >= SIZE])
        return len([*kept, raised])

    assert measured(keep_errors) == 3


def test_a_large_object_is_held_once(scripted, large):
    def peak():
        (fetcher := safeclient.S3Fetcher()).get(large[0])
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        assert len(fetcher.get(huge)) == 16 * SIZE
        return tracemalloc.get_traced_memory()[1] - before

    huge = scripted.put("huge", bytes(16 * SIZE))
    assert measured(peak) < 28 * SIZE


@pytest.mark.usefixtures("no_hedges")
def test_a_burst_leaves_no_more_than_32_receive_buffers(scripted, monkeypatch):
    url, parse = scripted.put("empty", b""), Connection._parse
    all_receiving = threading.Barrier(64)

    def parse_together(self, data):
        all_receiving.wait(DEADLINE)
        parse(self, data)

    def burst():
        (fetcher := safeclient.S3Fetcher()).get(url)
        monkeypatch.setattr(Connection, "_parse", parse_together)
        _spare_buffers.clear()  # they were made before tracing began
        in_threads(64, lambda: fetcher.get(url))
        return sum(t.size >= 256 * 1024 for t in tracemalloc.take_snapshot().traces)

    assert measured(burst) == 32


def test_dropped_batches_give_their_memory_back_to_the_system(scripted, monkeypatch):
    # A thread that ends may happen to free its arena, but a job's threads stay busy.
    monkeypatch.setattr("safeclient._concurrency.thread_pool._IDLE_SECONDS", 2 * DEADLINE)
    url = scripted.put("clip", bytes(12 * MIB))

    def drop_batches():
        (fetcher := safeclient.S3Fetcher()).get(url)  # glibc keeps blocks of a size once freed
        process = psutil.Process()
        before = process.memory_info().rss
        with contextlib.closing(fetcher.get_many([url] * 16)) as batch:
            next(batch)
            eventually(lambda: fetcher.stats().bytes >= 17 * 12 * MIB)
        eventually(lambda: process.memory_info().rss < before + 40 * MIB)
        return True

    assert in_child(drop_batches)
