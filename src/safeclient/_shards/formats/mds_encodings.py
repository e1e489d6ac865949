"""The encodings of MDS columns. A decoder raises `ValueError` for bytes that do not fit it."""

import decimal
import functools
import io
import math
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from safeclient._interrupts import unless_interrupt
from safeclient._shards.formats.json_values import json_parser
from safeclient._shards.formats.libraries import library

Decode = Callable[[bytes], Any]

UNSAFE = "pkl"
_DTYPES: dict[int, np.dtype[Any]] = {
    8: np.dtype("uint8"),
    9: np.dtype("int8"),
    16: np.dtype("uint16"),
    17: np.dtype("int16"),
    18: np.dtype("float16"),
    32: np.dtype("uint32"),
    33: np.dtype("int32"),
    34: np.dtype("float32"),
    64: np.dtype("uint64"),
    65: np.dtype("int64"),
    66: np.dtype("float64"),
}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}


def decoder_of(encoding: str) -> Decode | None:
    """None for an encoding that mosaicml-streaming does not have."""
    name, _, settings = encoding.partition(":")
    if name == "ndarray":
        return _array_decoder(settings)
    if encoding in _DTYPES_BY_NAME:
        return functools.partial(_scalar, _DTYPES_BY_NAME[encoding])
    if encoding == "json":
        return json_parser()
    if encoding in _IMAGES:
        _pillow()  # a missing library is no fault of one sample
        return _IMAGES[encoding]
    return _PLAIN.get(encoding)


_read_int = struct.Struct("<q").unpack


def _int(data: bytes) -> int:
    if len(data) != 8:
        raise ValueError(f"an int has 8 bytes, not {len(data)}")
    value: int = _read_int(data)[0]
    return value


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    if len(data) != dtype.itemsize:
        raise ValueError(f"a {dtype} has {dtype.itemsize} bytes, not {len(data)}")
    return np.frombuffer(data, dtype)[0]


def _decimal(data: bytes) -> decimal.Decimal:
    try:
        return decimal.Decimal(data.decode())
    except decimal.InvalidOperation:
        raise ValueError(f"{data[:40]!r} is not a decimal number") from None


def _unpickle(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"the pickle is damaged: {error}") from None


def _array_decoder(settings: str) -> Decode | None:
    """`ndarray`, `ndarray:DTYPE` or `ndarray:DTYPE:2,3`. Each value says what these do not."""
    if not settings:
        return functools.partial(_array, None, None)
    name, has_shape, sides = settings.partition(":")
    try:
        dtype = _DTYPES_BY_NAME[name]
        shape = tuple(map(int, sides.split(","))) if has_shape else None
    except (KeyError, ValueError):
        return None
    if shape and min(shape) < 1:
        return None
    return functools.partial(_array, dtype, shape)


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> Any:
    start = 0
    try:
        if dtype is None:
            dtype = _DTYPES[data[0]]
            start = 1
        if shape is None:
            sides = _shape_struct(data[start])
            shape = sides.unpack_from(data, start + 1)
            start += 1 + sides.size
    except (LookupError, struct.error):
        raise ValueError("the array's header is not valid") from None
    if math.prod(shape) * dtype.itemsize != len(data) - start:
        raise ValueError(f"{len(data) - start:,} bytes are no {dtype} array of shape {shape}")
    # The copy is aligned and writable, as torch wants it.
    return np.ndarray(shape, dtype, data, start).copy()


@functools.cache
def _shape_struct(code: int) -> struct.Struct:
    axes, width = divmod(code, 4)
    return struct.Struct(f"<{axes}{'BHIQ'[width]}")


def _pillow() -> Any:
    return library("PIL.Image", "images in MDS shards")


def _image_file(data: bytes) -> Any:
    try:
        return _pillow().open(io.BytesIO(data))
    except unless_interrupt(Exception) as error:  # Pillow's plugins raise many classes
        raise ValueError(f"the image cannot be opened: {error}") from None


def _raw_image(data: bytes) -> Any:
    width, height, mode_size = _integers(data, 0, 3)
    start = 12 + mode_size
    mode = data[12:start].decode()
    # Pillow would allocate the image before it looked at the data.
    row_size = (width * _bits_per_pixel(mode) + 7) // 8
    if row_size * height != len(data) - start or max(width, height) >= 2**31:
        raise ValueError(f"{len(data) - start:,} bytes are no {mode} image of {width} by {height}")
    if not row_size and height > len(data) * 2**10:
        raise ValueError(f"the image has no width, and {height:,} rows")
    return _pillow().frombytes(mode, (width, height), data[start:])


@functools.cache
def _bits_per_pixel(mode: str) -> int:
    try:
        return len(_pillow().new(mode, (8, 1)).tobytes())
    except (KeyError, ValueError):
        raise ValueError(f"{mode[:20]!r} is not a mode of images") from None


def _list(decode: Decode, start: int, data: bytes) -> list[Any]:
    """From `start` on: the count, the size of each element, and the elements."""
    [count] = _integers(data, start, 1)
    sizes = _integers(data, start + 4, count)
    start += 4 + 4 * count
    if start + sum(sizes) != len(data):
        raise ValueError("the sizes of the list's elements do not add up to its own")
    elements = []
    for size in sizes:
        elements.append(decode(data[start : start + size]))
        start += size
    return elements


def _integers(data: bytes, start: int, count: int) -> tuple[int, ...]:
    if start + 4 * count > len(data):
        raise ValueError("the value is shorter than its own header")
    return struct.unpack_from(f"<{count}I", data, start)


_PLAIN: dict[str, Decode] = {
    "bytes": bytes,
    "str": bytes.decode,
    "int": _int,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
    UNSAFE: _unpickle,
}
_IMAGES: dict[str, Decode] = {
    "pil": _raw_image,
    "jpeg": _image_file,
    "png": _image_file,
    "jpeg_array": functools.partial(_list, _image_file, 0),
    "jpegarray": functools.partial(_list, _image_file, 0),
    "list[pil]": functools.partial(_list, _raw_image, 4),
    "list[jpeg]": functools.partial(_list, _image_file, 4),
    "list[png]": functools.partial(_list, _image_file, 4),
}
