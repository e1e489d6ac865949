"""Running a job for each of a folder's files, with more at once the smaller the files are."""

import bisect
import resource
from collections.abc import Callable, Iterable
from typing import TypeVar

from safeclient._transfer.bulk import Job, run_all

K = TypeVar("K")
T = TypeVar("T")

# Small files wait for replies, and a large one has 16 parts on their way by itself.
_SIZES, _AT_ONCE = (2**20, 16 * 2**20), (128, 16, 4)
_DESCRIPTORS_FOR_A_JOB = 8  # its own few, and as many left for the program


def run_by_size(
    job: Job[K, T],
    files: Iterable[K],
    size_of: Callable[[K], int],
    on_result: Callable[[T], object],
) -> None:
    """The first failure stops the rest, and is raised."""
    groups: list[list[K]] = [[] for _ in _AT_ONCE]
    for file in files:
        groups[bisect.bisect_left(_SIZES, size_of(file))].append(file)
    most = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_FOR_A_JOB, 1)
    for group, usual in zip(groups, _AT_ONCE, strict=True):
        run_all(job, group, min(usual, most), on_result, uses_disk=True)
