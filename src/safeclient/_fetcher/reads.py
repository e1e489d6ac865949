"""A fetcher's reads of bytes: from what was prefetched, from the cache, or from the store.

A single call and a job of a batch run the same coroutines. Only the way to a hit is a plain call,
since each call on that way costs the hit 1%.
"""

import operator
from collections.abc import Iterable
from typing import Any

from safeclient._backends.base import Backend
from safeclient._cache.access.read import WHOLE
from safeclient._cache.store import Store
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._fetcher.origin import read_held
from safeclient._fetcher.prefetch import Prefetches
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.snapshot import held_in
from safeclient._interrupts import unless_interrupt
from safeclient._job.job_counters import waiting
from safeclient._transfer import download
from safeclient._transfer.ranges import Slice, read_slices

Wanted = str | tuple[str, int | None, int | None]

_MISSES_OF_A_COLD_CACHE = 64  # in a row
_PEEKED_WHILE_COLD = 16  # one in so many


class Reads:
    def __init__(self, requests: Requests, store: Store | None, prefetches: Prefetches) -> None:
        self._requests, self._store, self._prefetches = requests, store, prefetches
        self._fruitless_peeks = 0  # in a row; only a hint, so threads share it without a lock

    @waiting
    def get(self, url: str) -> bytes:
        requests, store = self._requests, self._store
        backend = requests.backend_for(url)
        parsed = backend.parse(url)
        if store is None or self._prefetches.are_used:
            return block_on(self._whole(url, backend, parsed))
        reader = requests.readers.get(backend)
        if reader is None or type(url) is not str:
            reader = requests.reader(backend, parsed, store, held_in(url, store))
        found = store.peek_slices(backend.cache_name(parsed), WHOLE, reader)
        if found:
            return found[0]
        return block_on(self._whole(url, backend, parsed, already_missed=True))

    def peek(self, wanted: Wanted) -> bytes | None:
        """A small hit: handing that to the loop costs more than the read.

        A job looks for itself, so while nothing is found here, most are left to their jobs.
        """
        fruitless = self._fruitless_peeks = self._fruitless_peeks + 1
        if fruitless > _MISSES_OF_A_COLD_CACHE and fruitless % _PEEKED_WHILE_COLD:
            return None
        requests, store = self._requests, self._store
        if store is None:
            return None
        try:
            url, slices = (wanted, WHOLE) if isinstance(wanted, str) else _url_and_slices(wanted)
            if slices is WHOLE and self._prefetches.are_used:
                return None
            backend = requests.backend_for(url)
            parsed = backend.parse(url)
        except unless_interrupt(SafeClientError):  # the read raises it, in its turn
            return None
        reader = requests.readers.get(backend)
        if reader is None or type(url) is not str:
            if not requests.can_name_reader(backend, store):
                return None
            held = held_in(url, store) if slices is WHOLE else None
            reader = requests.reader(backend, parsed, store, held)
        found = store.peek_slices(backend.cache_name(parsed), slices, reader, if_quick=True)
        if not found:
            return None
        self._fruitless_peeks = 0
        return found[0]

    async def fetch(self, wanted: Wanted) -> bytes:
        """A job of a batch."""
        url, slices = (wanted, WHOLE) if isinstance(wanted, str) else _url_and_slices(wanted)
        if slices is not WHOLE:
            return (await self.fetch_slices(url, slices))[0]
        backend = self._requests.backend_for(url)
        return await self._whole(url, backend, backend.parse(url))

    async def fetch_slices(self, url: str, ranges: Iterable[Any]) -> list[bytes]:
        requests, store = self._requests, self._store
        context = requests.context_for(url)
        slices = [checked_slice(each) for each in ranges]
        if not slices:
            return []
        if store:
            origin = await requests.origin_of(context, store)
            cached = await store.get_slices(
                origin.name, slices, origin.reader, origin.is_current, requests.timeout
            )
            if cached:
                return cached
            context = requests.context(context.backend, context.url)
        return await read_slices(context, slices)

    async def _whole(
        self, url: str, backend: Backend, parsed: Any, already_missed: bool = False
    ) -> bytes:
        requests, store = self._requests, self._store
        held = None if type(url) is str else held_in(url, store)
        if self._prefetches.are_used:
            data = await self._prefetches.take(backend.cache_name(parsed), held)
            if data is not None:
                return data
        context = requests.context(backend, parsed)
        if store is None:
            return await read_held(context, held) if held else (await download.read(context))[0]
        origin = await requests.origin_of(context, store, held)
        return await store.get(origin.name, origin, requests.timeout, already_missed)


def _url_and_slices(wanted: Any) -> tuple[Any, Any]:
    if not isinstance(wanted, tuple | list):
        return wanted, WHOLE  # for the backend to say what is wrong with it
    if len(wanted) != 3:
        raise InvalidArgumentError(f"a range is (url, start, end), not {len(wanted)} values")
    url, start, end = wanted
    return url, WHOLE if start is None and end is None else [checked_slice((start, end))]


def checked_slice(pair: Any) -> Slice:
    try:
        start, end = (None if each is None else operator.index(each) for each in pair)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"start and end must be integers: {pair!r}") from None
    return start, end
