"""A dataset's shards: which they are, in which version, and how they are cut."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from safeclient._backends.stores import scheme_of, shown
from safeclient._cache.cache import Cache, default_cache, store_of
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    InvalidArgumentError,
    NotFoundError,
    ObjectChangedError,
    releasing_frames,
)
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._fetcher.snapshot import Snapshot
from safeclient._job.signed_urls import check_is_whole, has_secret
from safeclient._look_ahead.window import fetch_all
from safeclient._shards import source
from safeclient._shards.file import Found, Location, RemoteFile
from safeclient._shards.formats.base import Format, Layout
from safeclient._shards.formats.mds import Mds
from safeclient._shards.formats.names import new_format
from safeclient._shards.index import ShardIndex, block_size_for
from safeclient._shards.order import MOST_BLOCKS
from safeclient._shards.picking import MDS_INDEX
from safeclient._util.sizes import format_size

DEFAULT_CACHE_LIMIT = "16gb"
MOST_SCANNED_UNASKED = 2 * 2**30
MOST_LISTED_BESIDE_AN_INDEX = 5000
_SCANS_AT_ONCE = 32
_SHARDS_SAMPLED, _BYTES_SAMPLED = 32, 1024  # for `Shards.contents`

Scanned = Callable[[int, int], None]
"""Called after each shard's scan, with its size and the total size of all shards."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of a `ShardDataset` that say which data it reads, and how."""

    patterns: list[str]
    format: Any = None
    columns: Any = None
    index: str | None = None
    validate_hash: str | None = None
    allow_unsafe_types: bool = False

    def new_format(self, found: str) -> Format:
        chosen = self.format or found
        return new_format(chosen, self.columns, self.validate_hash, self.allow_unsafe_types)


class _Shard(NamedTuple):
    url: str
    size: int
    layout: Layout


