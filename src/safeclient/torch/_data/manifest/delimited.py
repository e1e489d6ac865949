"""The rows of a CSV, a TSV or a list of keys.

A TSV comes in two kinds. pandas and spreadsheets quote a cell as in a CSV, while in Common Voice's
files a quotation mark is text like any other. Most files show their kind somewhere. Where a file
does not, and the samples or labels depend on it, that is an error.
"""

import collections
import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from safeclient.torch._data.manifest.header import find_start
from safeclient.torch._data.manifest.keys import looks_like_a_key, only_samples
from safeclient.torch._data.manifest.labels import Labels
from safeclient.torch._data.manifest.lines import LONGEST_LINE, Line
from safeclient.torch._data.manifest.table import NO_LABEL, BadManifest, Layout, Row

_CHOICE = (
    "Pass quoted=True if quotation marks enclose cells, as pandas and spreadsheets write them, or "
    "quoted=False if they are part of the text"
)


class _InDoubt(NamedTuple):
    """A label that is read one way or the other once the file's kind is known."""

    as_text: str
    unquoted: str


class DelimitedTable:
    def __init__(self, lines: Iterator[Line], layout: Layout) -> None:
        self._lines, self._layout = lines, layout
        self._put_back = collections.deque[Line]()
        self._is_quoted = layout.quoted
        self._delimiter = ""
        self._cells: list[Any] = []  # of the latest row
        # The first line of each sort in a TSV, or 0.
        self._with_quoting = 0  # its marks look like quoting
        self._needs_quoting = 0  # it is no row unless they are
        self._with_text = 0  # its marks cannot be quoting
        self._left_open = 0  # its mark would have swallowed the next rows
        self._in_doubt = 0  # its label depends on the file's kind

    def rows(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        if not (start := find_start(self._lines, self._layout)):
            return
        self._delimiter, self._lines, names = start.delimiter, start.lines, start.names
        strict = csv.reader([], delimiter=self._delimiter, skipinitialspace=True, strict=True)
        self._dialect, self._width = strict.dialect, len(names)
        self._url, self._label = self._layout.columns(names)
        if start.header and '"' in start.header[1] and self._layout.quoted is not False:
            names = self._csv_cells(*start.header)  # a name may have several lines
            self._width = len(names)
            self._url, self._label = self._layout.columns(names)
            if start.header[1].count(self._delimiter + '"') or start.header[1].startswith('"'):
                self._with_quoting = start.header[0]
        rows = self._spaced_rows() if start.delimiter == " " else self._rows()
        has_header = start.header is not None
        yield from only_samples(rows, self._layout, has_header, self._latest_cells, names)
        self._settle_the_kind()

    def values_of(self, labels: Labels, are_names: bool) -> Iterator[Any]:
        """The rows' labels, once all rows have been read."""
        return labels.from_text(self._text_of, are_names, self._delimiter)

    def _text_of(self, label: Any) -> str:
        if isinstance(label, _InDoubt):
            return label.unquoted if self._is_quoted else label.as_text
        return str(label)

    def _latest_cells(self) -> list[str]:
        return [self._text_of(cell).strip() for cell in self._cells]

    def _spaced_rows(self) -> Iterator[Row]:
        for number, line in self._lines:
            if not (cells := line.strip().rsplit(None, 1)):
                continue
            if len(cells) == 1:
                raise BadManifest("it lacks the space and label that follow the first key", number)
            key, self._cells = cells[self._url].strip('"'), cells
            yield number, key, NO_LABEL if self._label is None else cells[self._label].strip('"')

    def _rows(self) -> Iterator[Row]:
        delimiter, width, url, label = self._delimiter, self._width, self._url, self._label
        has_no_quoting = self._layout.quoted is False
        lines, put_back = self._lines, self._put_back
        while taken := put_back.popleft() if put_back else next(lines, None):
            number, line = taken
            cells: list[Any]
            if has_no_quoting or '"' not in line:
                cells = line.split(delimiter)
            elif delimiter == "\t" and self._layout.quoted is None:
                cells = self._tsv_cells(number, line)
            else:
                cells = self._csv_cells(number, line)
            if len(cells) != width or not (key := cells[url].strip()):
                if not any(isinstance(cell, _InDoubt) or cell.strip() for cell in cells):
                    continue
                if not self._fits(cells):
                    raise self._wrong_width(number, len(cells))
                key = cells[url].strip()
            self._cells = cells
            value = NO_LABEL if label is None else cells[label]
            yield number, key, value.strip() if isinstance(value, str) else value

    def _next_line(self) -> Line | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _fits(self, cells: list[str]) -> bool:
        """Empty cells may follow the last column."""
        return len(cells) >= self._width and not "".join(cells[self._width :]).strip()

    def _wrong_width(self, number: int, count: int) -> BadManifest:
        return BadManifest(
            f"it has {count} columns, not {self._width}. Put a value with {self._delimiter!r} in "
            f"it in double quotes. If the line is no sample, pass skip_lines=[{number}]",
            number,
        )

    def _read_as_csv(self, line: str) -> tuple[list[str] | None, list[Line]]:
        """The cells, or None if the quoting is broken, and the further lines that were taken."""
        further: list[Line] = []

        def texts() -> Iterator[str]:
            yield line
            size = len(line)
            while size <= LONGEST_LINE and (taken := self._next_line()):
                further.append(taken)
                size += len(taken[1])
                yield taken[1]

        cells = self._parsed(texts())
        if cells is None and not further:  # as in `"a" ,b`
            tidy = re.sub(rf'" +(?=[{re.escape(self._delimiter)}\r\n]|\Z)', '"', line)
            cells = self._parsed(iter([tidy]))
        return cells, further

    def _parsed(self, texts: Iterator[str]) -> list[str] | None:
        try:
            return next(csv.reader(texts, self._dialect))
        except csv.Error:
            return None

    def _csv_cells(self, number: int, line: str) -> list[str]:
        if cells := self._parsed(iter([line])):  # few rows have several lines
            return cells
        cells, further = self._read_as_csv(line)
        if cells is None:
            raise BadManifest(
                "a quoted cell does not end where it should. Mend it, or pass quoted=False if "
                "quotation marks are part of the text",
                number,
            )
        if further and self._layout.quoted is None:
            self._refuse_to_swallow_rows(number, line, further)
        return cells

    def _refuse_to_swallow_rows(self, number: int, line: str, further: list[Line]) -> None:
        """A cell may have several lines, but a stray mark makes one cell of many rows too."""
        first = line.split(self._delimiter)
        for other, text in further if self._fits(first) else ():
            if self._is_a_row_like(text, first):
                raise _row_or_cell(number, other)

    def _is_a_row_like(self, text: str, model: list[str]) -> bool:
        cells = text.split(self._delimiter)
        if not self._fits(cells):
            return False
        key, other = (each[self._url].strip().strip('"') for each in (cells, model))
        if looks_like_a_key(other):
            return looks_like_a_key(key)
        return bool(key) and (" " in key) == (" " in other)

    def _tsv_cells(self, number: int, line: str) -> list[Any]:
        plain: list[Any] = line.split("\t")
        if not self._fits(plain):
            self._needs_quoting = self._needs_quoting or number
            return self._csv_cells(number, line)
        marked = [cell.strip() for cell in plain if '"' in cell]
        enclosed = [cell for cell in marked if _is_enclosed(cell)]
        opened = [cell for cell in marked if cell[0] == '"' and _is_enclosed(cell + '"')]
        if opened and not self._next_is_a_row_like(plain):
            cells, further = self._read_as_csv(line)
            if cells and further and self._fits(cells):
                return self._cell_of_many_lines(number, line, cells, further)
            self._put_back.extendleft(reversed(further))
        if len(enclosed) + len(opened) < len(marked):
            self._with_text = self._with_text or number
        elif opened:
            self._left_open = self._left_open or number
        elif any('""' in cell[1:-1] for cell in enclosed):
            self._with_quoting = self._with_quoting or number
        if _is_enclosed(key := plain[self._url].strip()):
            self._with_quoting = self._with_quoting or number
            plain[self._url] = _unquoted(key)
        if self._label is not None and _is_enclosed(label := plain[self._label].strip()):
            self._in_doubt = self._in_doubt or number
            text = _unquoted(label).strip()
            plain[self._label] = _InDoubt(label, text) if text else ""
        return plain

    def _next_is_a_row_like(self, model: list[str]) -> bool:
        taken = self._next_line()
        if taken:
            self._put_back.appendleft(taken)
        return not taken or self._is_a_row_like(taken[1], model)

    def _cell_of_many_lines(
        self, number: int, line: str, cells: list[str], further: list[Line]
    ) -> list[str]:
        if all(self._fits(text.split("\t")) for _, text in further):
            raise _row_or_cell(number, further[0][0])
        self._refuse_to_swallow_rows(number, line, further)
        self._needs_quoting = self._needs_quoting or number
        return cells

    def _settle_the_kind(self) -> None:
        quoting = self._needs_quoting or self._with_quoting
        text = self._with_text or self._left_open
        if self._left_open and (self._needs_quoting or (quoting and not self._with_text)):
            raise BadManifest(
                f"it can be read two ways: a quotation mark is left open here, but line {quoting} "
                f"has quoted cells. {_CHOICE}",
                self._left_open,
            )
        if self._in_doubt:
            if bool(quoting) == bool(text):
                raise BadManifest(
                    f"its label can be read two ways, with its quotation marks or without. "
                    f"{_CHOICE}",
                    self._in_doubt,
                )
            self._is_quoted = bool(quoting)


def _row_or_cell(number: int, other: int) -> BadManifest:
    return BadManifest(
        f"it can be read two ways: line {other} is either a row, or part of a cell that begins "
        f"here. {_CHOICE}",
        number,
    )


def _is_enclosed(cell: str) -> bool:
    """Whether a CSV writer could have written it as a quoted cell."""
    is_between_marks = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return is_between_marks and '"' not in cell[1:-1].replace('""', "")


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"')
