"""A local folder's contents with its links told apart, and the checks that local names need."""

import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import NamedTuple

from safeclient._errors import from_os_error
from safeclient._interrupts import unless_interrupt
from safeclient._local_files.partial_files import PARTIAL_NAME, STAGING_AREA
from safeclient._util.arguments import check_local_path

_FILE_URL = re.compile(r"file://(?:localhost)?(/.*)", re.IGNORECASE | re.DOTALL)


class Found(NamedTuple):
    path: str
    is_link: bool
    is_folder: bool
    error: Exception | None = None  # why the folder could not be listed


def as_local_path(name: str, text: str, instead: str) -> str:
    """The path that the argument `name` gives. A URL other than `file://` is refused."""
    if match := _FILE_URL.fullmatch(text):
        return urllib.parse.unquote(match[1], errors="surrogateescape")
    return check_local_path(name, text, instead)


def file_name(key: str) -> str:
    """The key's own UTF-8 bytes, whatever the locale."""
    return os.fsdecode(key.encode(errors="surrogateescape"))


def key_of(name: str) -> str:
    """The name's own bytes as UTF-8, whatever the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def is_unfinished(name: str) -> bool:
    return name == STAGING_AREA or bool(PARTIAL_NAME.fullmatch(name))


def walk(
    folder: str,
    follow_links: bool,
    depth: int | None = None,
    start: str = "",
    above: frozenset[str] = frozenset(),
) -> Iterator[Found]:
    """Everything down to `depth` levels under the names in `folder` that begin with `start`.

    A link that is not followed counts as a file. One that leads back to a folder that it lies in
    counts as an empty folder. Our own unfinished files are left out.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        with os.scandir(folder) as entries:
            found = sorted(
                _found(each, follow_links) for each in entries if _is_wanted(each, start)
            )
    except unless_interrupt(OSError) as error:
        yield Found(folder, False, True, from_os_error(error, f"cannot list {folder!r}", folder))
        return
    for each in found:
        yield each
        if each.is_folder and depth != 1:
            yield from walk(each.path, follow_links, depth and depth - 1, "", above | {real})


def _is_wanted(entry: os.DirEntry[str], start: str) -> bool:
    return entry.name.startswith(start) and not is_unfinished(entry.name)


def _found(entry: os.DirEntry[str], follow_links: bool) -> Found:
    if entry.is_symlink():
        return Found(entry.path, True, follow_links and os.path.isdir(entry.path))
    return Found(entry.path, False, entry.is_dir())
