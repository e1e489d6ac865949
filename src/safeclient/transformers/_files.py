"""A checkpoint's files on their way between a disk and a store."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from safeclient._backends.file_source import restating_errors
from safeclient._concurrency.wait import check_cancelled
from safeclient._fetcher.folders.compare import COMMON_PART_SIZE
from safeclient._http.checksums import Crc32
from safeclient._interrupts import unless_interrupt
from safeclient.torch._checkpoint.folder import Folder
from safeclient.transformers._saves import Content

FILES_AT_ONCE = 4  # a large one has many parts on their way by itself
_CHUNK = 4 * 2**20
_MOST_PARTS = 9000


def link_or_copy(source: Path, destination: Path) -> None:
    with restating_errors(f"cannot hold on to {str(source)!r}", str(source)):
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source.resolve(), destination)
        except unless_interrupt(OSError):  # a mounted bucket has no links
            shutil.copyfile(source, destination)


def content_of(path: Path, take: Callable[[bytes], object] = len) -> Content:
    crc = Crc32()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            check_cancelled()
            take(chunk)
            crc = crc.extended(chunk)
    return Content(crc.length, crc.value)


def upload(path: Path, folder: Folder, name: str) -> Content:
    """Not by `upload_file`, which takes the removal of a file's other link for a change to it."""
    # R2 wants parts of one size.
    part_size = max(COMMON_PART_SIZE, path.stat().st_size // _MOST_PARTS)
    with folder.fetcher.open(folder / name, "wb", part_size=part_size) as writer:
        return content_of(path, writer.write)
