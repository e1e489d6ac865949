"""An upload of unknown size: bytes fill a buffer, and each full buffer leaves as a part.

One thread at a time may call it. A buffer is either being filled, with a job, or in `_free`.
Bytes that are lent take their place in a part, and are sent from where they lie.
"""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator

from safeclient._backends.base import MOST_PARTS, PART_SIZES, Context, Upload, WriteOptions
from safeclient._backends.parts import PartsInFlight
from safeclient._concurrency.wait import SLICE, block_on
from safeclient._http.checksums import Crc32
from safeclient._http.source import UploadSource
from safeclient._job import job_counters
from safeclient._job.counter_table import WRITTEN_BYTES
from safeclient._local_files.shelf import Shelf
from safeclient._transfer.joined import JoinedSource, Run
from safeclient._transfer.upload import PARTS_AT_ONCE, part_jobs, refuse_a_folder, too_large
from safeclient._util.buffers import new_buffer, populate

_MIB = 2**20
# Part size and number of buffers, for each fifth of the parts that an object may have. That
# reaches 5 TiB. Small parts come first, since they move the most bytes for their memory.
_STAGES = [(5 * _MIB, 16), (20 * _MIB, 8), (80 * _MIB, 4), (480 * _MIB, 2), (2048 * _MIB, 2)]
_EQUAL_PART_SIZE = 32 * _MIB  # where parts cannot grow. That reaches 312 GiB
_BUFFERED_WITH_FIXED_PARTS = 160 * _MIB
_LENT_PARTS_AT_ONCE = 64  # they need no buffers

_Free = queue.SimpleQueue[memoryview]
_NO_BUFFER = memoryview(b"")


