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


@pytest.fixture
def no_lapses(monkeypatch):
    """A reader that a busy machine holds up does not count as paused."""
    monkeypatch.setattr("safeclient.streaming._files.prefetch._SHORTEST_LEASE", 240.0)


@pytest.fixture
def prefetches_keep_up(monkeypatch):
    """Each read lets the prefetches of files end first, so that no race decides who fetches."""
    from safeclient.streaming._files.prefetch import FilePrefetcher
    from tests.streaming.support import wait_until

    def advance(self, position, original=FilePrefetcher.advance):
        original(self, position)
        window = self._planner.window
        wait_until(lambda: window.lacks_threads or all(task.done for _, task in window.items()))

    monkeypatch.setattr(FilePrefetcher, "advance", advance)
