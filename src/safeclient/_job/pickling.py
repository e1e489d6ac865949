"""Tells a pickle for this job's own processes from one that may be stored.

A pickle is the job's if it is made while multiprocessing starts a process, or by the pickler of a
queue, pipe or pool. Any other may end up in a checkpoint or on another machine.
"""

import functools
import multiprocessing.context
import multiprocessing.reduction
import operator
from typing import Any, Generic, TypeVar

from safeclient._patches.after_import import after_import

T = TypeVar("T")

# Each has multiprocessing's `register`, for the pickler of its own pools.
_OTHER_POOLS = (
    "multiprocess.reduction",
    "loky.backend.reduction",
    "joblib.externals.loky.backend.reduction",
)


class JobOnly(Generic[T]):
    """Put one in a pickle's state. It loads as `value` in the job, and else as `otherwise`.

    A copy is in the job too. `copy.copy` and `copy.deepcopy` hand `__setstate__` this object
    itself, so read the state's field through `unwrapped`.
    """

    def __init__(self, value: T, otherwise: T) -> None:
        self.value, self.otherwise = value, otherwise

    def __reduce__(self) -> tuple[Any, ...]:
        is_starting_a_process = multiprocessing.context.get_spawning_popen() is not None
        return _loading_as(self.value if is_starting_a_process else self.otherwise)

    def __deepcopy__(self, memo: object) -> "JobOnly[T]":
        return self


def unwrapped(field: JobOnly[T] | T) -> T:
    return field.value if isinstance(field, JobOnly) else field


@functools.cache  # once
def include_other_pools() -> None:
    """Count the pools of `multiprocess`, which `datasets` uses, and of joblib as the job's too.

    This waits for their imports with a hook, so call it only where `otherwise` would not work.
    """
    for name in _OTHER_POOLS:
        after_import(name, _register)


def _loading_as(value: object) -> tuple[Any, ...]:
    return operator.getitem, ((value,), 0)  # so that a stored pickle names nothing of ours


def _register(reduction: Any) -> None:
    reduction.register(JobOnly, lambda field: _loading_as(field.value))


_register(multiprocessing.reduction)
