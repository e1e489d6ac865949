"""One transaction for the changes of all the lanes that are ready, so that they share its cost.

The first lane in the queue leads: it lets the other lanes that are ready join, and makes every
change. The loop never waits for the lock. If that stays busy, or if the ledger needs a repair or
the disk is slow, the leader makes the changes in a thread.

Invariants:
- Only the loop's thread touches the queue. A leader's thread sees only the changes taken from it.
- A change runs to its end once at most, and its lane waits for that even if it is cancelled.
- A change that fails ends the transaction as a kill would. The later ones get another.
"""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from safeclient._cache.disk import Disk
from safeclient._cache.ledger.file import Ledger, WouldWaitError
from safeclient._cache.ledger.table import CorruptLedgerError
from safeclient._cache.ledger.transaction import SpaceShortfall, Transaction
from safeclient._concurrency.loop import in_thread, wake
from safeclient._concurrency.wait import SLICE, CancelScope, Lane, current, suspend

T = TypeVar("T")

_TRIES_ON_THE_LOOP = 16  # for the lock, a millisecond apart
_LONGEST_TRANSACTION = 0.01  # after that, the loop and the other processes get a turn


class _Request:
    __slots__ = ("change", "errors", "is_done", "lane", "result", "timeout")
    result: Any

    def __init__(self, change: Callable[[Transaction], Any], timeout: float, lane: Lane) -> None:
        self.change, self.timeout, self.lane = change, timeout, lane
        self.is_done = False
        self.errors: list[Exception] = []  # handed over, so that an error makes no reference cycle

    def fail(self, error: Exception) -> None:
        self.errors.append(error)
        self.is_done = True


class _ChangeFailedError(Exception):
    """Ends a transaction. The error itself is with its request."""


class SharedTransactions:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.disk = ledger, Disk()
        self._queue: list[_Request] = []

    async def run(self, change: Callable[[Transaction], T], timeout: float) -> T:
        """`Ledger.run`, for a quick change."""
        if (lane := current.lane) is None:
            return self.ledger.run(change, timeout)
        self.ledger.refuse_reentry()
        self._queue.append(request := _Request(change, timeout, lane))
        while request in self._queue:
            if self._queue[0] is request:
                await self._lead(request)
            else:
                await suspend((), 0, SLICE)
        if request.errors:
            raise request.errors.pop()
        return request.result  # type: ignore[no-any-return]

    async def _lead(self, leader: _Request) -> None:
        wake(leader.lane)
        await suspend((), 0, SLICE)
        try:
            if not await self._try_on_the_loop():
                await self._run_in_a_thread(leader.timeout)
        except Exception as error:  # the ledger's own, which the others would only meet again
            for request in self._queue:
                if not request.is_done and request.timeout <= leader.timeout:
                    request.fail(copy.copy(error))
        queue, self._queue = self._queue, [each for each in self._queue if not each.is_done]
        for request in queue[1:]:
            if request.is_done or request is self._queue[0]:
                wake(request.lane)

    async def _try_on_the_loop(self) -> bool:
        for _ in range(_TRIES_ON_THE_LOOP):
            if self.disk.is_slow:
                break
            try:
                self._transact(self._queue, timeout=None)
                return True
            except WouldWaitError as reason:
                if reason.needs_repair:
                    break
            await suspend((), 0, 0.001)
        return False

    async def _run_in_a_thread(self, timeout: float) -> None:
        outer = current.scope
        try:
            current.scope = CancelScope(outer, shields=True)  # the others' changes are still wanted
            await in_thread(functools.partial(self._transact, self._queue.copy(), timeout))
        finally:
            current.scope = outer

    def _transact(self, requests: list[_Request], timeout: float | None) -> None:
        try:
            self.ledger.run(functools.partial(self._make_changes, requests), timeout)
        except _ChangeFailedError:
            return

    def _make_changes(self, requests: list[_Request], txn: Transaction) -> None:
        began = time.monotonic()
        for request in requests:
            if request.is_done:  # before a repair
                continue
            try:
                request.result = self.disk.timed(functools.partial(request.change, txn))
                request.is_done = True
            except SpaceShortfall as refusal:  # which leaves nothing half done
                request.fail(refusal.with_traceback(None))
            except CorruptLedgerError:
                raise
            except Exception as error:
                request.fail(error)
                raise _ChangeFailedError from None
            if time.monotonic() - began > _LONGEST_TRANSACTION:
                return
