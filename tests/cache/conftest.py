import pytest

from safeclient import Cache


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", "1mb")
