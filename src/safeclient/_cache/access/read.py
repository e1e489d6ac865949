"""Using an entry that is already there, and what the ledger learns from it."""

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Sequence

from safeclient._cache import syscalls
from safeclient._cache.entry import (
    PREFETCHED,
    RESIDENT,
    UNCHECKED,
    UNREAD,
    Entry,
    matches_checksum,
)
from safeclient._cache.eviction import Evictor
from safeclient._cache.ledger.file import Ledger
from safeclient._cache.ledger.table import CorruptLedgerError
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.locks import pause, try_lock
from safeclient._os.file_locks import Descriptor

_LONGEST_READ = 1 << 30  # one read(2) returns less than 2 GiB


Slices = Sequence[tuple[int | None, int | None]]


def read_slices(path: str, size: int, slices: Slices) -> list[bytes] | None:
    """None if the file is gone or short. Needs no pin: an open file outlives its eviction."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        found = []
        for start, end in slices:
            first, last, _ = slice(start, end).indices(size)
            if (count := max(last - first, 0)) <= _LONGEST_READ:
                found.append(os.pread(fd, count, first))
            else:
                with open(fd, "rb", closefd=False) as file:
                    file.seek(first)
                    found.append(file.read(count))
            if len(found[-1]) != count:
                return None
        return found
    finally:
        os.close(fd)


def pin_entry(ledger: Ledger, entry: Entry, timeout: float) -> Descriptor | None:
    """Pin an entry's file. None means look again: one that is gone or not whole is dropped."""
    path, file = entry.path(ledger.layout.root), None
    with contextlib.ExitStack() as cleanup, contextlib.suppress(FileNotFoundError):
        file = cleanup.enter_context(Descriptor(path, os.O_RDONLY))
        began = time.monotonic()
        while not try_lock(file.fd, fcntl.LOCK_SH):  # it is being published or evicted
            if time.monotonic() - began >= timeout:
                break
            pause(began)
        else:
            status = os.fstat(file.fd)
            sound = status.st_nlink and status.st_size == entry.size
            if sound and (not entry.flags & UNCHECKED or matches_checksum(entry, file.fd)):
                cleanup.pop_all()
                return file

    def drop_unless_new(txn: Transaction) -> None:
        # A record is written just before its file is renamed, so only the lock tells it is gone.
        if file is not None or not syscalls.stat(path):
            drop(txn, entry)

    ledger.run(drop_unless_new, timeout)
    return None


def drop(txn: Transaction, seen: Entry) -> None:
    """Forget an entry whose file is unfit. If its neighbours' files are gone too, recount all."""
    if entry := txn.current(seen):
        txn.retire(entry)
        for page in txn.candidate_buckets(entry.digest):
            for other in itertools.islice(page.in_state(RESIDENT), 4):
                if not syscalls.stat(other.path(txn.layout.root)):
                    raise CorruptLedgerError


def count_read(ledger: Ledger, seen: Entry, timeout: float) -> None:
    """Record a read that is being served. Bookkeeping that fails does not fail the read."""

    def clear_flags(txn: Transaction) -> bool:
        entry = txn.current(seen)
        missed = bool((entry or seen).flags & UNREAD)
        txn.header.misses += missed
        if entry and entry.flags:
            new = entry._replace(flags=0)
            if missed:
                new = new._replace(used=time.time(), tick=txn.header.misses)
            if entry.state == PREFETCHED:
                state = Evictor(txn).state_for(entry.digest, entry.size, was_prefetched=True)
                new = new._replace(state=state)
            txn.update(entry, new)
        return missed

    with contextlib.suppress(OSError):
        if not seen.flags or not ledger.run(clear_flags, timeout):
            file = ledger.open(timeout)
            entry, tick, entries = file.lockless_lookup(seen.digest)
            file.count_hit(entry or seen, tick, entries)


def confirm(txn: Transaction, seen: Entry, asked: float) -> None:
    """Note that the origin still has this version."""
    if entry := txn.current(seen):
        txn.update(entry, entry._replace(validated=asked))
