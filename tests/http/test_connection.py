"""What a connection makes of bytes that arrive in any pieces."""

import collections

import safeclient
from safeclient._http import connection
from tests.data import noise


def test_a_part_of_a_tls_record_does_not_end_the_body(tls_scripted, monkeypatch):
    monkeypatch.setattr(connection, "_RECEIVE_SIZE", 1000)
    monkeypatch.setattr(connection, "_spare_buffers", collections.deque())
    fetcher, data = safeclient.S3Fetcher(), noise(100_000)
    assert fetcher.get(tls_scripted.put("key", data)) == data
    assert fetcher.stats().retries == 0
