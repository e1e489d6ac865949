"""Where the parts of a download are put together.

Parts write from their own threads. Once a sink `is_closed` it refuses them, so a part that is still
winding down cannot touch a file that has been given back.
"""

import io
import os
import threading
from collections.abc import Iterator

from safeclient._concurrency.wait import Cancelled
from safeclient._errors import from_os_error
from safeclient._local_files.atomic_file import write_at
from safeclient._util.buffers import populate, unfilled_bytes

_READ_BACK_SIZE = 2**20
_ROOM = 2**20  # so that its pages stay in the CPU's cache while they are zeroed, filled and checked
_ROOM_FOR_A_FILE = 2**19


class Sink:
    def __init__(self, size: int) -> None:
        self._size = size
        self.lock = threading.Lock()
        self.is_closed = False

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self.lock:
            if self.is_closed:
                raise Cancelled
            self._write(offset, data)

    def room(self, offset: int, left: int, last: memoryview | None) -> memoryview:
        """Memory to receive a part's next bytes into. `last` is that part's used-up room."""
        raise NotImplementedError

    def received(self, offset: int, piece: memoryview) -> None:
        """The piece has come in a `room`."""

    def read_back(self) -> Iterator[bytes]:
        for offset in range(0, self._size, _READ_BACK_SIZE):
            yield self._read(offset, min(_READ_BACK_SIZE, self._size - offset))

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        raise NotImplementedError

    def _read(self, offset: int, count: int) -> bytes:
        raise NotImplementedError


class BufferSink(Sink):
    def __init__(self, buffer: memoryview) -> None:
        super().__init__(len(buffer))
        self._buffer = buffer

    def room(self, offset: int, left: int, last: memoryview | None) -> memoryview:
        """A download that fails drops this memory, so it needs no lock."""
        populate(view := self._buffer[offset : offset + min(left, _ROOM)])
        return view

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        self._buffer[offset : offset + len(data)] = data

    def _read(self, offset: int, count: int) -> bytes:
        return bytes(self._buffer[offset : offset + count])


class MemorySink(BufferSink):
    """Its `value` may be taken only once every byte has been written."""

    def __init__(self, size: int) -> None:
        # BytesIO takes over a `bytes` that nobody else holds, and hands it out again uncopied.
        self._owner = io.BytesIO(unfilled_bytes(size))
        super().__init__(self._owner.getbuffer())

    def value(self) -> bytes:
        self._buffer.release()
        return self._owner.getvalue()


class FileSink(Sink):
    def __init__(self, size: int, descriptor: int, failure: str) -> None:
        super().__init__(size)
        self._descriptor, self._failure = descriptor, failure

    def room(self, offset: int, left: int, last: memoryview | None) -> memoryview:
        """One buffer for each part. Aligned writes let the kernel use large pages."""
        buffer = bytearray(min(_ROOM_FOR_A_FILE, left)) if last is None else last.obj
        return memoryview(buffer)[: min(_ROOM_FOR_A_FILE - offset % _ROOM_FOR_A_FILE, left)]

    def received(self, offset: int, piece: memoryview) -> None:
        self.write(offset, piece)

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        try:
            write_at(self._descriptor, data, offset)
        except OSError as error:
            raise from_os_error(error, self._failure) from None

    def _read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)
