"""Tensors as `torch.save` writes them, without its cost for each of a model's like tensors.

Such a blob is a zip file: a head that gives the type and shape, the tensor's memory as it is, and
a tail that has that memory's CRC twice. torch writes or reads the first tensor of each kind, and
its head and tail serve for the rest. A large one is read from its head at once, since torch would
copy it. Whatever does not look like this is left to torch.
"""

import ctypes
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from safeclient._http.checksums import Crc32
from safeclient._interrupts import ignoring

Buffer = bytes | memoryview
Write = Callable[[Buffer], object]

LONGEST_FRAME = 16 * 1024
_LARGEST_TO_COPY = 4 * 2**20
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: the lengths of what lies before its data


class Kind(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_size: int


def _kind_of(tensor: Any) -> Kind | None:
    """None if its pickle may hold more than that."""
    if type(tensor) is not torch.Tensor or vars(tensor) or tensor.layout != torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    size, offset = tensor.untyped_storage().nbytes(), int(tensor.storage_offset())
    return Kind(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, size) if size else None


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """It keeps the storage alive. `numpy()` would forbid resizing it ever after."""
    storage = tensor.untyped_storage()
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.storage = storage
    return memoryview(memory).cast("B")


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_` would wake torch's threads, which then spin on the cores that the downloads need."""
    if (
        _is_dense(target)
        and _is_dense(source)
        and (target.dtype, target.shape) == (source.dtype, source.shape)
    ):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(source)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are one run of the host's memory, and that memory is there."""
    kind = _kind_of(tensor)
    if not (kind and tensor.is_cpu and tensor.is_contiguous()) or tensor.is_inference():
        return False
    return kind.offset * kind.dtype.itemsize + tensor.nbytes <= kind.storage_size


class TensorWriter:
    def __init__(self, write: Write, lend: Callable[[Buffer], Crc32] | None = None) -> None:
        """`lend` writes bytes that stay as they are, with no copy, and gives their CRC."""
        self._write, self._lend = write, lend
        self._frames: dict[Kind | None, tuple[bytes, list[bytes]]] = {}

    def write(self, tensor: torch.Tensor, stays: bool = False) -> Crc32:
        """Returns the CRC of the blob. A tensor that `stays` until the save has ended is lent."""
        kind = _kind_of(tensor)
        if frame := self._frames.get(kind):
            put = self._lend if stays and self._lend else self._copy
            of_head, crc = put(frame[0]), put(_memory_of(tensor))
            of_tail = put(crc.value.to_bytes(4, "little").join(frame[1]))
            return of_head.followed_by(crc).followed_by(of_tail)
        sink: Any = _Sink(self._write)
        torch.save(tensor, sink)
        if sink.errors:
            raise sink.errors.pop()
        if kind:
            self._learn(kind, _memory_of(tensor), sink)
        return sink.crc  # type: ignore[no-any-return]

    def _copy(self, data: Buffer) -> Crc32:
        self._write(data)
        return Crc32.of(data)

    def _learn(self, kind: Kind, memory: memoryview, sink: "_Sink") -> None:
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
                self.first += data[: LONGEST_FRAME - len(self.first)]
                self.last = (self.last + data[-LONGEST_FRAME:])[-LONGEST_FRAME:]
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
        self._kinds: dict[tuple[bytes, int], Kind] = {}

    def read(self, blob: memoryview) -> torch.Tensor:
        """It may take over the blob's memory."""
        head = head_of(blob)
        kind = self._kinds.get((head, len(blob)))
        if not kind and len(blob) > _LARGEST_TO_COPY:
            kind = kind_in(head, len(blob))
        if kind:
            start, size = len(head), kind.storage_size
            address = ctypes.addressof(ctypes.c_char.from_buffer(blob, start))
            aligned = blob[start - address % kind.dtype.itemsize :][:size]
            if address % kind.dtype.itemsize:
                aligned[:] = blob[start : start + size]
            flat = torch.frombuffer(aligned, dtype=kind.dtype)
            return flat.as_strided(kind.shape, kind.stride, kind.offset)
        file: Any = _BlobFile(blob) if len(blob) > _LARGEST_TO_COPY else io.BytesIO(blob)
        tensor: torch.Tensor = torch.load(file, map_location="cpu", weights_only=True)
        if sys.byteorder.encode() in head and (kind := _kind_of(tensor)):
            stored = blob[len(head) : len(head) + kind.storage_size]
            if Crc32.of(stored) == Crc32.of(_memory_of(tensor)):
                self._kinds[head, len(blob)] = kind
        return tensor


def head_of(blob: memoryview) -> bytes:
    first = bytes(blob[:LONGEST_FRAME])
    return first[: _start_of_data(first)]


def kind_in(head: bytes, size: int) -> Kind | None:
    """None unless a blob of that size is one plain tensor, whose memory follows `head` as it is."""
    if sys.byteorder.encode() not in head:
        return None
    with ignoring(Exception):  # torch says what is wrong with a blob
        pickle_start = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(head))
        kind = _KindUnpickler(io.BytesIO(head[pickle_start:])).load()
        numbers = *kind.shape, *kind.stride, kind.offset, kind.storage_size
        is_sound = isinstance(kind, Kind) and all(type(each) is int for each in numbers)
        if (
            is_sound
            and kind.storage_size
            and 0 < size - len(head) - kind.storage_size < LONGEST_FRAME
        ):
            return cast(Kind, kind)
    return None


class _KindUnpickler(pickle.Unpickler):
    """Gives a `Kind` for a plain tensor's pickle, and raises for any other. It imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch":
            return torch.serialization.StorageType(name).dtype  # type: ignore[no-untyped-call]
        return _STAND_INS[f"{module}.{name}"]

    def persistent_load(self, saved_id: Any) -> tuple[torch.dtype, int]:
        _, dtype, _, _, count = saved_id
        return dtype, count * dtype.itemsize


def _rebuilt_v2(storage: Any, offset: int, shape: Any, stride: Any, grad: bool, hooks: Any) -> Kind:
    dtype, size = storage
    return Kind(dtype, tuple(shape), tuple(stride), offset, size)


def _rebuilt_v3(*arguments: Any) -> Kind:
    """The newer types, such as float8, have a storage of bytes."""
    *as_in_v2, dtype = arguments
    return _rebuilt_v2(*as_in_v2)._replace(dtype=dtype)


_STAND_INS = {
    "collections.OrderedDict": dict,
    "torch.storage.UntypedStorage": torch.uint8,
    "torch._utils._rebuild_tensor_v2": _rebuilt_v2,
    "torch._utils._rebuild_tensor_v3": _rebuilt_v3,
}


class _BlobFile(io.RawIOBase):
    """`BytesIO` would copy the blob."""

    def __init__(self, blob: memoryview) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._blob)}
        self._position = bases[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        with memoryview(buffer).cast("B") as target:
            piece = self._blob[self._position : self._position + len(target)]
            target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
