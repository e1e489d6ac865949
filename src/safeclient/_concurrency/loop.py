"""The process's I/O loop: one thread that runs many coroutines, each until it has to wait.

A request is written once, as a coroutine. `wait.block_on` runs one in the caller's thread, where
its waits block. Here it runs in a lane, where its waits let the other lanes run.

Invariants:
- Only the loop's thread touches a lane or the poll, so no signal handler runs in them.
- Other threads only append to `_incoming` and write to the pipe. There is no lock. At worst a
  signal leaves a lane without the loop, and then whoever waits for its task runs that.
- Code in a lane never blocks for long, and holds no thread lock across an `await`. What may block
  goes through `in_thread`.
- A wait may end early, so whoever waits looks again.
- A forked child never resumes its parent's lanes.
"""

import collections
import contextlib
import functools
import logging
import math
import select
import socket
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar

from safeclient._concurrency import thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import (
    SLICE,
    Deadline,
    Lane,
    block_on,
    check_cancelled,
    current,
    suspend,
)
from safeclient._interrupts import unless_interrupt

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, None]]

_log = logging.getLogger("safeclient")
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_IDLE_SECONDS = 2.0
_WORTH_GATHERING = 4  # replies that are still to come
_GATHERING_MILLISECONDS = 1
_SECONDS_TO_START = 1.0  # of a thread, before another is asked for


class _Loop:
    def __init__(self) -> None:
        self.turns: dict[Hashable, collections.deque[Lane]] = {}
        self._incoming: collections.deque[Work | Lane] = collections.deque()  # new, or woken
        self._vacancy = [True]  # whoever takes it is the loop's thread
        self._asked_until = 0.0
        self._pipe: tuple[socket.socket, ...] = ()  # a closed socket forgets its number
        self._is_polling = False
        self._poll, self._pause = select.poll(), select.poll()  # the second has only the pipe
        self._due: dict[Lane, float] = {}  # every lane that waits
        self._next_due = math.inf
        self._by_descriptor: dict[int, Lane] = {}
        self._after_round: list[Callable[[], object]] = []

    def start(self, work: Work) -> bool:
        self._incoming.append(work)
        if self._vacancy and time.monotonic() > self._asked_until:
            if not self._ask_for_a_thread():
                with contextlib.suppress(ValueError):  # unless another caller had more luck
                    self._incoming.remove(work)
                    return False
        else:
            self._interrupt_poll()
        return True

    def wake(self, lane: Lane) -> None:
        self._incoming.append(lane)
        self._interrupt_poll()

    def close_inherited(self) -> None:
        for end in self._pipe:
            end.close()

    def _ask_for_a_thread(self) -> bool:
        if has_begun := thread_pool.start(self._serve, urgent=True):
            self._asked_until = time.monotonic() + _SECONDS_TO_START
        return has_begun

    def _interrupt_poll(self) -> None:
        if self._is_polling and (pipe := self._pipe):
            self._is_polling = False
            try:
                pipe[1].send(b".", _AT_ONCE)
            except unless_interrupt(OSError):
                pass

    def _serve(self) -> None:
        while self._incoming or self._due:
            try:
                self._vacancy.pop()
            except IndexError:
                return
            try:
                self._run_until_idle()
                self._close_pipe()
            except Exception:  # such as a MemoryError; the other lanes have their waiters
                _log.exception("the I/O loop goes on after an error")
                time.sleep(SLICE)
            finally:
                self._asked_until = 0.0
                self._vacancy.append(True)

    def _open_pipe(self) -> None:
        """Without descriptors to spare, the loop looks for new lanes once a slice."""
        with contextlib.suppress(OSError):
            self._pipe = socket.socketpair()
            self._poll.register(self._pipe[0], select.POLLIN)
            self._pause.register(self._pipe[0], select.POLLIN)

    def _close_pipe(self) -> None:
        if self._pipe:
            self._poll.unregister(self._pipe[0])
            self._pause.unregister(self._pipe[0])
        self.close_inherited()
        self._pipe = ()

    def _run_until_idle(self) -> None:
        incoming, due, busy_at = self._incoming, self._due, time.monotonic()
        awaited = 0
        while True:
            if not self._pipe:
                self._open_pipe()
            for _ in range(len(incoming)):
                if isinstance(each := incoming.popleft(), Lane):
                    self._resume(each, False)
                else:
                    self._resume(Lane(each(), self._after_round), None)
            while self._after_round:
                self._after_round.pop()()
            now = time.monotonic()
            if due or incoming:
                busy_at = now
            elif now > busy_at + _IDLE_SECONDS:
                return
            self._is_polling = True
            seconds = 0 if incoming else max(min(self._next_due - now, SLICE), 0)
            before, awaited = awaited, len(self._by_descriptor)
            if seconds and _WORTH_GATHERING <= awaited < before:
                # A batch's replies are trickling in, and waking for each costs a tenth of its CPU.
                self._pause.poll(_GATHERING_MILLISECONDS)
            events = self._poll.poll(seconds * 1000)
            self._is_polling = False
            self._resume_ready(events)
            if time.monotonic() >= self._next_due:
                self._resume_due(now + seconds)
            if events:
                busy_at = now

    def _resume_ready(self, events: list[tuple[int, int]]) -> None:
        # Lanes first: one that runs may close a descriptor, and another may then get its number.
        for lane in dict.fromkeys([self._by_descriptor.get(each) for each, _ in events]):
            if lane:
                self._resume(lane, True)
            else:
                self._pipe[0].recv(4096)

    def _resume_due(self, polled_until: float) -> None:
        """A lane times out only after a poll has looked for its reply, however busy the loop is."""
        now = min(time.monotonic(), polled_until)
        for lane in [lane for lane, due in self._due.items() if due <= now]:
            self._resume(lane, False)
        self._next_due = min(self._due.values(), default=math.inf)

    def _resume(self, lane: Lane, is_ready: bool | None) -> None:
        """`is_ready` is None for a lane's first step."""
        poll, by_descriptor, state = self._poll, self._by_descriptor, current.__dict__
        if (work := lane.work) is None:
            return
        for descriptor in lane.descriptors:
            poll.unregister(descriptor)
            del by_descriptor[descriptor]
        lane.descriptors = ()
        state.update(lane.state)
        try:
            lane.descriptors, events, seconds = work.send(is_ready)
        except Exception as end:
            lane.work, lane.state = None, {}
            self._due.pop(lane, None)
            if type(end) is not StopIteration:
                raise
        else:
            lane.state = state.copy()
            self._due[lane] = due = time.monotonic() + seconds
            if due < self._next_due:
                self._next_due = due
            for descriptor in lane.descriptors:
                poll.register(descriptor, events)
                by_descriptor[descriptor] = lane
        finally:
            state.clear()


