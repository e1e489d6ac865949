"""Work on a cache as a whole, which is safe beside a running job."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from safeclient._cache.access.read import drop
from safeclient._cache.entry import Entry, matches_checksum
from safeclient._cache.eviction import Evictor
from safeclient._cache.ledger.file import BRIEF_WAIT, LONG_WAIT, LockUnavailableError
from safeclient._cache.ledger.header import NO_LIMIT
from safeclient._cache.ledger.repair import compact, repair
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.store import Store

T = TypeVar("T")


def run(store: Store, change: Callable[[Transaction], T], timeout: float = LONG_WAIT) -> T:
    return store.layout.translating_errors(lambda: store.ledger.run(change, timeout))


def set_limit(store: Store, limit: int) -> int:
    """Returns the limit in force, which `NO_LIMIT` leaves as it is."""

    def apply(txn: Transaction) -> int:
        if limit != NO_LIMIT:
            txn.set_limit(limit)
        txn.save()
        Evictor(txn).clean_up()
        if txn.header.overhead > txn.header.limit // 4:
            compact(txn)
        return txn.header.limit

    found = store.layout.translating_errors(lambda: store.ledger.open(LONG_WAIT).read_header())
    if not (found and found.limit and limit in (found.limit, NO_LIMIT)):
        return run(store, apply)
    with contextlib.suppress(LockUnavailableError):  # nothing to change, and hits need no lock
        return run(store, apply, BRIEF_WAIT)
    return found.limit


def clear(store: Store) -> tuple[int, int]:
    """Forget every object. Returns how many were deleted, and how many go when their pins end."""
    are_gone = list(_each_entry(store, Transaction.retire))
    run(store, compact)
    return are_gone.count(True), are_gone.count(False)


def verify(store: Store) -> Iterator[bool]:
    """Yield whether each file matches its checksum, and drop those that do not."""
    for entry in _each_entry(store, lambda txn, entry: entry):
        try:
            with open(entry.path(store.layout.root), "rb") as file:
                matches = matches_checksum(entry, file.fileno())
        except FileNotFoundError:
            continue  # evicted meanwhile
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            matches = False
        if not matches:
            run(store, functools.partial(drop, seen=entry))
        yield matches


def _each_entry(store: Store, visit: Callable[[Transaction, Entry], T]) -> Iterator[T]:
    """Recounts first. Then it locks for one bucket at a time, so that a job can go on."""
    bucket = 0

    def step(txn: Transaction) -> list[T] | None:
        if bucket >= txn.header.buckets:
            return None
        return [visit(txn, entry) for entry in txn.page(bucket).entries()]

    run(store, repair)
    while (found := run(store, step)) is not None:
        yield from found
        bucket += 1
