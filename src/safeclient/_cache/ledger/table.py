"""The ledger's records: a hash table on disk, one page to a bucket.

It grows by splitting one bucket at a time (linear hashing), so no operation depends on its size.
A record lies in either of two buckets, which keeps them from overflowing. Pages are read, never
mapped: a ledger cut short from outside must not kill its readers with SIGBUS.
"""

import functools
import itertools
import os
import struct
from collections.abc import Iterator

from safeclient._cache import syscalls
from safeclient._cache.entry import RECORD, RETIRED, STATE_AT, Entry, is_intact, unpack
from safeclient._cache.layout import BLOCK
from safeclient._cache.ledger.header import TABLE_AT

LOAD = 20  # records to a bucket, on average
SLOTS = 36
_CROWDED = 26
_END = SLOTS * RECORD.size
_TICKS = struct.Struct("<" + f"{RECORD.size - 8}xQ" * SLOTS)
_HASHES = struct.Struct("<QQ")


class CorruptLedgerError(Exception):
    """The ledger disagrees with itself or with the folder, and needs a repair."""


def candidate_buckets(digest: bytes, buckets: int) -> tuple[int, int]:
    first, second = _HASHES.unpack(digest)
    mask = (1 << buckets.bit_length()) - 1
    first &= mask
    second &= mask
    return (
        first if first < buckets else first & mask >> 1,
        second if second < buckets else second & mask >> 1,
    )


def belongs(entry: Entry, bucket: int, buckets: int) -> bool:
    return bucket in candidate_buckets(entry.digest, buckets)


def next_to_split(buckets: int) -> int:
    return buckets - (1 << buckets.bit_length() - 1)


def lockless_lookup(fd: int, digest: bytes, buckets: int) -> Entry | None:
    """Look a record up without the lock. Beside a writer, this may miss it or find it torn."""
    for bucket in candidate_buckets(digest, buckets):
        offset = TABLE_AT + bucket * BLOCK
        page = os.pread(fd, _END, offset)
        at = page.find(digest)
        while at >= 0 and len(page) == _END and not at % RECORD.size:
            if page[at + STATE_AT] != RETIRED:
                return unpack(page, at, offset + at)
            at = page.find(digest, at + RECORD.size)
    return None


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

    def in_state(self, state: int) -> Iterator[Entry]:
        slot = -1
        while (slot := self.states.find(state, slot + 1)) >= 0:
            yield self._entry(slot * RECORD.size)

    def unused_since(self, state: int, tick: float) -> list[Entry]:
        """The entries in a state whose last use was before `tick`."""
        ticks = _TICKS.unpack_from(self.raw)
        if min(itertools.compress(ticks, self.states), default=tick) >= tick:
            return []
        slots = enumerate(zip(self.states, ticks, strict=True))
        return [
            self._entry(n * RECORD.size) for n, (s, used) in slots if used < tick and s == state
        ]

    def with_digest(self, digest: bytes) -> Iterator[Entry]:
        at = -1
        while (at := self.raw.find(digest, at + 1)) >= 0:
            if not at % RECORD.size:
                yield self._entry(at)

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
    page = first if len(first) < _CROWDED or len(first) <= len(second) else second
    slot = page.states.find(0)
    return None if slot < 0 else page.offset + slot * RECORD.size


def write_page(fd: int, bucket: int, entries: list[Entry]) -> None:
    records = b"".join(entry.pack() for entry in entries)
    syscalls.pwrite(fd, records.ljust(_END, b"\0") + _stamp(bucket), TABLE_AT + bucket * BLOCK)


@functools.lru_cache(maxsize=256)
def _stamp(bucket: int) -> bytes:
    return (b"bucket %d" % bucket).ljust(BLOCK - _END, b"\0")
