import multiprocessing.util
import tempfile

import pytest


@pytest.fixture(autouse=True)
def apart_from_other_jobs(tmp_path_factory, monkeypatch):
    pytest.importorskip("streaming")
    from safeclient.streaming._node.peers import history
    from tests.streaming.support import keep_stock_apart

    keep_stock_apart()
    history.__init__()  # forked ranks would inherit what earlier tests have built
    multiprocessing.util.get_temp_dir()  # settled first, because a socket's path must be short
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
