"""Hedging and `get_many`."""

import itertools
import threading

import pytest

import safeclient
from safeclient._fetcher import base
from safeclient._os import thread_pool
from safeclient._request.metrics import Metrics
from testbed import faults
from tests.fetcher.conftest import noise
from tests.processes import DEADLINE, eventually, in_child, in_threads


@pytest.fixture
def urls(scripted):
    return [scripted.put(str(number), str(number).encode()) for number in range(100)]


def bodies(count):
    return [str(number % 100).encode() for number in range(count)]


def test_a_late_request_is_repeated_and_the_loser_freed(scripted, urls):
    fetcher = safeclient.S3Fetcher(timeout=600)
    assert [fetcher.get(url) for url in urls] == bodies(100)
    before, open_before = fetcher.stats(), set(scripted.open_connections)
    scripted.then(faults.silence())
    assert fetcher.get(urls[7]) == b"7"
    assert fetcher.stats().hedges > before.hedges
    assert fetcher.stats().retries == 0
    eventually(lambda: open_before - scripted.open_connections)


def test_hedging_needs_twenty_latencies_and_stays_under_a_tenth():
    meter = Metrics()
    for count in range(1, 1001):
        assert (meter.late_after < 1) == (count > 20)
        meter.answered(0.025)
        while meter.take_hedge():
            pass
        assert meter.stats().hedges < count / 10
    assert meter.stats().hedges > 50


def test_hedging_stops_while_the_server_throttles(scripted, urls):
    fetcher = safeclient.S3Fetcher()
    assert [fetcher.get(url) for url in urls] == bodies(100)
    scripted.then(faults.error(503, "SlowDown"), faults.delay(0.5))
    before = fetcher.stats().hedges
    assert fetcher.get(urls[7]) == b"7"
    assert fetcher.stats().hedges == before


def test_thirty_two_threads_need_thirty_two_connections(scripted, urls, new_fetcher, caplog):
    fetcher, together = new_fetcher(), threading.Barrier(32)
    # The first round only: a hedge in a later one would leave the barrier one short.
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 32)
    in_threads(32, lambda: [fetcher.get(url) for url in urls[:4]])
    assert len({request.connection for request in scripted.requests}) <= 32 + fetcher.stats().hedges
    assert not caplog.records


def test_get_many_keeps_the_order_and_fetches_at_once(scripted, urls, new_fetcher):
    together = threading.Barrier(16)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 16)
    assert list(new_fetcher().get_many(urls)) == bodies(100)
    assert not together.broken


def test_get_many_takes_an_endless_iterator_lazily(urls):
    pulled = itertools.count()
    endless = (urls[next(pulled) % 100] for _ in itertools.count())
    results = safeclient.S3Fetcher().get_many(endless, concurrency=4)
    assert list(itertools.islice(results, 150)) == bodies(150)
    assert next(pulled) <= 154


def failing_after(urls):
    yield from urls
    raise KeyError("the caller's own")


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda urls: [*urls, "s3://bucket/absent", *urls], FileNotFoundError),
        (lambda urls: [*urls, "nonsense", *urls], ValueError),
        (failing_after, KeyError),
    ],
)
def test_get_many_raises_a_failure_in_its_turn(urls, spoil, kind):
    results = safeclient.S3Fetcher().get_many(spoil(urls[:3]))
    assert list(itertools.islice(results, 3)) == bodies(3)
    with pytest.raises(kind):
        next(results)


def test_dropping_get_many_stops_its_work(scripted, urls, new_fetcher):
    scripted.always(lambda *both: both[0].key != "0" and faults.stall(0)(*both))
    results = new_fetcher(timeout=600).get_many(urls, concurrency=8)
    next(results)
    eventually(lambda: len(scripted.requests) == 8)
    del results
    eventually(lambda: len(scripted.open_connections) <= 1)
    assert len(scripted.requests) == 8


@pytest.mark.parametrize("cached", [False, True])
def test_get_many_holds_no_more_than_its_budget(scripted, monkeypatch, tmp_path, cached):
    monkeypatch.setattr(base, "GET_MANY_BUDGET", 250_000)
    objects = [noise(size, size) for size in [10, *range(100_000, 100_012), 900_000, 10]]
    urls = [scripted.put(str(number), data) for number, data in enumerate(objects)]
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb") if cached else None)
    consumed = 0
    for number, data in enumerate(fetcher.get_many(urls)):
        assert data == objects[number]
        consumed += len(data)
        assert fetcher.stats().bytes - consumed <= 250_000
    assert fetcher.stats().bytes == consumed == sum(map(len, objects))


def test_get_many_goes_on_in_a_forked_child(scripted, urls):
    results = safeclient.S3Fetcher().get_many(urls)
    assert next(results) == b"0"
    assert in_child(lambda: list(results)) == list(results) == bodies(100)[1:]


def test_a_full_thread_pool_stops_nothing(scripted, small_parts):
    data = noise(950_000)
    url = scripted.put("key", data)

    def read_with_one_thread():
        thread_pool.MOST_THREADS = 1
        results = list(safeclient.S3Fetcher().get_many([url] * 4))
        return results == [data] * 4, sum(t.name == "safeclient" for t in threading.enumerate())

    assert in_child(read_with_one_thread) == (True, 1)


def test_threads_are_made_on_first_use_and_used_again(urls):
    def count_threads():
        fetcher = safeclient.S3Fetcher()
        fetcher.get(urls[0])
        before = threading.active_count()
        for _ in range(5):
            list(fetcher.get_many(urls, concurrency=4))
        return before, threading.active_count()

    before, after = in_child(count_threads)
    assert before == 1
    assert after <= 10  # of 500 jobs: four at once, some that were ending, and the pool's reaper
