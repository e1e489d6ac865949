"""One version of an object, or of a range, read whole and verified: in parts where that pays.

There is no HEAD. The first GET is a plain one, so it brings the size, the ETag and the checksum.
If the object is large, that reply serves as the first part and is dropped at the part's end.
A large body leaves the I/O loop for threads, which copy and decrypt it in parallel.
"""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from safeclient._backends.base import Context, RangeRequest, Version
from safeclient._concurrency.loop import in_thread, off_loop
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import Cancelled, block_on, current
from safeclient._errors import IntegrityError, ObjectChangedError, TransferError
from safeclient._http.checksums import Checksum, Digest, matches
from safeclient._http.retry import RetryPolicy, Tries
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files import atomic_file
from safeclient._look_ahead.window import Window, reserve
from safeclient._transfer import shortcut
from safeclient._transfer.range_reader import RangeReader
from safeclient._transfer.shortcut import LARGEST_JOINED, LARGEST_ON_THE_LOOP
from safeclient._transfer.sinks import BufferSink, FileSink, MemorySink, Sink
from safeclient._util.buffers import new_buffer

T = TypeVar("T")

_log = logging.getLogger("safeclient")
ONE_REQUEST_SIZE = 8 * 2**20
PARTS_AT_ONCE = 16
_LARGEST_READ_ON_THE_LOOP = 2 * 2**20  # into memory, which no disk can hold up
_PART_SIZES = 2 * 2**20, 64 * 2**20
_WHOLE_OBJECT = RangeRequest()
_START_OVER = RetryPolicy(tries=5, immediate=math.inf)


def read(context: Context, unless: str | None = None) -> Coroutine[Any, Any, tuple[bytes, Version]]:
    """The whole object, into memory."""
    return _by_shortcut_or(lambda: read_once(context, unless=unless), context, unless)


async def _by_shortcut_or(
    attempt: Callable[[], Coroutine[Any, Any, T]], context: Context, unless: str | None
) -> tuple[bytes, Version] | T:
    request = RangeRequest(unless=unless) if unless else _WHOLE_OBJECT
    try:
        return await shortcut.read(context, request) or await starting_over(context, attempt)
    finally:
        if context.sent:
            context.drop_sent()


async def read_once(
    context: Context,
    start: int = 0,
    end: int | None = None,
    version: Version | None = None,
    unless: str | None = None,
) -> tuple[bytes, Version]:
    """Raises if the object changes. Inside a window's job, the size is reserved first."""
    with RangeReader(context, start, end, version, unless) as reader:
        found, size, checksum = await _open(reader)
        reserve(size)
        if size > ONE_REQUEST_SIZE:
            sink = _memory_sink(context, size)
            await in_thread(functools.partial(_fill, context, reader, found, checksum, sink))
            return sink.value(), found
        reading = _read_all(context, reader, checksum)
        return await (off_loop(reading) if size > _LARGEST_READ_ON_THE_LOOP else reading), found


async def _read_all(context: Context, reader: RangeReader, checksum: Checksum | None) -> bytes:
    if (size := (reader.end or 0) - reader.position) > LARGEST_JOINED:
        sink = _memory_sink(context, size)
        if digest := await _copy(sink, reader.position, checksum, reader):
            verify(context, digest)
        return sink.value()
    data = await reader.read_all()
    if checksum:
        verify_bytes(context, checksum, data)
    return data


async def read_writable(context: Context, start: int, end: int) -> tuple[memoryview, Version]:
    """`read_once`, with one copy fewer, for a caller that does not need `bytes`."""
    reserve(end - start)
    with RangeReader(context, start, end) as reader:
        found, size, checksum = await _open(reader)
        sink = BufferSink(buffer := new_buffer(size))
        await in_thread(functools.partial(_fill, context, reader, found, checksum, sink))
    return buffer, found


async def write(context: Context, descriptor: int) -> Version:
    """Into an open file, in place of what it holds."""

    def allocate(size: int) -> int:
        return atomic_file.emptied(descriptor)

    report = context.on_progress
    try:
        context.on_progress = functools.partial(_show_life, descriptor, report)
        data, version = await read_or_write(context, allocate)
    finally:
        context.on_progress = report
    if data is not None:
        _file_sink(context, len(data), allocate).write(0, data)
    return version


def _show_life(descriptor: int, report: Callable[[int], object] | None, count: int) -> None:
    """Those who wait for the file watch it change, which it would not during a rate limit."""
    if not count:
        with ignoring(OSError):
            os.utime(descriptor)
    if report:
        report(count)


async def read_or_write(
    context: Context, allocate: Callable[[int], int], unless: str | None = None
) -> tuple[bytes | None, Version]:
    """A small object's bytes. A large one goes into a file, with `allocate` called in a thread."""

    async def attempt() -> tuple[bytes | None, Version]:
        with RangeReader(context, unless=unless) as reader:
            found, size, checksum = await _open(reader)
            if size <= LARGEST_ON_THE_LOOP:
                return await _read_all(context, reader, checksum), found

            def fill() -> None:
                _fill(context, reader, found, checksum, _file_sink(context, size, allocate))

            await in_thread(fill)
        return None, found

    budget, current.reserve = current.reserve, None  # the bytes do not stay in memory
    try:
        return await _by_shortcut_or(attempt, context, unless)
    finally:
        current.reserve = budget


