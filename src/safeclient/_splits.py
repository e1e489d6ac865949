"""Where a bad sample's substitute may come from, if no batch tells."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from safeclient._errors import InvalidArgumentError

_DRAWS = 4096


def checked_splits(splits: Sequence[Iterable[int]], count: int) -> list[Any]:
    """Each as a range or a sorted array, which workers do not copy by reading it."""
    checked = [_checked(split, count) for split in splits]
    if len(checked) > 1:
        is_taken = np.zeros(count, bool)
        for split in checked:
            indices = np.asarray(split, np.int64)
            if len(shared := indices[is_taken[indices]]):
                raise InvalidArgumentError(f"replace_within: index {shared[0]} is in two splits")
            is_taken[indices] = True
    return checked


def _checked(split: Any, count: int) -> Any:
    if isinstance(split, range) and split.step > 0:
        indices: Any = split
    else:
        # A Subset is refused before NumPy could read all of its samples.
        is_indices = isinstance(split, Iterable) and not isinstance(split, str)
        if is_indices:
            indices = np.unique(split if hasattr(split, "__array__") else list(split))
        if not is_indices or (len(indices) and indices.dtype.kind not in "iu"):
            raise InvalidArgumentError(
                "replace_within takes the indices of each split, as in "
                "replace_within(train.indices, validation.indices)"
            )
    if len(indices) and not 0 <= indices[0] <= indices[-1] < count:
        raise InvalidArgumentError(f"replace_within takes indices from 0 to {count - 1}")
    return indices


def others_in_split(splits: Sequence[Any], index: int) -> Iterator[int] | None:
    """Random ones, the same in every rank and run. None if the index is in no split."""
    for split in splits:
        if _holds(split, index):
            chance = random.Random(index)
            drawn = (int(split[chance.randrange(len(split))]) for _ in range(_DRAWS))
            return (other for other in drawn if other != index)
    return None


def _holds(split: Any, index: int) -> bool:
    if isinstance(split, range):
        return index in split
    place = np.searchsorted(split, index)
    return bool(place < len(split) and split[place] == index)
