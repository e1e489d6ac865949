"""A backend's object as the cache sees it."""

import contextlib
import email.utils
import functools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from safeclient._backends.base import Context, NotModified, Version
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Allocate, Progress, Reader
from safeclient._cache.stamp import Revision, fingerprint_of
from safeclient._concurrency.loop import one_at_a_time
from safeclient._fetcher.snapshot import SnapshotUrl
from safeclient._http.checksums import Crc32
from safeclient._transfer import download
from safeclient._transfer.range_reader import current_version

T = TypeVar("T")
Fetch = Callable[[Context, str | None], Awaitable[tuple[bytes, Version]]]
"""Takes the ETag that is not wanted, and gives the bytes with their version."""


class BackendOrigin:
    def __init__(
        self,
        context: Context,
        reader: Reader = WITHOUT_CREDENTIALS,
        held: SnapshotUrl | None = None,
        fetch: Fetch = download.read,
    ) -> None:
        """Any version but that of `held` is an error. `fetch` is what `read` does."""
        self.name, self.reader = context.backend.cache_name(context.url), reader
        self._context, self._held, self._fetch = context, held, fetch

    def __str__(self) -> str:
        return str(self._context.url)

    async def read(
        self, known: Revision | None, progress: Progress
    ) -> tuple[bytes, Revision] | None:
        return await self._download(self._fetch, known, progress)

    async def write(
        self, known: Revision | None, allocate: Allocate, progress: Progress
    ) -> tuple[bytes | None, Revision] | None:
        return await self._download(
            lambda context, unless: download.read_or_write(context, allocate, unless),
            known,
            progress,
        )

    async def is_current(self, known: Revision) -> bool:
        """Downloads one byte at most."""
        if known.fingerprint is None:
            return False
        context = self._context
        context.deadline.renew()  # the time so far went on waiting for another's download
        try:
            version = await current_version(context, unless=known.etag or None)
        except NotModified:
            return True
        return revision_of(context, version, time.time()).fingerprint == known.fingerprint

    def verify(self, version: Version, asked_at: float) -> None:
        if self._held:
            self._held.verify(self._context, revision_of(self._context, version, asked_at))

    async def _download(
        self,
        fetch: Callable[[Context, str | None], Awaitable[tuple[T, Version]]],
        known: Revision | None,
        progress: Progress,
    ) -> tuple[T, Revision] | None:
        context, held, began = self._context, self._held, time.time()
        context.on_progress = progress
        context.deadline.renew()  # the time so far went on waiting for another's download
        try:
            # Without an ETag to make a request conditional, the version is compared here.
            if known and not known.etag and await self.is_current(known):
                raise NotModified
            data, version = await fetch(context, (known and known.etag) or None)
        except NotModified:
            assert known, "only a known version can be unchanged"
            fetched, revision = None, known
        else:
            revision = revision_of(context, version, began)
            if data is None and version.checksum and version.checksum.algorithm == "crc32":
                revision = revision._replace(crc32=Crc32.parse(version.checksum.value, 0).value)
            fetched = data, revision
        if held:
            await _verify(context, held, revision)
        return fetched


async def read_held(context: Context, held: SnapshotUrl) -> bytes:
    """With no cache. Any version but the one that the dataset began with is an error."""
    began = time.time()
    data, version = await download.read(context)
    await _verify(context, held, revision_of(context, version, began))
    return data


async def _verify(context: Context, held: SnapshotUrl, revision: Revision) -> None:
    if not held.reader().began_with(revision):
        verifying = functools.partial(held.verify, context, revision)  # which may list
        await one_at_a_time(held.snapshot, verifying, context.deadline)


def revision_of(context: Context, version: Version, asked_at: float) -> Revision:
    if version.etag and not context.backend.tells_write_times:
        return Revision.of(version.etag)
    age = _most_age(version)
    if version.etag:
        return Revision.of(version.etag, 0.0 if age is None else asked_at - age)
    # A file can change twice within the second that Last-Modified names, but not once that is over.
    if age is not None and age > 1:
        return Revision(fingerprint=fingerprint_of(f"{version.modified} {version.size}"))
    return Revision()


def _most_age(version: Version) -> float | None:
    """How long ago it was stored, at most. Both times are the server's, so our clock may differ."""
    headers = version.headers
    modified = _seconds(version.modified)
    now = time.time() if headers is None else _seconds(headers.get("date", ""))
    if modified is None or now is None or modified > now:
        return None
    in_a_proxy = (headers or {}).get("age", "")
    return now + 1 - modified + (float(in_a_proxy) if in_a_proxy.isdecimal() else 0)


@functools.lru_cache(maxsize=256)
def _seconds(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if parsed := email.utils.parsedate_tz(date):
            return email.utils.mktime_tz(parsed)
    return None
