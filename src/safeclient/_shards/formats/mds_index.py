"""What an MDS dataset's `index.json` says, and the copy of its entry in each shard's header."""

import json
import posixpath
from typing import Any, NamedTuple

from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.codecs import CODECS

# A name, an encoding, and the size of every value, or 0 if each sample gives its own.
Column = tuple[str, str, int]
_OTHER_FORMATS = "json", "csv", "tsv", "xsv"


class Stored(NamedTuple):
    name: str
    size: int
    hashes: dict[str, str]


class Entry(NamedTuple):
    samples: int
    columns: tuple[Column, ...]
    raw: Stored
    packed: Stored | None
    codec: str | None


def entries_in(index_json: bytes) -> list[Entry]:
    index = parse_object(index_json, "it")
    if "shards" not in index and "chunks" in index:
        raise InvalidArgumentError("this index.json is litData's, and not that of an MDS dataset")
    _check_version(index)
    entries = []
    for number, shard in enumerate(_field(index, "shards", list)):
        try:
            entries.append(_entry(shard))
        except Damaged as error:
            raise Damaged(f"in its entry for shard {number}, {error}") from None
    return entries


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Damaged(f"{what} is not a JSON object")
    return parsed


def columns_in(shard: dict[str, Any]) -> tuple[Column, ...]:
    kind = _field(shard, "format", str)
    if kind in _OTHER_FORMATS:
        raise InvalidArgumentError(
            f"the dataset is in mosaicml-streaming's {kind!r} format, and only its 'mds' format "
            "can be read: write it with MDSWriter, or use safeclient.streaming"
        )
    if kind != "mds":
        raise Damaged(f"the format is {kind!r}, and not 'mds'")
    _check_version(shard)
    names = _field(shard, "column_names", list)
    encodings = _field(shard, "column_encodings", list)
    sizes = [0 if size is None else size for size in _field(shard, "column_sizes", list)]
    if not len(names) == len(encodings) == len(sizes):
        raise Damaged("the columns' names, encodings and sizes differ in number")
    if not all(type(text) is str for text in names + encodings) or len(set(names)) < len(names):
        raise Damaged("the columns' names or encodings are not valid")
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise Damaged("the columns' sizes are not valid")
    return tuple(zip(names, encodings, sizes, strict=True))


def _entry(shard: Any) -> Entry:
    columns = columns_in(shard)
    samples = _field(shard, "samples", int)
    raw = _stored(_field(shard, "raw_data", dict))
    # A shard's offsets have 32 bits, and there is one for each sample.
    if not 0 <= 4 * samples <= raw.size:
        raise Damaged(f"{raw.size:,} bytes cannot hold {samples:,} samples")
    if raw.size >= 2**32:
        raise Damaged(f"the size is {raw.size:,} bytes, and MDS cannot address 4 GiB or more")
    if not shard.get("zip_data"):
        return Entry(samples, columns, raw, None, None)
    codec = _field(shard, "compression", str).partition(":")[0]
    if codec not in CODECS:
        raise Damaged(f"the compression {codec!r} is unknown")
    return Entry(samples, columns, raw, _stored(shard["zip_data"]), codec)


def _stored(info: Any) -> Stored:
    size = _field(info, "bytes", int)
    if not 0 <= size < 2**63:
        raise Damaged("a file's size is not valid")
    hashes = _field(info, "hashes", dict) if info.get("hashes") else {}
    if not all(type(digest) is str for digest in hashes.values()):
        raise Damaged("a file's hashes are not valid")
    return Stored(_inside(_field(info, "basename", str)), size, hashes)


def _inside(name: str) -> str:
    """An index may come from anyone, and must not make us read other files."""
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or parts[-1] in ("", ".") or ".." in parts or "://" in name or "\0" in name:
        raise Damaged(f"the name {name!r} is not that of a file in the index's folder")
    return posixpath.normpath(name)


def _check_version(described: Any) -> None:
    if (version := _field(described, "version", int)) != 2:
        raise Damaged(f"the version of MDS is {version}, and only 2 can be read")


def _field(described: Any, key: str, kind: type) -> Any:
    if not isinstance(described, dict) or type(described.get(key)) is not kind:
        raise Damaged(f"{key!r} is missing or is no {kind.__name__}")
    return described[key]
