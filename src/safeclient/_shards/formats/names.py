"""Choosing a format, from a file's name or from the arguments."""

from collections.abc import Callable, Iterable

from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.base import Format
from safeclient._shards.formats.jsonl import JsonLines
from safeclient._shards.formats.mds import Mds
from safeclient._shards.formats.parquet import Parquet
from safeclient._shards.formats.suffixes import is_compressed, path_of
from safeclient._shards.formats.tar import Tar
from safeclient._shards.formats.tokens import Tokens
from safeclient._util.arguments import check_flag

_BY_SUFFIX = {
    "tar": "tar",
    "tgz": "tar",
    "tzst": "tar",
    "parquet": "parquet",
    "parq": "parquet",
    "pq": "parquet",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "mds": "mds",
}
_WITH_COLUMNS: dict[str, Callable[[Iterable[str] | None], Format]] = {
    "tar": Tar,
    "parquet": Parquet,
    "jsonl": JsonLines,
}


def format_of(name: str) -> str | None:
    """A plain `.json` has none, since that is what the notes beside shards are called."""
    path = path_of(name)
    if is_compressed(name):
        path = path.rpartition(".")[0]
        if path.endswith(".json"):
            return "jsonl"
    _, dot, suffix = path.rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot else None


def new_format(
    format: str | Tokens,
    columns: Iterable[str] | None = None,
    validate_hash: str | None = None,
    allow_unsafe_types: bool = False,
) -> Format:
    if isinstance(format, Tokens):
        if columns is not None:
            raise InvalidArgumentError("columns does not apply to Tokens, whose samples are arrays")
    elif not isinstance(format, str) or format not in ("mds", *_WITH_COLUMNS):
        raise InvalidArgumentError(
            "format must be 'mds', 'tar', 'parquet', 'jsonl' or Tokens(dtype, length), "
            f"not {format!r}"
        )
    if format == "mds":
        return Mds(columns, validate_hash, allow_unsafe_types)
    name = format if isinstance(format, str) else format.name
    if validate_hash is not None:
        raise InvalidArgumentError(f"validate_hash is only for MDS, and the format is {name}")
    if check_flag("allow_unsafe_types", allow_unsafe_types):
        raise InvalidArgumentError(f"allow_unsafe_types is only for MDS, and the format is {name}")
    return _WITH_COLUMNS[format](columns) if isinstance(format, str) else format
