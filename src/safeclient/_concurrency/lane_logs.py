"""What a lane logs is handled in a thread, since a program's handlers may block for long.

Invariants:
- Only the loop's thread adds records, and one thread at a time handles them, in their order.
- A job waits for its own records before it ends, so they come before its result.
"""

import collections
import contextlib
import logging

from safeclient._concurrency import loop, thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import SLICE, Lane, current, suspend

_log = logging.getLogger("safeclient")


class _Records:
    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Lane, logging.LogRecord]] = collections.deque()
        self._vacancy = [True]  # whoever takes it sees to all that is waiting

    def add(self, lane: Lane, record: logging.LogRecord) -> None:
        lane.unwritten_records += 1
        self._waiting.append((lane, record))
        if self._take_vacancy() and not thread_pool.start(self._handle_all, urgent=True):
            self._handle_all()

    def _take_vacancy(self) -> bool:
        with contextlib.suppress(IndexError):
            return self._vacancy.pop()
        return False

    def _handle_all(self) -> None:
        while True:
            while self._waiting:
                lane, record = self._waiting.popleft()
                with contextlib.suppress(BaseException):  # a handler's own, which fails no read
                    _log.callHandlers(record)
                lane.unwritten_records -= 1
                loop.wake(lane)
            self._vacancy.append(True)
            if not (self._waiting and self._take_vacancy()):
                return


_records = ProcessLocal(_Records)


async def written(lane: Lane) -> None:
    while lane.unwritten_records:
        await suspend((), 0, SLICE)


def _is_off_the_loop(record: logging.LogRecord) -> bool:
    if lane := current.lane:
        _records.get().add(lane, record)
    return lane is None


_log.addFilter(_is_off_the_loop)
