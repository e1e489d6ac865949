"""The process's worker threads: made on demand, bounded, gone when idle and forgotten at a fork.

Invariants:
- `_spare` is the number of waiting threads less the number of queued jobs, under `_lock`.
- The threads are daemons, so a download that nobody waits for never delays an exit.
- A job that waits for another must be ready to run it itself: see `result_or_run`.
"""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from safeclient._os.fork import ProcessLocal

T = TypeVar("T")

MOST_THREADS = 256
_IDLE_SECONDS = 20.0

_Job = tuple["concurrent.futures.Future[Any]", Callable[[], Any]]


class _Threads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._count = self._spare = 0

    def submit(self, job: _Job) -> bool:
        """False if it needed a thread, and none could be started."""
        with self._lock:
            grow = self._spare <= 0 and self._count < MOST_THREADS
            self._count += grow
            self._spare += grow - 1
        self._jobs.put(job)
        if grow:
            try:
                threading.Thread(target=self._work, name="safeclient", daemon=True).start()
            except RuntimeError:  # shutting down, or at the system's limit
                with self._lock:
                    self._count -= 1
                    self._spare -= 1
                return False
        return True

    def is_short(self) -> bool:
        return self._spare < 0

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._count -= 1
                        return

    def _run(self, future: "concurrent.futures.Future[Any]", function: Callable[[], Any]) -> None:
        finish: Callable[[Any], None] | None = None
        if future.set_running_or_notify_cancel():
            try:
                finish, outcome = future.set_result, function()
            except BaseException as error:
                finish, outcome = future.set_exception, error
        with self._lock:
            self._spare += 1  # before the waiter wakes, so that its next job needs no new thread
        if finish:
            finish(outcome)


_threads = ProcessLocal(_Threads)


def submit(function: Callable[[], T]) -> "concurrent.futures.Future[T]":
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    _threads.get().submit((future, function))
    return future


def start(function: Callable[[], T]) -> "concurrent.futures.Future[T] | None":
    """For a job that nobody will wait for. None, with the job dropped, if no thread can start."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    return future if _threads.get().submit((future, function)) or not future.cancel() else None


def start_or_run(function: Callable[[], T]) -> "concurrent.futures.Future[T]":
    """If no thread can start, the job is done by the time that this returns."""
    if future := start(function):
        return future
    future = concurrent.futures.Future()
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    return future


def result_or_run(future: "concurrent.futures.Future[T]", function: Callable[[], T]) -> T:
    """The job's result. If there is no thread to start it, run it here."""
    return function() if _threads.get().is_short() and future.cancel() else future.result()
