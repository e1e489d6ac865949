import pytest

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def quiet_without_a_group(recwarn):
    """torch warns of every save and load that has no process group."""


@pytest.fixture(autouse=True)
def each_request_once(no_stalls):
    """These tests count requests, and hold or spoil one by its number."""
