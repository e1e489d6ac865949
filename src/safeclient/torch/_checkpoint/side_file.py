"""The checksums that torch's format has no place for. This is stored data: see `VERSION`.

It is one line of JSON, and then the CRC32 of that line in hexadecimal:

    {"version": 1, "ranks": 2, "metadata": CRC, "items": {FILE: {OFFSET: CRC}}}
"""

import json
from typing import NamedTuple

from safeclient._errors import IntegrityError, TransferError, suppress
from safeclient._http.checksums import Crc32

VERSION = 1
RANK_COUNTS = range(1, 2**20 + 1)  # readers do some work for each rank


def crc_of(data: bytes | memoryview) -> int:
    return Crc32.of(data).value


class SideFile(NamedTuple):
    ranks: int
    metadata: int  # the CRC32 of the pickle
    items: dict[str, dict[str, int]]  # the CRC32 of each item, by file and offset

    def encode(self) -> bytes:
        line = json.dumps({"version": VERSION, **self._asdict()}, separators=(",", ":")).encode()
        return b"%s\n%08x\n" % (line, crc_of(line))

    @classmethod
    def decode(cls, data: bytes, url: str) -> "SideFile":
        line, _, rest = data.partition(b"\n")
        if rest != b"%08x\n" % crc_of(line):
            raise damaged(url, "it does not match its own checksum")
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            fields = json.loads(line)
            if (version := fields.pop("version")) != VERSION:
                raise TransferError(
                    f"{url} has the format version {version!r}, and this safeclient reads "
                    f"{VERSION}: upgrade it"
                )
            side = cls(**fields)
            crcs = (crc for by_offset in side.items.values() for crc in by_offset.values())
            if {*map(type, (side.ranks, side.metadata, *crcs))} == {
                int
            } and side.ranks in RANK_COUNTS:
                return side
        raise damaged(url, "it is not a checkpoint's side file")


def damaged(url: str, why: str) -> IntegrityError:
    error = IntegrityError(f"{url} is damaged: {why}")
    error.url = url
    return error
