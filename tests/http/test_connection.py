"""What a connection makes of bytes that arrive in pieces, or stop."""

import collections

import pytest

import safeclient
from safeclient._http import connection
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
