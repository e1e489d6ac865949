"""A tensor that is too large to hold twice, fetched in slabs that are copied as they come."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from safeclient._http.checksums import Crc32
from safeclient._look_ahead.window import Window, fetch_in_order
from safeclient.torch._checkpoint import compat
from safeclient.torch._checkpoint.tensors import LONGEST_FRAME, Kind, copy_into, head_of, kind_in

_SLAB_SIZE = 8 * 2**20
_AT_ONCE = 16

Fetch = Callable[[range], memoryview]
"""Gives a span of the blob."""


class Part(NamedTuple):
    offsets: Sequence[int]  # within the saved tensor
    tensor: torch.Tensor


class _Slab(NamedTuple):
    span: range  # of the blob
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class SlabbedTensor:
    def __init__(self, fetch: Fetch, size: int) -> None:
        """It fetches the head of the blob, which has `size` bytes."""
        self._fetch, self._size = fetch, size
        self._head = head_of(fetch(range(min(size, LONGEST_FRAME))))
        self._kind = kind_in(self._head, size)

    def holds(self, offsets: Sequence[int], lengths: Sequence[int]) -> bool:
        """Whether it can be cut into slabs, and has such a part."""
        kind = self._kind
        if not (kind and _is_contiguous(kind) and len(offsets) == len(kind.shape)):
            return False
        sides = zip(offsets, lengths, kind.shape, strict=True)
        return all(offset + length <= size for offset, length, size in sides)

    def fill(self, target: Part, in_turn: bool = False) -> int:
        """Returns the CRC of the blob, which is known only once the target has its bytes.

        With `in_turn`, this thread fetches the slabs, in their order.
        """
        assert self._kind
        slabs = list(_slabs(self._kind, len(self._head)))
        spans = [*(slab.span for slab in slabs), range(slabs[-1].span.stop, self._size)]
        crc = Crc32.of(self._head)
        tasks = fetch_in_order(Window(self._fetch_with_crc, _AT_ONCE), spans, _AT_ONCE)
        fetched = map(self._fetch_with_crc, spans) if in_turn else (t.result() for t in tasks)
        with contextlib.closing(tasks):
            for (data, its_crc), slab in zip(fetched, [*slabs, None], strict=True):
                crc = crc.followed_by(its_crc)
                if slab:
                    saved = torch.frombuffer(data, dtype=self._kind.dtype).view(slab.shape)
                    _copy_overlap(Part(slab.offsets, saved), target)
        return crc.value

    def _fetch_with_crc(self, span: range) -> tuple[memoryview, Crc32]:
        data = self._fetch(span)
        return data, Crc32.of(data)


def _is_contiguous(kind: Kind) -> bool:
    """And its storage holds nothing else."""
    shape = kind.shape
    if not shape or kind.offset or math.prod(shape) * kind.dtype.itemsize != kind.storage_size:
        return False
    return len(kind.stride) == len(shape) and all(
        size == 1 or kind.stride[at] == math.prod(shape[at + 1 :]) for at, size in enumerate(shape)
    )


def takes_slabs(tensor: torch.Tensor) -> bool:
    """A subclass may be unable to take its values in parts."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and not tensor.is_quantized


def _slabs(kind: Kind, start: int) -> Iterator[_Slab]:
    """In the order of their bytes. They are cut along the first dimension whose rows fit in one."""
    shape = kind.shape
    row_sizes = [math.prod(shape[at + 1 :]) * kind.dtype.itemsize for at in range(len(shape))]
    cut = next(at for at, size in enumerate(row_sizes) if size <= _SLAB_SIZE)
    step, row = _SLAB_SIZE // row_sizes[cut], shape[cut + 1 :]
    for outer in itertools.product(*map(range, shape[:cut])):
        for first in range(0, shape[cut], step):
            rows = min(step, shape[cut] - first)
            span = range(start, start + rows * row_sizes[cut])
            yield _Slab(span, (*outer, first, *[0] * len(row)), (*[1] * cut, rows, *row))
            start = span.stop


def _copy_overlap(source: Part, target: Part) -> None:
    starts = list(map(max, source.offsets, target.offsets))
    stops = map(min, _stops(source), _stops(target))
    lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]
    if min(lengths) > 0:
        copy_into(_part(target, starts, lengths), _part(source, starts, lengths))


def _stops(whole: Part) -> list[int]:
    return [at + size for at, size in zip(whole.offsets, whole.tensor.shape, strict=True)]


def _part(whole: Part, starts: list[int], lengths: list[int]) -> torch.Tensor:
    within = [start - at for start, at in zip(starts, whole.offsets, strict=True)]
    return compat.narrowed(whole.tensor, within, lengths)
