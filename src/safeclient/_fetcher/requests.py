"""What the requests of one fetcher share."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safeclient._backends.base import Backend, Context, ObjectInfo, Router
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Reader
from safeclient._cache.store import Store
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.loop import one_at_a_time
from safeclient._errors import SafeClientError
from safeclient._fetcher.origin import BackendOrigin
from safeclient._fetcher.snapshot import SnapshotUrl, held_in
from safeclient._http.context import RequestContext
from safeclient._http.metrics import Metrics
from safeclient._interrupts import ignoring
from safeclient._util.arguments import check_seconds


class Requests:
    """A fetcher's backends, timeout and counts: what the adapters and commands may use of it."""

    def __init__(self, router: Router, timeout: float) -> None:
        self.backend_for, self.timeout = router.backend_for, check_seconds("timeout", timeout)
        self.metrics = ProcessLocal(Metrics)
        self.readers: dict[Backend, Reader] = {}  # those that `reader` has named

    def parse(self, url: Any, as_prefix: bool = False) -> Any:
        return self.backend_for(url).parse(url, as_prefix)

    def cache_name(self, url: Any) -> str:
        backend = self.backend_for(url)
        return backend.cache_name(backend.parse(url))

    def identity(self, url: str, as_prefix: bool = False) -> str:
        """A name for the credentials that read `url`. It is no secret, and outlasts keys."""
        return _identity(self.contexts(url, as_prefix)()).hex()[:16]

    def reader(
        self, backend: Backend, parsed: Any, store: Store | None, held: SnapshotUrl | None = None
    ) -> Reader:
        """Who asks the cache. The first call for a backend may wait for its credentials."""
        if store is None or store.revalidate_after is None:
            return WITHOUT_CREDENTIALS
        reader = self.readers.get(backend)
        if reader is None:
            reader = self.readers[backend] = Reader(_identity(self.context(backend, parsed))[:4])
        return held.reader(reader.identity) if held else reader

    def can_name_reader(self, backend: Backend, store: Store) -> bool:
        """Whether `reader` returns at once."""
        return backend in self.readers or store.revalidate_after is None

    def context(self, backend: Backend, parsed: Any, timeout: float | None = None) -> Context:
        seconds = self.timeout if timeout is None else check_seconds("timeout", timeout)
        return RequestContext(backend, parsed, self.metrics.get(), seconds)

    def context_for(self, url: str, timeout: float | None = None) -> Context:
        backend = self.backend_for(url)
        return self.context(backend, backend.parse(url), timeout)

    def contexts(self, url: str, as_prefix: bool = False) -> Callable[[], Context]:
        """For a call of many requests, each with a deadline of its own."""
        backend = self.backend_for(url)
        return functools.partial(self.context, backend, backend.parse(url, as_prefix))

    def origin(
        self, url: str, store: Store | None = None, timeout: float | None = None
    ) -> BackendOrigin:
        context, held = self.context_for(url, timeout), held_in(url, store)
        return BackendOrigin(context, self.reader(context.backend, context.url, store, held), held)

    async def origin_of(
        self, context: Context, store: Store, held: SnapshotUrl | None = None
    ) -> BackendOrigin:
        """`origin`, for the I/O loop, which must not wait for credentials."""
        backend = context.backend
        if not self.can_name_reader(backend, store):
            naming = functools.partial(self.reader, backend, context.url, store)
            await one_at_a_time(backend, naming, context.deadline, lambda: backend in self.readers)
        return BackendOrigin(context, self.reader(backend, context.url, store, held), held)

    def checking_cache(
        self, listing: Iterable[ObjectInfo], store: Store | None
    ) -> Iterator[ObjectInfo]:
        """Lets a listing's ETags check what the cache holds. The listing must not have begun."""
        if store is None or store.revalidate_after is None:
            return iter(listing)
        began = time.time()

        def check(info: ObjectInfo) -> ObjectInfo:
            if info.etag:
                backend = self.backend_for(info.url)
                parsed = backend.parse(info.url, as_prefix=True)
                name, reader = backend.cache_name(parsed), self.reader(backend, parsed, store)
                store.note_listed(name, info.etag, reader, began)
                store.note_listed(first_block_name(name), info.etag, reader, began)
            return info

        return (check(info) for info in listing)

    def prepare_for_workers(self, prefix: str) -> None:
        with ignoring(SafeClientError):  # the first read meets it again
            self.backend_for(prefix).prepare_for_workers(self.parse(prefix, as_prefix=True))


def first_block_name(name: str) -> str:
    """The cache's name for an object's first block: see `cached_blocks.py`."""
    return f"\0first block\0{name}"


def _identity(context: Context) -> bytes:
    return hashlib.sha256(ascii(context.backend.identity(context)).encode()).digest()
