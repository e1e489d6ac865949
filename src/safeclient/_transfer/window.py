"""Many objects at once, in order, within a budget of bytes.

Invariants:
- Only the consumer's thread pulls URLs and starts work, so a paused consumer causes none.
- `_held` counts the objects being fetched or waiting to be yielded, under `_lock`. Only the next
  one to be yielded may take it past the budget.
- No pool thread waits for room. A fetch that finds none gives up, and is started again later.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Iterable

from safeclient._os import thread_pool
from safeclient._os.fork import current_process
from safeclient._request.context import Call

BUDGET = 256 * 2**20

Fetch = Callable[[Call, Callable[[int], None]], bytes]


class _NoRoom(Exception):
    pass


@dataclasses.dataclass
class _Item:
    url: str
    call: Call | None = None
    future: "concurrent.futures.Future[bytes] | None" = None
    size: int | None = None
    charged: int = 0


def fetch_in_order(
    urls: Iterable[str], concurrency: int, new_call: Callable[[str], Call], fetch: Fetch
) -> Generator[bytes, None, None]:
    pending = iter(urls)
    window = _Window(new_call, fetch)
    failure: Exception | None = None
    try:
        while True:
            if window.process is not current_process():
                window = window.restarted()  # its threads stayed behind in the parent
            window.resume_postponed()
            try:
                while not failure and window.has_room(concurrency):
                    window.add(next(pending))
            except Exception as error:
                failure = error  # raised in its turn, after the objects before it
            if not window.items:
                break
            yield window.take()
    finally:
        window.abandon()
    if failure and not isinstance(failure, StopIteration):
        raise failure


class _Window:
    def __init__(self, new_call: Callable[[str], Call], fetch: Fetch) -> None:
        self.process = current_process()
        self.items: collections.deque[_Item] = collections.deque()
        self._new_call, self._fetch = new_call, fetch
        self._lock = threading.Lock()
        self._held = self._latest_size = 0
        self._postponed = False

    def restarted(self) -> "_Window":
        window = _Window(self._new_call, self._fetch)
        for item in self.items:
            window.add(item.url)
        return window

    def has_room(self, concurrency: int) -> bool:
        count = len(self.items)
        return not count or (count < concurrency and (count + 1) * self._latest_size <= BUDGET)

    def add(self, url: str) -> None:
        item = _Item(url)
        self._start(item)
        self.items.append(item)

    def resume_postponed(self) -> None:
        if not self._postponed:
            return
        self._postponed, room = False, BUDGET - self._held
        for item in self.items:
            if item.future and item.future.done() and isinstance(item.future.exception(), _NoRoom):
                room -= item.size or 0
                if room < 0:
                    self._postponed = True
                    return
                self._start(item)

    def take(self) -> bytes:
        item = self.items[0]
        assert item.future
        try:
            data = thread_pool.result_or_run(item.future, functools.partial(self._run, item))
        except _NoRoom:
            data = self._run(item)
        with self._lock:
            self.items.popleft()
            self._held -= item.charged
        return data

    def abandon(self) -> None:
        for item in self.items if self.process is current_process() else ():
            assert item.call and item.future
            item.call.cancelled = True
            item.future.cancel()

    def _start(self, item: _Item) -> None:
        item.call = self._new_call(item.url)
        item.future = thread_pool.submit(functools.partial(self._run, item))

    def _run(self, item: _Item) -> bytes:
        assert item.call
        item.call.deadline.renew()  # it may have been queued
        data = self._fetch(item.call, functools.partial(self._admit, item))
        if item.charged != len(data):
            self._admit(item, len(data))  # from the cache, which tells no size beforehand
        return data

    def _admit(self, item: _Item, size: int) -> None:
        with self._lock:
            self._held -= item.charged
            item.size, item.charged, self._latest_size = size, 0, size
            if self._held + size > BUDGET and self.items and item is not self.items[0]:
                self._postponed = True
                raise _NoRoom
            self._held += size
            item.charged = size
