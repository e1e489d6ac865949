"""What the paths and patterns of a bulk call stand for."""

import os
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.core import has_magic

from safeclient._backends.stores import is_web
from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError, suppress
from safeclient._look_ahead.window import fetch_all
from safeclient.fsspec._listing import AT_ONCE, Listing, check_maxdepth, literal_start
from safeclient.fsspec._names import as_argument, is_local
from safeclient.fsspec._tree import Tree, parents_of


class Selecting(Listing):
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
            with suppress(AccessDeniedError):  # a role may be confined to the folder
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


def is_pattern(name: str) -> bool:
    """A web URL's "?" is no wildcard."""
    return has_magic(name) and not is_web(name)


def missing(name: str) -> NotFoundError:
    return NotFoundError(f"there is no file at or under {as_argument(name)!r}")


def only_a_folder(name: str, call: str) -> InvalidArgumentError:
    what = "matches only folders" if is_pattern(name) else "is a folder"
    return InvalidArgumentError(f"{as_argument(name)!r} {what}: use {call}(..., recursive=True)")
