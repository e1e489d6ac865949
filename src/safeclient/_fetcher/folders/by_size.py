"""How many of a folder's files to move at once: the smaller they are, the more."""

import bisect
import resource
from collections.abc import Callable, Iterable
from typing import TypeVar

K = TypeVar("K")

# Small files wait for replies, and a large one has 16 parts on their way by itself.
_SIZES, _AT_ONCE = (2**20, 16 * 2**20), (128, 16, 4)
_DESCRIPTORS_FOR_A_JOB = 8  # its own few, and as many left for the program


def groups_by_size(files: Iterable[K], size_of: Callable[[K], int]) -> list[tuple[list[K], int]]:
    """Each group of files, and how many of them to move at once."""
    groups: list[list[K]] = [[] for _ in _AT_ONCE]
    for file in files:
        groups[bisect.bisect_left(_SIZES, size_of(file))].append(file)
    most = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_FOR_A_JOB, 1)
    pairs = zip(groups, _AT_ONCE, strict=True)
    return [(group, min(usual, most)) for group, usual in pairs if group]
