"""What a connection makes of bytes that arrive in pieces, or stop."""

import collections

import pytest

import safeclient
from safeclient._concurrency.wait import block_on
from safeclient._fetcher.base import requests_of
from safeclient._http import connection
from safeclient._http.context import Retries
from safeclient._http.failures import StatusFailure, stalled
from testbed import faults
from tests.data import noise


def test_a_part_of_a_tls_record_does_not_end_the_body(tls_scripted, monkeypatch):
    monkeypatch.setattr(connection, "_RECEIVE_SIZE", 1000)
    monkeypatch.setattr(connection, "_spare_buffers", collections.deque())
    fetcher, data = safeclient.S3Fetcher(), noise(100_000)
    assert fetcher.get(tls_scripted.put("key", data)) == data
    assert fetcher.stats().retries == 0


def test_the_wait_for_a_listings_body_counts_against_the_timeout(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._http.sending._LONGEST_CONNECT", 0.1)  # it is counted in full
    scripted.always(faults.stall(5))
    with pytest.raises(safeclient.NoProgressError):
        list(safeclient.S3Fetcher(timeout=2).list("s3://bucket/"))
    assert len(scripted.requests) <= 3  # two stalls use the time up


def test_a_deadline_that_ends_inside_a_retry_keeps_the_earlier_reply(scripted):
    url, fetcher = scripted.put("key", b"value"), safeclient.S3Fetcher()
    context = requests_of(fetcher).context_for(url)
    failures = [StatusFailure(503, {}, "SlowDown"), stalled()]

    async def request():
        if len(failures) == 1:
            context.deadline.timeout = 0
            context.deadline.renew()
        raise failures.pop(0)

    with pytest.raises(
        safeclient.NoProgressError, match=r"503 SlowDown, and then .* stalled"
    ) as raised:
        block_on(Retries(context, 60).run(request))
    assert (raised.value.status, raised.value.code) == (503, "SlowDown")
