"""The checksums that torch's format has no place for. This is stored data: see `VERSION`.

It is one line of JSON, and then the CRC32 of that line in hexadecimal:

    {"version": 1, "ranks": 2, "metadata": CRC, "items": {FILE: {OFFSET: CRC}}}
"""

import contextlib
import json
from typing import NamedTuple

from safeclient._errors import IntegrityError, TransferError
from safeclient._http.checksums import Crc32
from safeclient.torch._checkpoint.folder import SIDE_FILE, Folder, own_name, save_ids_in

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
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            fields = json.loads(line)
            if (version := fields.pop("version")) != VERSION:
                raise TransferError(
                    f"{url} has the format version {version!r}, and this safeclient reads "
                    f"{VERSION}: upgrade it"
                )
            side = cls(**fields)
            crcs = (crc for by_offset in side.items.values() for crc in by_offset.values())
            types = {type(number) for number in (side.ranks, side.metadata, *crcs)}
            if types == {int} and side.ranks in RANK_COUNTS:
                return side
        raise damaged(url, "it is not a checkpoint's side file")


def find_side_file(folder: Folder, name: str, metadata: bytes) -> tuple[str, SideFile | None]:
    """The ID of the save that stored this metadata, or "" for another writer, and its side file."""
    save_ids = sorted(save_ids_in(metadata))
    # Damage can give a second ID, and cannot hide the first, which stands there twice.
    for save_id in save_ids:
        if side := read_side_file(folder, name, metadata, save_id):
            return save_id, side
    return min(save_ids, default=""), None


def read_side_file(
    folder: Folder, name: str, metadata: bytes, save_id: str, rank: int = 0
) -> SideFile | None:
    """Raises `IntegrityError` unless it matches `metadata`, which was read from the file `name`."""
    side_name = own_name(SIDE_FILE, save_id, rank)
    stored = folder.read(side_name)
    if stored is None:
        return None
    side = SideFile.decode(stored, folder / side_name)
    if side.metadata != crc_of(metadata):
        advice = f"If it was edited on purpose, remove {side_name}"
        raise damaged(folder / name, f"it does not match its checksum. {advice}")
    return side


def damaged(url: str, why: str) -> IntegrityError:
    error = IntegrityError(f"{url} is damaged: {why}")
    error.url = url
    return error
