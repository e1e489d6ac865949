"""Tensors as `torch.save` writes them, without its cost for each of a model's like tensors.

Such a blob is a zip file: a head that gives the type and shape, the tensor's memory as it is, and
a tail that has that memory's CRC twice. torch writes or reads the first tensor of each kind, and
its head and tail serve for the rest. Whatever does not look like this is left to torch.
"""

import ctypes
import io
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from safeclient._http.checksums import Crc32

Buffer = bytes | memoryview
Write = Callable[[Buffer], object]

_LONGEST_FRAME = 16 * 1024
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: the lengths of what lies before its data


class _Kind(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_size: int


def _kind_of(tensor: Any) -> _Kind | None:
    """None if its pickle may hold more than that."""
    if type(tensor) is not torch.Tensor or vars(tensor) or tensor.layout != torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    size, offset = tensor.untyped_storage().nbytes(), int(tensor.storage_offset())
    return _Kind(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, size) if size else None


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """Valid while the tensor lives. `numpy()` would forbid resizing it ever after."""
    storage = tensor.untyped_storage()
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


class TensorWriter:
    def __init__(self, write: Write) -> None:
        self._write = write
        self._frames: dict[_Kind | None, tuple[bytes, list[bytes]]] = {}

    def write(self, tensor: torch.Tensor) -> Crc32:
        """Returns the CRC of the blob."""
        kind = _kind_of(tensor)
        if frame := self._frames.get(kind):
            crc = Crc32.of(memory := _memory_of(tensor))
            head, tail = frame[0], crc.value.to_bytes(4, "little").join(frame[1])
            for piece in head, memory, tail:
                self._write(piece)
            return Crc32.of(head).followed_by(crc).extended(tail)
        sink: Any = _Sink(self._write)
        torch.save(tensor, sink)
        if sink.errors:
            raise sink.errors.pop()
        if kind:
            self._learn(kind, _memory_of(tensor), sink)
        return sink.crc  # type: ignore[no-any-return]

    def _learn(self, kind: _Kind, memory: memoryview, sink: "_Sink") -> None:
        crc = Crc32.of(memory)
        head = sink.first[: _start_of_data(sink.first)]
        tail = sink.last[len(head) + len(memory) - sink.crc.length :]
        pieces = tail.split(crc.value.to_bytes(4, "little"))
        if len(pieces) == 3 and Crc32.of(head).followed_by(crc).extended(tail) == sink.crc:
            self._frames[kind] = head, pieces


class _Sink:
    """Keeps a blob's two ends, and an error, in whose place `torch.save` would put its own."""

    def __init__(self, write: Write) -> None:
        self._write, self.crc = write, Crc32()
        self.first = self.last = b""
        self.errors: list[BaseException] = []

    def write(self, data: Buffer) -> int:
        try:
            if not self.errors:
                self._write(data)
                self.crc = self.crc.extended(data)
                self.first += data[: _LONGEST_FRAME - len(self.first)]
                self.last = (self.last + data[-_LONGEST_FRAME:])[-_LONGEST_FRAME:]
        except BaseException as error:
            self.errors.append(error)
        return len(data)

    def flush(self) -> None:
        pass


def _start_of_data(blob: bytes) -> int:
    """Where the entry of the first storage has its bytes, or 0."""
    if (name := blob.find(b"/data/0")) < 0 or (header := blob.rfind(b"PK\3\4", 0, name)) < 0:
        return 0
    return header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(blob, header))


class TensorReader:
    def __init__(self) -> None:
        self._kinds: dict[tuple[bytes, int], _Kind] = {}

    def read(self, blob: memoryview) -> torch.Tensor:
        """It may take over the blob's memory."""
        first = bytes(blob[:_LONGEST_FRAME])
        head = first[: _start_of_data(first)]
        if kind := self._kinds.get((head, len(blob))):
            start, size = len(head), kind.storage_size
            address = ctypes.addressof(ctypes.c_char.from_buffer(blob, start))
            aligned = blob[start - address % kind.dtype.itemsize :][:size]
            if address % kind.dtype.itemsize:
                aligned[:] = blob[start : start + size]
            flat = torch.frombuffer(aligned, dtype=kind.dtype)
            return flat.as_strided(kind.shape, kind.stride, kind.offset)
        tensor: torch.Tensor = torch.load(io.BytesIO(blob), map_location="cpu", weights_only=True)
        if sys.byteorder.encode() in head and (kind := _kind_of(tensor)):
            stored = blob[len(head) : len(head) + kind.storage_size]
            if Crc32.of(stored) == Crc32.of(_memory_of(tensor)):
                self._kinds[head, len(blob)] = kind
        return tensor
