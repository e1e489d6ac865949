"""Fixtures that change safeclient's own constants, and that `make test-store` needs too."""

import pytest


@pytest.fixture
def small_parts(monkeypatch):
    """Objects over 400,000 bytes come in parts of 100,000."""
    monkeypatch.setattr("safeclient._transfer.download.ONE_REQUEST_SIZE", 400_000)
    monkeypatch.setattr("safeclient._transfer.download.LARGEST_ON_THE_LOOP", 400_000)
    monkeypatch.setattr("safeclient._transfer.shortcut.LARGEST_ON_THE_LOOP", 400_000)
    monkeypatch.setattr("safeclient._transfer.shortcut.LARGEST_JOINED", 400_000)
    monkeypatch.setattr("safeclient._transfer.download._PART_SIZES", (100_000, 100_000))


@pytest.fixture
def no_hedges():
    """For a test that counts requests, on a machine that may be busy. `undo()` allows them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("safeclient._http.metrics.Metrics.take_hedge", lambda self: False)
        yield patch


@pytest.fixture
def no_stalls(monkeypatch, no_hedges):
    """No request is repeated for being slow. Give the fetcher a long timeout too."""
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 600)
