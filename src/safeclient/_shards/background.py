"""The threads that fetch a `Loader`'s coming blocks.

Invariants:
- A job's error is dropped. The read that needs the block meets it again.
- No job runs while the interpreter shuts down, where a thread that is inside pyarrow would abort
  the process.
"""

import weakref
from collections.abc import Callable, Iterable

from safeclient._concurrency import at_exit
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import CancelScope, check_cancelled, current, polls
from safeclient._look_ahead.window import Window

Job = Callable[[], None]
_SECONDS_TO_STOP = 30

_running: ProcessLocal[set[CancelScope | None]] = ProcessLocal(set)
_windows: "ProcessLocal[weakref.WeakSet[Window[Job, None]]]" = ProcessLocal(weakref.WeakSet)


class Background:
    """Runs jobs on threads of the process that made it. Dropping it cancels them."""

    def __init__(self, at_once: int) -> None:
        self._window: Window[Job, None] = Window(_run, at_once)
        weakref.finalize(self, self._window.close).atexit = False
        _windows.get().add(self._window)
        at_exit.pending.get().add(_stop_all)

    def start(self, jobs: Iterable[Job]) -> None:
        for _ in self._window.take_finished():
            pass
        self._window.extend(jobs)


def _run(job: Job) -> None:
    running = _running.get()
    try:
        running.add(current.scope)
        check_cancelled()  # only now, so that `_stop_all` sees every job that goes on
        job()
    finally:
        running.discard(current.scope)


def _stop_all() -> None:
    for window in list(_windows.get()):
        window.close()
    for _ in polls(_SECONDS_TO_STOP, cancellable=False):
        if not _running.get():
            return
