"""A listing as a check of what the cache holds: it gives the ETags that a request would."""

import time
from collections.abc import Iterable, Iterator

from safeclient._backends.base import ObjectInfo
from safeclient._cache.store import Store
from safeclient._fetcher.cached_blocks import first_block_name
from safeclient._fetcher.requests import Requests


def checking_cache(
    listing: Iterable[ObjectInfo], requests: Requests, store: Store | None
) -> Iterator[ObjectInfo]:
    """`listing` must not have sent a request yet."""
    if store is None or store.revalidate_after is None:
        return iter(listing)
    return _checking(listing, requests, store, time.time())


def _checking(
    listing: Iterable[ObjectInfo], requests: Requests, store: Store, began: float
) -> Iterator[ObjectInfo]:
    for info in listing:
        if info.etag:
            backend = requests.backend_for(info.url)
            parsed = backend.parse(info.url, as_prefix=True)
            name, reader = backend.cache_name(parsed), requests.reader(backend, parsed, store)
            store.note_listed(name, info.etag, reader, began)
            store.note_listed(first_block_name(name), info.etag, reader, began)
        yield info
