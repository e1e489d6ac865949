"""The rows of a JSON Lines manifest."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from safeclient.torch._data.manifest.lines import Line
from safeclient.torch._data.manifest.table import NO_LABEL, BadManifest, Layout, Row, is_label_name

_DEEPEST = 100
_NO_BRACKET = re.compile(r"[^\[\]{}]+")


def json_rows(lines: Iterator[Line], layout: Layout) -> Iterator[Row]:
    url_name = label_name = None
    for number, line in lines:
        if line.isspace() or (url_name is None and line.lstrip().startswith(("#", "//"))):
            continue
        record = _record(number, line)
        if url_name is None:
            names = list(record)
            url, label = layout.columns(names)
            url_name, label_name = names[url], None if label is None else names[label]
            first_names = set(names)
        if label_name is None and layout.label_column is None:
            new_names = record.keys() - first_names
            if new_names and any(map(is_label_name, new_names)):
                raise BadManifest(
                    "it has a label, and the first row has none. To leave the labels out, pass "
                    "label_column=False",
                    number,
                )
        for name in url_name, label_name:
            if name and line.count(f'"{name}"') > 1:
                _refuse_if_twice(number, line, name)
        value = NO_LABEL if label_name is None else record.get(label_name)
        yield number, record.get(url_name), value


def _record(number: int, line: str) -> dict[str, Any]:
    if line.count("[") + line.count("{") > _DEEPEST and _is_too_deep(line):
        raise BadManifest(f"it is nested deeper than the limit of {_DEEPEST} levels", number)
    try:
        record = json.loads(line)
    except ValueError:
        record = None
    if not isinstance(record, dict):
        raise BadManifest("JSON Lines has one whole object on each line", number)
    return record


def _is_too_deep(line: str) -> bool:
    outside_strings = line.replace("\\\\", "").replace('\\"', "").split('"')[::2]
    brackets = _NO_BRACKET.sub("", "".join(outside_strings))
    depths = itertools.accumulate(1 if each in "[{" else -1 for each in brackets)
    return any(depth > _DEEPEST for depth in depths)


def _refuse_if_twice(number: int, line: str, name: str) -> None:
    if sum(each == name for each, _ in json.loads(line, object_pairs_hook=list)) > 1:
        raise BadManifest(f"it has {name!r} twice", number)
