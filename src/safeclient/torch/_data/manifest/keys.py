"""Telling a sample's row from a title, a comment, a second header or a total.

Nothing is dropped on the strength of this but what stands above the table. A doubtful row within
the table is an error.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from safeclient.torch._data.manifest.table import (
    NO_LABEL,
    BadManifest,
    Layout,
    Row,
    quoted_for_message,
)

_EXTENSION = re.compile(r"[^\s.]\.\d?[A-Za-z]\w{0,7}\Z")
_PATH = re.compile(r"[A-Za-z][\w+.-]*://.*|[^\s/\\]*[/\\]\S+")
_SUMMARY = re.compile(
    r"(.*\s)?((sub-?)?totals?|sum|summe|gesamt(ergebnis|summe)?|totale|totaal|average|合计|合計|итого)"
    r"([\s:(].*)?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(avg|mean|median|count|min|max|std|tot)[.:]?", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|[A-Z]+!)")
_NO_VALUE = re.compile(r"nan|n/?a|none|null|<na>|\\N", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d[\d.,]*")
_NUMBERED = re.compile(r"\D+\d+")
_DIGIT = re.compile(r"\d")
_LONGEST_FOOTER = 3


def looks_like_a_key(text: str) -> bool:
    return bool(_EXTENSION.search(text[-16:]) or _PATH.fullmatch(text))


def is_comment(cell: str) -> bool:
    """A key such as `#1.jpg` is none."""
    text = cell.lstrip("#/")
    is_marked = cell.startswith(("#", "//"))
    return is_marked and (text[:1].isspace() or not looks_like_a_key(text))


def not_a_sample(line: int, key: str, what: str) -> BadManifest:
    return BadManifest(
        f"{quoted_for_message(key)} looks like {what}. Remove the row, or pass skip_lines=[{line}]."
        " If it is an object's key, write ./ before it",
        line,
    )


def only_samples(
    rows: Iterator[Row],
    layout: Layout,
    has_header: bool,
    cells: Callable[[], list[str]] | None = None,
    names: Sequence[str] = (),
) -> Iterator[Row]:
    """The same rows, or an error at one that is probably no sample.

    `cells` gives the whole of the latest row and `names` the header, where the format has them.
    """
    count = first_labels = 0
    first_label = NO_LABEL
    odd = _OddKeys(layout, names)
    for row in rows:
        count += 1
        line, key, label = row
        if isinstance(key, str) and key:
            is_plain = len(key) > 7 and " " not in key and ("/" in key or "." in key[:-1])
            if not is_plain or key[0] == "#":
                odd.add(count, line, key, cells or functools.partial(_texts, key, label))
        if cells and label is not NO_LABEL:
            first_label = label if count == 1 else first_label
            first_labels += label == first_label
        yield row
    if not has_header:
        odd.refuse_a_title(count)
    elif cells and first_labels < 2:
        odd.refuse_a_lower_header(count)
    odd.refuse_suspects(count)
    odd.refuse_a_footer(count)


def _texts(*values: object) -> list[str]:
    return [each for each in values if isinstance(each, str)]


class _Odd(NamedTuple):
    place: int  # among the rows, from 1
    line: int
    key: str
    cells: list[str]


class _OddKeys:
    """The keys that are no paths. Most of them are doubtful only where no other key is alike."""

    def __init__(self, layout: Layout, names: Sequence[str]) -> None:
        self._layout, self._names = layout, [name.strip().lower() for name in names]
        self._first: list[_Odd] = []  # as many as a footer may have lines
        self._first_word: _Odd | None = None
        self._counts = collections.Counter[str]()  # by form
        self._usual: set[str] = set()  # the forms of rows that nothing speaks against
        self._suspects: dict[str, tuple[int, str, str]] = {}  # the first of each form

    def add(self, place: int, line: int, key: str, cells: Callable[[], list[str]]) -> None:
        if key[0] == "#" and _FORMULA_ERROR.fullmatch(key):
            raise not_a_sample(line, key, "a spreadsheet's error")
        if key[0] == "#" and is_comment(key):
            raise not_a_sample(line, key, "a comment")
        if not (form := _form_of(key)):
            return
        if form == "word":
            self._check_word(line, key, cells)
            self._first_word = self._first_word or _Odd(place, line, key, cells())
        self._counts[form] += 1
        if len(self._first) < _LONGEST_FOOTER:
            self._first.append(_Odd(place, line, key, cells()))
        if form not in self._usual:
            if what := _suspicion(key, cells()):
                self._suspects.setdefault(form, (line, key, what))
            else:
                self._usual.add(form)

    def _check_word(self, line: int, key: str, cells: Callable[[], list[str]]) -> None:
        layout = self._layout
        if "/" not in key and _SUMMARY.fullmatch(key[:200]):
            raise not_a_sample(line, key, "a total")
        is_a_name = layout.names_the_labels(key) or key.lower() in self._names
        if not (is_a_name or layout.names_the_urls(key)):
            return
        names = [cell.lower() for cell in cells()]
        if not any(map(layout.names_the_urls, names)):
            return
        pairs = zip(names, self._names, strict=False)
        if any(name != first and name and name in self._names for name, first in pairs):
            raise BadManifest(  # to skip it would mix up the columns of the rows below
                "it looks like a second header, with the columns in another order. Give all rows "
                "one order, or read each table as a manifest of its own",
                line,
            )
        raise not_a_sample(line, key, "a second header")

    def refuse_suspects(self, rows: int) -> None:
        for form, suspect in self._suspects.items():
            if form not in self._usual and self._counts[form] < rows:
                raise not_a_sample(*suspect)

    def refuse_a_footer(self, rows: int) -> None:
        """Totals and footers come in any language, but they stand last."""
        count, last = self._counts.total(), None
        if 0 < count <= _LONGEST_FOOTER and rows > 2 * count:
            last = self._first[0] if self._first[0].place == rows - count + 1 else None
        if (word := self._only_word()) and word.place == rows > 2:
            last = last or word
        if last:
            raise not_a_sample(last.line, last.key, "a total or a footer, unlike the other keys")

    def refuse_a_title(self, rows: int) -> None:
        first = self._first[0] if self._counts.total() == 1 else self._only_word()
        if first and first.place == 1 and rows > 2:
            raise not_a_sample(first.line, first.key, "a title or a header, unlike the other keys")

    def refuse_a_lower_header(self, rows: int) -> None:
        """A row of words just below the header: pandas' second level, or units."""
        word = self._only_word()
        if not (word and word.place == 1 and rows > 1):
            return
        if len(word.cells) > 1 and not _DIGIT.search("".join(word.cells)):
            raise not_a_sample(word.line, word.key, "a header's second line")

    def _only_word(self) -> _Odd | None:
        is_alone = self._counts["word"] == 1 and not self._counts["other"]
        return self._first_word if is_alone else None


def _form_of(key: str) -> str | None:
    """None for a path."""
    if key.isascii() and key.isalnum() and not key.isalpha():  # an ID, which few rules can match
        if key.isdigit():
            return "number"
        return "numbered" if _NUMBERED.fullmatch(key) else "other"
    if _NO_VALUE.fullmatch(key):
        return "word"
    if _NUMBER.fullmatch(key):
        return "number"
    if key.startswith("./") or looks_like_a_key(key):
        return None
    if " " not in key and ("/" in key or "." in key[:-1]):
        return None
    if " " in key or not _DIGIT.search(key) or _SUMMARY.fullmatch(key[:200]):
        return "word"
    return "numbered" if _NUMBERED.fullmatch(key) else "other"


def _suspicion(key: str, cells: list[str]) -> str | None:
    if _NO_VALUE.fullmatch(key):
        return "a missing value"
    if not key.strip("-=:+_* "):
        return "a rule"
    if any(_SUMMARY.fullmatch(cell[:200]) or _STATISTIC.fullmatch(cell) for cell in cells):
        return "part of a total"
    return None
