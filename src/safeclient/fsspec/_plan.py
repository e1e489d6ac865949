"""What a bulk call comes to: the files that its names stand for, and their destinations.

Destinations follow fsspec's rules, and are worked out before any write. Every source is copied as
it was before the call. What cannot be done that way is refused.
"""

import collections
import contextlib
import dataclasses
import os
import urllib.parse
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import fsspec
from fsspec.utils import common_prefix

from safeclient._backends.s3.url import VERSION_MARK
from safeclient._backends.stores import is_web, shown
from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.base import requests_of
from safeclient._http.url import parse_http_url
from safeclient._interrupts import ignoring
from safeclient._look_ahead.window import fetch_all
from safeclient.fsspec._folders import Folders
from safeclient.fsspec._listing import AT_ONCE, check_maxdepth, is_pattern, literal_start
from safeclient.fsspec._tree import Tree, as_argument, is_local, parents_of

Pair = tuple[str, str]


@dataclasses.dataclass
class Plan:
    sources: Tree = dataclasses.field(default_factory=Tree)
    rounds: list[list[Pair]] = dataclasses.field(default_factory=list)
    """The files. A round replaces nothing that it or a later round reads."""
    folders: list[Pair] = dataclasses.field(default_factory=list)
    """Those to make: all that go to a disk, and those with a marker that go to a store."""
    unchanged: set[Pair] = dataclasses.field(default_factory=set)
    """The files whose destination is the source itself."""
    kept: set[str] = dataclasses.field(default_factory=set)
    """The sources that are destinations too. A folder's name ends in "/" here."""

    def refuse_specials(self, but: Iterable[str] = ()) -> None:
        if specials := self.sources.specials.difference(but):
            path = min(specials)
            if not os.path.exists(path):
                raise NotFoundError(f"nothing is copied: {path!r} is a broken link")
            raise InvalidArgumentError(f"nothing is copied: {path!r} is not a regular file")


