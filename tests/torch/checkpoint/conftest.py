import pytest

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def quiet_without_a_group(recwarn):
    """torch warns of every save and load that has no process group."""
