"""fsspec's awaitable methods, each of which is the plain method of that name without its "_".

Invariants:
- A call runs on our own I/O loop or its threads, and never blocks asyncio's. So it belongs to no
  event loop, and works after a fork.
- A cancelled call has ended by the time that its `await` raises. No write lands later.
- At most `batch_size` calls of one filesystem and event loop run at once. The others wait in order.
"""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import fsspec.asyn

from safeclient._backends.s3.url import VERSION_MARK
from safeclient._concurrency import loop as io_loop
from safeclient._concurrency.thread_pool import CoroutineTask
from safeclient._concurrency.wait import CancelScope
from safeclient._errors import TransferError
from safeclient._transfer.bulk import threaded
from safeclient.fsspec._attributes import Attributes
from safeclient.fsspec._errors import UnsupportedError
from safeclient.fsspec._listing import AT_ONCE

T = TypeVar("T")
Method = Callable[..., Coroutine[Any, Any, Any]]


def _awaitable(name: str, writes: bool = False) -> Method:
    async def method(self: "Awaitables", /, *arguments: Any, **named: Any) -> Any:
        call: Callable[[], Any] = functools.partial(getattr(self, name), *arguments, **named)
        return await self._run(threaded(self._transactions.lending(call) if writes else call))

    method.__name__, method.__doc__ = f"_{name}", f"`{name}`, to be awaited."
    return method


class Awaitables(Attributes):
    _turns: "weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]"
    _loop: asyncio.AbstractEventLoop | None = None

    _cat, _cat_ranges = _awaitable("cat"), _awaitable("cat_ranges")
    _get, _get_file = _awaitable("get"), _awaitable("get_file")
    _info, _exists, _checksum = _awaitable("info"), _awaitable("exists"), _awaitable("checksum")
    _isfile, _isdir = _awaitable("isfile"), _awaitable("isdir")
    _size, _sizes, _du = _awaitable("size"), _awaitable("sizes"), _awaitable("du")
    _ls, _find, _glob = _awaitable("ls"), _awaitable("find"), _awaitable("glob")
    _expand_path, _url = _awaitable("expand_path"), _awaitable("url")
    _metadata, _getxattr = _awaitable("metadata"), _awaitable("getxattr")
    _object_version_info = _awaitable("object_version_info")
    _mkdir, _makedirs = _awaitable("mkdir"), _awaitable("makedirs")
    _is_bucket_versioned = _awaitable("is_bucket_versioned")
    _make_bucket_versioned = _awaitable("make_bucket_versioned")
    _list_multipart_uploads = _awaitable("list_multipart_uploads")
    _clear_multipart_uploads = _awaitable("clear_multipart_uploads")
    _abort_mpu = _awaitable("abort_mpu")
    _get_delegated_s3pars = _awaitable("get_delegated_s3pars")
    _invalidate_region_cache = _awaitable("invalidate_region_cache")

    _pipe, _pipe_file = _awaitable("pipe", writes=True), _awaitable("pipe_file", writes=True)
    _put, _put_file = _awaitable("put", writes=True), _awaitable("put_file", writes=True)
    _copy, _cp_file = _awaitable("copy", writes=True), _awaitable("cp_file", writes=True)
    _mv = _mv_file = _awaitable("mv", writes=True)
    _rm, _rm_file = _awaitable("rm", writes=True), _awaitable("rm_file", writes=True)
    _rmdir, _touch = _awaitable("rmdir", writes=True), _awaitable("touch", writes=True)
    _merge, _chmod = _awaitable("merge", writes=True), _awaitable("chmod", writes=True)
    _setxattr = _awaitable("setxattr", writes=True)

    set_session = _connect = _awaitable("connect")

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """For `fsspec.asyn.sync`. The awaitable methods work on any other too."""
        return self._loop or fsspec.asyn.get_loop()

    async def _cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        """zarr awaits this for every chunk, so the usual call takes no thread."""
        if options or VERSION_MARK in str(path) or self._overrides(Awaitables.cat_file):
            read = functools.partial(self.cat_file, path, start, end, **options)
            return await self._run(threaded(read))
        return next(await self._run(lambda: self._read_ranges(path, [(start, end)])))

    async def _walk(self, path: Any, *arguments: Any, **named: Any) -> AsyncIterator[Any]:
        step = threaded(functools.partial(next, self.walk(path, *arguments, **named), None))
        while folder := await self._run(step):
            yield folder

    async def open_async(self, path: Any, mode: str = "rb", **options: Any) -> "AsyncReader":
        if mode != "rb":
            raise UnsupportedError(
                f"open_async takes only the mode 'rb', not {mode!r}: to write, await _pipe_file "
                "or _put_file"
            )
        if options.get("compression"):
            raise UnsupportedError("open_async takes no compression: use open, in a thread")
        file = await self._run(threaded(functools.partial(self.open, path, mode, **options)))
        return AsyncReader(file, self._run)

    async def _run(self, job: Callable[[], Awaitable[T]]) -> T:
        event_loop = asyncio.get_running_loop()
        turns = self._turns.get(event_loop)
        if turns is None:
            turns = self._turns[event_loop] = asyncio.Semaphore(self.batch_size or AT_ONCE)
        async with turns:
            return await _on_the_io_loop(job, event_loop)


async def _on_the_io_loop(
    job: Callable[[], Awaitable[T]], event_loop: asyncio.AbstractEventLoop
) -> T:
    task, ended = CoroutineTask(job, CancelScope(None)), asyncio.Event()

    def tell() -> None:
        with contextlib.suppress(RuntimeError):  # the event loop is closed
            event_loop.call_soon_threadsafe(ended.set)

    task.on_done = tell
    if not io_loop.start(task.perform):
        raise TransferError("no thread can be started for this call")
    try:
        await ended.wait()
    except asyncio.CancelledError:
        task.scope.cancelled = True
        while not ended.is_set():
            with contextlib.suppress(asyncio.CancelledError):  # as by a timeout around a task group
                await ended.wait()
        raise
    return task.result()


class AsyncReader:
    """What `open_async` gives: one version of an object. It is for one task at a time."""

    mode = "rb"

    def __init__(self, file: Any, run: Method) -> None:
        self._file, self._run = file, run
        self.fs, self.path, self.size = file.fs, file.path, file.size
        self.seek, self.tell = file.seek, file.tell  # neither sends a request

    @property
    def loc(self) -> int:
        return int(self.tell())

    @property
    def closed(self) -> bool:
        return bool(self._file.closed)

    async def read(self, length: int | None = -1) -> bytes:
        data: bytes = await self._run(threaded(functools.partial(self._file.read, length)))
        return data

    async def close(self) -> None:
        await self._run(threaded(self._file.close))

    async def __aenter__(self) -> "AsyncReader":
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        await self.close()


class Session:
    """What s3fs's programs get from `set_session`, and close at their end.

    Connections belong to the process, so closing ends none, and the filesystem goes on working.
    """

    async def close(self) -> None:
        pass

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this is no botocore client: use safeclient.client('s3').{name}")
