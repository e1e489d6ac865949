"""What `fetcher.prefetch` has been asked for: on its way into the cache, or else into memory."""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable

from safeclient._cache.stamp import Revision
from safeclient._cache.store import Store
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.origin import revision_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.snapshot import SnapshotUrl, held_in
from safeclient._look_ahead.read_ahead import MOST_AHEAD, ReadAhead
from safeclient._look_ahead.window import NoRoom
from safeclient._transfer import download

MOST_URLS = 10_000_000
MEMORY_BUDGET = 256 * 2**20
_AT_ONCE = 32


_Revisions = collections.OrderedDict[str, Revision]
"""Of the objects that are in memory, by name."""


@dataclasses.dataclass(frozen=True, slots=True)
class _Wanted:
    name: str  # in the cache, which is the same however the URL is spelt
    url: str = dataclasses.field(default="", compare=False)


class Prefetches:
    def __init__(self, requests: Requests, store: Store | None) -> None:
        self._requests, self._revisions = requests, _Revisions()
        fetch = functools.partial(_fetch, requests, store, self._revisions)
        self._ahead = ProcessLocal(
            lambda: ReadAhead(fetch, _AT_ONCE, MEMORY_BUDGET, first=MOST_AHEAD)
        )
        self.are_used = False  # so that other readers pay nothing

    def add(self, urls: Iterable[str]) -> None:
        name_of, first = self._requests.cache_name, itertools.islice(urls, MOST_URLS + 1)
        wanted = [_Wanted(name_of(url), url) for url in first]
        if len(wanted) > MOST_URLS:
            raise InvalidArgumentError(f"prefetch takes up to {MOST_URLS:,} URLs at a time")
        self.are_used = True
        self._ahead.get().extend(wanted, may_repeat=True)

    async def take(self, name: str, held: SnapshotUrl | None = None) -> bytes | None:
        """Wait for it. None if it is in the cache now, has failed or was not asked for."""
        ahead = self._ahead.peek()
        outcome = await ahead.wait_for(_Wanted(name)) if ahead else None
        revision = self._revisions.pop(name, None)
        if not (outcome and isinstance(outcome.value, bytes)):
            return None
        if held is None:
            return outcome.value
        if revision is None or not held.reader().began_with(revision):
            return None  # the dataset's own read decides
        return outcome.value

    def forget(self, name: str) -> None:
        if ahead := self._ahead.peek():
            ahead.forget(_Wanted(name))


async def into_cache(requests: Requests, store: Store, url: str) -> None:
    """A job for a `ReadAhead`."""
    origin = await requests.origin_of(requests.context_for(url), store, held_in(url, store))
    if not await store.prefetch(origin.name, origin, requests.timeout):
        raise NoRoom


async def _fetch(
    requests: Requests, store: Store | None, revisions: _Revisions, wanted: _Wanted
) -> bytes | None:
    if store is None:
        context, asked_at = requests.context_for(wanted.url), time.time()
        data, version = await download.read(context)
        revisions[wanted.name] = revision_of(context, version, asked_at)
        if len(revisions) > 2 * MOST_AHEAD:  # some were dropped unread
            revisions.popitem(last=False)
        return data
    await into_cache(requests, store, wanted.url)
    return None
