"""One version of a shard in its store. A reply of any other version is an error."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safeclient._backends.base import Context, ObjectInfo, Version
from safeclient._backends.stores import is_web, shown
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Allocate, Progress
from safeclient._cache.stamp import Revision, fingerprint_of
from safeclient._cache.store import Store
from safeclient._concurrency.wait import block_on
from safeclient._errors import IntegrityError, NotFoundError
from safeclient._fetcher.origin import revision_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.snapshot import Snapshot
from safeclient._http.checksums import Digest
from safeclient._shards.formats.base import Damaged
from safeclient._transfer import download
from safeclient._transfer.range_reader import RangeReader, current_version
from safeclient._util.text import printable

_ONE_PIECE = 3 * 2**20  # a usual block, which is received with fewer calls and copies this way


class Found(NamedTuple):
    """A file as it was when the dataset was made."""

    url: str
    size: int
    tag: str  # its ETag, or what stands for one. Empty if the server gives nothing of the kind.
    is_listed: bool = False  # some servers list other ETags than they serve

    @classmethod
    def listed(cls, info: ObjectInfo) -> "Found":
        return cls(info.url, info.size, info.etag, is_listed=True)


class Location(NamedTuple):
    """Where a dataset's files come from, and where what is made of them is kept."""

    requests: Requests
    store: Store
    snapshot: Snapshot

    async def look_up(self, url: str, may_be_newer: bool = True) -> Found:
        """With `may_be_newer=False`, raises for a file written after the dataset was made."""
        context, asked_at = self.requests.context_for(url), time.time()
        version = await current_version(context)
        revision = revision_of(context, version, asked_at)
        if not may_be_newer:
            self.snapshot.url(url).verify(context, revision)
        return Found(url, version.size, _tag(revision))


class RemoteFile:
    """A format's `ShardFile`."""

    def __init__(self, location: Location, found: Found) -> None:
        self._location, self._found = location, found
        self.url, self.size = shown(found.url), found.size
        self._progress: Progress | None = None
        # Where versions cannot be told apart, nothing that another job has cached is used.
        tag = found.tag or location.snapshot.began
        self._name = f"{location.requests.cache_name(found.url)}\0{tag}\0{found.size}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteFile) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def name_in_cache(self, part: str) -> str:
        """The name includes the file's version, so what is cached under it is never stale."""
        return f"\0shard\0{self._name}\0{part}"

    def reporting_to(self, progress: Progress) -> "RemoteFile":
        other = copy.copy(self)
        other._progress = progress  # noqa: SLF001
        return other

    def read(self, start: int, end: int) -> bytes:
        if start >= min(end, self.size):
            return b""
        context, asked_at = self._new_context(), time.time()
        data, version = block_on(download.read_once(context, start, self._end(end)))
        self._check(context, version, asked_at)
        return data

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        if start >= min(end, self.size):
            return
        if end - start <= _ONE_PIECE:
            yield self.read(start, end)
            return
        context, asked_at = self._new_context(), time.time()
        with RangeReader(context, start, self._end(end)) as reader:
            version = block_on(reader.open())
            self._check(context, version, asked_at)
            is_whole = start == 0 and end >= self.size
            digest = Digest(version.checksum) if is_whole and version.checksum else None
            while piece := block_on(reader.read()):
                if digest:
                    digest.update(piece)
                    if reader.position == self.size:  # now, as the caller may ask for no more
                        download.verify(context, digest)
                yield piece
                context.deadline.renew()  # the caller's time is not the server's fault

    def beside(self, suffix: str) -> "RemoteFile | None":
        url = self._found.url
        path, mark, query = url.partition("?") if is_web(url) else (url, "", "")
        folder, slash, name = path.rpartition("/")
        other = f"{folder}{slash}{name.rpartition('.')[0] or name}{suffix}{mark}{query}"
        with contextlib.suppress(NotFoundError):
            return RemoteFile(self._location, block_on(self._location.look_up(other)))
        return None

    def remembered(self, part: str, compute: Callable[["RemoteFile"], bytes]) -> bytes:
        """What `compute` makes of this version, worked out once for the node."""
        requests, store, _ = self._location
        origin = _Computed(self, compute)
        return block_on(store.get(self.name_in_cache(part), origin, requests.timeout))

    @contextlib.contextmanager
    def naming_damage(self) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            error = IntegrityError(printable(f"cannot read the shard {self.url}: {damage}"))
            error.url = self.url
            raise error from damage

    def _new_context(self) -> Context:
        context = self._location.requests.context_for(self._found.url)
        context.on_progress = self._progress
        return context

    def _end(self, end: int) -> int | None:
        """Only a request for the whole object brings its checksum."""
        return end if end < self.size else None

    def _check(self, context: Context, version: Version, asked_at: float) -> None:
        found, snapshot = self._found, self._location.snapshot
        revision = revision_of(context, version, asked_at)
        if version.size == found.size and found.tag in ("", _tag(revision)):
            return
        if version.size != found.size or not found.is_listed:
            raise snapshot.changed(context)
        snapshot.url(found.url, fingerprint_of(found.tag)).verify(context, revision)


def _tag(revision: Revision) -> str:
    if revision.etag:
        return revision.etag.strip('"')
    return "" if revision.fingerprint is None else str(revision.fingerprint)


class _Computed:
    """The cache's `Origin` for a small value computed from a shard, such as its layout."""

    reader = WITHOUT_CREDENTIALS

    def __init__(self, file: RemoteFile, compute: Callable[[RemoteFile], bytes]) -> None:
        self._file, self._compute = file, compute

    async def read(self, known: Revision | None, progress: Progress) -> tuple[bytes, Revision]:
        with self._file.naming_damage():
            return self._compute(self._file.reporting_to(progress)), Revision()

    async def write(
        self, known: Revision | None, allocate: Allocate, progress: Progress
    ) -> tuple[bytes, Revision]:
        return await self.read(known, progress)
