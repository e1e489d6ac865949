"""A local folder or a prefix in a bucket, and all that is in it, under names that fit both."""

import dataclasses
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safeclient._backends.file_source import file_etag
from safeclient._backends.local import LocalBackend
from safeclient._backends.stores import is_web, shown
from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._fetcher.base import BaseFetcher, list_whole, requests_of, writes_of
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files import local_tree
from safeclient._transfer.listing import list_in_parallel

_COARSEST_FILE_TIME = 2.0


class Entry(NamedTuple):
    size: int
    etag: str  # empty for a link that is not followed, or a special file
    is_settled: bool = True  # or else another edit could leave the same ETag


@dataclasses.dataclass
class Contents:
    """By name below the root. A folder's name ends in "/", as does a marker's among the files."""

    files: dict[str, Entry] = dataclasses.field(default_factory=dict)
    folders: list[str] = dataclasses.field(default_factory=list)  # local ones, parents first
    links: set[str] = dataclasses.field(default_factory=set)
    unreadable: dict[str, Exception] = dataclasses.field(default_factory=dict)


class Tree:
    def __init__(self, fetcher: BaseFetcher, url: str) -> None:
        self.fetcher, self.requests, self.writes = fetcher, requests_of(fetcher), writes_of(fetcher)
        self.backend = self.requests.backend_for(url)
        if is_web(url):
            raise InvalidArgumentError(f"{shown(url)} cannot be listed: the web has no folders")
        self.is_local = isinstance(self.backend, LocalBackend)
        self.root = str(self.backend.parse(url, as_prefix=True)).removesuffix("/") + "/"
        self._parsed = self.backend.parse(self.root, as_prefix=True)

    @property
    def place(self) -> str:
        """The same for each spelling of the root."""
        if self.is_local:
            return os.path.join(os.path.realpath(self.root), "")
        return self.backend.cache_name(self._parsed)

    @property
    def is_bucket(self) -> bool:
        return getattr(self._parsed, "key", None) == ""

    def url(self, name: str) -> str:
        return self.root + (local_tree.file_name(name) if self.is_local else name)

    def overlaps(self, other: "Tree") -> bool:
        if self.is_local and other.is_local:
            return are_nested(self.root, other.root) or goes_through(self.root, other.root)
        return self.place.startswith(other.place) or other.place.startswith(self.place)

    def contents(self, follow_links: bool = False, with_scratch: bool = False) -> Contents:
        """Raises if a store's listing fails. Nothing is in a folder that does not exist."""
        if self.is_local:
            return self._walk(follow_links)
        files = {}
        if with_scratch:
            listing = list_in_parallel(
                requests_of(self.fetcher).contexts(self.root, as_prefix=True)
            )
        else:
            listing = list_whole(self.fetcher, self.root)
        for info in listing:
            if info.url.startswith(self.root):
                files[info.url.removeprefix(self.root)] = Entry(info.size, info.etag)
        return Contents(files)

    def delete(self, names: Iterable[str]) -> None:
        """A link goes, and what it leads to stays."""
        self.writes.delete(map(self.url, sorted(names)))

    def remove_if_empty(self, folders: Iterable[str]) -> None:
        for name in sorted(folders, reverse=True):
            self.backend.remove_folder(self.url(name))

    def _walk(self, follow_links: bool) -> Contents:
        contents, settled_before = Contents(), time.time() - _COARSEST_FILE_TIME
        if not os.path.lexists(path := self.root.rstrip("/") or "/"):
            return contents
        if os.path.isfile(path):
            raise InvalidArgumentError(f"{path} is a file, and not a folder")
        for found in local_tree.walk(self.root, follow_links):
            name = local_tree.key_of(found.path[len(self.root) :])
            if found.is_link:
                contents.links.add(name)
            if found.error and not name:
                raise found.error
            if found.error:
                contents.unreadable[f"{name}/"] = found.error
            elif found.is_folder:
                contents.folders.append(f"{name}/")
            else:
                try:
                    status = os.stat(found.path, follow_symlinks=follow_links)
                except unless_interrupt(OSError) as error:
                    if found.is_link or not isinstance(error, FileNotFoundError):
                        action = f"cannot read {found.path!r}"
                        contents.unreadable[name] = from_os_error(error, action, found.path)
                    continue
                etag = file_etag(status) if stat.S_ISREG(status.st_mode) else ""
                contents.files[name] = Entry(status.st_size, etag, status.st_ctime < settled_before)
        return contents


def is_marker(name: str, entry: Entry) -> bool:
    """Consoles make such an empty object to stand for a folder."""
    return not entry.size and (not name or name.endswith("/"))


def are_nested(one: str, other: str) -> bool:
    return _lies_in(one, other) or _lies_in(other, one)


def goes_through(path: str, folder: str) -> bool:
    """Whether removing a link in the folder could break the path."""
    return any(_lies_in(str(each), folder) for each in Path(os.path.abspath(path)).parents)


def _lies_in(path: str, folder: str) -> bool:
    real = Path(os.path.realpath(path))
    for each in real, *real.parents:
        with ignoring(OSError):
            if each.samefile(folder):  # also through a second mount
                return True
    return real.is_relative_to(os.path.realpath(folder))
