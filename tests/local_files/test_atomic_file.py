"""Nodes that save to one folder, and do not see each other's locks."""

import fcntl
import os
import threading
import time

import pytest

import safeclient
from safeclient._concurrency.wait import block_on
from safeclient._local_files import atomic_file, node, partial_files
from safeclient._transfer.bulk import threaded
from tests.data import noise
from tests.processes import DEADLINE, in_background, in_child

DATA = noise(100_000)


@pytest.fixture(autouse=True)
def sweep_every_time(monkeypatch):
    monkeypatch.setattr(partial_files, "_SHARE_OF_TIME", 1e9)
    partial_files._pause.get().until = 0


@pytest.fixture
def url(scripted):
    return scripted.put("key", DATA)


class HalfDone:
    """A download to `path` that has written half its bytes."""

    def __init__(self, path):
        self._begun, self._resume, self.starts = threading.Event(), threading.Event(), 0
        self._done = in_background(publish, path, self._fill)
        assert self._begun.wait(DEADLINE)
        (self.partial,) = path.parent.iterdir()

    def _fill(self, descriptor):
        self.starts += 1
        os.pwrite(descriptor, DATA[:50_000], 0)
        self._begun.set()
        self._resume.wait(DEADLINE)
        os.pwrite(descriptor, DATA[50_000:], 50_000)

    def finish(self):
        self._resume.set()
        self._done.result(DEADLINE)


def publish(path, fill):
    block_on(atomic_file.publish(path, "source", DEADLINE, threaded(fill)))


def become_another_node(monkeypatch):
    monkeypatch.setattr(node, "_boot", lambda: "another")


def die_in_mid_download(path):
    if not (pid := os.fork()):
        try:
            publish(path, lambda descriptor: os._exit(0))
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def age(path):
    os.utime(path, (time.time() - node.STALE_SECONDS - 60,) * 2)


@pytest.mark.parametrize("other", ["another node", "a mount that grants every lock"])
def test_a_live_partial_file_is_left_alone(tmp_path, monkeypatch, other):
    if other == "another node":  # where the first one's lock is not seen
        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "flock", lambda *_: None)
            first = HalfDone(tmp_path / "file")
        become_another_node(monkeypatch)
    else:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        first = HalfDone(tmp_path / "file")
    try:
        publish(tmp_path / "file", lambda fd: os.write(fd, b"2nd"))
        assert (tmp_path / "file").read_bytes() == b"2nd"
        assert first.partial.read_bytes() == DATA[:50_000]
    finally:
        first.finish()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DATA]
    assert first.starts == 1


def test_this_nodes_leftovers_go_at_once_and_others_when_stale(url, tmp_path, monkeypatch):
    monkeypatch.setattr(partial_files, "_LONGEST_SWEEP", DEADLINE)
    die_in_mid_download(tmp_path / "theirs")
    (theirs,) = tmp_path.iterdir()
    become_another_node(monkeypatch)
    die_in_mid_download(tmp_path / "ours")
    (tmp_path / ".users.part").touch()
    age(tmp_path / ".users.part")
    safeclient.download_file(url, tmp_path / "file")
    assert set(os.listdir(tmp_path)) == {"file", ".users.part", theirs.name}
    age(theirs)
    safeclient.download_file(url, tmp_path / "file")
    assert set(os.listdir(tmp_path)) == {"file", ".users.part"}


def test_a_writer_whose_file_was_taken_for_abandoned_starts_again(tmp_path):
    suspended = HalfDone(tmp_path / "file")
    suspended.partial.unlink()
    suspended.partial.write_bytes(b"another's")
    suspended.finish()
    assert (tmp_path / "file").read_bytes() == DATA
    assert suspended.partial.read_bytes() == b"another's"


def test_a_folder_that_is_slow_to_list_is_not_listed_for_each_file(tmp_path, monkeypatch):
    clock, listings, scandir = [1000.0], [], os.scandir

    def slowly(folder):
        clock[0] += 1
        listings.append(folder)
        return scandir(folder)

    def sweep_for_a_minute():
        monkeypatch.setattr(partial_files, "_SHARE_OF_TIME", 0.01)
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])
        monkeypatch.setattr(os, "scandir", slowly)
        for _ in range(60):
            partial_files.sweep(tmp_path, "")
            clock[0] += 1
        return len(listings)

    assert in_child(sweep_for_a_minute) == 1


def test_a_node_knows_itself_without_a_boot_id(monkeypatch, tmp_path):
    with_one = node.node_id()
    monkeypatch.setattr(node, "_BOOT_ID", str(tmp_path / "absent"))
    monkeypatch.setattr(time, "time", lambda: 10**9)
    ids = []
    for uptime in [5, 5, 6]:
        monkeypatch.setattr(time, "clock_gettime", lambda _, uptime=uptime: uptime)
        ids.append(node.node_id())
    assert with_one != ids[0] == ids[1] != ids[2]
