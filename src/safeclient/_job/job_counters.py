"""This process's row in the counters that it shares with its parent and its children.

Invariants:
- A process has a row before it forks or spawns, so the child knows whose child it is.
- Counting takes no lock. Python changes threads only at a call or a loop, so no `+=` is lost.
- Counting never fails a read. Without a table, a process counts for itself alone.
"""

import functools
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from safeclient._concurrency import wait
from safeclient._concurrency.fork import ProcessLocal
from safeclient._interrupts import ignoring
from safeclient._job import counter_table, launch
from safeclient._job.counter_table import (
    COUNTS,
    NO_PARENT,
    ORIGINS,
    ROW_WORDS,
    WAIT_SECONDS,
    CounterTable,
    Shared,
)
from safeclient._patches.torch import time_batches

P = ParamSpec("P")
T = TypeVar("T")

_SECONDS_BETWEEN_LABELS = 1.0
_Place = tuple[CounterTable, int]

_parent: list[_Place] = []


class Row:
    def __init__(self) -> None:
        self.words, self.shared = (memoryview(bytearray(8 * ROW_WORDS)).cast("d") for _ in range(2))
        self.place: _Place | None = None
        self.waiters, self.waiting_since = dict.fromkeys(ORIGINS, 0), dict.fromkeys(ORIGINS, 0.0)
        self.next_labels = 0.0
        self.training_thread: threading.Thread | None = None  # the last to ask for a batch
        self._inherited = [0.0] * COUNTS
        self.join_parent()

    def join_parent(self) -> None:
        """With what was counted so far: a spawned process imports the program before it joins."""
        with ignoring(OSError, ValueError):
            table, parent = _parent[0] if _parent else (CounterTable.create(), NO_PARENT)
            number, earlier = table.claim(parent), self.with_descendants()
            self._inherited = counter_table.total(table.read(number))
            self.words, self.shared, self.place = table.row(number), table.shared, (table, number)
            for field, amount in enumerate(earlier):
                self.words[field] += amount
            self.write_labels()

    def with_descendants(self) -> list[float]:
        if self.place:
            with ignoring(OSError):
                now = counter_table.total(self.place[0].read(self.place[1]))
                return [max(a - b, 0) for a, b in zip(now, self._inherited, strict=True)]
        return list(self.words[:COUNTS])

    def write_labels(self) -> None:
        """Again and again, since a process may learn its rank at any time."""
        rank, worker = launch.rank_label(os.environ), None
        # There may be no torch, no group or no worker.
        with ignoring(AttributeError, KeyError, ValueError, RuntimeError):
            rank = group.rank if (group := launch.process_group()) else rank
            worker = sys.modules["torch.utils.data"].get_worker_info().id
        self.words[counter_table.RANK_PLUS_ONE] = 0 if rank is None else rank + 1
        self.words[counter_table.WORKER_PLUS_ONE] = 0 if worker is None else worker + 1


def _become_parent(row: Row) -> None:
    _parent[:] = [row.place] if row.place else _parent


own_row = ProcessLocal(Row, _become_parent)


def add(field: int, amount: int = 1) -> None:
    own_row.get().words[field] += amount


def is_first_time(flag: Shared) -> bool:
    """In this process and its family, so that dozens of workers do not each give a warning."""
    shared, at = own_row.get().shared, int(flag)
    before, shared[at] = shared[at], 1
    return not before


def waiting(function: Callable[P, T], field: int = WAIT_SECONDS) -> Callable[P, T]:
    """Count its time as spent waiting for data, unless it runs in the background.

    Threads that wait at the same time count once, and so do calls inside each other.
    """
    origin = ORIGINS[field]

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        if wait.current.scope:
            return function(*arguments, **named)
        row, began = own_row.get(), time.monotonic()
        words, waiters = row.words, row.waiters
        if began > row.next_labels:
            row.next_labels = began + _SECONDS_BETWEEN_LABELS
            row.write_labels()
            is_main = threading.get_ident() == threading.main_thread().ident
            words[counter_table.READS_IN_A_THREAD] = not is_main
        if not waiters[field]:
            row.waiting_since[field], words[origin] = began, began - words[field]
        waiters[field] += 1
        try:
            return function(*arguments, **named)
        finally:
            waiters[field] -= 1
            if not waiters[field]:
                since = row.waiting_since[field]  # before a call lets another thread begin a wait
                seconds = time.monotonic() - since
                words[field] += seconds
                if not waiters[field]:
                    words[origin] = 0

    return wrapper


def saving(function: Callable[P, T]) -> Callable[P, T]:
    """Count its time as blocked in a save, on the main thread or the one that takes batches.

    Any other thread saves in the background, as `async_save` does, and holds nobody up.
    """
    timed = waiting(function, counter_table.SAVE_WAIT_SECONDS)

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        thread = threading.current_thread()  # not its number, which a later thread may get
        is_training = thread is threading.main_thread() or thread is own_row.get().training_thread
        return (timed if is_training else function)(*arguments, **named)

    return wrapper


class _ForSpawnedChildren:
    """multiprocessing pickles it for each process that it starts without a fork."""

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() and (place := _row_for_a_child().place):
            with ignoring(OSError):
                place[0].check_open()
                return _join, (multiprocessing.reduction.DupFd(place[0].fd), place[1])
        return _ForSpawnedChildren, ()


def _join(passed: Any, parent: int) -> _ForSpawnedChildren:
    has_counted = own_row.peek()
    with ignoring(OSError, ValueError):
        os.set_inheritable(fd := passed.detach(), False)
        _parent[:] = [(CounterTable(fd), parent)]
        if has_counted:
            has_counted.join_parent()
    return _ForSpawnedChildren()


def _timed_as_loader_wait(function: Callable[P, T]) -> Callable[P, T]:
    timed = waiting(function, counter_table.LOADER_WAIT_SECONDS)

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        own_row.get().training_thread = threading.current_thread()
        return timed(*arguments, **named)

    return wrapper


def _row_for_a_child() -> Row:
    # Only the loader's time tells whether training waits: workers also wait when they are early.
    reads_data = "safeclient._http.metrics" in sys.modules  # and has not merely imported us
    if reads_data and hasattr(sys.modules.get("torch.utils.data"), "DataLoader"):
        time_batches(_timed_as_loader_wait)
    row = own_row.get()
    row.write_labels()
    return row


def pass_on_to_children() -> None:
    """Workers may be the first to read, so this cannot wait until something is counted."""
    os.register_at_fork(before=_row_for_a_child)
    multiprocessing.current_process()._config["safeclient counters"] = _ForSpawnedChildren()  # type: ignore[attr-defined]  # noqa: SLF001
