"""One version of an object, or of a range, read whole and verified: in parts where that pays.

There is no HEAD. The first GET is a plain one, so it brings the size, the ETag and the checksum.
If the object is large, that reply serves as the first part and is dropped at the part's end.

Invariants:
- The calling thread fetches parts too, so a full thread pool slows a download but never stops it.
- The first failure cancels the other parts and is the one that is raised.
"""

import logging
from collections.abc import Callable
from typing import TypeVar

from safeclient._errors import IntegrityError, ObjectChangedError, TransferError
from safeclient._os import thread_pool
from safeclient._request.checksums import Checksum, Digest
from safeclient._request.context import Call, Cancelled
from safeclient._transfer.metadata import current_version
from safeclient._transfer.range_reader import Stream, Version
from safeclient._transfer.sinks import FileSink, MemorySink, Sink

T = TypeVar("T")

_log = logging.getLogger("safeclient")
ONE_REQUEST_SIZE = 8 * 2**20
_PARTS_AT_ONCE = 16
_PART_SIZES = 2 * 2**20, 64 * 2**20
_MOST_STARTS = 5


def read(
    call: Call,
    start: int = 0,
    end: int | None = None,
    *,
    version: Version | None = None,
    unless: str | None = None,
    admit: Callable[[int], None] | None = None,
) -> tuple[bytes, Version]:
    """Into memory. `admit` is told the size first, and may refuse by raising."""

    def attempt() -> tuple[bytes, Version]:
        with Stream(call, start, end, version, unless) as stream:
            found, size, checksum = _open(stream)
            if admit:
                admit(size)
            if size > ONE_REQUEST_SIZE:
                sink = _memory_sink(call, size)
                _fill(call, stream, found, checksum, sink)
                return sink.value(), found
            data = stream.read_all()
        if checksum:
            digest = Digest(checksum)
            digest.update(data)
            verify(call, digest)
        return data, found

    return attempt() if version else starting_over(call, attempt)


def read_slice(call: Call, start: int, end: int | None) -> bytes:
    if start >= 0 and (end is None or end > start):
        return read(call, start, end)[0]

    def attempt() -> bytes:
        # Counting from the end needs the size, and an empty slice still needs the object.
        version = current_version(call)
        first, last, _ = slice(start, end).indices(version.size)
        return read(call, first, last, version=version)[0]

    return starting_over(call, attempt)


def write(call: Call, allocate: Callable[[int], int], unless: str | None = None) -> Version:
    """Into the file that `allocate` gives for the object's size."""

    def attempt() -> Version:
        with Stream(call, unless=unless) as stream:
            found, size, checksum = _open(stream)
            sink = FileSink(size, allocate(size), call.describe("cannot write the download"))
            call.deadline.renew()  # the wait for room was not the server's fault
            _fill(call, stream, found, checksum, sink)
        return found

    return starting_over(call, attempt)


def starting_over(call: Call, attempt: Callable[[], T]) -> T:
    for _ in range(_MOST_STARTS - 1):
        try:
            return attempt()
        except (ObjectChangedError, IntegrityError) as error:
            _log.warning("starting again: %s", error)
            call.meter.retried()
    return attempt()


def verify(call: Call, digest: Digest) -> None:
    if mismatch := digest.mismatch():
        raise call.error(IntegrityError, mismatch)


def _open(stream: Stream) -> tuple[Version, int, Checksum | None]:
    version = stream.open()
    size = max((stream.end or 0) - stream.position, 0)
    return version, size, version.checksum if size == version.size else None


def _memory_sink(call: Call, size: int) -> MemorySink:
    try:
        return MemorySink(size)
    except (MemoryError, OverflowError):
        raise call.error(TransferError, f"{size:,} bytes do not fit in memory") from None


def _part_starts(start: int, end: int, version: Version) -> range:
    size, (smallest, largest) = end - start, _PART_SIZES
    if size <= ONE_REQUEST_SIZE or not version.can_be_pinned:
        return range(start, start + 1, max(size, 1))
    return range(start, end, min(max(-(-size // _PARTS_AT_ONCE), smallest), largest))


def _fill(
    call: Call, first: Stream, version: Version, checksum: Checksum | None, sink: Sink
) -> None:
    start, end = first.position, first.end or 0
    starts = _part_starts(start, end, version)
    whole = Digest(checksum) if checksum else None
    # A CRC is put together from those of the parts. A hash has to see the bytes in order.
    as_they_come = checksum if whole and (whole.can_be_joined or len(starts) == 1) else None
    digests: dict[int, Digest] = {}
    failures: list[BaseException] = []
    waiting = iter(starts[1:])  # `next` on a range is atomic
    parts = call.branch()

    def copy(stream: Stream) -> None:
        offset = stream.position
        digest = digests.setdefault(offset, Digest(as_they_come)) if as_they_come else None
        while not failures and (piece := stream.read()):
            sink.write(offset - start, piece)
            offset += len(piece)
            if digest:
                digest.update(piece)

    def take_parts() -> None:
        try:
            for part_start in waiting:
                with Stream(parts, part_start, min(part_start + starts.step, end), version) as part:
                    copy(part)
                parts.check_cancelled()
        except Exception as error:
            failures.append(error)
            parts.cancelled = True

    helpers = [thread_pool.submit(take_parts) for _ in starts[1:_PARTS_AT_ONCE]]
    try:
        first.end = min(start + starts.step, end)
        with first:
            copy(first)
        take_parts()
        for helper in helpers:
            thread_pool.result_or_run(helper, take_parts)
    finally:
        parts.cancelled = True
        sink.close()
    if failures:
        raise next((each for each in failures if not isinstance(each, Cancelled)), failures[0])
    if as_they_come:
        whole, *rest = (digests[offset] for offset in starts)
        if rest:
            whole.join(rest)
    elif whole:
        for piece in sink.read_back():
            whole.update(piece)
            if call.on_progress:
                call.on_progress(0)
    if whole:
        verify(call, whole)
