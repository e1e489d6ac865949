"""Reading an entry that is already there, and what the ledger learns from it."""

import os
import time
from collections.abc import Sequence

from safeclient._cache import syscalls
from safeclient._cache.entry import PREFETCHED, RESIDENT, UNREAD, Entry
from safeclient._cache.eviction import Evictor
from safeclient._cache.ledger.table import CorruptLedgerError
from safeclient._cache.ledger.transaction import Transaction
from safeclient._look_ahead.window import reserve

_LONGEST_READ = 1 << 30  # one read(2) returns less than 2 GiB

Slices = Sequence[tuple[int | None, int | None]]
WHOLE: Slices = ((None, None),)


def size_of_slices(size: int, slices: Slices) -> int:
    if slices is WHOLE:
        return size
    return sum(len(range(size)[start:end]) for start, end in slices)


def read_slices(path: str, size: int, slices: Slices) -> list[bytes] | None:
    """None if the file is short. Needs no pin: an open file outlives its eviction."""
    reserve(size if slices is WHOLE else size_of_slices(size, slices))
    fd = os.open(path, os.O_RDONLY)
    try:
        if slices is WHOLE and size <= _LONGEST_READ:  # nearly every hit
            data = os.pread(fd, size, 0)
            return [data] if len(data) == size else None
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


def drop(txn: Transaction, seen: Entry, only_if_gone: bool = False) -> None:
    """Forget an entry whose file is unfit. If its neighbours' files are gone too, recount all."""
    root = txn.layout.root
    if (entry := txn.current(seen)) and not (only_if_gone and syscalls.stat(seen.path(root))):
        txn.retire(entry)
        for page in txn.candidate_buckets(entry.digest):
            for other in page.in_state(RESIDENT)[:4]:
                if not syscalls.stat(other.path(root)):
                    raise CorruptLedgerError


def clear_flags(txn: Transaction, seen: Entry) -> bool:
    """Record the first read of a prefetched or unchecked entry. True if it counts as a miss."""
    entry = txn.current(seen)
    if missed := bool((entry or seen).flags & UNREAD):
        txn.count_miss()
    if entry and entry.flags:
        new = entry._replace(flags=0)
        if missed:
            new = new._replace(used=time.time(), tick=txn.header.misses)
        if entry.state == PREFETCHED:
            state = Evictor(txn).admit(entry.digest, entry.size, was_prefetched=True)
            new = new._replace(state=state)
        txn.update(entry, new)
    return missed
