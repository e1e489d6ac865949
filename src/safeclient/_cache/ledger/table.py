"""The ledger's records: a hash table on disk, one page to a bucket.

It grows by splitting one bucket at a time (linear hashing), so no operation depends on its size.
A record lies in either of two buckets, which keeps them from overflowing. Pages are read, never
mapped: a ledger cut short from outside must not kill its readers with SIGBUS.
"""

import functools
import itertools
import os
import struct

from safeclient._cache import syscalls
from safeclient._cache.entry import RECORD, RETIRED, STATE_AT, Entry, is_intact, unpack
from safeclient._cache.layout import BLOCK
from safeclient._cache.ledger.header import TABLE_AT

LOAD = 20  # records to a bucket, on average
SLOTS = 36
_CROWDED = 26
_END = SLOTS * RECORD.size
_TELLING_BYTE = 15  # of a digest; it plays no part in the choice of bucket
_TICKS = struct.Struct("<" + f"{RECORD.size - 8}xQ" * SLOTS)
_HASHES = struct.Struct("<QQ")


class CorruptLedgerError(Exception):
    """The ledger disagrees with itself or with the folder, and needs a repair."""


def candidate_buckets(digest: bytes, buckets: int) -> tuple[int, int]:
    """A packed record will do for `digest`, since it starts with one."""
    first, second = _HASHES.unpack_from(digest)
    mask = (1 << buckets.bit_length()) - 1
    first &= mask
    second &= mask
    return (
        first if first < buckets else first & mask >> 1,
        second if second < buckets else second & mask >> 1,
    )


def next_to_split(buckets: int) -> int:
    return buckets - (1 << buckets.bit_length() - 1)


def lockless_lookup(fd: int, digest: bytes, buckets: int) -> Entry | None:
    """Look a record up without the lock. Beside a writer, this may miss it or find it torn."""
    for bucket in candidate_buckets(digest, buckets):
        offset = TABLE_AT + bucket * BLOCK
        page = os.pread(fd, _END, offset)
        at = _find(page, digest) if len(page) == _END else -1
        while at >= 0:
            if page[at + STATE_AT] != RETIRED:
                return unpack(page, at, offset + at)
            at = _find(page, digest, at // RECORD.size + 1)
    return None


def _find(page: bytes, digest: bytes, slot: int = 0) -> int:
    """Where the next record of this digest starts, or -1. One byte of each rules most out."""
    column = page[_TELLING_BYTE : _END : RECORD.size]
    while (slot := column.find(digest[_TELLING_BYTE], slot) + 1) > 0:
        if page.startswith(digest, at := (slot - 1) * RECORD.size):
            return at
    return -1


class Page:
    """A bucket as it was when read under the lock."""

    __slots__ = ("offset", "raw", "states")

    def __init__(self, fd: int, bucket: int, is_trusted: bool = True) -> None:
        self.offset = TABLE_AT + bucket * BLOCK
        self.raw = syscalls.pread(fd, BLOCK, self.offset)
        self.states = self.raw[STATE_AT : _END : RECORD.size]
        if is_trusted and self.raw[_END:] != _stamp(bucket):
            raise CorruptLedgerError

    def __len__(self) -> int:
        return SLOTS - self.states.count(0)

    def in_state(self, state: int) -> list[Entry]:
        found, slot = [], -1
        while (slot := self.states.find(state, slot + 1)) >= 0:
            found.append(self._entry(slot * RECORD.size))
        return found

    def unused_since(self, state: int, tick: float) -> list[Entry]:
        """The entries in a state whose last use was before `tick`."""
        ticks = _TICKS.unpack_from(self.raw)
        if min(itertools.compress(ticks, self.states), default=tick) >= tick:
            return []
        slots = enumerate(zip(self.states, ticks, strict=True))
        return [
            self._entry(n * RECORD.size) for n, (s, used) in slots if used < tick and s == state
        ]

    def with_digest(self, digest: bytes) -> list[Entry]:
        found, slot = [], 0
        while (at := _find(self.raw, digest, slot)) >= 0:
            found.append(self._entry(at))
            slot = at // RECORD.size + 1
        return found

    def divide(self, buckets: int) -> tuple[list[bytes], list[bytes]]:
        """The packed records that belong here in a table of this size, and the others."""
        bucket = (self.offset - TABLE_AT) // BLOCK
        staying: list[bytes] = []
        moving: list[bytes] = []
        for at in self._taken():
            if not is_intact(self.raw, at):
                raise CorruptLedgerError
            record = self.raw[at : at + RECORD.size]
            (staying if bucket in candidate_buckets(record, buckets) else moving).append(record)
        return staying, moving

    def entries(self) -> list[Entry]:
        return [self._entry(at) for at in self._taken()]

    def intact_entries(self) -> list[Entry]:
        intact = (at for at in self._taken() if is_intact(self.raw, at))
        return [unpack(self.raw, at, self.offset + at) for at in intact]

    def _taken(self) -> list[int]:
        return [slot * RECORD.size for slot, state in enumerate(self.states) if state]

    def _entry(self, at: int) -> Entry:
        if not is_intact(self.raw, at):
            raise CorruptLedgerError
        return unpack(self.raw, at, self.offset + at)


def free_slot(first: Page, second: Page) -> int | None:
    """Where a new record goes. The first bucket is preferred, since a hit looks there first."""
    taken = len(first)
    page = first if taken < _CROWDED or taken <= len(second) else second
    slot = page.states.find(0)
    return None if slot < 0 else page.offset + slot * RECORD.size


def write_page(fd: int, bucket: int, records: list[bytes]) -> None:
    page = b"".join(records).ljust(_END, b"\0") + _stamp(bucket)
    syscalls.pwrite(fd, page, TABLE_AT + bucket * BLOCK)


@functools.lru_cache(maxsize=256)
def _stamp(bucket: int) -> bytes:
    return (b"bucket %d" % bucket).ljust(BLOCK - _END, b"\0")
