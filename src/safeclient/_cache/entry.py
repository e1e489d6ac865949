"""One cached object: its record in the ledger and its file.

A file's name holds its size and checksum, and is never used again for other bytes. So a record
that is stale, torn or damaged can lead to no file, but not to a wrong one.
"""

import functools
import hashlib
import os
import re
import struct
from typing import NamedTuple

from zlib_ng import zlib_ng

from safeclient._cache import stamp
from safeclient._cache.layout import BLOCK, charge
from safeclient._cache.origin import Progress
from safeclient._errors import CacheError

# States. Zero marks a free slot in the table.
RESIDENT = 1  # kept from epoch to epoch
PROBATION = 2  # in the window that other objects pass through
PREFETCHED = 3  # protected until its first read
RETIRED = 4  # replaced or cleared while pinned: counted, but never found

# Flags.
UNREAD = 1  # its first read is a miss
UNCHECKED = 2  # may have met a power cut, so its checksum is tested before use

_FACTS = struct.Struct(f"<16sQIIHBBId{stamp.SIZE}s")
USE = struct.Struct("<dQ")  # hits write this without the lock, so the record's CRC leaves it out
RECORD = struct.Struct(f"{_FACTS.format}4xdQ")
STATE_AT = 34
USE_AT = RECORD.size - USE.size
CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any bytes that end in their own

_FILE_NAME = re.compile(r"([0-9a-f]{32})-(0|[1-9a-f][0-9a-f]{0,12})-([0-9a-f]{8})([0-9a-f]{8})")
_CRC_AND_NONCE = struct.Struct(">II")
_PIECE = 1 << 20


class Entry(NamedTuple):
    digest: bytes
    size: int
    crc: int
    nonce: int
    subdirectory: int
    state: int
    flags: int = 0
    prefetcher: int = 0  # the token of the process that asked for it
    validated: float = 0.0
    stamp: bytes = b""
    used: float = 0.0  # while PREFETCHED, the end of its lease
    tick: int = 0  # the node's count of misses at its last use
    offset: int = 0  # of the record in the ledger; not stored

    @property
    def charge(self) -> int:
        """An empty object counts a block too, or evicting it would never make room."""
        return charge(self.size) or BLOCK

    def path(self, root: str) -> str:
        ending = _CRC_AND_NONCE.pack(self.crc, self.nonce).hex()
        return f"{root}/objects-{self.subdirectory}/{self.digest.hex()}-{self.size:x}-{ending}"

    def same_file(self, other: "Entry") -> bool:
        return self[:5] == other[:5]

    def pack(self) -> bytes:
        facts = _FACTS.pack(*self[:10])
        return facts + zlib_ng.crc32(facts).to_bytes(4, "little") + USE.pack(self.used, self.tick)


def unpack(page: bytes, at: int, offset: int) -> Entry:
    return tuple.__new__(Entry, (*RECORD.unpack_from(page, at), offset))


def is_intact(page: bytes, at: int) -> bool:
    return zlib_ng.crc32(page[at : at + USE_AT]) == CRC_RESIDUE


def from_file_name(name: str, subdirectory: int) -> Entry | None:
    """All that a file's name tells, or None if the file is not ours."""
    match = _FILE_NAME.fullmatch(name)
    if not match:
        return None
    size, crc, nonce = (int(number, 16) for number in match.groups()[1:])
    return Entry(bytes.fromhex(match[1]), size, crc, nonce, subdirectory, RESIDENT, UNCHECKED)


def digest_of(name: str) -> bytes:
    hashing = _empty_hash().copy()  # which takes half as long as making one
    hashing.update(name.encode("utf-8", "surrogatepass"))
    return hashing.digest()[:16]


def new_hash() -> "hashlib.blake2s":
    try:
        return hashlib.blake2s(usedforsecurity=False)
    except (AttributeError, TypeError, ValueError) as error:  # FIPS builds differ in how
        raise CacheError(
            f"the cache names its files by BLAKE2s, which this Python refuses ({error}): use a"
            " Python that allows it outside of security, or work without a cache"
        ) from error


_empty_hash = functools.cache(new_hash)


def checksum(fd: int, size: int, progress: Progress = lambda size: None) -> int:
    crc = 0
    for offset in range(0, size, _PIECE):
        crc = zlib_ng.crc32(os.pread(fd, min(_PIECE, size - offset), offset), crc)
        progress(_PIECE)
    return crc


def matches_checksum(entry: Entry, fd: int) -> bool:
    return os.fstat(fd).st_size == entry.size and checksum(fd, entry.size) == entry.crc
