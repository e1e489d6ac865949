"""Node-wide hit counts without a node-wide lock: each process writes only its own slot.

A slot is held by a lock on its first byte, which ends with the process. The next holder counts on
from what it finds there. Processes beyond the last slot share one, and may lose counts.

Counting takes no lock: Python changes threads, and runs signal handlers, only at a call or a loop.
"""

import os
import struct

from safeclient._cache import syscalls
from safeclient._cache.ledger import header
from safeclient._local_files.file_locks import is_byte_locked, try_lock_byte

_SLOT = struct.Struct("<QQQ")  # hits; the uncorrelated ones; the ticks that those had been idle
_SLOTS = range(header.SIZE, header.TABLE_AT, _SLOT.size)
_SHARED = _SLOTS[-1]
_TOKENS_AT = 1 << 48
_NEVER_USED = bytes(16 * _SLOT.size)
_LARGEST = (1 << 63) - 1


class HitCounters:
    """This process's slot, and a token by which others can tell that it is still alive."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._at = 0
        self._counts = (0, 0, 0)
        self.last_totals = [0, 0, 0]
        self.token = int.from_bytes(os.urandom(4), "little")
        try_lock_byte(fd, _TOKENS_AT + self.token)

    def add_hit(self, ticks_idle: int) -> None:
        """Zero stands for a hit that is correlated with the one before."""
        if not 0 < self._at < _SHARED:
            self._take_slot()
        hits, uncorrelated, idle = self._counts
        self._counts = hits + 1, uncorrelated + (ticks_idle > 0), idle + ticks_idle
        written = None
        while written is not self._counts:  # or this write may have overtaken a newer one
            os.pwrite(self._fd, _SLOT.pack(*(written := self._counts)), self._at)

    def _take_slot(self) -> None:
        at = self._at or next((at for at in _SLOTS[:-1] if try_lock_byte(self._fd, at)), _SHARED)
        found = os.pread(self._fd, _SLOT.size, at).ljust(_SLOT.size, b"\0")
        hits, uncorrelated, idle = (count & _LARGEST for count in _SLOT.unpack(found))
        if not 0 < self._at < _SHARED:
            self._at, self._counts = at, (hits, uncorrelated, idle)

    def totals(self) -> list[int]:
        """The three counts, summed over the node."""
        slots = syscalls.pread(self._fd, header.TABLE_AT - header.SIZE, header.SIZE)
        # Slots are taken in order, so nearly all the zeros at the end can be skipped.
        unused = slots.find(_NEVER_USED)
        counts = struct.unpack_from(f"<{(len(slots) if unused < 0 else unused + 7) // 8}Q", slots)
        self.last_totals = [sum(counts[field::3]) & _LARGEST for field in range(3)]
        return self.last_totals

    def is_alive(self, token: int) -> bool:
        return token == self.token or is_byte_locked(self._fd, _TOKENS_AT + token, syscalls.fcntl)
