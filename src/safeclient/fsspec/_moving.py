"""fsspec's calls that copy, move and remove. A removal never goes through a link."""

import collections
import contextlib
import errno
import functools
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._backends.base import refuse_to_write
from safeclient._backends.file_source import restating_errors
from safeclient._backends.stores import is_web, shown
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    releasing_frames,
)
from safeclient._fetcher import jobs
from safeclient._fetcher.base import requests_of, writes_of
from safeclient._http.failures import NO_SUCH_BUCKET
from safeclient._local_files import atomic_file
from safeclient._look_ahead.window import fetch_all
from safeclient._transfer.bulk import results_of, threaded
from safeclient.fsspec._errors import NotEmptyError
from safeclient.fsspec._listing import AT_ONCE, is_pattern
from safeclient.fsspec._options import check_unused, object_options
from safeclient.fsspec._plan import Plan, missing, only_a_folder
from safeclient.fsspec._transfers import (
    TRANSFERS_AT_ONCE,
    Transfer,
    Transfers,
    check_on_error,
    transfer_all,
)
from safeclient.fsspec._tree import Tree, as_argument, is_local, parents_of

_LISTED_FOR_A_NAME = 100  # beyond that, looking each name up is cheaper than listing its folder


class Moving(Transfers):
    @releasing_frames
    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        path1 = self._at_version(path1, options.pop("version_id", None))
        block_on(self._copy_file(threaded(self._copy_object), path1, path2, **options))

    async def _copy_file(
        self, copy: Callable[..., Awaitable[None]], path1: Any, path2: Any, /, **options: Any
    ) -> None:
        url = self._locate(self._name_to_write(path2))
        if is_local(name := self._names(path1)) and await in_thread(lambda: os.path.isdir(name)):
            raise only_a_folder(name, "copy")
        try:
            await copy(self._locate(path1), url, object_options(options))
        except NotFoundError:
            await self._refuse_a_folder(path1, "copy")
            raise

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Any = DEFAULT_CALLBACK,
        **options: Any,
    ) -> None:
        """With `on_error="ignore"`, a source that has gone is skipped, as is a broken link."""
        check_on_error(on_error or "raise", "raise", "ignore")
        path1 = self._at_version(path1, options.pop("version_id", None))
        sources, destination = self._names(path1), self._names(path2)
        may_skip = on_error == "ignore"
        at_once = self._at_once(options.pop("batch_size", None), TRANSFERS_AT_ONCE)
        plan = self._plan("copy", sources, destination, recursive, maxdepth, may_skip=may_skip)
        if not may_skip:
            plan.refuse_specials()

        copy = self._copier(plan, options)

        async def copy_one(source: str, to: str) -> None:
            try:
                await copy(source, to)
            except NotFoundError as error:
                is_skipped = may_skip and error.code != NO_SUCH_BUCKET
                if not is_skipped or await threaded(self._object)(source):
                    raise

        transfer_all(copy_one, plan.rounds, callback, at_once)
        self._make_folders(plan)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        callback: Any = DEFAULT_CALLBACK,
        **options: Any,
    ) -> None:
        """Removes only what it has copied. Between local folders, a link moves as a link."""
        self._refuse_in_a_transaction("move")
        sources, destination = self._names(path1), self._names(path2)
        at_once = self._at_once(options.pop("batch_size", None), TRANSFERS_AT_ONCE)
        check_unused({"version_id": options.get("version_id")})
        self._refuse_to_change_versions(_as_list(sources))
        self._refuse_to_remove(_as_list(sources))
        self._refuse_behind_links(_as_list(sources))
        is_same = isinstance(sources, str) and sources.rstrip("/") == str(destination).rstrip("/")
        if is_same and not options and self.exists(path1):
            return
        keeps_links = all(map(is_local, _as_list(destination)))
        plan = self._plan("mv", sources, destination, recursive, maxdepth, not keeps_links)
        tree = plan.sources
        links = tree.links if keeps_links else set()
        plan.refuse_specials(but=links)
        for source, to in plan.folders:
            if tree.markers.get(source) and is_local(to):
                raise InvalidArgumentError(f"nothing is moved: the key {source}/ holds data")
        self._refuse_missing(tree)

        copy = self._copier(plan, options)

        async def move_one(source: str, to: str) -> None:
            if source not in links:
                await copy(source, to)
            elif (source, to) not in plan.unchanged:
                await in_thread(lambda: _copy_link(source, to))
                await writes_of(self.fetcher).forget(to)

        transfer_all(move_one, plan.rounds, callback, at_once)
        self._make_folders(plan)
        moved = tree.only({name for name in tree.names() if not tree.is_behind_a_link(name)})
        moved.specials |= moved.folders & moved.links
        moved.specials -= plan.kept
        moved.files = {name: None for name in moved.files if name not in plan.kept}
        moved.folders = {name for name in moved.folders if f"{name}/" not in plan.kept}
        moved.markers = {name: 0 for name in moved.markers if name in moved.folders}
        self._remove(moved)

    def rm_file(self, path: Any, **options: Any) -> None:
        check_unused(options)
        self._refuse_in_a_transaction("remove")
        names = [self._names(self._at_version(path))]
        self._refuse_to_change_versions(names)
        self._refuse_behind_links(names)
        self._remove(self._named_for_removal(names))

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> list[str]:
        """Returns the files that it was to remove, and raises if none of the paths exists.

        A name that ends in "/" is a folder's marker. A bucket goes with its objects only if this
        process has made it: zarr and `FSMap.clear` empty a bucket by this call, and its policy and
        other settings could not be brought back.
        """
        check_unused(options)
        self._refuse_in_a_transaction("remove")
        names = [self._at_version(name) for name in _as_list(self._names(path))]
        self._refuse_to_change_versions(names)
        self._refuse_behind_links(names)
        wide = [name for name in names if recursive or is_pattern(name)]
        tree = Tree()
        for name, found in zip(
            wide, self._select_all(wide, recursive, maxdepth, False), strict=True
        ):
            if not recursive and found.folders:
                if not (found.files or found.specials or found.markers):
                    raise only_a_folder(name, "rm")
                found.folders = set(found.markers)
            tree.update(found)
        if plain := [name for name in names if not (recursive or is_pattern(name))]:
            tree.update(self._named_for_removal(plain, must_exist=not tree.names()))
        if names and not tree.names():
            raise missing(names[0])
        self._remove(tree)
        if recursive and maxdepth is None:
            self._remove_own_buckets([name.rstrip("/") for name in wide if not is_pattern(name)])
        return sorted(map(as_argument, tree.files))

    def rmdir(self, path: Any) -> None:
        self._refuse_in_a_transaction("remove")
        name = self._names(self._strip_protocol(path))
        if not self.isdir(path):
            raise NotFoundError(f"there is no folder {shown(self._locate(path))!r}")
        if not is_local(name) and self._is_root(name):
            return self._remove_bucket(name)
        tree = self._tree(name, 1, follow_links=False)
        if tree.names() - {name} or (is_local(name) and os.path.islink(name)):
            raise NotEmptyError(f"{shown(self._locate(path))!r} is not an empty folder")
        self._remove(Tree(folders={name}, markers=tree.markers))

    def _copier(self, plan: Plan, options: dict[str, Any]) -> Transfer:
        copy: Transfer = functools.partial(self._copy_file, self._copy_at_once, **options)
        if self._needs_threads(Moving.cp_file):
            copy = self._in_threads(self.cp_file, options)

        async def copy_one(source: str, to: str) -> None:
            if (source, to) not in plan.unchanged or (options and not is_local(to)):
                await copy(as_argument(source), as_argument(to))
            elif not plan.sources.files.get(source):
                await jobs.stat(self.fetcher, self._url_of(source))  # raises if it is missing

        return copy_one

    def _refuse_missing(self, sources: Tree) -> None:
        """Of many names that were not looked up, before another's destination is replaced."""

        async def look_up(name: str) -> None:
            try:
                await jobs.stat(self.fetcher, self._url_of(name))
            except NotFoundError:
                await self._refuse_a_folder(name, "mv")
                raise

        if len(sources.names()) > 1:
            results_of(
                look_up, [name for name, found in sources.files.items() if not found], AT_ONCE
            )

    def _named_for_removal(self, names: list[str], must_exist: bool = True) -> Tree:
        """Deleting a missing key succeeds, so the names are looked up."""
        self._refuse_to_remove(names)
        emptied = {parent for name in names for parent in parents_of(name.rstrip("/"))}
        only_marked: set[str] = set()

        async def exists(name: str) -> bool:
            bare = name.rstrip("/")
            if is_local(name):
                is_object, is_folder = await in_thread(lambda: _kind_of_local(bare))
            else:
                is_object, is_folder = True, False
                with contextlib.suppress(AccessDeniedError):  # a role may delete and not read
                    is_object = await self._has_key(name)
                    is_folder = not is_object and await in_thread(lambda: self._is_folder(bare))
            if is_folder and not is_local(name) and await threaded(self._is_only_marked)(bare):
                only_marked.add(name)
                return True
            if is_folder and bare not in emptied:
                raise only_a_folder(name, "rm")
            return is_object

        has_objects, unsure = self._sift(names) if len(names) > AT_ONCE else (False, names)
        if not any(results_of(exists, unsure, AT_ONCE)) and not has_objects and must_exist:
            raise missing(names[0])
        tree = Tree()
        for name in names:
            if is_local(name):
                tree.update(self._named(name, False, None, follow_links=False))
            elif name.endswith("/") or name in only_marked:
                folder = name.removesuffix("/")
                tree.update(Tree(folders={folder}, markers={folder: 0}))
            else:
                tree.files[name] = None
        return tree

    def _is_only_marked(self, folder: str) -> bool:
        """Whether it holds nothing but the empty object that `touch("folder/")` makes."""
        first = itertools.islice(self._under(folder, recursive=False, page_size=2), 2)
        return [(name, found.size) for name, found in first] == [(f"{folder}/", 0)]

    def _sift(self, names: list[str]) -> tuple[bool, list[str]]:
        """Whether their folders' listings show any as an object, and those still to look up."""
        unsure, by_folder = [], collections.defaultdict(list)
        for name in names:
            folder, _, last = name.rpartition("/")
            if is_local(name) or not folder or not last or folder.endswith("/"):
                unsure.append(name)
            else:
                by_folder[folder].append(name)

        def sift(folder: str) -> tuple[bool, list[str]]:
            group, listed = by_folder[folder], set[str]()
            shared = os.path.commonprefix(group)  # noqa: RUF071
            start = shared[len(folder) + 1 :].rstrip(".")  # MinIO lists no "folder/."
            most = _LISTED_FOR_A_NAME * len(group)
            try:
                with contextlib.suppress(NotFoundError):
                    listing = self._under(folder, False, start)
                    listed.update(name for name, _ in itertools.islice(listing, most))
            except AccessDeniedError:  # a role may delete and not list
                return True, []
            rest = [name for name in group if name not in listed]
            is_whole = len(listed) < most
            left = [name for name in rest if not is_whole or f"{name}/" in listed]
            return len(rest) < len(group), left

        sifted = fetch_all(sift, by_folder, AT_ONCE)
        unsure += [name for _, left in sifted for name in left]
        return any(has_objects for has_objects, _ in sifted), unsure

    def _refuse_behind_links(self, names: list[str]) -> None:
        """A name that `find` gave does not show that it lies outside the searched folder."""
        for name in names if self._followed_links else ():
            for parent in parents_of(name.rstrip("/")):
                if parent in self._followed_links and os.path.islink(parent):
                    raise InvalidArgumentError(
                        f"nothing is removed: {name!r} lies behind the link {parent!r}. Use "
                        "rm(folder, recursive=True), which removes only the link, or name the "
                        f"file as {os.path.realpath(name)!r}"
                    )

    async def _has_key(self, name: str) -> bool:
        is_root = self._is_root(name.rstrip("/"))
        return not is_root and await jobs.exists(self.fetcher, self._url_of(name))

    def _remove(self, tree: Tree) -> None:
        names = [*tree.files, *tree.specials, *(f"{name}/" for name in tree.markers)]
        self.fetcher.delete([self._key_url(name) for name in names])
        for folder in sorted(tree.folders, reverse=True):
            if tree.folders.isdisjoint(parents_of(folder)):
                self._forget_folder(folder)
            if is_local(folder):
                _remove_if_empty(folder)

    def _refuse_to_remove(self, names: list[str]) -> None:
        requests = requests_of(self.fetcher)
        for url in map(self._url_of, names):
            if requests.backend_for(url).is_read_only:
                refuse_to_write(requests.contexts(url, as_prefix=not is_web(url))())

    def _refuse_in_a_transaction(self, verb: str) -> None:
        if self._transactions.current():
            raise InvalidArgumentError(f"cannot {verb} in a transaction, which could not undo it")


def _as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _kind_of_local(path: str) -> tuple[bool, bool]:
    """Whether it is a file or a link, and whether it is a folder."""
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    return os.path.lexists(path) and not is_folder, is_folder


def _copy_link(source: str, to: str) -> None:
    restated = restating_errors(f"cannot move {source!r}", source)
    with restated, atomic_file.staging(*os.path.split(to)) as stage:
        os.symlink(os.readlink(source), f"{stage}/link")
        os.replace(f"{stage}/link", to)


def _remove_if_empty(folder: str) -> None:
    with restating_errors(f"cannot remove {folder!r}", folder):
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in {errno.ENOTEMPTY, errno.ENOENT, errno.ENOTDIR, errno.EBUSY}:
                raise
