"""Filling a cache ahead of a job, up to the point where more objects would push out the first.

Invariant: `_charged` counts every object that was let in, by its true size and before its first
byte is written, under `_lock`. No other lock is taken under that one.
"""

import threading

from safeclient._cache import maintenance, policy
from safeclient._cache.entry import digest_of
from safeclient._cache.eviction import usable_disk_space
from safeclient._cache.layout import charge
from safeclient._cache.ledger.file import LONG_WAIT
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.origin import Origin
from safeclient._cache.store import Store
from safeclient._look_ahead.window import NoRoom


class Warmer:
    """`store` must evict by LRU: `auto` would keep an earlier dataset and let these pass by."""

    def __init__(self, store: Store) -> None:
        self.is_full = False
        self._store = store
        self._lock = threading.Lock()
        self._charged = 0
        self._added: list[bytes] = []

    def add(self, name: str, origin: Origin, timeout: float) -> None:
        """Bring one object in, from any thread, unless it is one too many."""
        mine = 0

        def admit(size: int) -> None:
            nonlocal mine
            need, room = charge(size or 1), maintenance.run(self._store, _room)
            if need == mine or need > room:  # one that can never fit gets the store's own error
                return
            with self._lock:
                others = self._charged - mine
                if others and not policy.may_reside(need, room, others, 0, 0):
                    raise NoRoom(need)
                self._charged, mine = others + need, need

        try:
            with self._store.pin(name, origin, timeout, admit) as path:
                if not mine:
                    admit(path.stat().st_size)
            self._added.append(digest_of(name))
        except BaseException as error:
            with self._lock:
                self._charged -= mine
            if not isinstance(error, NoRoom):
                raise
            self.is_full = True

    def kept(self) -> tuple[int, int]:
        """How many of the objects are in the cache now, and their bytes."""
        file = self._store.ledger.open(LONG_WAIT)
        sizes = [entry.size for each in self._added if (entry := file.lockless_lookup(each)[0])]
        return len(sizes), sum(sizes)


def _room(txn: Transaction) -> int:
    return min(txn.header.capacity, txn.header.stored + usable_disk_space(txn.fd))
