import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFECLIENT_CACHE_DIR", str(tmp_path / "default cache"))


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 4 KiB, so that a few megabytes are shuffled as gigabytes would be."""
    monkeypatch.setattr("safeclient._shards.index._SMALL_BLOCK", 4096)
    monkeypatch.setattr("safeclient._shards.order._LEAST_OPEN", 16 * 4096)