class Shards:
    """It pickles for the job's workers, with the versions that the job began with."""

    @releasing_frames
    def __init__(
        self, settings: Settings, fetcher: S3Fetcher, on_scanned: Scanned | None = None
    ) -> None:
        """`on_scanned` is for making an index: any size is scanned, and nothing is decoded."""
        format_name = settings.new_format("").name if settings.format else None
        for pattern in settings.patterns:
            check_is_whole(pattern)
        self.fetcher = fetcher
        self.cache: Cache = fetcher.cache or default_cache(DEFAULT_CACHE_LIMIT)
        self._snapshot = Snapshot("write each version to a folder of its own.")
        self._found: dict[str, Found] = {}  # a shard that is not here is looked up on first use
        self._settings = settings
        self._root = source.common_folder(settings.patterns, fetcher)
        if settings.index:
            self.index = self._open_index(settings.index, format_name)
        else:
            self.index = self._make_index(format_name, on_scanned)
        if self.format.reads_whole_shards:
            self.index = self.index.in_whole_shards()
        if len(self.index.starts) > MOST_BLOCKS:
            raise InvalidArgumentError(f"a dataset may have up to {MOST_BLOCKS:,} blocks")
        if not len(self.index):
            raise NotFoundError(f"the shards at {shown(settings.patterns[0])} hold no samples")
        self.file(0, self.location)  # raises now for a wrong source, even without a listing
        requests_of(fetcher).prepare_for_workers(self._urls[0])

    @property
    def location(self) -> Location:
        store = store_of(self.cache).for_immutable_names()
        return Location(requests_of(self.fetcher), store, self._snapshot)

    def describe(self, index: int) -> str:
        """Names a sample and its shard, for an error message."""
        shard = self.index.shard_of(int(self.index.bounds.searchsorted(index, "right")) - 1)
        number = index - int(self.index.bounds[self.index.first_blocks[shard]])
        return f"sample {index}, which is number {number} of {shown(self._urls[shard])}"

    def knows_version(self, shard: int) -> bool:
        """Whether `file` needs no request."""
        return self._urls[shard] in self._found

    def file(self, shard: int, location: Location) -> RemoteFile:
        url = self._urls[shard]
        if url not in self._found:
            self._found[url] = block_on(location.look_up(url, may_be_newer=False))
        self._check_size(self._found[url], int(self.index.sizes[shard]))
        return RemoteFile(location, self._found[url])

    @functools.cached_property
    def contents(self) -> str:
        """A hash of a few bytes of some shards. Token files differ in nothing else."""

        def hash_middle(file: RemoteFile) -> bytes:
            middle = file.size // 2
            return hashlib.sha256(file.read(middle, middle + _BYTES_SAMPLED)).digest()

        def hash_of(shard: int) -> bytes:
            return self.file(shard, location).remembered("taste", hash_middle)

        location, last = self.location, len(self._urls) - 1
        shards = sorted({last * step // (_SHARDS_SAMPLED - 1) for step in range(_SHARDS_SAMPLED)})
        return hashlib.sha256(b"".join(fetch_all(hash_of, shards, _SHARDS_SAMPLED))).hexdigest()

    def _note_versions(self) -> None:
        """`place` and `versions` tell a rewritten dataset from a moved one, where ETags can."""
        tags = [self._found[url].tag if url in self._found else "" for url in self._urls]
        has_etags = all(tags) and scheme_of(self._urls[0]) not in ("", "file")
        self.place = self._root if has_etags else ""
        self.versions = hashlib.sha256(json.dumps(tags).encode()).hexdigest() if has_etags else ""

    def _find(self, format_name: str | None) -> source.Chosen:
        patterns = self._settings.patterns
        chosen = source.find(patterns, format_name, self.fetcher, self.location)
        if len(patterns) == 1:  # a folder without its slash is only now known to be one
            inside = source.common_folder([patterns[0] + "/"], self.fetcher)
            if all(shown(file.url).startswith(inside) for file in chosen.files):
                self._root = inside
        self._found = chosen.listed
        self.format: Format = self._settings.new_format(chosen.format)
        return chosen

    def _below_root(self, urls: list[str]) -> list[str]:
        return [shown(url).removeprefix(self._root) for url in urls]

    def _patterns(self) -> list[str]:
        """The source's patterns below their common folder, as an index stores them."""
        given = self._settings.patterns
        root = source.common_folder(given, self.fetcher, as_written=True)
        patterns = [shown(pattern).removeprefix(root) for pattern in given]
        return [""] if len(given) == 1 and self._root.endswith(f"/{patterns[0]}/") else patterns

    def _make_index(self, format_name: str | None, on_scanned: Scanned | None) -> ShardIndex:
        chosen = self._find(format_name)
        if isinstance(self.format, Mds):
            mds = Mds(allow_unsafe_types=True) if on_scanned else self.format
            shards = self._read_mds_indexes(mds, chosen)
        else:
            shards = self._scan(chosen.files, on_scanned)
        self._urls = [shard.url for shard in shards]
        self._note_versions()
        names = self._below_root(self._urls)
        rows = [(name, *shard[1:]) for name, shard in zip(names, shards, strict=True)]
        return ShardIndex.of(self.format.name, self.format.layout_key, self._patterns(), rows)

    def _read_mds_indexes(self, mds: Mds, chosen: source.Chosen) -> list[_Shard]:
        def read(found: Found) -> list[_Shard]:
            file = RemoteFile(self.location, found)
            folder, _, query = found.url.rpartition(MDS_INDEX)
            text = file.remembered("whole", lambda file: file.read(0, file.size))
            is_listed = folder.startswith(chosen.whole_folders)

            def is_there(name: str) -> bool:
                return not is_listed or folder + name in self._found

            with file.naming_damage():
                named = mds.shards_in(text, block_size_for, is_there)
            for name, size, _ in named if is_listed else ():
                if not is_there(name):
                    raise NotFoundError(f"{file.url} names the shard {name}, which is missing")
                self._check_size(self._found[folder + name], size)
            return [_Shard(folder + name + query, size, layout) for name, size, layout in named]

        by_index = fetch_all(read, chosen.files, _SCANS_AT_ONCE)
        return [shard for shards in by_index for shard in shards]

    def _scan(self, files: list[Found], on_scanned: Scanned | None) -> list[_Shard]:
        format, location = self.format, self.location
        total = sum(file.size for file in files)
        if format.scans_whole_shards and total > MOST_SCANNED_UNASKED and not on_scanned:
            raise InvalidArgumentError(
                f"Counting the samples of these {format.name} shards takes a download of all "
                f"{format_size(total)}. Do that once, with `safeclient index "
                f"'{shown(self._settings.patterns[0])}' --out URL`, and add index=URL."
            )
        block_size = block_size_for(total)

        def scan(file: RemoteFile) -> bytes:
            samples, starts, size, details = format.scan(file, block_size)
            return json.dumps([[*map(int, samples)], [*map(int, starts)], size, details]).encode()

        def shard_of(found: Found) -> _Shard:
            part = f"layout {format.name} {format.layout_key} {format.scan_version} {block_size}"
            layout = Layout(*json.loads(RemoteFile(location, found).remembered(part, scan)))
            if on_scanned:
                on_scanned(found.size, total)
            return _Shard(found.url, found.size, layout)

        return fetch_all(shard_of, files, _SCANS_AT_ONCE)

    def _open_index(self, url: str, format_name: str | None) -> ShardIndex:
        location = self.location
        if not scheme_of(url):  # a local index goes with any fetcher
            location = location._replace(requests=requests_of(Fetcher()))
        file = RemoteFile(location, block_on(location.look_up(url)))
        data = file.remembered("whole", lambda file: file.read(0, file.size))
        index = ShardIndex.unpack(data, file.url)
        if index.format == "tokens" and not format_name:
            raise InvalidArgumentError(f"{file.url} is of token files: add format=Tokens(...)")
        self.format = self._settings.new_format(index.format)
        if (self.format.name, self.format.layout_key) != (index.format, index.layout_key):
            kind = "another Tokens(...)" if index.format == format_name else index.format
            raise InvalidArgumentError(f"{file.url} was made for another format: {kind}")
        self.format.decoder(index.details[0])  # which refuses a wrong column now
        patterns = self._settings.patterns
        if index.patterns == [""] and len(patterns) == 1 and source.may_be_a_folder(patterns[0]):
            self._root = source.common_folder([patterns[0].rstrip("/") + "/"], self.fetcher)
        is_source_of_index = index.patterns == self._patterns() and not any(
            map(has_secret, patterns)
        )
        if is_source_of_index and len(index.names) > MOST_LISTED_BESIDE_AN_INDEX:
            self._urls = [self._root + name for name in index.names]
        else:
            index = self._part_for_source(index, file.url)
        self._note_versions()
        return index

    def _part_for_source(self, index: ShardIndex, index_url: str) -> ShardIndex:
        """The source may name only some of the index's shards."""

        def stale(name: str, what: str) -> ObjectChangedError:
            return ObjectChangedError(
                f"the shard {name} {what}. If the data has changed since {index_url} was made, run "
                "`safeclient index` again."
            )

        chosen = self._find(index.format)
        files: Sequence[Found | _Shard] = chosen.files
        if isinstance(self.format, Mds):
            files = self._read_mds_indexes(self.format, chosen)
        self._urls = [file.url for file in files]
        names = self._below_root(self._urls)
        number_of = {name: number for number, name in enumerate(index.names)}
        # The source may be a folder within that of the index.
        insides = [self._root[slash.end() :] for slash in re.finditer("/", self._root)]
        inside = next((each for each in insides if each + names[0] in number_of), "")
        numbers = []
        for name, file in zip(names, files, strict=True):
            number = number_of.get(inside + name)
            if number is None:
                raise stale(shown(file.url), "is not in the index")
            if file.size != index.sizes[number]:
                raise stale(shown(file.url), "has another size than in the index")
            numbers.append(number)
        patterns = self._patterns()
        if patterns == [""] or (patterns == index.patterns and not inside):
            for number in sorted(set(number_of.values()).difference(numbers)):
                if index.names[number].startswith(inside):
                    raise stale(self._root + index.names[number].removeprefix(inside), "is gone")
        return index.part(numbers)

    def _check_size(self, found: Found, size: int) -> None:
        if found.size != size:
            raise ObjectChangedError(
                f"the shard {shown(found.url)} has {found.size:,} bytes, and its index says "
                f"{size:,}: it is damaged, or has changed since the index was made"
            )
