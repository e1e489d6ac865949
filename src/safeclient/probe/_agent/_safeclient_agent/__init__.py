"""The agent that `--explain` runs in each Python process of a job.

The job's Python may not have safeclient, so this package uses the standard library alone, and
looks at numpy, torch and botocore only if the job has imported them.

One thread a process takes a heap snapshot now and then and leaves it in a folder for the probe.
Its one lock is held during a snapshot, so that the interpreter does not shut down in the middle of
one. A forked child gets a new thread and a new lock.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import resource
import signal
import sys
import threading
import time
import tracemalloc

from .profiler import HeapProfiler, too_many_traces

_FRAMES = 20  # enough to get from inside botocore back to the caller
_MIN_INTERVAL = 1.0
_SLEEP_PER_CPU_SECOND = 4
_IMPORT_TIMEOUT = 120  # seconds
_EXIT_TIMEOUT = 10.0


def start(folder: str) -> None:
    _Agent(folder, forked=False)
    os.register_at_fork(after_in_child=lambda: _Agent(folder, forked=True))


class _Agent:
    def __init__(self, folder: str, forked: bool) -> None:
        self._path = os.path.join(folder, str(os.getpid()))
        self._pid = os.getpid()
        self._forked = forked
        self._snapshot_lock = threading.Lock()
        self._exiting = False
        self._own_faults = 0
        atexit.register(self._stop)
        # The thread inherits the mask, and so never takes a signal that was meant for the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._run, name="safeclient-explain", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _stop(self) -> None:
        if os.getpid() == self._pid:
            self._exiting = True
            self._snapshot_lock.acquire(timeout=_EXIT_TIMEOUT)

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # the probe has gone, and its folder with it
            at_fork = _private_minus_anonymous()
            if self._forked:
                tracemalloc.clear_traces()
            else:
                _wait_for_imports()
            if not tracemalloc.is_tracing() and not self._exiting:
                tracemalloc.start(_FRAMES)
            profiler, started, cost = HeapProfiler(), time.monotonic(), 0.0
            while True:
                age = time.monotonic() - started
                _sleep(max(age / 20, cost * _SLEEP_PER_CPU_SECOND), cost)
                with self._snapshot_lock:
                    if self._exiting:
                        return
                    cpu_start = time.thread_time()
                    self._report(profiler, at_fork)
                    cost = time.thread_time() - cpu_start

    def _report(self, profiler: HeapProfiler, at_fork: int) -> None:
        copied = _private_minus_anonymous() - at_fork - self._own_faults * resource.getpagesize()
        faults = _faults()
        try:
            insight = profiler.snapshot()
        except Exception as error:  # the job's objects are changing under us
            insight = {"error": type(error).__name__}
        # The first snapshot touches every container, and so copies inherited pages itself.
        self._own_faults = self._own_faults or _faults() - faults
        insight.update(pid=self._pid, parent=os.getppid(), copied=copied if self._forked else 0)
        with open(self._path, "w") as file:
            json.dump(insight, file)
        os.replace(self._path, self._path + ".json")


def _sleep(at_most: float, at_least: float) -> None:
    """Cut short by too many traces, or each snapshot would cost more and come later."""
    started = time.monotonic()
    time.sleep(max(at_least, _MIN_INTERVAL))
    while (left := started + at_most - time.monotonic()) > 0 and not too_many_traces():
        time.sleep(min(left, _MIN_INTERVAL))


def _wait_for_imports() -> None:
    """Importing torch is many times slower under tracemalloc, and explains no leak."""
    quiet = 0
    for _ in range(_IMPORT_TIMEOUT * 10):
        count = len(sys.modules)
        time.sleep(0.1)
        quiet = quiet + 1 if count == len(sys.modules) and not _is_importing() else 0
        if quiet == 5:
            return


def _is_importing() -> bool:
    # Each import under way has a lock. Walking other threads' stacks can crash Python 3.11.
    return bool(getattr(sys.modules["_frozen_importlib"], "_module_locks", None))


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def _private_minus_anonymous() -> int:
    """Rises by a page for each inherited page that is copied, and not for new ones."""
    with open("/proc/self/smaps_rollup") as file:
        sizes = {words[0]: words[1] for words in map(str.split, file)}
    return (int(sizes["Private_Dirty:"]) - int(sizes["Anonymous:"])) * 1024