class Planning(Folders):
    def _select_all(
        self, names: list[str], recursive: bool, maxdepth: int | None, follow_links: bool = True
    ) -> list[Tree]:
        """One tree for each name, which is empty if there is nothing of that name."""

        def select(name: str) -> Tree:
            return self._select(name, recursive, maxdepth, follow_links)

        if len(names) > 1 and (recursive or any(map(is_pattern, names))):
            return fetch_all(select, names, AT_ONCE)
        return [select(name) for name in names]

    def _select(self, name: str, recursive: bool, maxdepth: int | None, follow_links: bool) -> Tree:
        check_maxdepth(maxdepth)
        if not is_pattern(name):
            return self._named(name, recursive, maxdepth, follow_links)
        listed, matches = self._matches(name, maxdepth, follow_links)
        bare = name.rstrip("/")
        if bare not in matches and bare in listed.names():
            if matches:
                raise InvalidArgumentError(
                    f"{as_argument(name)!r} exists, and as a pattern it matches other names. "
                    "Pass it through glob.escape, or use a method for one file, such as rm_file"
                )
            return self._named(name, recursive, maxdepth, follow_links)
        tree = listed.only(matches)
        if name.endswith("/"):
            tree.files.clear()
        if recursive and maxdepth != 1:
            depth = maxdepth and maxdepth - 1
            tops = [
                top for top in tree.folders if depth or tree.folders.isdisjoint(parents_of(top))
            ]
            for under in fetch_all(
                lambda top: self._tree(top, depth, "", follow_links), tops, AT_ONCE
            ):
                tree.update(under)
        return tree

    def _named(self, name: str, recursive: bool, maxdepth: int | None, follow_links: bool) -> Tree:
        """Without `recursive` it asks no store, and takes the name for a file's."""
        tree, bare = Tree(), name if is_web(name) else name.rstrip("/") or name
        self._at_version(bare)  # refuses one, unless the filesystem has versions
        if is_local(bare):
            if os.path.lexists(bare):
                is_link = os.path.islink(bare)
                is_folder = os.path.isdir(bare) and (follow_links or not is_link)
                tree.add_local(bare, is_link, is_folder, follow_links)
                if recursive and is_folder:
                    tree.update(self._tree(bare, maxdepth, "", follow_links))
            return tree
        if is_web(bare) or not recursive:
            return Tree({bare: None})
        tree = self._tree(bare, maxdepth)
        if not tree.folders:
            found = self._object(bare)
            if not found and self._is_folder(bare):
                tree.folders.add(bare)
        else:
            found = None
            with contextlib.suppress(AccessDeniedError):  # a role may be confined to the folder
                found = None if name.endswith("/") else self._object(bare)
        if found:
            tree.files[bare] = found
        return tree

    def _matches(
        self, pattern: str, maxdepth: int | None, follow_links: bool
    ) -> tuple[Tree, set[str]]:
        """What was listed to find the matches, and the matches."""
        listed = Tree()

        def find(root: str, depth: int | None) -> Tree:
            start = literal_start(pattern)
            listed.update(self._tree(root.rstrip("/") or root, depth, start, follow_links))
            return listed

        return listed, set(_Matcher(find).glob(pattern, maxdepth))

    def _plan(
        self,
        call: str,
        sources: str | list[str],
        destination: str | list[str],
        recursive: bool,
        maxdepth: int | None,
        follow_links: bool = True,
        may_skip: bool = False,
    ) -> Plan:
        plan, files, folders = Plan(), list[Pair](), list[Pair]()
        for name, tree, targets in self._groups(
            sources, destination, recursive, maxdepth, follow_links
        ):
            self._refuse_keys_like_versions(tree.files.keys() - {name})
            if not recursive and tree.folders and not (tree.files or tree.specials):
                raise only_a_folder(name, call)
            if not targets and not may_skip:
                raise missing(name)
            if not recursive or maxdepth is not None:
                tree.folders, tree.markers = set(), {}
            plan.sources.update(tree)
            for source, target in targets.items():
                if source in tree.files or source in tree.specials:
                    files.append((source, target))
                if source in (tree.folders if is_local(target) else tree.markers):
                    folders.append((source, target))
        if sources and not (files or folders or may_skip):
            raise missing(name)
        places, files = _Places(self), self._fit_for_a_disk(plan.sources, files, folders)
        plan.rounds, plan.folders = _in_safe_order(files, places), folders
        plan.unchanged = {pair for pair in files if places.of(pair[1]) in places.read_by(pair[0])}
        taken = {places.of(target) for _, target in files}
        taken |= {places.of_folder(target) for _, target in folders}
        plan.kept = {source for source, _ in files if places.of(source) in taken}
        plan.kept |= {f"{source}/" for source, _ in folders if places.of_folder(source) in taken}
        return plan

    def _groups(
        self,
        sources: str | list[str],
        destination: str | list[str],
        recursive: bool,
        maxdepth: int | None,
        follow_links: bool,
    ) -> Iterator[tuple[str, Tree, dict[str, str]]]:
        """Each source as it was given, what it stands for, and the destination of each of those."""
        if isinstance(sources, str):
            tree = self._select(sources, recursive, maxdepth, follow_links)
            if not recursive and not is_pattern(sources) and self._is_a_stores_folder(sources):
                tree = Tree(folders=set(tree.files))
            has_folders = recursive and maxdepth is None
            names = sorted(tree.names() if has_folders else {*tree.files, *tree.specials})
            if isinstance(destination, list):
                _check_lengths(names, destination)
                yield sources, tree, dict(zip(names, map(_file_name, destination), strict=True))
            else:
                yield sources, tree, self._targets(sources, tree, names, destination)
        elif isinstance(destination, str):
            trees = self._select_all(sources, recursive, maxdepth, follow_links)
            for name, tree in zip(sources, trees, strict=True):
                yield name, tree, {each: self._inside(destination, each) for each in tree.names()}
        else:
            _check_lengths(sources, destination)
            for name, to in zip(sources, destination, strict=True):
                tree = self._named(name, recursive, maxdepth, follow_links)
                start = len(name.rstrip("/"))
                targets = {each: _under(to, each[start:]) for each in tree.names()}
                if not tree.folders:
                    target = self._inside(to, name) if to.endswith("/") else to
                    targets = dict.fromkeys(targets, target)
                yield name, tree, targets

    def _targets(
        self, source: str, tree: Tree, names: list[str], destination: str
    ) -> dict[str, str]:
        bare = source.rstrip("/")
        if not names:
            return {}
        if is_pattern(source) and bare not in tree.names():
            base, goes_inside = common_prefix(names), len(names) == 1
        else:
            base = bare
            is_contents = source.endswith("/") and bare in tree.folders
            goes_inside = not is_contents and self._takes_files(destination)
        if is_web(source) or (names == [source] and self._is_a_version(source)):
            return {source: self._inside(destination, source) if goes_inside else destination}
        if goes_inside:
            base = base.rsplit("/", 1)[0]
        if not base and not is_local(source):
            return {name: _under(destination, f"/{name}") for name in names}
        return {name: _under(destination, name[len(base) :]) for name in names}

    def _inside(self, folder: str, source: str) -> str:
        """A web URL's query and a version's ID are no part of the file's name."""
        if is_web(source):
            source = urllib.parse.unquote(parse_http_url(source).path)
        elif self._is_a_version(source):
            source = source.rpartition(VERSION_MARK)[0]
        return _under(folder, "/" + source.rstrip("/").rpartition("/")[2])

    def _takes_files(self, destination: str) -> bool:
        if is_local(destination) and os.path.isdir(destination):
            return True
        return destination.endswith("/") or self._is_a_stores_folder(destination)

    def _is_a_stores_folder(self, name: str) -> bool:
        if not is_local(name) and not is_web(name):
            # One who may only write can name a file.
            with contextlib.suppress(AccessDeniedError, NotFoundError):
                return bool(self.info(name)["type"] == "directory")
        return False

    def _fit_for_a_disk(self, sources: Tree, files: list[Pair], folders: list[Pair]) -> list[Pair]:
        """A disk has no file and folder of one name. An empty object only marks its folder."""
        needed = {to for _, to in folders if is_local(to)}
        needed.update(parent for _, to in files if is_local(to) for parent in parents_of(to))
        if not (clashing := [source for source, to in files if to in needed]):
            return files
        marked = sources.folders.union(*map(parents_of, sources.files))
        for source in clashing:
            found = source in marked and (sources.files.get(source) or self._object(source))
            if not found or found.size:
                raise InvalidArgumentError(
                    f"nothing is copied: {shown(source)!r} and a folder would have one name on "
                    "the disk. Copy that file under another name, and the folder's files by a list"
                )
        return [(source, to) for source, to in files if to not in needed]