class UploadStream:
    def __init__(
        self, new_context: Callable[[], Context], options: WriteOptions, part_size: int | None
    ) -> None:
        self._new_context, self._options, self._stages = new_context, options, _STAGES
        self._upload = new_context().backend.new_upload(new_context, options)
        if part_size:
            self._stages = [_with_buffers(part_size)]
        elif not self._upload.takes_unequal_parts(may_ask=False):
            self._stages = [_with_buffers(_EQUAL_PART_SIZE)]
        self._has_chosen_parts = bool(part_size)
        self._parts = PartsInFlight(self._upload, self._upload.parts_at_once)
        if self._upload.parts_at_once > PARTS_AT_ONCE and not part_size:
            room = self._upload.parts_at_once * _STAGES[0][0]
            self._stages = [(size, max(buffers, room // size)) for size, buffers in _STAGES]
        self._free, self._buffers = _Free(), 0
        # Of the part that is being filled. It gets a buffer once something has to be copied.
        self._buffer, self._lent = _NO_BUFFER, list[tuple[int, memoryview, Crc32]]()
        self._part_size = self._filled = self._parts_sent = self.size = 0

    def expect_loans(self, size: int) -> None:
        """Before the first write. About `size` bytes will come, and need no parts that grow."""
        self._parts = PartsInFlight(self._upload, _LENT_PARTS_AT_ONCE)
        needed = min(-(-size * 5 // (2 * MOST_PARTS)), PART_SIZES[1])  # for two of the five stages
        if size > self._stages[0][0] * MOST_PARTS // 10 and not self._has_chosen_parts:
            first = _with_buffers(needed) if needed > self._stages[0][0] else self._stages[0]
            self._stages = [first] * 3 + [max(first, stage) for stage in self._stages[3:]]

    def write(self, data: memoryview) -> None:
        for piece in self._by_part(data):
            with piece:  # or a failure's traceback would keep the caller from resizing its data
                self._buffer = self._buffer or self._free_buffer()
                target = self._buffer[self._filled : self._filled + len(piece)]
                populate(target)
                target[:] = piece

    def lend(self, data: memoryview) -> Crc32:
        """`write` with no copy, for data that stays as it is until the upload has ended."""
        whole = Crc32()
        for piece in self._by_part(data):
            self._lent.append((self._filled, piece, crc := Crc32.of(piece)))
            whole = whole.followed_by(crc)
        return whole

    def _by_part(self, data: memoryview) -> Iterator[memoryview]:
        """Each piece fits into the part that is being filled, and counts once it has been taken."""
        taken = 0
        while taken < len(data):
            if self._filled == self._part_size:  # sent only now, so the last part is never empty
                self._turn_parts()
            count = min(len(data) - taken, self._part_size - self._filled)
            yield data[taken : taken + count]
            self._filled, self.size, taken = self._filled + count, self.size + count, taken + count

    def write_whole(
        self, source: UploadSource, on_progress: Callable[[int], object] | None
    ) -> None:
        """In place of every `write`. It needs no buffer, since parts are read as they are sent."""
        if not source.size:
            return
        refuse_a_folder(context := self._new_context())
        for job in part_jobs(context, self._upload, source, on_progress):
            self._parts_sent += 1
            self._parts.add(job)
        self._parts.wait()
        self.size = source.size

    def finish(self, shelf: Shelf) -> None:
        """Send every byte, so that only the commit is left to fail."""
        if self._filled:
            self._send_part()
            self._parts.wait()
        self._free = _Free()
        if self._parts_sent:
            self._upload.set_aside(shelf)

    def commit(self) -> None:
        if self._parts_sent:
            if self._filled:
                self._send_part()
            self._parts.commit()
        else:
            context, source = self._new_context(), self._source()
            block_on(context.backend.put(context, source, self._options))
            job_counters.add(WRITTEN_BYTES, source.size)

    def abort(self) -> None:
        self._parts.abort()

    def _turn_parts(self) -> None:
        if not self.size:
            refuse_a_folder(self._new_context())
        elif self._parts_sent + 1 == MOST_PARTS:
            raise too_large(self._new_context(), self.size, ": pass a larger part_size")
        else:
            self._send_part()
        would_grow = self._part_size and self._stage()[0] != self._part_size
        if would_grow and not self._upload.takes_unequal_parts(may_ask=True):
            self._stages = self._stages[:1]
        self._part_size, _ = self._stage()

    def _stage(self) -> tuple[int, int]:
        return self._stages[self._parts_sent * len(self._stages) // MOST_PARTS]

    def _free_buffer(self) -> memoryview:
        size, most = self._stage()
        while not (self._free.empty() and self._buffers < most):
            self._parts.raise_if_failed()
            with contextlib.suppress(queue.Empty):
                if len(buffer := self._free.get(timeout=SLICE)) == size:
                    return buffer
                self._buffers -= 1
                del buffer  # an earlier stage's
        self._buffers += 1
        # No huge pages: a virtual machine's host takes back free ones, and is slow to return them.
        return new_buffer(size, will_be_filled=False)

    def _source(self) -> UploadSource:
        if not self._lent:
            return UploadSource.of(self._buffer[: self._filled])
        runs: list[Run] = []
        at = 0
        for offset, lent, crc in self._lent:
            runs += [(self._buffer[at:offset], None), (lent, crc)]
            at = offset + len(lent)
        return JoinedSource([*runs, (self._buffer[at : self._filled], None)])

    def _send_part(self) -> None:
        self._parts_sent += 1
        part = self._parts_sent, self.size - self._filled, self._source()
        self._parts.add(functools.partial(_send, self._upload, self._buffer, self._free, *part))
        self._buffer, self._lent, self._filled = _NO_BUFFER, [], 0


def _with_buffers(part_size: int) -> tuple[int, int]:
    return part_size, min(max(_BUFFERED_WITH_FIXED_PARTS // part_size, 2), PARTS_AT_ONCE)


def _send(
    upload: Upload, buffer: memoryview, free: _Free, number: int, offset: int, source: UploadSource
) -> None:
    upload.send_part(number, offset, source)
    job_counters.add(WRITTEN_BYTES, source.size)
    if buffer:
        free.put(buffer)
