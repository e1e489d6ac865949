"""A transaction takes the memory and descriptors that its writes take outside one."""

import os
import threading
import tracemalloc

import fsspec.callbacks
import pytest

from safeclient._transfer import stream
from safeclient.fsspec import FileSystem
from tests.fsspec.test_filesystem import fs, stored  # noqa: F401
from tests.memory import start_tracing

# ruff: noqa: F811

MIB = 2**20


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("call", ["put", "pipe"])
def test_what_is_stored_whole_is_copied_into_no_buffer(fs, scripted, tmp_path, monkeypatch, call):
    data = os.urandom(MIB) * 11
    (tmp_path / "a").write_bytes(data)
    monkeypatch.setattr(stream, "new_buffer", None)
    progress = fsspec.callbacks.Callback()
    with fs.transaction:
        if call == "put":
            fs.put_file(tmp_path / "a", "bucket/a", callback=progress)
            assert progress.value == len(data)
        else:
            fs.pipe("bucket/a", data)
        assert not stored(scripted)
    assert fs.cat("bucket/a") == data


def test_few_large_copies_hold_buffers_at_once(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    for number in range(6):
        with open(tmp_path / f"old/{number}", "wb") as file:
            file.truncate(9 * MIB)
    holders, counts, lock = set(), [], threading.Lock()
    write, finish = stream.UploadStream.write, stream.UploadStream.finish

    def counted_write(self, data):
        with lock:
            holders.add(self)
            counts.append(len(holders))
        write(self, data)

    def counted_finish(self, shelf):
        finish(self, shelf)
        holders.discard(self)

    monkeypatch.setattr(stream.UploadStream, "write", counted_write)
    monkeypatch.setattr(stream.UploadStream, "finish", counted_finish)
    fs = FileSystem()
    with fs.transaction:
        fs.copy(f"file://{tmp_path}/old", f"file://{tmp_path}/new", recursive=True)
    assert max(counts) <= 2
    assert [path.stat().st_size for path in (tmp_path / "new").iterdir()] == [9 * MIB] * 6


@pytest.mark.parametrize("commits", [True, False])
def test_closed_local_files_hold_no_descriptor_each(tmp_path, commits):
    fs, names = FileSystem(), [f"{number % 30}/{number}" for number in range(60)]
    before, transaction = descriptors(), fs.start_transaction()
    for name in names:
        fs.pipe(f"file://{tmp_path}/{name}", name.encode())
    assert descriptors() - before < 10
    assert not fs.find(f"file://{tmp_path}")
    transaction.complete(commits)
    assert files_under(tmp_path) == set(names if commits else ())
    assert not list(tmp_path.rglob(".*"))
    assert not commits or all((tmp_path / name).read_text() == name for name in names)


def test_a_discarded_file_leaves_the_others_whole(tmp_path):
    fs = FileSystem()
    transaction = fs.start_transaction()
    files = [fs.open(f"file://{tmp_path}/{name}", "wb") for name in "abc"]
    for file in files:
        file.write(b"x")
        file.close()
    files[0].discard()  # the others lie in its staging folder
    assert len(files_under(tmp_path)) == 3  # with the folder's lock
    transaction.complete(commit=False)
    assert not os.listdir(tmp_path)


def test_files_on_two_file_systems_are_both_stored(tmp_path, monkeypatch):
    def rename(old, new):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "rename", rename)
    fs = FileSystem()
    with fs.transaction:
        fs.pipe({f"file://{tmp_path}/{name}/x": name.encode() for name in "ab"})
    assert files_under(tmp_path) == {"a/x", "b/x"}


def test_gcs_uploads_keep_their_last_bytes_out_of_memory(gs_root):
    fs, data = FileSystem(), os.urandom(250_000)
    fs.pipe(f"{gs_root}warm", data)
    with fs.transaction:
        start_tracing()
        try:
            for number in range(12):
                fs.pipe(f"{gs_root}{number}", data[number:])
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 1.5 * MIB
    assert all(fs.cat(f"{gs_root}{number}") == data[number:] for number in range(12))
