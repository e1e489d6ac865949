"""Node-wide hit counts without a node-wide lock: each process writes only its own slot.

A slot is held by a lock on its first byte, which ends with the process. The next holder counts on
from what it finds there. Processes beyond the last slot share one, and may lose counts.
"""

import os
import struct
import threading

from safeclient._cache import syscalls
from safeclient._cache.ledger import header
from safeclient._os.file_locks import is_byte_locked, try_lock_byte

_SLOT = struct.Struct("<QQQ")  # hits; those that tell about residents; the ticks those were idle
_SLOTS = (header.TABLE_AT - header.SIZE) // _SLOT.size
_SHARED = header.SIZE + (_SLOTS - 1) * _SLOT.size
_TOKENS_AT = 1 << 48
_NEVER_USED = bytes(16 * _SLOT.size)
_LARGEST = (1 << 63) - 1


class HitCounters:
    """This process's slot, and a token by which others can tell that it is still alive."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.RLock()  # a finaliser may read from the cache
        self._at = 0
        self._counts = (0, 0, 0)
        self.token = int.from_bytes(os.urandom(4), "little")
        try_lock_byte(fd, _TOKENS_AT + self.token)

    def add_hit(self, telling_idle: int) -> None:
        with self._lock:
            if not 0 < self._at < _SHARED:
                self._take_slot()
            hits, telling, idle = self._counts
            self._counts = hits + 1, telling + (telling_idle > 0), idle + telling_idle
            os.pwrite(self._fd, _SLOT.pack(*self._counts), self._at)

    def _take_slot(self) -> None:
        if not self._at:
            slots = range(header.SIZE, _SHARED, _SLOT.size)
            self._at = next((at for at in slots if try_lock_byte(self._fd, at)), _SHARED)
        found = os.pread(self._fd, _SLOT.size, self._at).ljust(_SLOT.size, b"\0")
        hits, telling, idle = (count & _LARGEST for count in _SLOT.unpack(found))
        self._counts = hits, telling, idle

    def is_alive(self, token: int) -> bool:
        return token == self.token or is_byte_locked(self._fd, _TOKENS_AT + token, syscalls.fcntl)


def totals(front: bytes) -> tuple[int, int, int]:
    """Sum the slots in the ledger's bytes before the table."""
    slots = front[header.SIZE : header.TABLE_AT]
    # Slots are taken in order, so nearly all the zeros at the end can be skipped.
    unused = slots.find(_NEVER_USED)
    counts = struct.unpack_from(f"<{(len(slots) if unused < 0 else unused + 7) // 8}Q", slots)
    return sum(counts[::3]) & _LARGEST, sum(counts[1::3]) & _LARGEST, sum(counts[2::3]) & _LARGEST