class _Places:
    """Tells when two names are one object or one entry of a folder, however they are spelled."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._folders: dict[str, Hashable] = {}
        self._objects: dict[str, str] = {}

    def of(self, name: str) -> Hashable:
        if is_local(name):
            folder, last = os.path.split(name)
            return self.of_folder(folder), last
        if name not in self._objects:
            url = self._fs._url_of(name)  # noqa: SLF001
            self._objects[name] = requests_of(self._fs.fetcher).cache_name(url)
        return self._objects[name]

    def of_folder(self, name: str) -> Hashable:
        if not is_local(name):  # by a name in it, since a bucket has no name of an object
            return self.of(f"{name}/_"), "/"
        if name not in self._folders:
            self._folders[name] = os.path.realpath(name)
            with ignoring(OSError):  # a folder can be mounted in two places
                status = os.stat(name)
                self._folders[name] = status.st_dev, status.st_ino
        return self._folders[name]

    def read_by(self, source: str) -> set[Hashable]:
        if is_local(source) and os.path.islink(source):
            return {self.of(source), self.of(os.path.realpath(source))}
        return {self.of(source)}


def _in_safe_order(pairs: list[Pair], places: _Places) -> list[list[Pair]]:
    writers: dict[Hashable, Pair] = {}
    for source, to in pairs:
        other, _ = writers.setdefault(places.of(to), (source, to))
        if places.of(other) != places.of(source):
            raise InvalidArgumentError(
                f"nothing is copied: {shown(other)!r} and {shown(source)!r} would be copied to "
                f"the same name, {as_argument(to)!r}"
            )
    reads = {place: places.read_by(source) - {place} for place, (source, _) in writers.items()}
    readers = collections.Counter(place for each in reads.values() for place in each)
    rounds, ready = [], [place for place in writers if not readers[place]]
    while ready:
        rounds.append([writers.pop(place) for place in ready])
        freed = [place for done in ready for place in reads[done]]
        readers.subtract(freed)
        ready = [place for place in dict.fromkeys(freed) if place in writers and not readers[place]]
    if writers:
        source, _ = min(writers.values())
        raise InvalidArgumentError(
            f"nothing is copied: {shown(source)!r} and others would replace each other in a "
            "circle. Move one of them to a spare name first"
        )
    return rounds


def _check_lengths(sources: list[str], destinations: list[str]) -> None:
    if len(sources) != len(destinations):
        raise InvalidArgumentError(
            f"there are {len(sources):,} sources, but {len(destinations):,} destinations"
        )


def _file_name(name: str) -> str:
    return name.rstrip("/")


def _under(destination: str, rest: str) -> str:
    """`rest` is empty or starts with "/". It may come from a key, so it is not to be trusted."""
    if is_local(destination) and ".." in rest.split("/"):
        raise InvalidArgumentError(f"{rest[1:]!r} would be saved outside of {destination!r}")
    return destination.rstrip("/") + rest or destination


class _Matcher(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """fsspec's own rules for patterns, on a tree of ours."""

    cachable = False

    def __init__(self, find: Callable[[str, int | None], Tree]) -> None:
        super().__init__()
        self._find = find

    def find(self, path: str, maxdepth: int | None = None, **_: Any) -> dict[str, dict[str, str]]:
        tree = self._find(path, maxdepth)
        return {
            name: {"type": "directory" if name in tree.folders else "file"} for name in tree.names()
        }


def missing(name: str) -> NotFoundError:
    return NotFoundError(f"there is no file at or under {as_argument(name)!r}")


def only_a_folder(name: str, call: str) -> InvalidArgumentError:
    what = "matches only folders" if is_pattern(name) else "is a folder"
    return InvalidArgumentError(f"{as_argument(name)!r} {what}: use {call}(..., recursive=True)")
