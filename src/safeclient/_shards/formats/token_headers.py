"""What a file of tokens says about itself, in a header or in an `.idx` file beside it.

Any bytes can pass for bare tokens, so a header that is not known here would be trained on.
"""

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
_LLMC_FIELDS = struct.Struct("<iiii")  # the magic number, version, tokens, and bytes of a token
# By magic number, the version and the bytes of a token. NeMo Automodel's header gives the bytes.
_LLMC_FORMS = {20240520: (1, 2), 20240801: (7, 4), 278895051: (1, None)}
_LLMC_EVALUATION_MAGIC = 20240522
_LITGPT_MAGIC = b"LITPKDS"
_LITGPT_FIELDS = struct.Struct("<7xQBQ")  # the version, the dtype's code and the number of tokens
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_FIELDS = struct.Struct("<9xQBQ")  # the version, the dtype's code and the sequences
# Megatron, fairseq and LitGPT agree on the codes of integers. Only fairseq has the last two.
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2", "<u4", "<u8"], 1))
_ZIP_START, _ZIP_END, _ZIP_END_SIZE = b"PK\3\4", b"PK\5\6", 22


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
    if head.startswith(_LITGPT_MAGIC):
        return _litgpt(head)
    _refuse_other_kinds(file, head)
    if not path_of(file.url).endswith(".bin"):
        return None
    try:
        index = file.beside(".idx")
    except AccessDeniedError:
        return None  # as S3 answers for a missing key, to a reader who may not list
    return None if index is None else _megatron(index)


def _refuse_other_kinds(file: ShardFile, head: bytes) -> None:
    """Tokens may look like a short magic number by chance, so those need a second sign."""
    if head.startswith(_MEGATRON_MAGIC):
        raise Damaged("it is Megatron's index, and not tokens: name only the .bin files")
    if int.from_bytes(head[:4], "little") == _LLMC_EVALUATION_MAGIC:
        raise Damaged("it holds llm.c's multiple-choice examples, and not a stream of tokens")
    stem = path_of(file.url).removesuffix(".bin")  # litData's names end in `.zstd.bin`
    codec = codec_of(head)
    if codec and is_compressed(stem):
        raise Damaged(f"it is compressed with {codec}, and files of tokens have to be plain")
    if _is_zip(file, head):
        raise Damaged(
            "it is a zip archive, as torch.save and numpy.savez write: "
            "write the tokens with numpy.save"
        )
    if _is_litdata_chunk(file, head):
        raise Damaged(
            "it is a chunk of litData, which has more than tokens in it: "
            "write the tokens with numpy.save"
        )


def _is_zip(file: ShardFile, head: bytes) -> bool:
    if not head.startswith(_ZIP_START) or file.size < _ZIP_END_SIZE:
        return False
    return read_exactly(file, file.size - _ZIP_END_SIZE, file.size).startswith(_ZIP_END)


def _is_litdata_chunk(file: ShardFile, head: bytes) -> bool:
    """A chunk starts with its number of items, and the offsets of each item and of their end."""
    items, first_offset = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    table_end = 4 * (items + 2)
    if first_offset != table_end or table_end > file.size:
        return False
    return int.from_bytes(read_exactly(file, table_end - 4, table_end), "little") == file.size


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
    magic, version, tokens, stated_width = _LLMC_FIELDS.unpack_from(head)
    known_version, known_width = _LLMC_FORMS[magic]
    if version != known_version:
        raise Damaged(f"its llm.c header has the unknown version {version}")
    width = known_width or stated_width
    if width not in (2, 4):
        raise Damaged(f"its llm.c header claims tokens of {width} bytes")
    dtype = np.dtype(f"<u{width}")
    end = _LLMC_HEADER_SIZE + tokens * dtype.itemsize
    return Header("its llm.c header", dtype, _LLMC_HEADER_SIZE, end)


def _litgpt(head: bytes) -> Header:
    """The packed files of lit-llama, LitGPT and TinyLlama."""
    start = _LITGPT_FIELDS.size
    if len(head) < start:
        raise Damaged("it is cut short inside its LitGPT header")
    version, code, tokens = _LITGPT_FIELDS.unpack_from(head)
    dtype = _dtype_of(version, code, "its LitGPT header")
    return Header("its LitGPT header", dtype, start, start + tokens * dtype.itemsize)


def _dtype_of(version: int, code: int, source: str) -> np.dtype[Any]:
    if version != 1 or code not in _DTYPES:
        raise Damaged(f"{source} has an unknown version or dtype: {version} and {code}")
    return np.dtype(_DTYPES[code])


def _megatron(index: ShardFile) -> Header | None:
    """After the fields come each sequence's length, in 32 bits, and then its offset, in 64."""
    head = read_exactly(index, 0, min(_MEGATRON_FIELDS.size, index.size))
    if not head.startswith(_MEGATRON_MAGIC):
        return None
    if len(head) < _MEGATRON_FIELDS.size:
        raise Damaged("its .idx file is cut short")
    version, code, sequences = _MEGATRON_FIELDS.unpack(head)
    dtype = _dtype_of(version, code, "its .idx file")
    # Megatron's last field is its number of documents. fairseq has the same magic, but not that.
    is_fairseq = index.size == len(head) + (4 + 8) * sequences
    lengths_start = len(head) if is_fairseq else len(head) + 8
    lengths_end = lengths_start + 4 * sequences
    offsets_end = lengths_end + 8 * sequences
    if offsets_end > index.size:
        raise Damaged("its .idx file is cut short")
    end = 0
    if sequences:
        length = int.from_bytes(read_exactly(index, lengths_end - 4, lengths_end), "little")
        offset = int.from_bytes(read_exactly(index, offsets_end - 8, offsets_end), "little")
        end = offset + length * dtype.itemsize
    return Header("its .idx file", dtype, 0, end)
