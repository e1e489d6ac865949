"""A table of samples, as spreadsheets, pandas and Spark save them: CSV, JSON Lines or Parquet."""

import contextlib
import csv
import gzip
import itertools
import numbers
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safeclient._backends.s3.url import is_s3
from safeclient._backends.stores import is_web, scheme_of, shown
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._fetcher.any_store import Fetcher, default_for_any_store
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._interrupts import unless_interrupt
from safeclient._shared_list.shared_list import SharedList
from safeclient._util.arguments import check_flag, check_path, wrong_type
from safeclient.torch._data.classes import Classes, check_classes
from safeclient.torch._data.manifest.delimited import DelimitedTable
from safeclient.torch._data.manifest.json_lines import json_rows
from safeclient.torch._data.manifest.keys import only_samples
from safeclient.torch._data.manifest.labels import Labels
from safeclient.torch._data.manifest.lines import numbered_lines
from safeclient.torch._data.manifest.parquet import parquet_rows
from safeclient.torch._data.manifest.table import NO_LABEL, BadManifest, Column, Layout, Row
from safeclient.torch._data.manifest.urls import Urls

_DELIMITED = ".csv", ".tsv", ".txt"
_JSON = ".jsonl", ".ndjson", ".json"
_PARQUET = ".parquet", ".pq"


class Samples(NamedTuple):
    urls: SharedList[str]
    labels: SharedList[Any] | None
    classes: Classes | None


class Manifest:
    """Checked when it is made. It is read once, from its store and never from a cache."""

    def __init__(
        self,
        fetcher: S3Fetcher,
        path: str | os.PathLike[str],
        root: str | os.PathLike[str] | None,
        url_column: Column | None,
        label_column: Column | bool | None,
        quoted: bool | None,
        skip_lines: Iterable[int],
    ) -> None:
        self._fetcher, self._path = fetcher, check_path("manifest", path).strip()
        if not scheme_of(self._path):
            self._path = os.path.abspath(os.path.expanduser(self._path))
        plain = self._path.partition("?")[0] if is_web(self._path) else self._path
        self._root = plain.rpartition("/")[0] if root is None else check_path("root", root)
        for name, column in {"url_column": url_column, "label_column": label_column}.items():
            if not isinstance(column, str | int | None) or column is True:
                raise wrong_type(name, "a column's name or number", column)
        quoted = None if quoted is None else check_flag("quoted", quoted)
        self._layout = Layout(url_column, label_column, quoted, _line_numbers(skip_lines))
        self.name, self._is_zipped = shown(self._path), plain.lower().endswith(".gz")
        self._format = os.path.splitext(plain.lower().removesuffix(".gz"))[1]
        if self._format not in (*_DELIMITED, *_JSON, *_PARQUET):
            raise InvalidArgumentError(
                f"{self.name}: a manifest's name ends in .csv, .tsv, .txt, .jsonl or .parquet"
            )

    def samples(self, classes: Sequence[Any] | bool, name: str | None) -> Samples:
        """With a `name`, one rank of the node reads the file, and the others share its lists."""
        given = None if isinstance(classes, bool) else check_classes(classes)
        has_classes = given is not None or classes is True
        # Ranks that ask for different samples must not get each other's.
        tenant = name and is_s3(self._path) and requests_of(self._fetcher).identity(self._path)
        identity = name, self._fetcher, tenant, self.name, self._root, self._layout, has_classes
        built: list[SharedList[Any]] = []

        def shared(part: str) -> str | None:
            return name and repr((*identity, part))

        def share_labels(labels: Iterator[Any]) -> None:
            built.append(SharedList(labels, shared("labels")))

        def labels_alone() -> Iterator[Any]:
            """For a rank that found the URLs, but whose builder no longer holds the labels."""
            found: list[Any] = []
            if not _are_equal(self._urls(has_classes, found.extend), urls):
                raise InvalidArgumentError(f"{self.name} changed while the ranks were reading it")
            yield from found

        # The labels are shared before the URLs are, so no other rank starts to read for them.
        urls = SharedList[str](self._urls(has_classes, share_labels), shared("urls"))
        labels = built[0] if built else SharedList(labels_alone(), shared("labels"))
        if not has_classes:
            return Samples(urls, labels or None, None)
        if not labels:
            raise InvalidArgumentError(f"{self.name} has no labels for classes: pass label_column")
        found = Classes(labels.__iter__, given, shared("targets"))
        if name:  # a rank that comes later needs the labels to find the classes
            weakref.finalize(found.targets, lambda kept: None, labels)
        return Samples(urls, found.targets, found)

    def _urls(
        self, are_names: bool, take_labels: Callable[[Iterator[Any]], object]
    ) -> Iterator[str]:
        """After the last URL, `take_labels` gets the labels, if only none."""
        labels, table = Labels(), None
        url_of = Urls(self._fetcher, self._root).url_of
        is_ours = is_s3(self._path) or isinstance(self._fetcher, Fetcher)
        fetcher = self._fetcher if is_ours else default_for_any_store()
        with self._naming_the_manifest(), fetcher.open(self._path) as file:
            rows: Iterator[Row]
            lines = numbered_lines(file, self._is_zipped, self._layout.skip_lines)
            if self._format in _DELIMITED:
                table = DelimitedTable(lines, self._layout)
                rows = table.rows()
            elif self._format in _JSON:
                rows = only_samples(json_rows(lines, self._layout), self._layout, True)
            else:
                data: Any = gzip.GzipFile(fileobj=file) if self._is_zipped else file
                rows = only_samples(parquet_rows(data, self._layout), self._layout, True)
            line = 0
            for line, key, label in rows:
                try:
                    url = url_of(key)
                    if label is not NO_LABEL:
                        labels.add(line, label)
                except InvalidArgumentError as error:
                    raise BadManifest(str(error), line) from None
                yield url
            if not line:
                raise BadManifest("holds no samples")
            take_labels(table.values_of(labels, are_names) if table else labels.as_given())

    @contextlib.contextmanager
    def _naming_the_manifest(self) -> Iterator[None]:
        try:
            yield
        except BadManifest as error:
            unit = "row" if self._format in _PARQUET else "line"
            where = f", {unit} {error.line}:" if error.line else ""
            raise InvalidArgumentError(f"{self.name}{where} {error}") from None
        except unless_interrupt(ValueError, csv.Error, OSError, EOFError, zlib.error) as error:
            if isinstance(error, SafeClientError):
                raise
            raise InvalidArgumentError(f"{self.name} cannot be read: {error}") from None


def _line_numbers(given: Any) -> frozenset[int]:
    if isinstance(given, Iterable):
        lines = list(given)
        if all(isinstance(each, numbers.Integral) and int(each) > 0 for each in lines):
            return frozenset(map(int, lines))
    raise wrong_type("skip_lines", "a list of line numbers, which start at 1", given)


def _are_equal(first: Iterable[str], second: Iterable[str]) -> bool:
    return all(one == other for one, other in itertools.zip_longest(first, second))
