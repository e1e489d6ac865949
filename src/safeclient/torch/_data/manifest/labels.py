"""A manifest's labels, held until its last row has shown what they are."""

import array
import collections
import math
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.torch._data.manifest.table import BadManifest, quoted_for_message

_CHUNK = 8192
_NO_VALUE = re.compile(r"nan|n/?a|none|null|#n/a|<na>", re.IGNORECASE)
_INTEGER = re.compile(r"0|-?[1-9]\d*", re.ASCII)
_DECIMAL = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.I)
_WITH_A_COMMA = re.compile(r"-?\d{1,3}(\d*|([.,\s']\d{3})*),\d+(\.\d+)?")
_WITH_THOUSANDS_POINTS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Labels:
    """Pickled in chunks, since millions of separate objects would take many times the memory."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._last: list[Any] = []
        self._lines = array.array("Q")

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, line: int, label: Any) -> None:
        if type(label) is not str or not label:
            _refuse_if_missing(label)
        self._lines.append(line)
        self._last.append(label)
        if len(self._last) == _CHUNK:
            self._chunks.append(pickle.dumps(self._last))
            self._last = []

    def as_given(self) -> Iterator[Any]:
        for chunk in self._all_chunks():
            yield from chunk

    def from_text(
        self, settle: Callable[[Any], str], are_names: bool, delimiter: str
    ) -> Iterator[Any]:
        """One type for the whole column. `settle` gives the text of a cell that was in doubt."""
        convert = self._type_of_column(settle, are_names)
        if not are_names and convert is str:
            self._refuse_local_numbers(settle, _WITH_A_COMMA, _DECIMAL)
        if convert is float and delimiter == ";":  # as where the comma is the decimal mark
            self._refuse_local_numbers(settle, _WITH_THOUSANDS_POINTS, _INTEGER)
        for chunk in self._all_chunks():
            values = {cell: convert(settle(cell)) for cell in set(chunk)}
            yield from map(values.__getitem__, chunk)

    def _all_chunks(self) -> Iterator[list[Any]]:
        yield from map(pickle.loads, self._chunks)
        yield self._last

    def _refuse_local_numbers(
        self, settle: Callable[[Any], str], local: re.Pattern[str], plain: re.Pattern[str]
    ) -> None:
        """A column of numbers whose marks mean one thing in one country and another in the next."""
        first = None
        for line, text in zip(self._lines, map(settle, self.as_given()), strict=True):
            if local.fullmatch(text):
                first = first or (line, text)
            elif not plain.fullmatch(text):
                return
        if first:
            raise BadManifest(
                f"its label {quoted_for_message(first[1])} can be read two ways. Save the table "
                "with commas between columns, a decimal point and no marks between thousands, or "
                "pass classes=True if the labels are names",
                first[0],
            )

    def _type_of_column(
        self, settle: Callable[[Any], str], are_names: bool
    ) -> Callable[[str], Any]:
        """A label such as 007 is a name, and no number."""
        kinds = collections.Counter[type | None]()
        odd, odd_line = "", None
        for number, chunk in enumerate(self._all_chunks()):
            for cell, count in collections.Counter(chunk).items():
                text = settle(cell)
                kind = _type_of(text)
                kinds[kind] += count
                is_number = kind in (int, float) or (text.isascii() and text.isdigit())
                if not (is_number or odd):
                    odd, odd_line = text, self._lines[number * _CHUNK + chunk.index(cell)]
        numbers = kinds[int] + kinds[float]
        is_mostly_numbers = not are_names and numbers > kinds.total() / 2
        if odd and (is_mostly_numbers or (numbers and None in kinds and str not in kinds)):
            raise BadManifest(
                f"it has {quoted_for_message(odd)} among its numeric labels. Mend that row, or "
                "pass classes=True if they are names",
                odd_line,
            )
        if kinds.keys() <= {int, float} and not (are_names and float in kinds):
            return float if float in kinds else int
        return _as_flag if kinds.keys() == {bool} and not are_names else str


def _refuse_if_missing(label: Any) -> None:
    is_nan = isinstance(label, float) and math.isnan(label)
    if label is None or is_nan or (isinstance(label, str) and not label):
        raise InvalidArgumentError("it has no label")


def _type_of(text: str) -> type | None:
    if _INTEGER.fullmatch(text):
        return int
    if _DECIMAL.fullmatch(text):
        return float
    if text.lower() in ("true", "false"):
        return bool
    return None if _NO_VALUE.fullmatch(text) else str


def _as_flag(text: str) -> bool:
    return text.lower() == "true"
