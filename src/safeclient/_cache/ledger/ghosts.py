"""The ghost list: when evicted objects were last read, kept in the buckets' free slots.

A ghost is only a hint. A new record, a split or a repair may wipe it, and nothing checks it. It
leaves a slot's state at zero, so the slot stays free to every reader of the format.
"""

import math
import struct

from safeclient._cache import syscalls
from safeclient._cache.entry import RECORD, STATE_AT
from safeclient._cache.ledger.table import SLOTS, Page
from safeclient._cache.policy import Ghost

_CELL = struct.Struct("<3sBI")  # part of the digest; the interval before, as a logarithm; the tick
_CELLS = [at for at in range(0, RECORD.size, _CELL.size) if not 0 <= STATE_AT - at < _CELL.size]
_EMPTY = bytes(_CELL.size)
_WRAP = 1 << 32
_STEPS_TO_DOUBLE = 7
_LEFT_TO_RECORDS = 2  # free slots that new records will take next


def look_up(buckets: tuple[Page, Page], digest: bytes, tick: int) -> Ghost | None:
    if not (found := _find(buckets, digest)):
        return None
    _, interval, used = _CELL.unpack_from(found[0].raw, found[1])
    before = 2 ** ((interval - 1) / _STEPS_TO_DOUBLE) if interval else math.inf
    return Ghost(idle=(tick - used) % _WRAP, idle_before=before)


def add(fd: int, buckets: tuple[Page, Page], digest: bytes, used: int, tick: int) -> None:
    interval = 0
    if found := _find(buckets, digest):
        ticks = (used - _CELL.unpack_from(found[0].raw, found[1])[2]) % _WRAP
        interval = 1 + round(_STEPS_TO_DOUBLE * math.log2(ticks + 1))
    if found := found or _cell_to_replace(buckets, digest[4] + tick, tick):
        cell = _CELL.pack(_key(digest), interval, used % _WRAP)
        syscalls.pwrite(fd, cell, found[0].offset + found[1])


def _key(digest: bytes) -> bytes:
    """Bytes that play no part in the choice of bucket."""
    return digest[5:8]


def _find(buckets: tuple[Page, Page], digest: bytes) -> tuple[Page, int] | None:
    key = _key(digest)
    for page in buckets:
        at, end = -1, SLOTS * RECORD.size
        while (at := page.raw.find(key, at + 1, end)) >= 0:
            slot, within = divmod(at, RECORD.size)
            if within in _CELLS and not page.states[slot]:
                return page, at
    return None


def _cell_to_replace(buckets: tuple[Page, Page], chance: int, tick: int) -> tuple[Page, int] | None:
    """An empty cell, or else the oldest of one slot's."""
    lowest = [(page, len(page) + _LEFT_TO_RECORDS) for page in buckets]
    slots = []
    for slot in reversed(range(min(lowest[0][1], lowest[1][1]), SLOTS)):
        start = slot * RECORD.size
        for page, first in lowest:
            if slot >= first and not page.states[slot]:
                if page.raw.startswith(_EMPTY, start + _CELLS[-1]):  # cells are taken in order
                    cells = (start + c for c in _CELLS if page.raw.startswith(_EMPTY, start + c))
                    return page, next(cells)
                slots.append((page, start))
    if not slots:
        return None
    page, start = slots[chance % len(slots)]
    ages = {at: (tick - _CELL.unpack_from(page.raw, start + at)[2]) % _WRAP for at in _CELLS}
    return page, start + max(ages, key=ages.__getitem__)
