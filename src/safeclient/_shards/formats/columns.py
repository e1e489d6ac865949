"""The argument `columns`, which every format but tokens takes."""

import json
from collections.abc import Iterable, Sequence

from safeclient._errors import InvalidArgumentError
from safeclient._util.arguments import wrong_type

Columns = tuple[str, ...] | None


def check_columns(columns: Iterable[str] | None) -> Columns:
    if columns is None:
        return None
    if isinstance(columns, str | bytes) or not isinstance(columns, Iterable):
        raise wrong_type("columns", "a list of names", columns)
    names = list(columns)
    for name in names:
        if not isinstance(name, str):
            raise wrong_type("each of columns", "a str", name)
    if not names:
        raise InvalidArgumentError("columns is empty: name at least one, or pass None for all")
    if isinstance(columns, set | frozenset):
        names.sort()  # a set's order differs from process to process
    return tuple(dict.fromkeys(map(str, names)))


def columns_key(columns: Columns) -> str:
    return json.dumps(columns)


def require_columns(columns: Columns, present: Sequence[str], where: str) -> None:
    for name in columns or ():
        if name not in present:
            listed = ", ".join(map(repr, present))
            raise InvalidArgumentError(f"{where} has no column {name!r}. It has: {listed}")
