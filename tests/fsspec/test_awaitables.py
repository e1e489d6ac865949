"""The methods that `asynchronous=True` promises."""

import asyncio
import contextlib
import inspect
import pickle
import threading
from unittest import mock

import fsspec.asyn
import pytest

import safeclient
from safeclient.fsspec import FileSystem, _awaitables, _transfers
from testbed import faults
from tests.processes import DEADLINE, in_child


@pytest.fixture
def fs(scripted, no_stalls):
    return FileSystem(asynchronous=True)


def test_every_awaitable_of_fsspec_is_there():
    theirs = vars(fsspec.asyn.AsyncFileSystem)
    for name in theirs.keys() - {"_process_limits"}:
        for kind in inspect.iscoroutinefunction, inspect.isasyncgenfunction:
            assert not kind(theirs[name]) or kind(getattr(FileSystem, name)), name


def test_a_program_for_s3fs_runs(fs, tmp_path):
    async def main():
        session = await fs.set_session()
        await fs._pipe({"bucket/set/a": b"0123", "bucket/set/deep/b": b"b"})
        await fs._pipe_file("bucket/set/c", data=b"c")
        await fs._copy("bucket/set/c", "bucket/set/d")
        await fs._get("bucket/set/d", str(tmp_path / "d"))
        await fs._put_file(str(tmp_path / "d"), "bucket/e")
        await fs._rm("bucket/set/c")
        assert await fs._cat_file("bucket/set/a", start=-3, end=3) == b"12"
        assert await fs._cat_ranges(["bucket/set/a", "bucket/e"], [1, 0], [2, 1]) == [b"1", b"c"]
        assert (await fs._info("bucket/set/a"))["size"] == 4
        assert [each async for each in fs._walk("bucket/set")] == [
            ("bucket/set", ["deep"], ["a", "d"]),
            ("bucket/set/deep", [], ["b"]),
        ]
        async with await fs.open_async("bucket/set/a") as file:
            assert (await file.read(1), file.seek(2), await file.read()) == (b"0", 2, b"23")
        with pytest.raises(FileNotFoundError):
            await fs._cat_file("bucket/set/c")
        with pytest.raises(safeclient.InvalidArgumentError, match="_pipe_file"):
            await fs.open_async("bucket/f", "wb")
        await session.close()

    asyncio.run(main())
    assert in_child(lambda: asyncio.run(fs._cat_file("bucket/e"))) == b"c"
    assert fsspec.asyn.sync(fs.loop, fs._size, "bucket/e") == 1
    assert pickle.loads(pickle.dumps(fs)).asynchronous


@pytest.mark.parametrize(
    "call",
    [
        lambda fs, name: fs._cat_file(name),
        lambda fs, name: fs._info(name),
        lambda fs, name: fs._pipe_file(name, b"new"),
    ],
    ids=["read", "info", "write"],
)
def test_concurrent_calls_overlap(scripted, fs, call):
    """More of them than asyncio's own executor ever has threads."""
    names = [scripted.put(f"set/{number}", b"x") for number in range(40)]
    together, passed = threading.Barrier(len(names)), []

    def wait_for_all(request, reply):
        if len(passed) < len(names):
            passed.append(together.wait(DEADLINE))

    async def main():
        await asyncio.gather(*(call(fs, name) for name in names))

    scripted.always(wait_for_all)
    asyncio.run(main())
    assert len(passed) == len(names)


def test_batch_size_limits_the_calls_at_once(scripted, monkeypatch):
    names = [scripted.put(f"set/{number}", b"x") for number in range(12)]
    fs, run, running, seen = FileSystem(batch_size=3), _awaitables._on_the_io_loop, set(), []

    async def counted(job, loop):
        running.add(job)
        seen.append(len(running))
        try:
            return await run(job, loop)
        finally:
            running.remove(job)

    async def main():
        return await asyncio.gather(*map(fs._cat_file, names))

    monkeypatch.setattr(_awaitables, "_on_the_io_loop", counted)
    assert (asyncio.run(main()), max(seen)) == ([b"x"] * 12, 3)
    with mock.patch.object(_transfers, "run_all", wraps=_transfers.run_all) as run_all:
        fs.cat(names)
        fs.pipe(dict.fromkeys(names, b"y"), batch_size=2)
    assert [call.args[2] for call in run_all.call_args_list] == [3, 2]


def test_a_cancelled_call_stops_retrying(scripted, fs):
    asked, ended = threading.Event(), threading.Event()

    def refuse(request, reply):
        asked.set()
        return faults.error(503, "SlowDown")(request, reply)

    class Watched(FileSystem):
        def pipe_file(self, *arguments):
            try:
                super().pipe_file(*arguments)
            finally:
                ended.set()

    async def main():
        patient = Watched(safeclient.Fetcher(timeout=3600))
        write = asyncio.ensure_future(patient._pipe_file("bucket/key", b"x"))
        assert await asyncio.to_thread(asked.wait, DEADLINE)
        write.cancel()
        with pytest.raises(asyncio.CancelledError):
            await write
        assert ended.is_set()

    scripted.always(refuse)
    asyncio.run(main())


def test_a_call_that_is_cancelled_twice_has_ended_too(scripted):
    began, may_end = threading.Event(), threading.Event()

    class Slow(FileSystem):
        def pipe_file(self, *arguments):
            began.set()
            may_end.wait(DEADLINE)

    async def main():
        write = asyncio.ensure_future(Slow()._pipe_file("bucket/key", b"x"))
        assert await asyncio.to_thread(began.wait, DEADLINE)
        for _ in range(3):
            write.cancel()
            await asyncio.sleep(0)
        was_done = write.done()
        may_end.set()
        await asyncio.wait([write])
        return was_done, write.cancelled()

    assert asyncio.run(main()) == (False, True)


def test_an_awaited_write_joins_the_transaction(scripted, fs):
    with fs.transaction:
        asyncio.run(fs._pipe_file("bucket/key", b"x"))
        assert not scripted.objects
    assert fs.cat("bucket/key") == b"x"


def test_zarrs_stores_take_the_filesystem(scripted):
    zarr = pytest.importorskip("zarr")

    def job():
        stores = zarr.storage.FsspecStore
        direct = stores(FileSystem(asynchronous=True), path="bucket/array")
        zarr.create_array(direct, shape=(8,), chunks=(2,), dtype="i4")[:] = range(8)
        with pytest.warns(UserWarning, match="asynchronous"):
            plain = stores(FileSystem(), path="bucket/array")
        mapped = [FileSystem(key="id", secret="own"), FileSystem(safeclient.Fetcher())]
        others = [stores.from_mapper(each.get_mapper("bucket/array")) for each in mapped]
        copy = pickle.loads(pickle.dumps(direct))
        return [zarr.open_array(each)[:].tolist() for each in (plain, copy, *others)]

    assert in_child(job) == [list(range(8))] * 4


def test_zarrs_copy_of_a_filesystem_keeps_its_transaction_and_settings(scripted, monkeypatch):
    zarr = pytest.importorskip("zarr")

    def job():
        fs = FileSystem()
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a-later-key")
        array = zarr.create_array(fs.get_mapper("bucket/array"), shape=(2,), dtype="i4")
        array[:] = 1
        with contextlib.suppress(KeyError), fs.transaction:
            array[:] = 2
            raise KeyError
        return array[:].tolist()

    assert in_child(job) == [1, 1]
    assert not any("a-later-key" in each.headers["Authorization"] for each in scripted.requests)


def test_json_from_another_process_opens(scripted):
    stored = in_child(lambda: FileSystem(version_aware=True).to_json())
    assert FileSystem.from_json(stored).version_aware
