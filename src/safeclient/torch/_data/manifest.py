"""A table of samples, as spreadsheets, pandas and Spark save them: CSV, JSON Lines or Parquet."""

import collections
import csv
import gzip
import io
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from safeclient._backends.s3.url import is_s3
from safeclient._backends.stores import is_web, scheme_of, shown
from safeclient._errors import InvalidArgumentError, SafeClientError, raise_if_interrupt, suppress
from safeclient._fetcher.any_store import Fetcher, default_for_any_store
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._util.arguments import check_path, wrong_type
from safeclient.torch._data.listing import requests_for

Column = str | int
_Record = tuple[str, Any, Any]  # where it stands, its URL and its label
_NO_LABEL = object()

_URL_COLUMNS = re.compile(
    r"(s3[ _-]?)?(url|uri|key|path)|(file|image|img|video|audio)([ ._-]?(name|path|url|uri))?"
)
_LABEL_COLUMNS = re.compile(r"labels?|class|target")
_DELIMITERS = "\t;,"
_LONGEST_FIELD = 2**26
_KEY_AND_NUMBER = re.compile(r".+\.\w+ +-?\d+")
_NO_VALUE = re.compile(r"nan|n/?a|none|null|#n/a|<na>", re.IGNORECASE)
_INTEGER = re.compile(r"0|-?[1-9]\d*", re.ASCII)
_DECIMAL = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.I)


