"""An upload of unknown size: bytes fill a buffer, and each full buffer leaves as a part.

One thread at a time may call it. A buffer is either being filled, with a job, or in `_free`.
"""

import contextlib
import functools
import queue
from collections.abc import Callable

from safeclient._backends.base import MOST_PARTS, Context, Upload, WriteOptions
from safeclient._backends.parts import PartsInFlight
from safeclient._concurrency.wait import SLICE, block_on
from safeclient._http.source import UploadSource
from safeclient._job import job_counters
from safeclient._job.counter_table import WRITTEN_BYTES
from safeclient._local_files.shelf import Shelf
from safeclient._transfer.upload import PARTS_AT_ONCE, part_jobs, refuse_a_folder, too_large
from safeclient._util.buffers import new_buffer

_MIB = 2**20
# Part size and number of buffers, for each fifth of the parts that an object may have. That
# reaches 5 TiB. Small parts come first, since they move the most bytes for their memory.
_STAGES = [(5 * _MIB, 16), (20 * _MIB, 8), (80 * _MIB, 4), (480 * _MIB, 2), (2048 * _MIB, 2)]
_BUFFERED_WITH_FIXED_PARTS = 160 * _MIB

_Free = queue.SimpleQueue[memoryview]


class UploadStream:
    def __init__(
        self, new_context: Callable[[], Context], options: WriteOptions, part_size: int | None
    ) -> None:
        self._new_context, self._options, self._stages = new_context, options, _STAGES
        if part_size:
            buffers = min(max(_BUFFERED_WITH_FIXED_PARTS // part_size, 2), PARTS_AT_ONCE)
            self._stages = [(part_size, buffers)]
        self._upload = new_context().backend.new_upload(new_context, options)
        self._parts = PartsInFlight(self._upload, PARTS_AT_ONCE)
        self._free, self._buffers = _Free(), 0
        self._buffer = memoryview(b"")
        self._filled = self._parts_sent = self.size = 0

    def write(self, data: memoryview) -> None:
        taken = 0
        while taken < len(data):
            if self._filled == len(self._buffer):  # sent only now, so the last part is never empty
                self._turn_buffers()
            count = min(len(data) - taken, len(self._buffer) - self._filled)
            self._buffer[self._filled : self._filled + count] = data[taken : taken + count]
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
            self._send_buffer()
            self._parts.wait()
        self._buffer, self._filled, self._free = memoryview(b""), 0, _Free()
        if self._parts_sent:
            self._upload.set_aside(shelf)

    def commit(self) -> None:
        if self._parts_sent:
            if self._filled:
                self._send_buffer()
            self._parts.commit()
        else:
            context, source = self._new_context(), UploadSource.of(self._buffer[: self._filled])
            block_on(context.backend.put(context, source, self._options))
            job_counters.add(WRITTEN_BYTES, source.size)

    def abort(self) -> None:
        self._parts.abort()

    def _turn_buffers(self) -> None:
        if not self.size:
            refuse_a_folder(self._new_context())
        elif self._parts_sent + 1 == MOST_PARTS:
            raise too_large(self._new_context(), self.size, ": pass a larger part_size")
        else:
            self._send_buffer()
        size, most = self._stages[self._parts_sent * len(self._stages) // MOST_PARTS]
        self._buffer, self._filled = memoryview(b""), 0
        while len(self._buffer) != size:
            if self._free.empty() and self._buffers < most:
                self._buffer = new_buffer(size, will_be_filled=bool(self._parts_sent))
                self._buffers += 1
                return
            self._parts.raise_if_failed()
            with contextlib.suppress(queue.Empty):
                self._buffer = self._free.get(timeout=SLICE)
                self._buffers -= len(self._buffer) != size

    def _send_buffer(self) -> None:
        self._parts_sent += 1
        place = self._parts_sent, self.size - self._filled, self._filled
        self._parts.add(functools.partial(_send, self._upload, self._buffer, self._free, *place))


def _send(
    upload: Upload, buffer: memoryview, free: _Free, number: int, offset: int, size: int
) -> None:
    upload.send_part(number, offset, UploadSource.of(buffer[:size]))
    job_counters.add(WRITTEN_BYTES, size)
    free.put(buffer)
