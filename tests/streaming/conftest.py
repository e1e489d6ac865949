import itertools
import multiprocessing.util
import os
import tempfile

import pytest

_stock_prefixes = itertools.count(10**6 + 10_000 * os.getpid(), 20)


@pytest.fixture(autouse=True)
def apart_from_other_jobs(tmp_path_factory, monkeypatch):
    """Stock datasets take the first free shared memory, and so collide with jobs beside them."""
    prefix = pytest.importorskip("streaming.base.shared.prefix")
    first = next(_stock_prefixes)
    monkeypatch.setattr(prefix, "_each_prefix_int", lambda: itertools.count(first))
    multiprocessing.util.get_temp_dir()  # settled first, because a socket's path must be short
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