def _file_sink(context: Context, size: int, allocate: Callable[[int], int]) -> FileSink:
    sink = FileSink(size, allocate(size), context.describe("cannot write the download"))
    context.deadline.renew()  # the wait for room was not the server's fault
    return sink


async def save(
    context: Context,
    local: str | os.PathLike[str],
    on_written: Callable[[int, Version], None] | None = None,
) -> None:
    """As a file that is whole or absent. Those on this node who save it at once share the work.

    `on_written` gets the file before it has its name, unless another has done the work.
    """

    async def fill(descriptor: int) -> None:
        context.deadline.renew()  # it may have waited for another's download
        version = await write(context, descriptor)
        if on_written:
            on_written(descriptor, version)

    source = context.backend.cache_name(context.url)
    await atomic_file.publish(local, source, context.timeout, fill, shown=str(context.url))


async def starting_over(context: Context, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
    tries = None
    while True:
        try:
            return await (off_loop(attempt()) if context.backend.blocks else attempt())
        except unless_interrupt(ObjectChangedError, IntegrityError) as error:
            tries = tries or Tries(None, functools.partial(_note_new_start, context))
            if not await tries.pause_after(error, _START_OVER):
                context.metrics.failed()
                raise


def _note_new_start(context: Context, error: Exception, failures: int, pause: float) -> float:
    _log.warning("starting again: %s", error)
    context.metrics.retried()
    return pause


def verify(context: Context, digest: Digest) -> None:
    if mismatch := digest.mismatch():
        raise context.error(IntegrityError, mismatch)


def verify_bytes(context: Context, checksum: Checksum, data: bytes) -> None:
    if not matches(checksum, data):
        digest = Digest(checksum)
        digest.update(data)
        verify(context, digest)


async def _open(reader: RangeReader) -> tuple[Version, int, Checksum | None]:
    version = await reader.open()
    size = max((reader.end or 0) - reader.position, 0)
    return version, size, version.checksum if size == version.size else None


def _memory_sink(context: Context, size: int) -> MemorySink:
    try:
        return MemorySink(size)
    except (MemoryError, OverflowError):
        raise context.error(TransferError, f"{size:,} bytes do not fit in memory") from None


def _fill(
    context: Context, first: RangeReader, version: Version, checksum: Checksum | None, sink: Sink
) -> None:
    start, end = first.position, first.end or 0
    step, (smallest, largest) = max(end - start, 1), _PART_SIZES
    if step > ONE_REQUEST_SIZE and version.can_be_split:
        step = min(max(-(-step // PARTS_AT_ONCE), smallest), largest)
    later = range(start + step, end, step)
    whole = Digest(checksum) if checksum else None
    # A CRC is put together from those of the parts. A hash has to see the bytes in order.
    as_they_come = checksum if whole and (whole.can_be_joined or not later) else None

    def copy(part: RangeReader) -> Digest | None:
        return block_on(_copy(sink, start, as_they_come, part))

    first.end = min(start + step, end)
    try:
        following = (RangeReader(context, at, min(at + step, end), version) for at in later)
        digests = _copy_in_parallel(copy, first, following) if later else [copy(first)]
    finally:
        sink.is_closed = True  # before any call, at which a signal handler could raise
        with sink.lock:  # a write under way
            pass
    if as_they_come:
        whole, *rest = filter(None, digests)
        whole.join(rest)
    elif whole:
        for piece in sink.read_back():
            whole.update(piece)
            if context.on_progress:
                context.on_progress(0)
    if whole:
        verify(context, whole)


def _copy_in_parallel(
    copy: Callable[[RangeReader], T], first: RangeReader, following: Iterable[RangeReader]
) -> list[T]:
    with contextlib.closing(Window(copy, PARTS_AT_ONCE, stop_at=Exception)) as parts:
        parts.extend(following)
        # The first part stays with this thread, and is cancelled with the others.
        own = Task(functools.partial(copy, first), parts.scope).join()
        if own.error and not isinstance(own.error, Cancelled):
            own.result()
        rest = parts.results()
        return [own.result(), *rest]


async def _copy(
    sink: Sink, start: int, checksum: Checksum | None, part: RangeReader
) -> Digest | None:
    digest, offset = Digest(checksum) if checksum else None, part.position - start
    with part:
        room = None
        while (left := (part.end or 0) - part.position) > 0:
            room = room or sink.room(offset, left, room)
            piece = await part.read_into(room)
            if isinstance(piece, bytes):
                sink.write(offset, piece)
            else:
                sink.received(offset, piece)
            offset += len(piece)
            room = room[len(piece) :]
            if digest:
                digest.update(piece)
    return digest
