"""From what a user names (prefixes, globs, brace patterns or a list of them) to the shards."""

import collections
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from safeclient._backends.stores import is_web, shown
from safeclient._concurrency.wait import block_on
from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError, TransferError
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._fetcher.selection import HIDDEN, Selection
from safeclient._look_ahead.window import fetch_all_on_loop
from safeclient._shards import picking
from safeclient._shards.file import Found, Location
from safeclient._shards.formats.libraries import library
from safeclient._shards.formats.names import format_of
from safeclient._util.arguments import wrong_type

MOST_SHARDS = 2_000_000
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_WILDCARD = re.compile(r"[*?\[]")
_LOOKUPS_AT_ONCE = 32


class Chosen(NamedTuple):
    format: str
    files: list[Found]  # the shards, or for MDS their indexes
    listed: dict[str, Found]  # all files that were seen, by URL
    whole_folders: tuple[str, ...]  # the folders of which `listed` has every file


def patterns_in(source: Any) -> list[str]:
    """As text, with local paths made absolute."""
    if isinstance(source, set | frozenset):
        source = sorted(source, key=str)  # ranks must agree on the order
    is_one = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    patterns = []
    for each in [source] if is_one else source:
        if not isinstance(each, str | os.PathLike):
            raise wrong_type("source", "a URL, a path, a pattern or a list of them", each)
        if not os.fspath(each):
            raise InvalidArgumentError("source is an empty string")
        patterns.append(absolute(os.fsdecode(each)))
    if not patterns:
        raise InvalidArgumentError("source is an empty list: name at least one shard")
    return patterns


def absolute(place: str) -> str:
    """A `Path` of a URL has lost a slash. It is left for the fetcher to explain."""
    if re.match(r"\s*[\w+.-]+:/", place):
        return place
    return os.path.abspath(place) + ("/" if place.endswith("/") else "")


def common_folder(patterns: list[str], fetcher: S3Fetcher, as_written: bool = False) -> str:
    """The deepest folder above all patterns, without secrets. Shards are named relative to it."""
    paths = [re.split(r"[*?\[{]", shown(pattern))[0].split("/")[:-1] for pattern in patterns]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    folder = "".join(f"{names[0]}/" for names in shared)
    return folder if as_written else _as_listed(folder, fetcher)


def _as_listed(folder: str, fetcher: S3Fetcher) -> str:
    """A store may have several spellings, such as s3a:// for s3://."""
    if is_web(folder) or not folder or folder.endswith("://"):
        return folder
    return str(requests_of(fetcher).parse(folder, as_prefix=True))


def find(patterns: list[str], format: str | None, fetcher: S3Fetcher, location: Location) -> Chosen:
    """`format` is None if the names are to tell it."""
    places = _expanded(patterns)
    named = _look_up_files(places, location)
    by_place: list[tuple[str, list[Found]]] = []
    for place in places:
        files = [named[place]] if place in named else _listed(place, format, fetcher, location)
        by_place.append((place, files))
    listed = {file.url: file for _, files in by_place for file in files}
    format = format or picking.only_format(listed.values(), patterns[0])
    shards, folders = [], []
    for place, files in by_place:
        if place in named or _is_glob(place):
            shards += picking.shards_named(files, format, place)
        else:
            folder = _as_listed(place.removesuffix("/") + "/", fetcher)
            shards += picking.shards_in_folder(files, format, folder)
            folders += [folder] if files[0].is_listed else []
    for url, count in collections.Counter(each.url for each in shards).most_common(1):
        if count > 1:
            raise InvalidArgumentError(
                f"{shown(url)} is named {count} times. To repeat data, give the Loader weights."
            )
    return Chosen(format, shards, listed, tuple(folders))


def _expanded(patterns: list[str]) -> list[str]:
    if not any("{" in pattern for pattern in patterns):
        return patterns
    braceexpand = library("braceexpand", "a brace pattern")
    too_many = InvalidArgumentError(f"source names over {MOST_SHARDS:,} shards")
    ranges = (match.groups() for pattern in patterns for match in _RANGE.finditer(pattern))
    if any(abs(int(last) - int(first)) > MOST_SHARDS for first, last in ranges):
        raise too_many  # first, as the library holds each range whole
    expansions = (braceexpand.braceexpand(pattern, escape=False) for pattern in patterns)
    try:
        places = list(itertools.islice(itertools.chain.from_iterable(expansions), MOST_SHARDS + 1))
    except braceexpand.UnbalancedBracesError:
        raise InvalidArgumentError("source has a brace that is not closed or not opened") from None
    if len(places) > MOST_SHARDS:
        raise too_many
    return places


def may_be_a_folder(pattern: str) -> bool:
    """Judged by the name alone, without a request."""
    return pattern.endswith("/") or not (_is_glob(pattern) or "{" in pattern or format_of(pattern))


def _is_glob(place: str) -> bool:
    return not is_web(place) and bool(_WILDCARD.search(place)) and not os.path.exists(place)


def _look_up_files(places: list[str], location: Location) -> dict[str, Found]:
    """The places that are files. A folder may be named like one, as Spark's `x.parquet` are."""

    async def look_up(place: str) -> Found | None:
        try:
            url = place if is_web(place) else str(location.requests.parse(place))
            return await location.look_up(url)
        except (NotFoundError, InvalidArgumentError):
            return None
        except AccessDeniedError:  # which may be S3's answer for a missing key
            if format_of(shown(place)) or is_web(place):
                raise
        except TransferError:
            if not os.path.isdir(place):
                raise
        return None

    wanted = [place for place in places if not place.endswith("/")]
    found = fetch_all_on_loop(look_up, wanted, _LOOKUPS_AT_ONCE)
    return {place: file for place, file in zip(wanted, found, strict=True) if file}


def _listed(place: str, format: str | None, fetcher: S3Fetcher, location: Location) -> list[Found]:
    wildcard = _WILDCARD.search(place) if _is_glob(place) else None
    cut = place.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(place)
    folder, glob = place[:cut].removesuffix("/") + "/", place[cut:]
    try:
        selection = Selection(fetcher, folder, "", glob or None)
        files = [
            Found.listed(info)
            for info in selection
            if not HIDDEN.search(info.url.removeprefix(selection.root))
        ]
    except (AccessDeniedError, InvalidArgumentError) as refusal:
        if glob or format not in (None, "mds"):
            raise
        try:  # MDS needs no listing
            return [block_on(location.look_up(_as_listed(folder, fetcher) + picking.MDS_INDEX))]
        except (NotFoundError, AccessDeniedError):
            if not (is_web(place) and not place.endswith("/")):
                raise refusal from None
            files = []
    if not files:
        hint = f". A pattern matches only files: try {place.rstrip('/') + '/**'!r}" if glob else ""
        raise NotFoundError(f"there is nothing at {shown(place)}{hint}")
    if not glob:
        picking.refuse_table(files, selection.root, selection.has_delta_log)
    _refuse_dead_links(files, format)
    return files


def _refuse_dead_links(files: list[Found], format: str | None) -> None:
    """A listing omits broken symlinks, which a partly cleared Hugging Face cache has."""
    endings = {os.path.splitext(file.url)[1] for file in files if format_of(file.url)}
    endings.update(picking.TOKEN_FILES if format == "tokens" else ())
    for folder in {os.path.dirname(file.url) for file in files if file.url.startswith("/")}:
        with os.scandir(folder) as entries:
            for link in (entry.path for entry in entries if entry.is_symlink()):
                if link.endswith(tuple(endings)) and not os.path.exists(link):
                    raise NotFoundError(f"the shard {link} is a link to a file that is gone")
