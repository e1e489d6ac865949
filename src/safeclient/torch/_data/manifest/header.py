"""Where a delimited table starts, what parts its cells, and what its columns are called."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from safeclient.torch._data.manifest.keys import is_comment, looks_like_a_key, not_a_sample
from safeclient.torch._data.manifest.lines import LONGEST_LINE, Line
from safeclient.torch._data.manifest.table import BadManifest, Layout

_MOST_LINES_ABOVE = 1000
_DELIMITERS = ";,|"
_DIGITS = re.compile(r"\d+")
_KEY_AND_NUMBER = re.compile(r"\.\w+ +-?\d+\Z")  # ImageNet's and Caffe's lists


class Start(NamedTuple):
    delimiter: str  # a space stands for the last run of spaces in a line
    names: list[str]
    header: Line | None
    lines: Iterator[Line]  # those of the rows


class _Cut(NamedTuple):
    """One of the first lines, cut into cells by whatever delimiter it has most of."""

    place: int
    line: Line
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_comment(self) -> bool:
        # "#" may also head a column of row numbers.
        first = self.line[1].lstrip().removeprefix('"').partition(self.delimiter)[0].strip()
        return is_comment(first) and (first != "#" or len(self.filled) == 1)


def find_start(lines: Iterator[Line], layout: Layout) -> Start | None:
    """None if there is no table."""
    head, size = [], 0
    for line in itertools.islice(lines, _MOST_LINES_ABOVE + 2):
        head.append(line)
        size += len(line[1])
        if size > LONGEST_LINE:
            break
    cuts = [_cut(place, line) for place, line in enumerate(head)]
    cuts = [cut for cut in cuts if cut.filled and not re.fullmatch(r"sep=.\s*", cut.line[1])]
    if header := _header_among(cuts, layout):
        rest = itertools.chain(head[header.place + 1 :], lines)
        return Start(header.delimiter, header.cells, header.line, rest)
    if not (first := next((cut for cut in cuts if not cut.is_comment), None)):
        if any(not text.isspace() for _, text in itertools.islice(lines, _MOST_LINES_ABOVE)):
            raise BadManifest(f"has no table in its first {_MOST_LINES_ABOVE:,} lines")
        return None
    rest = itertools.chain(head[first.place :], lines)
    is_list = len(first.cells) == 1 and not isinstance(layout.url_column, str)
    if is_list and _KEY_AND_NUMBER.search(first.cells[0][-64:]):
        return Start(" ", ["url", "label"], None, rest)
    if is_list and re.search(r"[./]", first.cells[0]):
        return Start(first.delimiter, ["url"], None, rest)
    if isinstance(layout.url_column, int):
        return Start(first.delimiter, [""] * len(first.cells), None, rest)
    # The widest line is the likeliest header, and the caller's error lists its names.
    widest = max(cuts[cuts.index(first) :][:10], key=lambda cut: len(cut.filled))
    if any(map(layout.names_the_urls, widest.cells)):
        raise BadManifest(
            "it looks like a sample, and there is no header above it. Give the number of the "
            "column with the objects as url_column, or the name if this is the header",
            widest.line[0],
        )
    return Start(widest.delimiter, widest.cells, widest.line, rest)


def _cut(place: int, line: Line) -> _Cut:
    text = line[1].rstrip("\r\n")
    unquoted = "".join(text.split('"')[::2])
    delimiter = "\t" if "\t" in unquoted else max("\t" + _DELIMITERS, key=unquoted.count)
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return _Cut(place, line, delimiter, [cell.strip() for cell in cells])


def _header_among(cuts: list[_Cut], layout: Layout) -> _Cut | None:
    """A title may have a word such as "Image" in it, and so may a row."""

    def unlikeliness(cut: _Cut) -> tuple[bool, ...]:
        others = [cell for cell in cut.filled if not layout.names_the_urls(cell)]
        has_keys = any(map(looks_like_a_key, others))
        return has_keys, cut.is_comment, not any(map(layout.names_the_labels, others)), not others

    named = [
        cut
        for at, cut in enumerate(cuts)
        if any(map(layout.names_the_urls, cut.cells))
        and not _is_a_row(cut, cuts[max(at - 1, 0) : at] + cuts[at + 1 : at + 2], layout)
    ]
    if not named:
        return None
    header = min(named, key=unlikeliness)
    place = cuts.index(header)
    earliest = next((cut for cut in named if not any(unlikeliness(cut)[:2])), header)
    if any(_could_follow(earliest, cut) for cut in cuts[cuts.index(earliest) + 1 : place]):
        header, place = earliest, cuts.index(earliest)  # the other one is within the table
    is_sure = not any(unlikeliness(header))
    above = [cut for cut in cuts[:place] if not cut.is_comment]
    if not (row := _row_among(above, header, cuts[place + 1 : place + 2], is_sure, layout)):
        _refuse_if_maybe_a_row(header, cuts[place + 1 : place + 2], layout)
        return header
    is_headless = isinstance(layout.url_column, int) or len(row.cells) == 1
    if is_headless and unlikeliness(header)[0]:
        return None
    raise BadManifest(
        f"it looks like a sample, but the header seems to be line {header.line[0]}. Put the "
        f"header first, or pass skip_lines=[{row.line[0]}] if this line is no sample",
        row.line[0],
    )


def _key_in(cut: _Cut, column: int) -> str:
    return cut.cells[column] if 0 <= column < len(cut.cells) else ""


def _is_a_row(cut: _Cut, neighbours: list[_Cut], layout: Layout) -> bool:
    """Whether a word such as "video" in it is a sample's label, and no column's name."""
    if isinstance(column := layout.url_column, int):
        key = _key_in(cut, column)
        if layout.names_the_urls(key) or isinstance(layout.label_column, str):
            return False
        if looks_like_a_key(key):
            return True
        if any(map(layout.names_the_labels, cut.cells)):
            return False
        are_numbered = (_DIGITS.search(_key_in(other, column)) for other in neighbours)
        return bool(_DIGITS.search(key) and any(are_numbered))
    if layout.url_column is not None or any(map(layout.names_the_labels, cut.cells)):
        return False
    keys = [looks_like_a_key(cell) and not layout.names_the_urls(cell) for cell in cut.cells]
    return any(keys) and any([*map(looks_like_a_key, other.cells)] == keys for other in neighbours)


def _refuse_if_maybe_a_row(header: _Cut, below: list[_Cut], layout: Layout) -> None:
    """With columns given by number, only a name in another column speaks for this header."""
    if not isinstance(column := layout.url_column, int):
        return
    key = _key_in(header, column)
    if not key or layout.names_the_urls(key) or any(map(layout.names_the_labels, header.cells)):
        return
    next_key = _key_in(below[0], column) if below else ""
    if not (looks_like_a_key(next_key) or (_DIGITS.search(next_key) and not _DIGITS.search(key))):
        raise not_a_sample(header.line[0], key, "either a header or a sample")


def _could_follow(header: _Cut, cut: _Cut) -> bool:
    if cut.is_comment or not len(header.filled) <= len(cut.filled) <= len(header.cells):
        return False
    return len(header.filled) > 1 or any(map(looks_like_a_key, cut.filled))


def _row_among(
    above: list[_Cut], header: _Cut, below: list[_Cut], is_sure: bool, layout: Layout
) -> _Cut | None:
    """The first of the lines above a header that could be a sample, and so cannot be skipped."""
    at = next(at for at, name in enumerate(header.cells) if layout.names_the_urls(name))
    keys_are_plain = any(looks_like_a_key(cell) for cut in below for cell in cut.cells[at : at + 1])
    with_keys = [cut for cut in above if any(map(looks_like_a_key, cut.filled))]
    for cut in above:
        if len(cut.cells) != len(header.cells) or len(cut.filled) < min(len(header.filled), 2):
            continue
        key = cut.cells[at]
        if looks_like_a_key(key) and ": " not in key:
            return cut
        if key and " " not in key and not (is_sure or keys_are_plain):
            return cut
    return with_keys[0] if len(with_keys) > 3 else None
