"""Late requests, and the connections that requests share."""

import threading

import pytest

import safeclient
from safeclient._http import pool
from safeclient._http.metrics import Metrics
from testbed import faults
from testbed.scripted import ScriptedS3
from tests.processes import DEADLINE, eventually, in_child, in_threads, open_descriptors


def bodies(count):
    return [str(number % 100).encode() for number in range(count)]


def test_a_late_request_is_repeated_and_the_loser_freed(scripted, urls, no_hedges):
    fetcher = safeclient.S3Fetcher(timeout=600)
    assert [fetcher.get(url) for url in urls] == bodies(100)
    no_hedges.undo()  # on a busy machine, the reads above would have used them up
    open_before = set(scripted.open_connections)
    scripted.then(faults.silence())
    assert fetcher.get(urls[7]) == b"7"
    assert fetcher.stats().hedges > 0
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


def test_lateness_and_latencies_follow_the_recent_replies():
    meter = Metrics()
    for latency in 2.0, 0.1, 0.5:
        for _ in range(600):
            meter.answered(latency)
        assert meter.late_after == pytest.approx(2 * latency, rel=0.1)
        stats = meter.stats()
        assert stats.latency_p50 == stats.latency_p99 == pytest.approx(latency, rel=0.1)


def test_hedging_stops_while_the_server_throttles(scripted, urls, no_hedges):
    fetcher = safeclient.S3Fetcher()
    assert [fetcher.get(url) for url in urls] == bodies(100)
    scripted.then(faults.error(503, "SlowDown"))
    assert fetcher.get(urls[7]) == b"7"
    no_hedges.undo()
    scripted.then(faults.delay(0.5))
    assert fetcher.get(urls[7]) == b"7"
    assert fetcher.stats().hedges == 0


def test_thirty_two_threads_need_thirty_two_connections(
    scripted, urls, new_fetcher, caplog, monkeypatch
):
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 600)
    fetcher, together = new_fetcher(timeout=600), threading.Barrier(32)
    # The first round only: a hedge in a later one would leave the barrier one short.
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 32)
    in_threads(32, lambda: [fetcher.get(url) for url in urls[:4]])
    assert len({request.connection for request in scripted.requests}) <= 32 + fetcher.stats().hedges
    # The requests that earlier tests left may be warning of their own servers.
    assert not [
        each
        for each in caplog.records
        if each.name != "safeclient" or scripted.endpoint in each.getMessage()
    ]


def test_idle_connections_are_closed(scripted, urls):
    def read_and_rest():
        pool._LONGEST_IDLE = 0.2
        before = open_descriptors()
        list(safeclient.S3Fetcher().get_many(urls[:8], 8))
        eventually(lambda: open_descriptors() <= before)

    safeclient.S3Fetcher().get(urls[0])
    together = threading.Barrier(8)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 8)
    in_child(read_and_rest)


def test_a_full_pool_drops_its_oldest_connection_for_a_new_one(scripted, urls, no_stalls):
    def read():
        pool._MOST_CONNECTIONS, pool._LONGEST_IDLE = 1, DEADLINE
        safeclient.S3Fetcher(other.endpoint).exists(urls[0])
        fetcher = safeclient.S3Fetcher(timeout=600)
        assert [fetcher.get(url) for url in urls[:3]] == bodies(3)
        return len(pool.pool.get()._idle)

    with ScriptedS3() as other:
        assert in_child(read) == 1
    assert len({request.connection for request in scripted.requests}) == 1
