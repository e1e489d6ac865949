"""One version of an object as a seekable file.

Blocks are separate requests, so no connection is held between reads and a pause of any length is
harmless. While reads are consecutive, the blocks grow and more of them are fetched ahead.
Like any file, it is for one thread at a time. A forked child can go on reading it.
"""

import collections
import concurrent.futures
import functools
import io
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from safeclient._errors import InvalidArgumentError
from safeclient._os import thread_pool
from safeclient._os.fork import current_process
from safeclient._request.checksums import Digest
from safeclient._request.context import Call
from safeclient._transfer import download as transfer
from safeclient._transfer.range_reader import Stream

_FIRST_BLOCK = 2**20
_SMALLEST_BLOCK = 256 * 2**10
_LARGEST_BLOCK = 4 * 2**20
_MOST_AHEAD = 8


class _Coming(NamedTuple):
    start: int
    end: int
    call: Call
    fetch: Callable[[], bytes]
    future: "concurrent.futures.Future[bytes]"


class ObjectReader(io.RawIOBase):
    mode = "rb"

    def __init__(self, new_call: Callable[[], Call]) -> None:
        self._new_call = new_call
        self._process = current_process()
        self._coming: collections.deque[_Coming] = collections.deque()
        self._position = self._block_start = self._run_length = 0
        call = new_call()
        self.name = str(call.url)
        transfer.starting_over(call, functools.partial(self._open, call))

    def _open(self, call: Call) -> None:
        with Stream(call) as stream:
            version = self._version = stream.open()
            stream.end = min(version.size, _FIRST_BLOCK)
            self._block = stream.read_all()
        self._digest = Digest(version.checksum) if version.checksum else None
        self._digested = 0
        self._check(0, self._block)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._version.size}
        if whence not in bases or bases[whence] + offset < 0:
            raise _BadSeek(f"cannot seek to {offset} from {whence} in {self.name!r}")
        self._position = bases[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        # A view left to a traceback would keep the caller's buffer locked.
        with memoryview(buffer).cast("B") as target:
            if not target or self._position >= self._version.size:
                return 0
            if not 0 <= self._position - self._block_start < len(self._block):
                self._load(len(target))
            offset = self._position - self._block_start
            piece = memoryview(self._block)[offset : offset + len(target)]
            target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def readall(self) -> bytes:
        rest = io.BytesIO(bytes(max(self._version.size - self._position, 0)))
        with rest.getbuffer() as view:
            filled = 0
            while filled < len(view):
                with view[filled:] as space:
                    filled += self.readinto(space)
        return rest.getvalue()

    def close(self) -> None:
        self._discard(len(self._coming))
        self._block = b""
        super().close()

    def _load(self, wanted: int) -> None:
        position, size = self._position, self._version.size
        self._discard(0)
        skipped = [not each.start <= position < each.end for each in self._coming]
        self._discard(skipped.index(False) if False in skipped else len(skipped))
        if self._coming or position == self._block_start + len(self._block):
            self._run_length += len(self._block)
        else:
            self._run_length = 0
        # Fetch as far ahead as the caller has asked for, or has read without a jump.
        reach = min(max(wanted, self._run_length, _SMALLEST_BLOCK), _LARGEST_BLOCK * _MOST_AHEAD)
        block = min(max(reach // 4, _FIRST_BLOCK), _LARGEST_BLOCK, reach)
        start = self._coming[-1].end if self._coming else position
        while start < min(position + reach, size):
            self._coming.append(self._request(start, start := min(start + block, size)))
        first = self._coming.popleft()
        try:
            data = thread_pool.result_or_run(first.future, first.fetch)
        finally:
            first.call.cancelled = True
        self._check(first.start, data)
        self._block_start, self._block = first.start, data

    def _request(self, start: int, end: int) -> _Coming:
        call, version = self._new_call(), self._version

        def fetch() -> bytes:
            call.deadline.renew()
            return transfer.read(call, start, end, version=version)[0]

        return _Coming(start, end, call, fetch, thread_pool.submit(fetch))

    def _discard(self, count: int) -> None:
        if self._process is not current_process():
            self._process = current_process()
            self._coming.clear()  # their threads stayed behind in the parent
        for _ in range(min(count, len(self._coming))):
            unwanted = self._coming.popleft()
            unwanted.call.cancelled = True
            unwanted.future.cancel()

    def _check(self, start: int, data: bytes) -> None:
        """Verify the checksum once every byte has come in order."""
        if self._digest is None:
            return
        if start <= self._digested < start + len(data):
            self._digest.update(data[self._digested - start :])
            self._digested = start + len(data)
        if self._digested == self._version.size:
            transfer.verify(self._new_call(), self._digest)
            self._digest = None


class _BadSeek(InvalidArgumentError, OSError):
    """A real file raises `OSError` here, and `zipfile` relies on that."""