_loop = ProcessLocal(_Loop, _Loop.close_inherited)


def start(work: Work) -> bool:
    """Run a coroutine function that raises nothing. False if the loop has no thread.

    The loop calls it, since a coroutine that an interrupt or an exit leaves unstarted would warn.
    """
    return _loop.get().start(work)


def wake(lane: Lane) -> None:
    """End the lane's wait, from any thread."""
    _loop.get().wake(lane)


async def in_thread(job: Callable[[], T]) -> T:
    """Call what may block, and wait for its end. Outside the loop it is a plain call."""
    if (lane := current.lane) is None:
        return job()
    inherited = {name: value for name, value in vars(current).items() if name != "lane"}
    task = Task(job)

    def run() -> object:
        vars(current).update(inherited)
        task.run()
        vars(current).clear()
        return functools.partial(wake, lane)  # or the lane's next job would need a new thread

    if not thread_pool.start(run, urgent=True):
        task.run()
    while not task.done:
        await suspend((), 0, SLICE)
    return task.result()


async def joined(task: Task[T]) -> Task[T]:
    """`Task.join`, for a lane, and a task whose job is fit for the loop."""
    await task.perform()
    task.on_done = functools.partial(wake, current.lane)  # type: ignore[arg-type]
    while not task.done:
        check_cancelled()
        await suspend((), 0, SLICE)
    return task


async def off_loop(work: Coroutine[Any, Any, T]) -> T:
    """`in_thread`, for a coroutine that would keep the loop busy."""
    if current.lane is None:
        return await work
    with contextlib.closing(work):  # a cancelled task never starts it
        return await in_thread(functools.partial(block_on, work))


async def one_at_a_time(
    key: Hashable, job: Callable[[], T], deadline: Deadline, is_quick: Callable[[], bool] = bool
) -> T:
    """`in_thread`, for what a whole batch needs at once and is quick once it has been done.

    The lanes with one key take turns, so they need one thread. A turn comes at the deadline too.
    A job that `is_quick` by its turn needs none.
    """
    if (lane := current.lane) is None:
        return job()
    turns = _loop.get().turns
    queue = turns.setdefault(key, collections.deque())
    queue.append(lane)
    try:
        while queue[0] is not lane and deadline.left() > 0:
            check_cancelled()
            await suspend((), 0, SLICE)
        return job() if is_quick() else await in_thread(job)
    finally:
        queue.remove(lane)
        if queue:
            wake(queue[0])
        else:
            del turns[key]
