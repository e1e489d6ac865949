"""Backends and a cache put together, as the methods that users call."""

import builtins  # in the class, `list` is the method
import contextlib
import email.utils
import functools
import io
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from safeclient._backends.base import Context, ObjectInfo, Router, WriteOptions
from safeclient._backends.file_source import file_source
from safeclient._backends.scratch import is_scratch
from safeclient._cache.cache import Cache, store_of
from safeclient._cache.store import Store
from safeclient._concurrency.thread_pool import MOST_THREADS, Task
from safeclient._concurrency.wait import block_on, shielded
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    SafeClientError,
    releasing_frames,
)
from safeclient._fetcher.cached_blocks import CachedBlocks
from safeclient._fetcher.origin import revision_of
from safeclient._fetcher.prefetch import Prefetches
from safeclient._fetcher.reads import Reads, Wanted
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.snapshot import held_in
from safeclient._fetcher.writes import ObjectOptions, Writes, combined
from safeclient._http.failures import ARCHIVED
from safeclient._job.job_counters import saving, waiting
from safeclient._job.stats import FetcherStats
from safeclient._look_ahead.read_ahead import ReadAhead
from safeclient._look_ahead.window import LoopWindow, fetch_in_order
from safeclient._transfer import download
from safeclient._transfer.blocks import Blocks
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.listing import list_in_parallel
from safeclient._transfer.range_reader import current_version
from safeclient._transfer.ranges import Slice
from safeclient._transfer.read_pattern import BUFFER_SIZE
from safeclient._transfer.writer import ObjectWriter
from safeclient._util.arguments import (
    check_flag,
    check_local_path,
    check_path,
    wrong_type,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

AnyPath = str | os.PathLike[str]

GET_MANY_BUDGET = 256 * 2**20


def requests_of(fetcher: "BaseFetcher") -> Requests:
    return fetcher._request_factory  # noqa: SLF001


def writes_of(fetcher: "BaseFetcher") -> Writes:
    return fetcher._writes  # noqa: SLF001


def reader_of(fetcher: "BaseFetcher", url: str, cache_blocks: bool) -> ObjectReader:
    requests = requests_of(fetcher)
    if check_flag("cache_blocks", cache_blocks):
        return ObjectReader(CachedBlocks(requests, url, needed_store(fetcher, "cache_blocks")))
    asked_at = time.time()
    reader = ObjectReader(Blocks(requests.contexts(url)))
    held = held_in(url, fetcher._cache_store)  # noqa: SLF001
    if held:
        context = requests.context_for(url)
        held.verify(context, revision_of(context, reader.version, asked_at))
    return reader


def described_by(
    context: Context, size: int, etag: str, headers: Mapping[str, str], modified: str = ""
) -> ObjectInfo:
    """The context's object, from the headers of a reply about it."""
    moment = None
    with contextlib.suppress(ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(modified or headers.get("last-modified", ""))
    kind, metadata = headers.get("content-type"), context.backend.metadata_in(headers)
    of_s3 = headers.get("x-amz-storage-class"), headers.get("x-amz-version-id")
    return ObjectInfo(str(context.url), size, etag.strip('"'), moment, kind, metadata, *of_s3)


def checked_listing(fetcher: "BaseFetcher", listing: Iterable[ObjectInfo]) -> Iterator[ObjectInfo]:
    """The listing, which must not have begun, as a user sees it. It checks the fetcher's cache."""
    listing = (info for info in listing if not is_scratch(info.url))
    return requests_of(fetcher).checking_cache(listing, fetcher._cache_store)  # noqa: SLF001


def list_whole(fetcher: "BaseFetcher", prefix: str) -> Iterator[ObjectInfo]:
    """What `fetcher.list(prefix)` gives, for a caller that reads it all: it lists far ahead."""
    new_context = requests_of(fetcher).contexts(prefix, as_prefix=True)
    return checked_listing(fetcher, list_in_parallel(new_context))


def read_ahead_of(fetcher: "BaseFetcher", concurrency: int, budget: int) -> ReadAhead[str]:
    """It does with each URL what `get_many` does."""
    reads = fetcher._reads  # noqa: SLF001
    return ReadAhead(reads.fetch, concurrency, budget, reads.peek)


def overrides(fetcher: "BaseFetcher", name: str) -> bool:
    """Whether a subclass has its own method of that name, which we must then call."""
    return getattr(type(fetcher), name) is not getattr(BaseFetcher, name)


def needed_store(fetcher: "BaseFetcher", user: str) -> Store:
    if fetcher.cache is None:
        raise InvalidArgumentError(
            f"{user} needs a cache: {type(fetcher).__name__}"
            "(cache=safeclient.Cache(directory, limit))"
        )
    return store_of(fetcher.cache)


class BaseFetcher:
    """Safe to share between threads, to fork, and to call from a signal handler."""

    def __init__(
        self,
        router: Router,
        timeout: float = 60,
        cache: Cache | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._request_factory = Requests(router, timeout)
        self._cache, self._cache_store = cache, store_of(cache) if cache else None
        defaults = combined(WriteOptions(), options or {})
        self._prefetches = Prefetches(self._request_factory, self._cache_store)
        self._reads = Reads(self._request_factory, self._cache_store, self._prefetches)
        self._writes = Writes(self._request_factory, self._cache_store, self._prefetches, defaults)

    @property
    def cache(self) -> Cache | None:
        return self._cache

    @releasing_frames
    @shielded
    def get(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        """The object's bytes, or `bytes[start:end]`. Only whole reads are added to the cache."""
        if start is None and end is None:
            return self._reads.get(url)
        return _waiting_for(self._reads.fetch_slices(url, [(start, end)]))[0]

    @releasing_frames
    @shielded
    def get_ranges(self, url: str, ranges: Iterable[Slice]) -> builtins.list[bytes]:
        """`bytes[start:end]` for each pair, all of one version of the object.

        Ranges that lie close together share a request, and the requests run in parallel.
        """
        if not isinstance(ranges, Iterable):
            raise wrong_type("ranges", "(start, end) pairs", ranges)
        return _waiting_for(self._reads.fetch_slices(url, ranges))

    @overload
    def get_many(
        self,
        urls: Iterable[Wanted],
        concurrency: int = 16,
        *,
        return_exceptions: Literal[False] = ...,
    ) -> Generator[bytes, None, None]: ...

    @overload
    def get_many(
        self, urls: Iterable[Wanted], concurrency: int = 16, *, return_exceptions: bool
    ) -> Generator[bytes | SafeClientError, None, None]: ...

    @shielded
    def get_many(
        self, urls: Iterable[Wanted], concurrency: int = 16, *, return_exceptions: bool = False
    ) -> Generator[bytes | SafeClientError, None, None]:
        """Each object's bytes, in order, with up to `concurrency` being fetched ahead.

        In place of a URL, `(url, start, end)` gives `bytes[start:end]`. `urls` may be endless. At
        most 256 MiB are held beyond the next object. An object's error is raised when the iterator
        reaches it, or with `return_exceptions` is yielded in its place. Closing or dropping the
        iterator stops the work.
        """
        _check_many(urls, "get_many takes an iterable of URLs; for one, use get")
        if isinstance(urls, tuple) and len(urls) == 3 and isinstance(urls[1], int | None):
            raise InvalidArgumentError("for one range, pass [(url, start, end)], or use get")
        if not isinstance(concurrency, int) or not 1 <= concurrency <= MOST_THREADS:
            raise InvalidArgumentError(f"concurrency must be 1 to {MOST_THREADS}: {concurrency!r}")
        as_values = check_flag("return_exceptions", return_exceptions)
        peek = None if self._cache is None else self._reads.peek
        window = LoopWindow(self._reads.fetch, concurrency, GET_MANY_BUDGET, peek=peek)
        return _outcomes(fetch_in_order(window, urls, concurrency), as_values)

    @releasing_frames
    @shielded
    def prefetch(self, urls: Iterable[str]) -> None:
        """Start fetching what `get`, `get_many` or `local_path` will ask for, and return at once.

        Objects go into the cache, or without one into up to 256 MiB of memory. Give the URLs in the
        order that you will read them: it stays up to 1,024 objects ahead of your reads. If a
        prefetch fails, the read tries again.
        """
        _check_many(urls, "prefetch takes an iterable of URLs; for one, pass [url]")
        self._prefetches.add(urls)

    @releasing_frames
    @shielded
    def download_file(self, remote: AnyPath, local: AnyPath, timeout: float | None = None) -> None:
        """Save an object as `local`: whole, or not at all.

        Makes parent folders, and replaces an existing file. The cache is not used.
        """
        context = self._request_factory.context_for(check_path("remote", remote), timeout)
        instead = "to store the object there, use Fetcher().copy(source, destination)"
        _waiting_for(download.save(context, check_local_path("local", local, instead)))

    def local_path(self, url: str) -> contextlib.AbstractContextManager[Path]:
        """The object as a file in the cache, which is not evicted inside the `with` block."""
        store = needed_store(self, "local_path")
        origin = self._request_factory.origin(url, store)
        if self._prefetches.are_used:
            _waiting_for(self._prefetches.take(origin.name))
        return store.pin(origin.name, origin, self._request_factory.timeout)

    @overload
    def open(
        self, url: str, mode: Literal["rb"] = ..., *, cache_blocks: bool = ...
    ) -> io.BufferedReader: ...

    @overload
    def open(
        self,
        url: str,
        mode: Literal["wb", "xb"],
        *,
        overwrite: bool = ...,
        part_size: int | str | None = ...,
        **options: "Unpack[ObjectOptions]",
    ) -> ObjectWriter: ...

    @releasing_frames
    @shielded
    def open(
        self,
        url: str,
        mode: str = "rb",
        *,
        cache_blocks: bool = False,
        overwrite: bool = True,
        part_size: int | str | None = None,
        **options: "Unpack[ObjectOptions]",
    ) -> io.BufferedReader | ObjectWriter:
        """Open the object as a binary file. Reads bypass the cache unless `cache_blocks` is set.

        With "rb" it is seekable and reads ahead. If the object is replaced, later reads raise
        `ObjectChangedError`. With "wb" the object is stored on a clean close, and only then.
        """
        if mode in ("wb", "xb"):
            if cache_blocks:
                raise InvalidArgumentError("cache_blocks is for reading")
            chosen = self._writes.options(options, mode == "wb" and overwrite)
            return self._writes.open(url, chosen, part_size, ObjectWriter)
        if mode != "rb":
            raise InvalidArgumentError(
                f"mode must be 'rb', 'wb' or 'xb', not {mode!r}; for text, use io.TextIOWrapper"
            )
        if options or part_size or not overwrite:
            raise InvalidArgumentError("these arguments are for writing: pass the mode 'wb'")
        return io.BufferedReader(reader_of(self, url, cache_blocks), BUFFER_SIZE)

    @releasing_frames
    @shielded
    def stat(self, url: str) -> ObjectInfo:
        """The object's size, ETag, time, content type and metadata. It never asks the cache."""
        return block_on(self._stat(url))

    @releasing_frames
    @shielded
    def exists(self, url: str) -> bool:
        """Whether the server has the object. Denied access or an outage raises an error."""
        return block_on(self._exists(url))

    @releasing_frames
    @shielded
    @saving
    def put(
        self,
        url: str,
        data: bytes | bytearray | memoryview,
        *,
        overwrite: bool = True,
        **options: "Unpack[ObjectOptions]",
    ) -> None:
        """Store `data`, whole or not at all. It is not copied, so leave it as it is meanwhile."""
        block_on(self._writes.put(url, data, self._writes.options(options, overwrite)))

    @releasing_frames
    @shielded
    @saving
    def upload_file(
        self,
        local: AnyPath,
        url: str,
        *,
        overwrite: bool = True,
        **options: "Unpack[ObjectOptions]",
    ) -> None:
        """Store a file, whole or not at all."""
        path, chosen = check_path("local", local), self._writes.options(options, overwrite)
        if "://" in path and not os.path.exists(path):
            raise InvalidArgumentError("upload_file takes the local file first, and then the URL")
        self._request_factory.parse(url)
        with file_source(path) as source:
            block_on(self._writes.upload(url, source, chosen))

    @releasing_frames
    @shielded
    @saving
    def copy(
        self,
        source: str,
        destination: str,
        *,
        overwrite: bool = True,
        **options: "Unpack[ObjectOptions]",
    ) -> None:
        """Copy an object with its content type, metadata and tags: on the server, if it can."""
        block_on(self._writes.copy(source, destination, self._writes.options(options, overwrite)))

    @releasing_frames
    @shielded
    def delete(self, url_or_urls: str | Iterable[str]) -> None:
        """Remove one object or many. A missing one is no error, but a folder with objects is.

        One failure does not stop the rest. The error that is raised at the end has `failures`.
        """
        is_many = isinstance(url_or_urls, Iterable) and not isinstance(url_or_urls, str | bytes)
        self._writes.delete(url_or_urls if is_many else [url_or_urls])  # type: ignore[list-item]

    def stats(self) -> FetcherStats:
        """What this fetcher has done in this process. A worker counts from zero."""
        return self._request_factory.metrics.get().stats()

    async def _stat(self, url: str) -> ObjectInfo:
        context = self._request_factory.context_for(url)
        if described := await context.backend.describe(context):
            return described
        version = await current_version(context)
        headers = version.headers or {}
        return described_by(context, version.size, version.etag, headers, version.modified)

    async def _exists(self, url: str) -> bool:
        try:
            await current_version(self._request_factory.context_for(url))
        except NotFoundError:
            await self._writes.forget(url)
            return False
        except AccessDeniedError as error:
            if error.code != ARCHIVED:
                raise
        return True

    # Last, since it hides the built-in from the annotations below it.
    def list(self, prefix: str, recursive: bool = True) -> Iterator[ObjectInfo]:
        """Every object whose URL starts with `prefix`, fetched a page at a time.

        With `recursive=False` it lists one level, and gives each folder as a URL that ends in "/".
        """
        new_context = self._request_factory.contexts(prefix, as_prefix=True)
        listing = new_context().backend.list(new_context, check_flag("recursive", recursive))
        return checked_listing(self, listing)


def _outcomes(
    tasks: Generator[Task[bytes], None, None], errors_as_values: bool
) -> Generator[bytes | SafeClientError, None, None]:
    with contextlib.closing(tasks):
        for task in iter(functools.partial(_next_task, tasks, None), None):
            is_value = errors_as_values and isinstance(task.error, SafeClientError)
            yield task.take_error() if is_value else task.result()  # type: ignore[misc]


_next_task: Callable[[Iterator[Task[bytes]], None], Task[bytes] | None] = waiting(next)
_waiting_for = waiting(block_on)


def _check_many(urls: Any, if_one: str) -> None:
    if isinstance(urls, str | bytes):
        raise InvalidArgumentError(if_one)
    if not isinstance(urls, Iterable) and not hasattr(urls, "__getitem__"):
        raise wrong_type("urls", "an iterable of URLs", urls)