class Manifest:
    """Checked when it is made, and read when it is iterated, as pairs of a URL and a label."""

    def __init__(
        self,
        fetcher: S3Fetcher,
        path: str | os.PathLike[str],
        root: str | os.PathLike[str] | None,
        url_column: Column | None,
        label_column: Column | bool | None,
    ) -> None:
        self._fetcher, self._path = fetcher, check_path("manifest", path).strip()
        if not scheme_of(self._path):
            self._path = os.path.abspath(os.path.expanduser(self._path))
        plain = self._path.partition("?")[0] if is_web(self._path) else self._path
        self._root = plain.rpartition("/")[0] if root is None else check_path("root", root)
        for name, column in {"url_column": url_column, "label_column": label_column}.items():
            if not isinstance(column, str | int | None) or column is True:
                raise wrong_type(name, "a column's name or number", column)
        self._url_column, self._label_column = url_column, label_column
        self.name, self._is_zipped = shown(self._path), plain.lower().endswith(".gz")
        self._format = os.path.splitext(plain.lower().removesuffix(".gz"))[1]
        self._is_text = self._format in (".csv", ".tsv", ".txt")
        if not self._is_text and self._format not in (
            ".jsonl",
            ".ndjson",
            ".json",
            ".parquet",
            ".pq",
        ):
            raise InvalidArgumentError(
                f"{self.name}: a manifest's name ends in .csv, .tsv, .txt, .jsonl or .parquet"
            )

    def __repr__(self) -> str:
        """Ranks that ask for different samples must not get each other's."""
        return repr((self._fetcher, self.name, self._root, self._url_column, self._label_column))

    def __iter__(self) -> Iterator[tuple[str] | tuple[str, Any]]:
        parse = requests_for(self._fetcher).parse
        is_ours = is_s3(self._path) or isinstance(self._fetcher, Fetcher)
        with (self._fetcher if is_ours else default_for_any_store()).open(self._path) as file:
            for where, key, label in self._records(file):
                try:
                    parse(url := self._url(key))
                    is_nan = isinstance(label, float) and math.isnan(label)
                    if label is None or is_nan or (isinstance(label, str) and not label):
                        raise InvalidArgumentError("it has no label")
                except InvalidArgumentError as error:
                    raise InvalidArgumentError(f"{self.name}, {where}: {error}") from None
                yield (url,) if label is _NO_LABEL else (url, label)

    def type_of_labels(self, labels: Iterable[Any], are_names: bool) -> Callable[[str], Any] | None:
        """For a CSV, one type for the whole column. "007" is a name, and no number."""
        if not self._is_text:
            return None
        kinds, odd = collections.Counter[type | None](), ""
        for label in labels:
            kinds[kind := _type_of(label)] += 1
            is_number = kind in (int, float) or (label.isascii() and label.isdigit())
            odd = odd or ("" if is_number else label)
        numbers = kinds[int] + kinds[float]
        is_mostly_numbers = not are_names and numbers > kinds.total() / 2
        if odd and (is_mostly_numbers or (numbers and None in kinds and str not in kinds)):
            raise InvalidArgumentError(
                f"{self.name} has {odd[:80]!r} among its numeric labels. Mend that row, or pass "
                "classes=True if they are names"
            )
        if kinds.keys() <= {int, float} and not (are_names and float in kinds):
            return float if float in kinds else int
        return _as_flag if kinds.keys() == {bool} and not are_names else str

    def _url(self, key: Any) -> str:
        if not (isinstance(key, str) and key):
            raise InvalidArgumentError(
                "it has no URL" if not key else f"a {type(key).__name__} is no URL"
            )
        is_local = not scheme_of(self._root) or scheme_of(self._root) == "file"
        if scheme_of(key) or (is_local and key.startswith("/")):
            return key
        if is_local and not isinstance(self._fetcher, Fetcher):
            raise InvalidArgumentError(f"{key!r} is no URL: pass the root='s3://...' that it is in")
        key = key if "/" in key else key.replace("\\", "/")  # as Windows writes it
        root, key = self._root.removesuffix("/"), key.removeprefix("./").removeprefix("/")
        while key.startswith("../") and scheme_of(root) and root.count("/") > 2:
            root, key = root.rpartition("/")[0], key.removeprefix("../")
        return f"{root}/{key}"

    def _records(self, file: IO[bytes]) -> Iterator[_Record]:
        data: Any = gzip.GzipFile(fileobj=file) if self._is_zipped else file
        try:
            if self._format in (".parquet", ".pq"):
                yield from self._parquet(data)
            else:
                with io.TextIOWrapper(data, "utf-8-sig", newline="") as text:
                    yield from self._csv(text) if self._is_text else self._json_lines(text)
        except UnicodeDecodeError:
            raise InvalidArgumentError(
                f"{self.name} is not UTF-8: save it again as UTF-8"
            ) from None
        except (ValueError, csv.Error, OSError, EOFError, zlib.error) as error:
            raise_if_interrupt(error)
            if isinstance(error, SafeClientError):
                raise
            raise InvalidArgumentError(f"{self.name} cannot be read: {error}") from None

    def _csv(self, text: IO[str]) -> Iterator[_Record]:
        head = [*itertools.islice(text, 100)]
        if head and re.fullmatch(r"sep=.\s*", head[0]):  # Excel's
            head[0] = "\n"
        first = next((line.strip() for line in head if line.strip()), "")
        unquoted = re.sub(r'"[^"]*"', "", first)
        delimiter = max(_DELIMITERS, key=unquoted.count)
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
        reader = csv.reader(
            itertools.chain(head, text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        stripped = ([cell.strip() for cell in row] for row in reader)
        rows: Iterator[list[str]] = (row for row in stripped if any(row))
        is_spaced = delimiter not in unquoted and _KEY_AND_NUMBER.fullmatch(first)
        if is_spaced:  # ImageNet's and Caffe's lists
            rows = (row[0].rsplit(None, 1) for row in rows)
        if not (header := next(rows, None)):
            return
        # A list of keys has no header, and a table whose columns go by number may have none.
        has_names = any(_URL_COLUMNS.fullmatch(cell.lower()) for cell in header)
        is_list = is_spaced or (len(header) == 1 and re.search(r"[./]", header[0]))
        by_number = isinstance(self._url_column, int)
        if not has_names and (by_number or (is_list and self._url_column is None)):
            rows = itertools.chain([header], rows)
            header = ["url", "label"][: len(header)] if is_list else [""] * len(header)
        url, label = self._columns(header)
        for row in rows:
            if len(row) != len(header) and (len(row) < len(header) or any(row[len(header) :])):
                raise InvalidArgumentError(
                    f"{self.name}, line {reader.line_num}: it has {len(row)} columns, not "
                    f"{len(header)}. Put a value with {delimiter!r} in it in double quotes"
                )
            yield f"line {reader.line_num}", row[url], _NO_LABEL if label is None else row[label]

    def _json_lines(self, text: IO[str]) -> Iterator[_Record]:
        names: list[str] = []
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            record = None
            with suppress(ValueError):
                record = json.loads(line)
            if not isinstance(record, dict):
                raise InvalidArgumentError(
                    f"{self.name}, line {number}: JSON Lines has one whole object on each line"
                )
            if not names:
                url, label = self._columns(names := list(record))
            is_late = label is None and self._label_column is None and record.keys() - names
            if is_late and any(_LABEL_COLUMNS.fullmatch(name.lower()) for name in record):
                raise InvalidArgumentError(
                    f"{self.name}: line {number} has a label, and the first none"
                )
            value = _NO_LABEL if label is None else record.get(names[label])
            yield f"line {number}", record.get(names[url]), value

    def _parquet(self, file: IO[bytes]) -> Iterator[_Record]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise InvalidArgumentError("Parquet needs: pip install 'safeclient[parquet]'") from None
        # No threads: pyarrow's would read our file while the interpreter exits.
        table, count = pyarrow.parquet.ParquetFile(file, pre_buffer=False), itertools.count(1)
        names = table.schema_arrow.names
        wanted = [names[at] for at in self._columns(names) if at is not None]
        for batch in table.iter_batches(columns=list(dict.fromkeys(wanted)), use_threads=False):
            for key, *label in zip(*(batch[name].to_pylist() for name in wanted), strict=True):
                yield f"row {next(count)}", key, label[0] if label else _NO_LABEL

    def _columns(self, names: Sequence[str]) -> tuple[int, int | None]:
        url = self._column(names, "url_column", self._url_column, _URL_COLUMNS)
        if url is None:
            raise InvalidArgumentError(
                f"{self.name} has the columns {_listed(names)}: name the one with the objects in "
                "url_column, or give its number if the file has no header"
            )
        if self._label_column is False:
            return url, None
        return url, self._column(names, "label_column", self._label_column, _LABEL_COLUMNS)

    def _column(
        self, names: Sequence[str], argument: str, chosen: Column | None, usual: re.Pattern[str]
    ) -> int | None:
        plain = [name.strip().lower() for name in names]
        if isinstance(chosen, int):
            found = [chosen] if 0 <= chosen < len(names) else []
        elif chosen is None:
            found = [at for at, name in enumerate(plain) if usual.fullmatch(name)]
        elif chosen in names:
            found = [names.index(chosen)]
        else:
            found = [at for at, name in enumerate(plain) if name == chosen.strip().lower()]
        if len(found) > 1:
            choice = _listed([names[at] for at in found])
            raise InvalidArgumentError(f"{self.name} has {choice}: choose one with {argument}")
        if not found and chosen is not None:
            raise InvalidArgumentError(
                f"{self.name} has no column {chosen!r} for {argument}, only {_listed(names)}"
            )
        return found[0] if found else None


def _listed(names: Sequence[str]) -> str:
    """Without a header they are data, which may be presigned URLs."""
    ends = (at + 1 for at, name in enumerate(names) if "?" in name)
    return repr([shown(name)[:80] for name in names[: min(next(ends, 20), 20)]])


def _type_of(text: str) -> type | None:
    if _INTEGER.fullmatch(text):
        return int
    if _DECIMAL.fullmatch(text):
        return float
    return bool if text.lower() in ("true", "false") else None if _NO_VALUE.fullmatch(text) else str


def _as_flag(text: str) -> bool:
    return text.lower() == "true"
