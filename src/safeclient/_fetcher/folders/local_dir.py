"""A prefix as a folder in the cache, with the files that the prefix had at one moment."""

import contextlib
import functools
import os
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from safeclient._cache.access.folder import File, Folder
from safeclient._cache.stamp import fingerprint_of
from safeclient._cache.store import Store
from safeclient._concurrency.wait import shielded
from safeclient._errors import (
    InvalidArgumentError,
    NotFoundError,
    ObjectChangedError,
    releasing_frames,
)
from safeclient._fetcher.folders.by_size import groups_by_size
from safeclient._fetcher.folders.exclude import Excluded
from safeclient._fetcher.folders.plan import make_plan
from safeclient._fetcher.folders.tree import Contents, Entry, Tree
from safeclient._fetcher.origin import BackendOrigin
from safeclient._fetcher.snapshot import Snapshot
from safeclient._interrupts import unless_interrupt
from safeclient._job.job_counters import waiting
from safeclient._local_files.local_tree import file_name
from safeclient._transfer.bulk import run_all, threaded
from safeclient._util.text import printable

_TRIES = 5
_LONGEST_NAME = 255
_WAY_OUT = "leave out the files that change, with exclude="


class LocalDir:
    def __init__(self, source: Tree, in_cache: Tree, store: Store, excluded: Excluded) -> None:
        self._source, self._in_cache, self._excluded = source, in_cache, excluded
        self._store = store.checking_once()  # a listing's versions hold, whatever the cache's rule
        self._folder: Folder | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[Path]:
        try:
            yield self._open()
        finally:
            try:
                self._close()
            finally:
                self._close()  # a signal handler's exception may have cut the first short

    def _close(self) -> None:
        if self._folder:
            self._folder.close()

    @releasing_frames
    @shielded
    @waiting
    def _open(self) -> Path:
        source, listed = self._source, self._list()
        label = file_name(source.root.rstrip("/").rpartition("/")[2])
        if label in ("", ".", "..") or _is_too_long(label):
            label = "files"
        for _ in range(_TRIES):
            folder = self._store.folder(label, self._files(listed), source.requests.timeout)
            self._folder = folder
            filling = functools.partial(folder.fill, _run_all, source.root)
            try:
                path = self._store.layout.translating_errors(filling)
            except unless_interrupt(ObjectChangedError, NotFoundError) as error:
                self._close()
                if listed == (listed := self._list()) and isinstance(error, NotFoundError):
                    raise
                continue
            # An upload may have been under way, and have gone on while the files were downloaded.
            if folder.was_cached or listed == (listed := self._list()):
                return path
            self._close()
        raise ObjectChangedError(
            f"{source.root} changed during each of {_TRIES} downloads, and a folder never mixes"
            f" versions. Wait until it has been written, or {_WAY_OUT}"
        )

    def _list(self) -> dict[str, Entry]:
        source = self._source
        contents = source.contents(follow_links=True)
        plan = make_plan(source, contents, self._in_cache, Contents(), self._excluded, False)
        for error in plan.refused.values():
            if not isinstance(error, InvalidArgumentError):
                raise error
            raise self._refusal(str(error).removeprefix("skipped "))
        for name in filter(_is_too_long, map(file_name, plan.wanted)):
            raise self._refusal(f"{source.root}{name}: no file can have so long a name")
        if not plan.wanted:
            raise NotFoundError(f"exclude leaves none of the files under {source.root}")
        return {name: Entry(entry.size, entry.etag) for name, entry in plan.wanted.items()}

    def _refusal(self, why: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._source.root} cannot be a folder because of {printable(why)}. Leave that out"
            " with exclude="
        )

    def _files(self, listed: dict[str, Entry]) -> list[File]:
        source, requests, snapshot = self._source, self._source.requests, Snapshot(_WAY_OUT)
        root = source.backend.parse(source.root, as_prefix=True)
        identity = requests.reader(source.backend, root, self._store).identity

        def file(name: str, entry: Entry) -> File:
            held = snapshot.url(source.url(name), fingerprint_of(entry.etag))

            def origin() -> BackendOrigin:
                return BackendOrigin(requests.context_for(held), held.reader(identity), held)

            return File(file_name(name), requests.cache_name(held), entry.size, held.listed, origin)

        return [file(*each) for each in listed.items()]


def _run_all(job: Callable[[File], Coroutine[Any, Any, None]], files: list[File]) -> None:
    """A model's few small files do not hold up its large ones."""

    def run(group: tuple[list[File], int]) -> None:
        run_all(job, *group, lambda result: None, uses_disk=True)

    groups = groups_by_size(files, lambda file: file.size)
    run_all(threaded(run), groups[::-1], len(groups), lambda result: None)


def _is_too_long(path: str) -> bool:
    return max(map(len, os.fsencode(path).split(b"/"))) > _LONGEST_NAME
