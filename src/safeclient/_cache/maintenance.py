"""Work on a cache as a whole, which is safe beside a running job."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from safeclient._cache import syscalls
from safeclient._cache.access.read import drop
from safeclient._cache.entry import matches_checksum
from safeclient._cache.eviction import Evictor
from safeclient._cache.layout import BLOCK
from safeclient._cache.ledger import table
from safeclient._cache.ledger.file import LockTimeoutError
from safeclient._cache.ledger.header import NO_LIMIT, REPAIR, TABLE_AT
from safeclient._cache.ledger.repair import repair
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.store import BRIEF_WAIT, LONG_WAIT, Store

T = TypeVar("T")


def run(store: Store, change: Callable[[Transaction], T]) -> T:
    with store.translating_errors():
        return store.ledger.run(change, LONG_WAIT)


def set_limit(store: Store, limit: int) -> int:
    """Returns the limit in force, which `NO_LIMIT` leaves as it is."""

    def apply(txn: Transaction) -> int:
        header = txn.header
        if limit != NO_LIMIT:
            header.limit = limit
        txn.save()
        Evictor(txn).clean_up()
        if header.overhead > header.limit // 4:
            _compact(txn)
        return header.limit

    with store.translating_errors():
        found = store.ledger.open(LONG_WAIT).read_header()
        if not (found and found.limit and limit in (found.limit, NO_LIMIT)):
            return store.ledger.run(apply, LONG_WAIT)
        try:
            return store.ledger.run(apply, BRIEF_WAIT)
        except LockTimeoutError:  # there is nothing to change, and hits need no lock
            return found.limit


def clear(store: Store) -> tuple[int, int]:
    """Forget every object. Returns how many were deleted, and how many go when their pins end."""

    def clear_bucket(txn: Transaction, bucket: int) -> list[bool]:
        return [txn.retire(entry) for entry in txn.page(bucket).entries()]

    run(store, repair)
    deleted = pinned = 0
    for gone in _each_bucket(store, clear_bucket):
        deleted += sum(gone)
        pinned += len(gone) - sum(gone)
    run(store, _compact)
    return deleted, pinned


def verify(store: Store) -> Iterator[bool]:
    """Recount the folder, then yield whether each file is whole. Drops those that are not."""
    run(store, repair)
    for entries in _each_bucket(store, lambda txn, bucket: txn.page(bucket).entries()):
        for entry in entries:
            try:
                with open(entry.path(store.layout.root), "rb") as file:
                    whole = matches_checksum(entry, file.fileno())
            except FileNotFoundError:
                continue  # evicted meanwhile
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                whole = False
            if not whole:
                run(store, functools.partial(drop, seen=entry))
            yield whole


def _each_bucket(store: Store, visit: Callable[[Transaction, int], list[T]]) -> Iterator[list[T]]:
    """Takes the lock for one bucket at a time, so that a job can go on in between."""
    bucket = 0

    def step(txn: Transaction) -> list[T] | None:
        return visit(txn, bucket) if bucket < txn.header.buckets else None

    while (found := run(store, step)) is not None:
        yield found
        bucket += 1


def _compact(txn: Transaction) -> None:
    """Give back the bookkeeping of a cache that once held far more objects than it does now."""
    header = txn.header
    if header.buckets == 1 or header.entries * 4 > header.buckets * table.LOAD:
        return
    entries = [entry for bucket in range(header.buckets) for entry in txn.page(bucket).entries()]
    txn.save(REPAIR)
    header.buckets, header.entries = 1, 0
    syscalls.ftruncate(txn.fd, TABLE_AT + BLOCK)
    table.write_page(txn.fd, 0, [])
    for entry in entries:
        txn.place_during_repair(entry)
    for subdirectory in txn.layout.subdirectories():
        with contextlib.suppress(OSError):
            os.rmdir(txn.layout.subdirectory(subdirectory))
    repair(txn)
