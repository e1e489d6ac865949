"""One version of an object as a seekable file.

Blocks are separate requests, so no connection is held between reads and a pause of any length is
harmless. While reads are consecutive, the blocks grow and more of them are fetched ahead.
After a jump, they are as small as the caller's runs have been (`read_pattern.py`).
Like any file, it is for one thread at a time. A forked child can go on reading it.
"""

import contextlib
import functools
import io
import os
from collections.abc import Sequence
from typing import Any

from safeclient._errors import IntegrityError, InvalidArgumentError, ObjectChangedError
from safeclient._http.checksums import Digest
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.window import Window, fetch_in_order
from safeclient._transfer import download
from safeclient._transfer.blocks import (
    HEAD_SIZE,
    MOST_IN_PIECES,
    PIECE_SIZE,
    Block,
    Blocks,
    DownloadedBlocks,
)
from safeclient._transfer.gather import Gather
from safeclient._transfer.read_pattern import BUFFER_SIZE, ReadPattern

_LARGEST_BLOCK = 4 * 2**20
_MOST_AHEAD = 8
_LEAST_AHEAD = 64 * 2**10  # that is worth a request before it is wanted
_MOST_GATHERED = 32  # fixed blocks that are held at once


class ObjectReader(io.RawIOBase):
    mode = "rb"
    _coming: Window[range, bytes] | None = None  # `close` runs even if `__init__` is interrupted

    @waiting
    def __init__(self, blocks: Blocks) -> None:
        self._run_length = self._read_until = 0
        # A built-in `tell`, since BufferedReader swallows whatever is raised in it.
        self._cursor = io.BytesIO()
        self.tell = self._cursor.tell  # type: ignore[method-assign]
        self.name = str(blocks.new_context().url)
        self._pattern = ReadPattern(self.name)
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
        """Filling the `BufferedReader` stops at a block's end, since the rest may not be wanted."""
        start = self.tell()
        # A view left to a traceback would keep the caller's buffer locked.
        with memoryview(buffer).cast("B") as target:
            offset, count = start - self._block_start, len(target)
            if start == self._read_until and 0 < offset <= len(self._block) - count:
                target[:] = memoryview(self._block)[offset : offset + count]
                self._read_until = self._cursor.seek(start + count)
                return count
            return self._fill(target, may_stop=count <= BUFFER_SIZE)

    def readall(self) -> bytes:
        return self._read_span(range(self.tell(), self.version.size))

    def read_spans(self, spans: Sequence[range]) -> list[bytes]:
        """Fixed blocks are fetched in parallel, and each once. The spans lie within the object."""
        if len(spans) == 1 or self.version.size <= HEAD_SIZE or not self._blocks.are_fixed:
            return [self._read_span(span) for span in spans]
        try:
            return self._gather(spans)
        except (IntegrityError, ObjectChangedError) as error:
            self._blocks.forget(self.version, isinstance(error, IntegrityError))
            raise

    def close(self) -> None:
        if self._coming:
            self._coming.close()
        self._block = b""
        vars(self).pop("_blocks", None)  # and with it any temporary file
        super().close()

    def _read_span(self, span: range) -> bytes:
        self._cursor.seek(span.start)
        result = io.BytesIO(bytes(len(span)))
        with result.getbuffer() as view:
            self._fill(view, may_stop=False)
        return result.getvalue()

    def _fill(self, target: memoryview, may_stop: bool) -> int:
        start = position = self.tell()
        end = min(start + len(target), self.version.size)
        if start != self._read_until:
            self._pattern.note_jump(self._read_until, start)
            self._read_until = start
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
                if may_stop:
                    break
        except (IntegrityError, ObjectChangedError) as error:
            self._blocks.forget(self.version, isinstance(error, IntegrityError))
            raise
        self._read_until = self._cursor.seek(position)
        return position - start

    @waiting
    def _gather(self, spans: Sequence[range]) -> list[bytes]:
        if not self._knows_checksum and any(0 in span for span in spans):
            self._load_head()
        blocks, version, start, held = self._blocks, self.version, self._block_start, self._block

        def fetch(source: range) -> bytes:
            if start <= source.start and source.stop <= start + len(held):
                return held[source.start - start : source.stop - start]
            return blocks.fetch(version, source)

        gather = Gather(spans, version.size)
        sources = gather.sources(functools.partial(blocks.has, version))
        tasks = fetch_in_order(Window(fetch, download.PARTS_AT_ONCE), sources, _MOST_GATHERED)
        with contextlib.closing(tasks):
            for source, task in zip(sources, tasks, strict=True):
                data = task.result()
                self._check(source.start, data)
                gather.add(source, data)
        return gather.results()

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
            if coming or self._pattern.continues(self._block_start + len(self._block), position):
                self._run_length += len(self._block)
            else:
                self._run_length = 0
            likely = max(wanted + BUFFER_SIZE, self._pattern.expected_from(position))
            if not coming and (found := self._blocks.peek(self.version, position, likely)):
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
        first = coming.keys[-1].stop if coming else position
        plan = self._fixed_blocks if self._blocks.are_fixed else self._free_blocks
        coming.extend(plan(first, position, wanted, earlier))

    def _free_blocks(self, first: int, position: int, wanted: int, earlier: int) -> list[range]:
        # The buffer takes the end of a large read by a call of its own.
        asked = max(wanted + BUFFER_SIZE, self._pattern.expected_from(position))
        reach = min(max(asked, earlier), _LARGEST_BLOCK * _MOST_AHEAD)
        step = min(max(reach // _MOST_AHEAD, HEAD_SIZE), _LARGEST_BLOCK, reach)
        stop = min(position + reach, self.version.size)
        if stop - first <= _LEAST_AHEAD and position + wanted <= first:
            return []
        last = self.version.size if earlier > asked else stop
        return [range(at, min(at + step, last)) for at in range(first, stop, step)]

    def _fixed_blocks(self, first: int, position: int, wanted: int, earlier: int) -> list[range]:
        # Of a read that fills the buffer, only the first byte is surely wanted.
        asked = wanted + BUFFER_SIZE if wanted > BUFFER_SIZE else 1
        likely = max(asked, self._pattern.expected_from(position))
        if likely <= MOST_IN_PIECES:
            step, reach = PIECE_SIZE, likely
        else:
            step, reach = HEAD_SIZE, min(max(wanted, earlier), _LARGEST_BLOCK * _MOST_AHEAD)
        size = self.version.size
        stop = min(position + reach, size)
        starts = range(first - first % step, stop, step) if first < stop else ()
        return [range(at, min(at + step, size)) for at in starts]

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
