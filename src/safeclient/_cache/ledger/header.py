"""The ledger's first bytes: totals, counters, and the change that is under way.

It is written by one `pwrite` within one page, which no signal can cut in two.
"""

import dataclasses
import enum
import operator
import struct
from dataclasses import dataclass

from zlib_ng import zlib_ng

from safeclient._cache.entry import CRC_RESIDUE, PREFETCHED, RECORD, RESIDENT, Entry
from safeclient._cache.layout import BLOCK
from safeclient._cache.policy import (
    HitHistory,
    PrefetchOptions,
    prefetch_budget,
    room_beside_residents,
)

SIZE = 512
TABLE_AT = 2 * BLOCK  # the hit counters lie between
BUCKET_CHARGE = 2 * BLOCK  # a page of records, and a block of the folder that lists their files
_FIXED_CHARGE = TABLE_AT + 4 * BLOCK  # with the first block of each of four folders
NO_LIMIT = (1 << 50) - 1  # while no user has named one; some of the disk is still left free

_MAGIC = b"sfcache1"
LOCKLESS_FIELDS = struct.Struct("<8xQQQ")  # buckets, misses, entries: all that a hit needs
_BUCKETS_AND_CHANGE = struct.Struct("<8xQ120xQ")


class Change(enum.IntEnum):
    NOTHING, WRITE, PUBLISH, REMOVE, SPLIT, REPAIR = range(6)


_MOVING_RECORDS = Change.SPLIT, Change.REPAIR


@dataclass(slots=True)
class Header:
    buckets: int = 0
    misses: int = 0
    entries: int = 0
    writes: int = 0
    limit: int = 0  # zero until an opener sets it
    stored: int = 0  # all entries, in whole blocks like the next four
    resident: int = 0
    prefetched: int = 0
    reserved: int = 0  # downloads in flight
    folder_excess: int = 0  # what the folders were last seen to take beyond their allowance
    evictions: int = 0
    prefetches: int = 0
    prefetches_evicted: int = 0
    uncached: int = 0
    usual_prefetch: int = 0
    thrash_reported: bool = False
    change: int = Change.NOTHING
    change_at: int = 0
    cleaned_at: float = 0.0
    boot: bytes = b""
    change_record: bytes = b""
    history: HitHistory = dataclasses.field(default_factory=HitHistory)

    @property
    def overhead(self) -> int:
        return _FIXED_CHARGE + self.buckets * BUCKET_CHARGE + self.folder_excess

    @property
    def used(self) -> int:
        return self.overhead + self.stored + self.reserved

    @property
    def capacity(self) -> int:
        return self.limit - self.overhead

    def may_prefetch(self, size: int, options: PrefetchOptions, already_reserved: int = 0) -> bool:
        is_alone = self.prefetched + self.reserved == already_reserved
        return is_alone or size - already_reserved <= self.prefetch_room(options)

    def prefetch_room(self, options: PrefetchOptions) -> float:
        most = prefetch_budget(self.capacity, options.is_starved, options.share)
        if not options.may_displace:
            most = min(most, room_beside_residents(self.resident, self.capacity))
        return most - self.prefetched - self.reserved

    def count(self, entry: Entry, sign: int) -> None:
        size = sign * entry.charge
        self.entries += sign
        self.stored += size
        if entry.state == RESIDENT:
            self.resident += size
        elif entry.state == PREFETCHED:
            self.prefetched += size

    def pack(self) -> bytes:
        body = _BODY.pack(_MAGIC, *_own_fields(self), *history_fields(self.history))
        return body + zlib_ng.crc32(body).to_bytes(4, "little")


_OWN = [field.name for field in dataclasses.fields(Header)][:-1]
_own_fields = operator.attrgetter(*_OWN)
history_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(HitHistory)))
_BODY = struct.Struct(f"<8s18qd16s{RECORD.size}s4q2d")


def unpack(raw: bytes) -> Header | None:
    """None if it is missing or damaged."""
    if not _is_intact(raw):
        return None
    values = _BODY.unpack_from(raw)[1:]
    return Header(*values[: len(_OWN)], HitHistory(*values[len(_OWN) :]))  # type: ignore[call-arg]


def buckets_at_rest(raw: bytes) -> int:
    """Zero if it is missing or damaged, or while records are being moved."""
    buckets, change = _BUCKETS_AND_CHANGE.unpack_from(raw) if _is_intact(raw) else (0, 0)
    return 0 if change in _MOVING_RECORDS else buckets


def _is_intact(raw: bytes) -> bool:
    end = _BODY.size + 4
    return raw.startswith(_MAGIC) and len(raw) >= end and zlib_ng.crc32(raw[:end]) == CRC_RESIDUE
