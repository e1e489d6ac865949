"""The names that a sync or a `local_dir` leaves out."""

import os
from collections.abc import Iterable
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.folders.tree import Contents, Tree
from safeclient._util.arguments import wrong_type
from safeclient._util.globs import matcher


class Excluded:
    """As in .gitignore: a pattern with no inner slash applies at every level, and to folders."""

    def __init__(self, patterns: Any) -> None:
        is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
        self._patterns, self._matchers = [patterns] if is_one else list(patterns), []
        for pattern in self._patterns:
            if not isinstance(pattern, str):
                raise wrong_type("exclude", "a glob, or a list of them", pattern)
            glob = pattern.removeprefix("./").strip("/")
            if not glob or "://" in pattern:
                raise InvalidArgumentError(
                    "exclude is matched below the folder: write it like '*.tmp'"
                )
            glob = glob if "/" in pattern.rstrip("/") else f"**/{glob}"
            self._matchers.append(matcher(f"{glob}/**"))
            if not pattern.endswith("/"):
                self._matchers.append(matcher(glob))

    def __call__(self, name: str) -> bool:
        return bool(self._matchers) and any(each(name.split("/")) for each in self._matchers)

    def refuse_whole_paths(self, *sides: tuple[Tree, Contents]) -> None:
        """A shell completes a path from where it stands, and that would protect nothing."""

        def is_used(pattern: str) -> bool:
            return any(any(map(Excluded(pattern), contents.files)) for _, contents in sides)

        roots = [os.path.join(os.path.abspath(tree.root), "") for tree, _ in sides if tree.is_local]
        for pattern in self._patterns:
            for root in roots if "/" in pattern.rstrip("/") else ():
                path = os.path.abspath(pattern)
                meant = f"/{path.removeprefix(root)}"
                if path.startswith(root) and not is_used(pattern) and is_used(meant):
                    raise InvalidArgumentError(
                        f"exclude is matched below the folder: for {pattern!r}, write {meant!r}"
                    )
