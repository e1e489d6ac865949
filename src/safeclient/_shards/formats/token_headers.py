"""What a file of tokens says about itself: NumPy's header, llm.c's, or Megatron's index."""

import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from safeclient._errors import AccessDeniedError
from safeclient._interrupts import unless_interrupt
from safeclient._shards.formats.base import Damaged, ShardFile
from safeclient._shards.formats.codecs import codec_of
from safeclient._shards.formats.streams import read_exactly
from safeclient._shards.formats.suffixes import is_compressed, path_of

_HEAD_SIZE = 4096
_NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEADER_SIZE = 1024
_LLMC_FIELDS = struct.Struct("<iii")  # the magic number, the version and the number of tokens
_LLMC_FORMS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_FIELDS = struct.Struct("<9xQBQQ")  # the version, dtype, sequences and documents
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class Header(NamedTuple):
    source: str  # for messages
    dtype: np.dtype[Any]
    start: int  # the first byte of the tokens
    end: int


def header_of(file: ShardFile) -> Header | None:
    """None for bare tokens. The name does not tell, since OLMo's `.npy` files are bare."""
    head = read_exactly(file, 0, min(_HEAD_SIZE, file.size))
    if head.startswith(_NPY_MAGIC):
        return _npy(head)
    if int.from_bytes(head[:4], "little") in _LLMC_FORMS:
        return _llmc(head)
    if head.startswith(_MEGATRON_MAGIC):
        raise Damaged("it is Megatron's index, and not tokens: name only the .bin files")
    # Tokens may look like a codec's mark by chance, so here the name has to agree.
    if is_compressed(file.url) and (codec := codec_of(head)):
        raise Damaged(f"it is compressed with {codec}, and files of tokens have to be plain")
    if not path_of(file.url).endswith(".bin"):
        return None
    try:
        index = file.beside(".idx")
    except AccessDeniedError:
        return None  # as S3 answers for a missing key, to a reader who may not list
    return None if index is None else _megatron(index)


def _npy(head: bytes) -> Header:
    stream = io.BytesIO(head)
    npy: Any = np.lib.format  # only some versions of NumPy give it types
    try:
        major, _ = npy.read_magic(stream)
        if major == 1:
            shape, is_fortran, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, is_fortran, dtype = npy.read_array_header_2_0(stream)
    except unless_interrupt(Exception) as error:  # NumPy lets those of Python's parser through
        raise Damaged(f"its .npy header is not valid: {error}") from None
    if is_fortran and sum(side > 1 for side in shape) > 1:
        raise Damaged("its array is in Fortran order, so a row's tokens are not together")
    start = stream.tell()
    return Header("its .npy header", dtype, start, start + math.prod(shape) * dtype.itemsize)


def _llmc(head: bytes) -> Header:
    if len(head) < _LLMC_HEADER_SIZE:
        raise Damaged("it is cut short inside its llm.c header")
    magic, version, tokens = _LLMC_FIELDS.unpack_from(head)
    known_version, name = _LLMC_FORMS[magic]
    if version != known_version:
        raise Damaged(f"its llm.c header has the unknown version {version}")
    dtype = np.dtype(name)
    end = _LLMC_HEADER_SIZE + tokens * dtype.itemsize
    return Header("its llm.c header", dtype, _LLMC_HEADER_SIZE, end)


def _megatron(index: ShardFile) -> Header | None:
    """After the fields come each sequence's length, in 32 bits, and then its offset, in 64."""
    head = read_exactly(index, 0, min(_MEGATRON_FIELDS.size, index.size))
    if not head.startswith(_MEGATRON_MAGIC):
        return None
    if len(head) < _MEGATRON_FIELDS.size:
        raise Damaged("its .idx file is cut short")
    version, code, sequences, _ = _MEGATRON_FIELDS.unpack(head)
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise Damaged(f"its .idx file has an unknown version or dtype: {version} and {code}")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths_end = len(head) + 4 * sequences
    offsets_end = lengths_end + 8 * sequences
    if offsets_end > index.size:
        raise Damaged("its .idx file is cut short")
    end = 0
    if sequences:
        length = int.from_bytes(read_exactly(index, lengths_end - 4, lengths_end), "little")
        offset = int.from_bytes(read_exactly(index, offsets_end - 8, offsets_end), "little")
        end = offset + length * dtype.itemsize
    return Header("its .idx file", dtype, 0, end)
