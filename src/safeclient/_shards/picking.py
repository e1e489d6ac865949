"""Which of the files at a place are shards, and of which format. Where in doubt, it raises."""

import os
import re
from collections.abc import Iterable

from safeclient._backends.stores import shown
from safeclient._errors import InvalidArgumentError, NotFoundError
from safeclient._shards.file import Found
from safeclient._shards.formats.names import format_of
from safeclient._shards.formats.suffixes import is_compressed, path_of

MDS_INDEX = "index.json"
TOKEN_FILES = ".bin", ".npy"
_SPARKS_JSON = re.compile(r"/part-\d[^/]*\.json\Z")
_UNKNOWN_CODEC = re.compile(r"\.(jsonl|ndjson|json|tar)\.(lz4|lzo|lzma|zip|7z|deflate)\Z")
_SPLIT = re.compile(
    r"(?<![a-z])(?:(train|training)|test|testing|val|valid|validation|dev|eval|evaluation)(?![a-z])"
)
_ICEBERG_METADATA = re.compile(r"(^|/)metadata/[^/]+\.metadata\.json(\.gz)?\Z")


def only_format(files: Iterable[Found], source: str) -> str:
    urls = [file.url for file in files]
    formats = {_format_of(url) for url in urls} - {None}
    if not formats and any(map(_is_mds_index, urls)):
        return "mds"
    if len(formats) == 1:
        return str(formats.pop())
    if formats:
        choices = " or ".join(f"format={each!r}" for each in sorted(formats, key=str))
        raise InvalidArgumentError(f"{shown(source)} has files of several formats: add {choices}")
    raise InvalidArgumentError(
        f"names such as {shown(urls[0])} do not tell the format: add format='tar', 'parquet' or "
        "'jsonl', or for token files format=Tokens(dtype, length)"
    )


def shards_named(files: list[Found], format: str, place: str) -> list[Found]:
    """The files that a name or a pattern gives are all shards. For MDS, these are its indexes."""
    return _mds_indexes(files, place) if format == "mds" else files


def shards_in_folder(files: list[Found], format: str, folder: str) -> list[Found]:
    """A folder may hold other things too."""
    if format == "mds":
        shards = _mds_indexes(files, folder)
    elif format == "tokens":
        shards = [file for file in files if file.url.lower().endswith(TOKEN_FILES)]
    else:
        shards = [file for file in files if _format_of(file.url) == format]
    if not shards:
        example = f"{shown(folder)}**/*{os.path.splitext(files[0].url)[1]}"
        raise NotFoundError(
            f"no file under {shown(folder)} is named like {format} files. To read others, give a "
            f"pattern, such as {example!r}."
        )
    doubt = _doubt_about([shard.url.removeprefix(folder) for shard in shards], files)
    if doubt:
        ending = MDS_INDEX if format == "mds" else "*" + os.path.splitext(shards[0].url)[1]
        raise InvalidArgumentError(
            f"{shown(folder)} holds {doubt}. Name the shards that you want with a pattern, such as "
            f"{f'{shown(folder)}**/{ending}'!r}."
        )
    return shards


def refuse_table(files: list[Found], folder: str, has_delta_log: bool) -> None:
    """A table keeps the files of its earlier versions, and only its log says which are current."""
    is_iceberg = any(_ICEBERG_METADATA.search(file.url.removeprefix(folder)) for file in files)
    if has_delta_log or is_iceberg:
        table = "a Delta Lake table" if has_delta_log else "an Iceberg table"
        raise InvalidArgumentError(
            f"{shown(folder)} holds {table}, whose files may include rows that have been deleted "
            "or rewritten. Export the table, or pass a list of its current files. To read all of "
            f"them, give the pattern {shown(folder) + '**/*.parquet'!r}."
        )


def _doubt_about(names: list[str], files: list[Found]) -> str | None:
    """Why the folder's shards may not be the dataset that its user means."""
    for file in files:
        if _UNKNOWN_CODEC.search(file.url.lower()):
            return f"{shown(file.url)}, whose compression cannot be read"
    known = set(names)
    for name in filter(is_compressed, names):
        if name.rpartition(".")[0] in known:
            return f"{name} both compressed and not, so its samples would come twice"
    by_kind = {}
    for name in names:
        kinds = {bool(match[1]) for match in _SPLIT.finditer(name.lower())}
        if len(kinds) == 1:
            by_kind[kinds.pop()] = name
    if len(by_kind) > 1:
        return f"training data beside another split: {by_kind[True]} and {by_kind[False]}"
    return None


def _format_of(url: str) -> str | None:
    return "jsonl" if _SPARKS_JSON.search(url) else format_of(url)


def _is_mds_index(url: str) -> bool:
    return path_of(url).endswith(f"/{MDS_INDEX}")


def _mds_indexes(files: list[Found], place: str) -> list[Found]:
    """A merged index stands for those in the folders below it."""
    indexes = [file for file in files if _is_mds_index(file.url)]
    folders: set[str] = set()
    outermost = []
    for index in sorted(indexes, key=lambda file: len(file.url)):
        folder = index.url.rpartition(MDS_INDEX)[0]
        if not any(folder[: slash.end()] in folders for slash in re.finditer("/", folder)):
            folders.add(folder)
            outermost.append(index)
    if not outermost:
        raise NotFoundError(
            f"{shown(place)} has no {MDS_INDEX}: for MDS, name the folder that holds that file"
        )
    return sorted(outermost)
