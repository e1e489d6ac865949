"""The process's worker threads: made on demand, bounded, gone when idle and forgotten at a fork.

Invariants:
- Nothing here holds a lock, so a signal handler may raise or start work at any instruction. At
  worst a task is left without a thread, and then whoever waits for it runs it.
- A task runs once, in the thread that takes its job.
- The threads are daemons, so a download that nobody waits for never delays an exit.
- A task hands over its outcome and keeps none, so an error makes no reference cycle.
"""

import _thread
import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from safeclient._concurrency import wait
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import CancelScope
from safeclient._errors import release_frames
from safeclient._interrupts import is_interrupt

T = TypeVar("T")

MOST_THREADS = 256
_IDLE_SECONDS = 20.0
_NOTHING_TO_CANCEL = CancelScope(None)

_Mailbox = queue.SimpleQueue[Callable[[], object]]


class _Pool:
    def __init__(self) -> None:
        self._threads: set[_Mailbox] = set()
        self._idle: list[_Mailbox] = []  # the newest is used first, so that surplus ones end

    def start(self, job: Callable[[], object], urgent: bool) -> bool:
        with contextlib.suppress(IndexError):
            self._idle.pop().put(job)
            return True
        if len(self._threads) >= MOST_THREADS and not urgent:
            return False
        mailbox = _Mailbox()
        mailbox.put(job)
        try:
            self._threads.add(mailbox)
            # `Thread.start` takes locks, so it is called where no signal handler runs.
            _thread.start_new_thread(self._start_thread, (mailbox,))
        except BaseException as error:
            self._threads.discard(mailbox)
            if is_interrupt(error):
                raise
            return False  # shutting down, or at the system's limit
        return True

    def _start_thread(self, mailbox: _Mailbox) -> None:
        try:
            threading.Thread(None, self._work, "safeclient", (mailbox,), daemon=True).start()
        except RuntimeError:
            self._work(mailbox)

    def _work(self, mailbox: _Mailbox) -> None:
        try:
            while True:
                try:
                    last_step = mailbox.get(timeout=_IDLE_SECONDS)()
                    self._idle.append(mailbox)
                    if callable(last_step):
                        last_step = last_step()
                except queue.Empty:
                    with contextlib.suppress(ValueError):  # a job is on its way
                        self._idle.remove(mailbox)
                        return
                    with contextlib.suppress(queue.Empty):
                        mailbox.put(mailbox.get(timeout=_IDLE_SECONDS))
                        continue
                    return
        finally:
            self._threads.discard(mailbox)


_pool = ProcessLocal(_Pool)


def start(job: Callable[[], object], urgent: bool = False) -> bool:
    """Run a job that raises nothing. False, with the job dropped, if there is no thread for it.

    An `urgent` job, which all the others may be waiting for, gets a thread beyond the bound.
    A job may return a quick last step, which runs once its thread is free for the next job.
    """
    return _pool.get().start(job, urgent)


class Task(Generic[T]):
    """A job and its outcome. It is cancelled with `parent`, or with the task that made it."""

    __slots__ = ("_error", "_job", "_result", "_waiters", "done", "on_done", "scope")
    _awaits_its_job = False

    def __init__(self, job: Callable[[], T], parent: CancelScope | None = None) -> None:
        self.done, self.scope = False, CancelScope(parent or wait.current.scope)
        self.on_done: Callable[[], object] | None = None
        self._job: list[Callable[[], Any]] = [job]
        self._result: list[T] = []
        self._error: list[BaseException] = []
        self._waiters: list[threading.Lock] = []  # each adds its lock, and then looks at `done`

    @classmethod
    def finished(cls, value: T) -> "Task[T]":
        self = cls.__new__(cls)
        self.done, self.scope = True, _NOTHING_TO_CANCEL
        self._job, self._result, self._error = [], [value], []
        return self

    def start(self, urgent: bool = False) -> "Task[T]":
        """If no thread can be had, the job is done by the time that this returns."""
        if not start(self.run, urgent):
            self.run()
        return self

    def run(self) -> None:
        """Do the job here, unless another thread has taken it."""
        work = self.perform()
        try:
            wait.block_on(work)
        finally:
            work.close()  # or it warns, if an interrupt came before its first step

    async def perform(self) -> None:
        try:
            job = self._job.pop()
        except IndexError:
            return
        outer = wait.current.scope
        try:
            wait.current.scope = self.scope
            wait.check_cancelled()
            self._result.append(await job() if self._awaits_its_job else job())
        except BaseException as error:
            if threading.get_ident() == threading.main_thread().ident and is_interrupt(error):
                self._error.append(wait.Cancelled())
                raise
            release_frames(error)
            if type(error).__module__.startswith("safeclient"):
                # Its message says it all, and its frames lead to those of the thread's caller.
                error.__traceback__ = error.__context__ = None
            self._error.append(error)
        finally:
            wait.current.scope, self.done = outer, True
            for waiter in self._waiters.copy():
                if lane := wait.current.lane:  # if it woke now, it would fight the loop for the GIL
                    lane.after_round.append(waiter.release)
                else:
                    waiter.release()
            if self.on_done:
                self.on_done()

    def wait(self, seconds: float = wait.SLICE) -> bool:
        """Whether it is done, after at most `seconds`."""
        if not self.done:
            (waiter := threading.Lock()).acquire()
            self._waiters.append(waiter)
            try:
                if not self.done:
                    waiter.acquire(timeout=seconds)
            finally:
                self._waiters.remove(waiter)
        return self.done

    def join(self) -> "Task[T]":
        """Run it here if it has not begun, and wait. The job has to have a deadline of its own."""
        if self._job:
            self.run()
        while not (self.done or self.wait()):
            wait.check_cancelled()
        return self

    @property
    def has_started(self) -> bool:
        return not self._job

    @property
    def succeeded(self) -> bool:
        return bool(self._result)

    @property
    def error(self) -> BaseException | None:
        return self._error[0] if self._error else None

    def take_error(self) -> BaseException:
        return self._error.pop()

    def result(self) -> T:
        """Hand over the value or raise the error, once."""
        if self._error:
            raise self._error.pop()
        return self._result.pop()


class CoroutineTask(Task[T]):
    """A task whose job is a coroutine function, so that the I/O loop can run it."""

    __slots__ = ()
    _awaits_its_job = True

    if TYPE_CHECKING:

        def __init__(self, job: Callable[[], Awaitable[T]], parent: CancelScope) -> None: ...
