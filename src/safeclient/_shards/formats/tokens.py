"""Flat files of tokens. A record is a sample's tokens in the file's own dtype."""

import itertools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.base import (
    Block,
    Damaged,
    Format,
    Integers,
    Layout,
    Records,
    ShardFile,
    even_blocks,
)
from safeclient._shards.formats.streams import read_exactly
from safeclient._shards.formats.token_headers import header_of


class Tokens(Format):
    """The `format` of a `ShardDataset` over flat files of token ids.

    A sample is a NumPy array of `length` tokens, as int64. No sample spans two files, so the
    tokens at a file's end that do not fill one are left out. Bounds of documents are ignored.

    A file may be bare tokens (nanoGPT's `.bin`, OLMo's `.npy`), a real `.npy` file, the `.bin` of
    llm.c, NeMo Automodel or LitGPT, or that of Megatron or fairseq with its `.idx` beside it. Its
    contents tell which.

    Args:
        dtype: The integer type of the stored tokens, such as `"uint16"`. A header or an `.idx`
            file that says otherwise is an error.
        length: The number of tokens in a sample.
        stride: The tokens from one sample's start to the next one's. By default it is `length`.
            `Tokens("uint16", 1025, stride=1024)` gives 1,024 inputs, `sample[:-1]`, and their
            targets, `sample[1:]`.
    """

    __module__ = "safeclient.torch"
    name = "tokens"
    scan_version = 2

    def __init__(self, dtype: DTypeLike, length: int, stride: int | None = None) -> None:
        self.dtype = _check_dtype(dtype)
        self.length = _check_count("length", length)
        self.stride = self.length if stride is None else _check_count("stride", stride)
        self.layout_key = f"tokens 1 {self.dtype.str} {self.length} {self.stride}"
        self.records_key = self.layout_key

    def __repr__(self) -> str:
        return f"Tokens({str(self.dtype)!r}, {self.length}, stride={self.stride})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dtype.str, self.length, self.stride)

    def scan(self, file: ShardFile, block_size: int) -> Layout:
        start, width = self._first_byte(file), self.dtype.itemsize
        tokens, left_over = divmod(file.size - start, width)
        if left_over:
            raise Damaged(
                f"its {file.size:,} bytes are no whole number of {self.dtype} tokens, "
                "so it is cut short or has another dtype"
            )
        samples = max((tokens - self.length) // self.stride + 1, 0)
        # Neither what a block downloads nor what it stores should be much over the size.
        counts = even_blocks(samples, samples * max(self.length, self.stride) * width, block_size)
        firsts = list(itertools.accumulate(counts, initial=0))[:-1]
        starts = [start + first * self.stride * width for first in firsts]
        return Layout(counts, starts, samples * self.length * width)

    def load(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        size, step = self.length * self.dtype.itemsize, self.stride * self.dtype.itemsize
        data = read_exactly(file, block.start, block.start + (block.samples - 1) * step + size)
        windows: Any = np.ndarray((block.samples, size), np.uint8, data, strides=(step, 1))
        records.write(np.ascontiguousarray(windows).reshape(-1).data)
        records.end_at(np.arange(1, block.samples + 1, dtype=np.int64) * size)

    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        dtype, size = self.dtype, self.length * self.dtype.itemsize

        def decode(record: bytes) -> Integers:
            if len(record) != size:
                raise ValueError(f"the sample has {len(record):,} bytes, and not {size:,}")
            return np.frombuffer(record, dtype).astype(np.int64)

        return decode

    def _first_byte(self, file: ShardFile) -> int:
        header = header_of(file)
        if header is None:
            return 0
        if header.dtype != self.dtype:
            raise InvalidArgumentError(
                f"the dtype given for {file.url} is {self.dtype}, "
                f"but {header.source} says {header.dtype}"
            )
        if header.end != file.size:
            raise Damaged(f"it has {file.size:,} bytes, but {header.source} says {header.end:,}")
        return header.start


def _check_dtype(dtype: Any) -> np.dtype[Any]:
    is_torch = type(dtype).__module__ == "torch"
    try:
        checked = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
    except (TypeError, ValueError, SyntaxError):
        checked = None
    if checked is None or checked.kind not in "iu":
        raise InvalidArgumentError(f"dtype must be an integer type such as 'uint16', not {dtype!r}")
    return checked


def _check_count(name: str, value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    raise InvalidArgumentError(f"{name} must be a positive number of tokens, not {value!r}")
