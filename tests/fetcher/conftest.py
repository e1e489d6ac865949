import functools
import random

import pytest

import safeclient
from safeclient._transfer import download as transfer


@pytest.fixture(params=[True, False], ids=["direct", "botocore"])
def new_fetcher(request):
    """Call it after the fixture that sets the endpoint."""
    return functools.partial(safeclient.S3Fetcher, direct=request.param)


@pytest.fixture
def small_parts(monkeypatch):
    """Objects over 400,000 bytes come in parts of 100,000."""
    monkeypatch.setattr(transfer, "ONE_REQUEST_SIZE", 400_000)
    monkeypatch.setattr(transfer, "_PART_SIZES", (100_000, 100_000))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)
