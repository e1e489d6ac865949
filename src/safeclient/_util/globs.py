"""Globs with `**` and braces, matched against the parts of a path."""

import fnmatch
import re
from collections.abc import Callable

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def matcher(glob: str) -> Callable[[list[str]], bool]:
    glob = re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", glob)  # as people write `**.jpg`
    patterns = [each.split("/") for each in _expanded(glob)]
    return lambda names: any(_matches(pattern, names) for pattern in patterns)


def _expanded(glob: str) -> list[str]:
    if not (found := _BRACES.search(glob)):
        return [glob]
    before, after = glob[: found.start()], glob[found.end() :]
    return [each for one in found[1].split(",") for each in _expanded(before + one.strip() + after)]


def _matches(pattern: list[str], names: list[str]) -> bool:
    if not (pattern and names):
        return not (pattern or names)
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(pattern[1:], names) or _matches(pattern, names[1:])
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])
