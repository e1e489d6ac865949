"""What the readers of all formats share: a row, what is wrong with one, and choosing columns."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from safeclient._backends.stores import shown

Column = str | int
Row = tuple[int, Any, Any]  # its line, its key and its label
NO_LABEL = object()

_URL_NAME = re.compile(
    r"(s3[ _-]?)?(url|uri|key|path)|(file|image|img|video|audio)([ ._-]?(name|path|url|uri))?"
)
_LABEL_NAME = re.compile(r"labels?|class|target")


class BadManifest(Exception):
    """Never reaches the caller: it becomes an `InvalidArgumentError` that names the manifest."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def is_url_name(name: str) -> bool:
    return bool(_URL_NAME.fullmatch(name.strip().lower()))


def is_label_name(name: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(name.strip().lower()))


def quoted_for_message(text: str) -> str:
    return repr(shown(text)[:80])


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the user has said about the table."""

    url_column: Column | None
    label_column: Column | bool | None
    quoted: bool | None
    skip_lines: frozenset[int]

    def names_the_urls(self, name: str) -> bool:
        if isinstance(self.url_column, str):
            return name.strip().lower() == self.url_column.strip().lower()
        return is_url_name(name)

    def names_the_labels(self, name: str) -> bool:
        if isinstance(self.label_column, str):
            return name.strip().lower() == self.label_column.strip().lower()
        return is_label_name(name)

    def columns(self, names: Sequence[str]) -> tuple[int, int | None]:
        """The places of the URLs and of the labels."""
        usual = [at for at, name in enumerate(names) if self.names_the_urls(name)]
        url = _column(names, "url_column", self.url_column, usual)
        if url is None:
            raise BadManifest(
                f"has the columns {_listed(names)}: name the one with the objects in "
                "url_column, or give its number if the file has no header"
            )
        if self.label_column is False:
            return url, None
        usual = [at for at, name in enumerate(names) if self.names_the_labels(name)]
        return url, _column(names, "label_column", self.label_column, usual)


def _column(
    names: Sequence[str], argument: str, chosen: Column | None, by_name: list[int]
) -> int | None:
    if isinstance(chosen, int):
        found = [chosen] if 0 <= chosen < len(names) else []
    else:
        found = [at for at in by_name if names[at] == chosen] or by_name
    if len(found) > 1:
        choice = _listed([names[at] for at in found])
        raise BadManifest(f"has {choice}: choose one with {argument}, by its name or number")
    if not found and chosen is not None:
        raise BadManifest(f"has no column {chosen!r} for {argument}, only {_listed(names)}")
    return found[0] if found else None


def _listed(names: Sequence[str]) -> str:
    """Without a header they are data, which may be presigned URLs."""
    ends = (at + 1 for at, name in enumerate(names) if "?" in name)
    return repr([shown(name)[:80] for name in names[: min(next(ends, 20), 20)]])
