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


class Sink:
    def __init__(self, size: int) -> None:
        self._size = size
        self.lock = threading.Lock()
        self.is_closed = False

    def write(self, offset: int, data: bytes) -> None:
        with self.lock:
            if self.is_closed:
                raise Cancelled
            self._write(offset, data)

    def view(self, offset: int, count: int) -> memoryview | None:
        """Memory to receive a part into. A download that fails drops it, so it needs no lock."""
        return None

    def read_back(self) -> Iterator[bytes]:
        for offset in range(0, self._size, _READ_BACK_SIZE):
            yield self._read(offset, min(_READ_BACK_SIZE, self._size - offset))

    def _write(self, offset: int, data: bytes) -> None:
        raise NotImplementedError

    def _read(self, offset: int, count: int) -> bytes:
        raise NotImplementedError


class BufferSink(Sink):
    def __init__(self, buffer: memoryview) -> None:
        super().__init__(len(buffer))
        self._buffer = buffer

    def view(self, offset: int, count: int) -> memoryview:
        populate(view := self._buffer[offset : offset + count])
        return view

    def _write(self, offset: int, data: bytes) -> None:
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

    def _write(self, offset: int, data: bytes) -> None:
        try:
            write_at(self._descriptor, data, offset)
        except OSError as error:
            raise from_os_error(error, self._failure) from None

    def _read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)
