"""One version of an object as a seekable file.

Blocks are separate requests, so no connection is held between reads and a pause of any length is
harmless. While reads are consecutive, the blocks grow and more of them are fetched ahead.
Like any file, it is for one thread at a time. A forked child can go on reading it.
"""

import functools
import io
import os
from typing import Any

from safeclient._errors import IntegrityError, InvalidArgumentError, ObjectChangedError
from safeclient._http.checksums import Digest
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.window import Window
from safeclient._transfer import download
from safeclient._transfer.blocks import HEAD_SIZE, Block, Blocks, DownloadedBlocks

BUFFER_SIZE = 64 * 2**10  # of the `BufferedReader` around it
_SMALLEST_BLOCK = 256 * 2**10
_LARGEST_BLOCK = 4 * 2**20
_MOST_AHEAD = 8


class ObjectReader(io.RawIOBase):
    mode = "rb"
    _coming: Window[range, bytes] | None = None  # `close` runs even if `__init__` is interrupted

    @waiting
    def __init__(self, blocks: Blocks) -> None:
        self._run_length = 0
        # A built-in `tell`, since BufferedReader swallows whatever is raised in it.
        self._cursor = io.BytesIO()
        self.tell = self._cursor.tell  # type: ignore[method-assign]
        self.name = str(blocks.new_context().url)
        first = blocks.first()
        if not first.version.can_be_split and len(first.data) < first.version.size:
            first = (blocks := DownloadedBlocks(blocks.new_context)).first()
        self._blocks, self.version = blocks, first.version
        self._begin_with(first)

    def _begin_with(self, block: Block) -> None:
        checksum = block.version.checksum
        self._digest, self._digested = Digest(checksum) if checksum else None, 0
        self._check(block.start, block.data)
        _, self._block_start, self._block, self._knows_checksum = block

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self.version.size}
        if whence not in bases or bases[whence] + offset < 0:
            raise _BadSeek(f"cannot seek to {offset} from {whence} in {self.name!r}")
        return self._cursor.seek(bases[whence] + offset)

    def readinto(self, buffer: Any) -> int:
        start = position = self.tell()
        # A view left to a traceback would keep the caller's buffer locked.
        with memoryview(buffer).cast("B") as target:
            end = min(start + len(target), self.version.size)
            try:
                while position < end:
                    is_in_head = position < self._block_start and self.version.size <= HEAD_SIZE
                    if (is_in_head or not position) and not self._knows_checksum:
                        self._load_head()
                    if not 0 <= position - self._block_start < len(self._block):
                        self._load(position, end - position, position - start)
                    offset = position - self._block_start
                    piece = memoryview(self._block)[offset : offset + end - position]
                    target[position - start : position - start + len(piece)] = piece
                    position += len(piece)
            except (IntegrityError, ObjectChangedError):
                self._blocks.forget(self.version)
                raise
        self._cursor.seek(position)
        return position - start

    def readall(self) -> bytes:
        rest = io.BytesIO(bytes(max(self.version.size - self.tell(), 0)))
        with rest.getbuffer() as view:
            self.readinto(view)
        return rest.getvalue()

    def close(self) -> None:
        if self._coming:
            self._coming.close()
        self._block = b""
        vars(self).pop("_blocks", None)  # and with it any temporary file
        super().close()

    @waiting
    def _load_head(self) -> None:
        """A small object comes whole, which also shows whether its tail was right."""
        head, start = self._blocks.head(self.version), self._block_start
        is_wrong = (
            start and len(head.data) == self.version.size and head.data[start:] != self._block
        )
        if is_wrong:
            why = "its last bytes were damaged on their way"
            raise self._blocks.new_context().error(IntegrityError, why)
        self._begin_with(head)

    @waiting
    def _load(self, position: int, wanted: int, given: int) -> None:
        """The caller's read has been `given` so many bytes, and needs `wanted` more."""
        fetch = functools.partial(self._blocks.fetch, self.version)
        # Kept only if this returns, so that an error or an interrupt leaves nothing half done.
        coming, self._coming = self._coming or Window(fetch, 2 * _MOST_AHEAD), None
        try:
            blocks = enumerate(coming.keys)
            coming.discard(next((at for at, each in blocks if position in each), len(coming)))
            if coming or position == self._block_start + len(self._block):
                self._run_length += len(self._block)
            else:
                self._run_length = 0
            if not coming and (found := self._blocks.peek(self.version, position)):
                start, data = found.start, found.data
            else:
                self._fetch_ahead(coming, position, wanted, self._run_length - given)
                start, data = coming.keys[0].start, coming.take().result()
            self._check(start, data)
        except BaseException:
            coming.close()
            raise
        self._coming, self._block_start, self._block = coming, start, data

    def _fetch_ahead(
        self, coming: Window[range, bytes], position: int, wanted: int, earlier: int
    ) -> None:
        """As far as the caller has asked for, or has read `earlier` without a jump."""
        size, fixed = self.version.size, self._blocks.fixed_size
        # The buffer takes the end of a large read by a call of its own.
        asked = wanted if fixed else max(wanted + BUFFER_SIZE, _SMALLEST_BLOCK)
        reach = min(max(asked, earlier), _LARGEST_BLOCK * _MOST_AHEAD)
        step = fixed or min(max(reach // _MOST_AHEAD, HEAD_SIZE), _LARGEST_BLOCK, reach)
        first = coming.keys[-1].stop if coming else position - position % (fixed or 1)
        stop = min(position + reach, size)
        last = size if fixed or earlier > asked else stop
        if stop - first > BUFFER_SIZE or position + wanted > first:
            coming.extend(range(at, min(at + step, last)) for at in range(first, stop, step))

    def _check(self, start: int, data: bytes) -> None:
        """Verify the checksum once every byte has come in order."""
        if (digest := self._digest) is None:
            return
        if start <= self._digested < start + len(data):
            self._digest = None  # an interrupt in between must not look like damage
            digest.update(data[self._digested - start :])
            self._digest, self._digested = digest, start + len(data)
        if self._digested == self.version.size:
            download.verify(self._blocks.new_context(), digest)
            self._digest = None


class _BadSeek(InvalidArgumentError, OSError):
    """A real file raises `OSError` here, and `zipfile` relies on that."""
