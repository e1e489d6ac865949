"""One version of an object as a seekable file.

Blocks are separate requests, so no connection is held between reads and a pause of any length is
harmless. While reads are consecutive, the blocks grow and more of them are fetched ahead.
Like any file, it is for one thread at a time. A forked child can go on reading it.
"""

import functools
import io
import os
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import Context, Version
from safeclient._errors import InvalidArgumentError
from safeclient._os.window import Window
from safeclient._request.checksums import Digest
from safeclient._transfer import download
from safeclient._transfer.range_reader import RangeReader

_FIRST_BLOCK = 2**20
_SMALLEST_BLOCK = 256 * 2**10
_LARGEST_BLOCK = 4 * 2**20
_MOST_AHEAD = 8


class ObjectReader(io.RawIOBase):
    mode = "rb"
    _coming: Window[range, bytes] | None = None  # `close` runs even if `__init__` is interrupted

    def __init__(self, new_context: Callable[[], Context]) -> None:
        self._new_context = new_context
        self._block_start = self._run_length = 0
        # A built-in `tell`, since BufferedReader swallows whatever is raised in it.
        self._cursor = io.BytesIO()
        self.tell = self._cursor.tell  # type: ignore[method-assign]
        context = new_context()
        self.name = str(context.url)
        download.starting_over(context, functools.partial(self._open, context))

    def _open(self, context: Context) -> None:
        with RangeReader(context) as reader:
            version = self._version = reader.open()
            reader.end = min(version.size, _FIRST_BLOCK)
            self._block = reader.read_all()
        self._digest = Digest(version.checksum) if version.checksum else None
        self._digested = 0
        self._check(0, self._block)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._version.size}
        if whence not in bases or bases[whence] + offset < 0:
            raise _BadSeek(f"cannot seek to {offset} from {whence} in {self.name!r}")
        return self._cursor.seek(bases[whence] + offset)

    def readinto(self, buffer: Any) -> int:
        # A view left to a traceback would keep the caller's buffer locked.
        with memoryview(buffer).cast("B") as target:
            if not target or self.tell() >= self._version.size:
                return 0
            if not 0 <= self.tell() - self._block_start < len(self._block):
                self._load(len(target))
            offset = self.tell() - self._block_start
            piece = memoryview(self._block)[offset : offset + len(target)]
            target[: len(piece)] = piece
        self._cursor.seek(len(piece), os.SEEK_CUR)
        return len(piece)

    def readall(self) -> bytes:
        rest = io.BytesIO(bytes(max(self._version.size - self.tell(), 0)))
        with rest.getbuffer() as view:
            filled = 0
            while filled < len(view):
                with view[filled:] as space:
                    filled += self.readinto(space)
        return rest.getvalue()

    def close(self) -> None:
        if self._coming:
            self._coming.close()
        self._block = b""
        super().close()

    def _load(self, wanted: int) -> None:
        position, size = self.tell(), self._version.size
        fetch = functools.partial(_fetch, self._new_context, self._version)
        # Kept only if this returns, so that an error or an interrupt leaves nothing half done.
        coming, self._coming = self._coming or Window(fetch, 2 * _MOST_AHEAD), None
        try:
            blocks = enumerate(coming.keys)
            coming.discard(next((at for at, each in blocks if position in each), len(coming)))
            if coming or position == self._block_start + len(self._block):
                self._run_length += len(self._block)
            else:
                self._run_length = 0
            # Fetch as far ahead as the caller has asked for, or has read without a jump.
            reach = min(
                max(wanted, self._run_length, _SMALLEST_BLOCK), _LARGEST_BLOCK * _MOST_AHEAD
            )
            step = min(max(reach // 4, _FIRST_BLOCK), _LARGEST_BLOCK, reach)
            first = coming.keys[-1].stop if coming else position
            starts = range(first, min(position + reach, size), step)
            coming.extend(range(start, min(start + step, size)) for start in starts)
            start, data = coming.keys[0].start, coming.take().result()
            self._check(start, data)
        except BaseException:
            coming.close()
            raise
        self._coming, self._block_start, self._block = coming, start, data

    def _check(self, start: int, data: bytes) -> None:
        """Verify the checksum once every byte has come in order."""
        if (digest := self._digest) is None:
            return
        if start <= self._digested < start + len(data):
            self._digest = None  # an interrupt in between must not look like damage
            digest.update(data[self._digested - start :])
            self._digest, self._digested = digest, start + len(data)
        if self._digested == self._version.size:
            download.verify(self._new_context(), digest)
            self._digest = None


def _fetch(new_context: Callable[[], Context], version: Version, block: range) -> bytes:
    return download.read_once(new_context(), block.start, block.stop, version)[0]


class _BadSeek(InvalidArgumentError, OSError):
    """A real file raises `OSError` here, and `zipfile` relies on that."""
