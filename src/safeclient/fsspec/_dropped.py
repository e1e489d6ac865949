"""When a file that the program never closed is finished: once nothing can write to it any more.

Invariants:
- The collector finalises a cycle's objects in any order, so a wrapper may still flush into a file
  after that file's `__del__`. Such a file is finished when the collection ends. The callback for
  that is there only meanwhile, since Python ignores a Ctrl-C that lands in one.
- At exit, files are finished after the program's own exit handlers, and before the unfinished
  uploads are aborted. Python finalises their wrappers only later, so we close those first.
- A forked multiprocessing worker runs no exit handlers of ours, so its files are finished once its
  threads have ended.
- A failure here has no caller to reach, and is logged.
"""

import gc
import io
import logging
import multiprocessing
import multiprocessing.util
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from safeclient._concurrency import at_exit
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import CancelScope

_log = logging.getLogger("safeclient")

_open_files: ProcessLocal["weakref.WeakValueDictionary[int, Any]"]
_open_files = ProcessLocal(weakref.WeakValueDictionary)
_collected: ProcessLocal[list[Any]] = ProcessLocal(list)


class _WorkerExit:
    def __init__(self) -> None:
        self.has_failed = False
        multiprocessing.util.Finalize(None, self._begin, exitpriority=0)

    def _begin(self) -> None:
        error = sys.exc_info()[1]
        self.has_failed = bool(error.code if isinstance(error, SystemExit) else error is not None)
        if self is not _worker_exit.peek():  # threads that race may each make one
            return
        if multiprocessing.get_start_method() == "spawn":  # it runs the exit handlers
            return
        if threading.main_thread().is_alive():  # older Pythons wait for threads only after this
            threading.Thread(target=_finish_after_threads, daemon=False).start()
        else:
            _finish_at_exit()


_worker_exit = ProcessLocal(_WorkerExit)


def watch(file: Any) -> None:
    """`file` has `name`, `closed`, `may_be_incomplete`, `discard` and `finish_dropped`."""
    _open_files.get()[id(file)] = file
    at_exit.first.get().add(_finish_at_exit)
    if multiprocessing.parent_process():
        _worker_exit.get()


def on_drop(file: Any) -> None:
    if sys.is_finalizing():
        return
    if id(file) in _open_files.get():  # the collector clears weak references before it finalises
        return _finish(file, file.finish_dropped)
    _collected.get().append(file)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)


def _after_collection(phase: str, info: object) -> None:
    gc.callbacks.remove(_after_collection)
    files = _collected.get()
    while files:
        file = files.pop()
        _finish(file, file.finish_dropped)


def _finish(file: Any, store: Callable[[], None]) -> None:
    if file.closed:
        return
    worker_has_failed = multiprocessing.parent_process() and _worker_exit.get().has_failed
    if worker_has_failed or file.may_be_incomplete():
        _log.warning("%r is not stored: it was left open, and there was an exception", file.name)
        file.discard("it was left open, and there was an exception")
        return
    task = Task(store, CancelScope(None))  # the thread may be in a job that is cancelled
    task.run()
    if task.error:
        _log.error("%r was left open, and could not be stored: %s", file.name, str(task.error))
        file.discard("storing it has failed")


def _finish_after_threads() -> None:
    """It waits for no thread that Python would not wait for."""
    this = threading.current_thread()
    while others := [
        each
        for each in threading.enumerate()
        if not each.daemon and each.is_alive() and each != this
    ]:
        others[0].join()
    _finish_at_exit()


def _finish_at_exit() -> None:
    for file in reversed(list(_open_files.get().values())):

        def store(file: Any = file) -> None:
            for wrapper in _wrappers_of(file):
                _close_from_outside(wrapper)
            file.finish_dropped()

        _finish(file, store)


def _wrappers_of(file: object) -> list[Any]:
    """The objects that hold it and close themselves when dropped, such as a `GzipFile`."""
    holders = gc.get_referrers(file)
    if attributes := [each for each in holders if type(each) is dict]:
        holders += gc.get_referrers(*attributes)
    return [each for each in holders if hasattr(type(each), "__del__") and hasattr(each, "close")]


def _close_from_outside(wrapper: Any) -> None:
    for outer in gc.get_referrers(wrapper):
        if isinstance(outer, io.TextIOWrapper | io.BufferedWriter):
            _close_from_outside(outer)
    wrapper.close()
