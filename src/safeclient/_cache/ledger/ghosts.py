"""The ghost list: when evicted objects were last read, kept in the buckets' free places.

A ghost is only a hint. A new record, a split or a repair may wipe it, and nothing checks it. It
leaves a place's state at zero, so the place stays free to every reader of the format.
"""

import math
import struct

from safeclient._cache import syscalls
from safeclient._cache.entry import RECORD, STATE_AT, Entry
from safeclient._cache.ledger.table import Page
from safeclient._cache.policy import Ghost

_CELL = struct.Struct("<3sBI")  # part of the digest; the interval before, as a logarithm; the tick
_CELLS = [at for at in range(0, RECORD.size, _CELL.size) if not 0 <= STATE_AT - at < _CELL.size]
_EMPTY = bytes(_CELL.size)
_WRAP = 1 << 32
_STEPS_TO_DOUBLE = 7
_LEFT_TO_RECORDS = 2  # free places that new records will take next


def look_up(candidates: tuple[Page, Page], digest: bytes, tick: int) -> Ghost | None:
    if not (found := _find(candidates, digest)):
        return None
    _, interval, used = _CELL.unpack_from(found[0].raw, found[1])
    before = 2 ** ((interval - 1) / _STEPS_TO_DOUBLE) if interval else math.inf
    return Ghost(idle=(tick - used) % _WRAP, idle_before=before)


def add(fd: int, candidates: tuple[Page, Page], entry: Entry, tick: int) -> None:
    interval = 0
    if found := _find(candidates, entry.digest):
        ticks = (entry.tick - _CELL.unpack_from(found[0].raw, found[1])[2]) % _WRAP
        interval = 1 + round(_STEPS_TO_DOUBLE * math.log2(ticks + 1))
    if found := found or _cell_to_replace(candidates, entry.nonce, tick):
        cell = _CELL.pack(_key(entry.digest), interval, entry.tick % _WRAP)
        syscalls.pwrite(fd, cell, found[0].offset + found[1])


def _key(digest: bytes) -> bytes:
    """Bytes that play no part in the choice of bucket."""
    return digest[5:8]


def _find(candidates: tuple[Page, Page], digest: bytes) -> tuple[Page, int] | None:
    key = _key(digest)
    for page in candidates:
        at, end = -1, len(page.states) * RECORD.size
        while (at := page.raw.find(key, at + 1, end)) >= 0:
            place, within = divmod(at, RECORD.size)
            if within in _CELLS and not page.states[place]:
                return page, at
    return None


def _cell_to_replace(
    candidates: tuple[Page, Page], chance: int, tick: int
) -> tuple[Page, int] | None:
    """An empty cell, or else the oldest of one place's."""
    places = [
        (page, place * RECORD.size)
        for place in reversed(
            range(min(map(len, candidates)) + _LEFT_TO_RECORDS, len(candidates[0].states))
        )
        for page in candidates
        if not page.states[place] and place >= len(page) + _LEFT_TO_RECORDS
    ]
    for page, start in places:
        if page.raw.startswith(_EMPTY, start + _CELLS[-1]):  # cells are taken in order
            return page, next(start + c for c in _CELLS if page.raw.startswith(_EMPTY, start + c))
    if not places:
        return None
    page, start = places[chance % len(places)]
    ages = {at: (tick - _CELL.unpack_from(page.raw, start + at)[2]) % _WRAP for at in _CELLS}
    return page, start + max(ages, key=ages.__getitem__)
