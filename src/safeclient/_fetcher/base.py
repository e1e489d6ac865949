"""A backend and a cache put together, as the methods that users call."""

import contextlib
import email.utils
import functools
import io
import operator
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, overload

from safeclient._backends.base import Backend, Context, ObjectInfo, UploadSource
from safeclient._cache.cache import Cache, store_of
from safeclient._errors import (
    InvalidArgumentError,
    SafeClientError,
    from_os_error,
    releasing_frames,
    suppress,
)
from safeclient._fetcher.origin import BackendOrigin
from safeclient._os.fork import ProcessLocal
from safeclient._os.thread_pool import MOST_THREADS, Task
from safeclient._os.wait import shielded
from safeclient._os.window import Window, fetch_in_order
from safeclient._request.context import RequestContext
from safeclient._request.metrics import FetcherStats, Metrics
from safeclient._transfer import download
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.range_reader import current_version
from safeclient._transfer.ranges import Slice, read_slices
from safeclient._util.arguments import check_flag, check_path, check_seconds, wrong_type

AnyPath = str | os.PathLike[str]

GET_MANY_BUDGET = 256 * 2**20


class Requests:
    """A fetcher's backend, timeout and counts: what the adapters and commands may use of it."""

    def __init__(self, backend: Backend, timeout: float) -> None:
        self.backend, self.timeout = backend, check_seconds("timeout", timeout)
        self.metrics = ProcessLocal(Metrics)

    def context(self, parsed: Any, timeout: float | None = None) -> Context:
        seconds = self.timeout if timeout is None else check_seconds("timeout", timeout)
        return RequestContext(self.backend, parsed, self.metrics.get(), seconds)

    def context_for(self, url: str, timeout: float | None = None) -> Context:
        return self.context(self.backend.parse(url), timeout)

    def origin(self, url: str, timeout: float | None = None) -> BackendOrigin:
        return BackendOrigin(self.context_for(url, timeout))

    def prepare_for_workers(self, prefix: str) -> None:
        with suppress(InvalidArgumentError):  # the first read meets it again
            self.backend.prepare_for_workers(self.backend.parse(prefix, as_prefix=True))


def requests_of(fetcher: "BaseFetcher") -> Requests:
    return fetcher._request_factory  # noqa: SLF001


class BaseFetcher:
    """Safe to share between threads, to fork, and to call from a signal handler."""

    def __init__(self, backend: Backend, timeout: float = 60, cache: Cache | None = None) -> None:
        self._request_factory, self._backend = Requests(backend, timeout), backend
        self._cache, self._cache_store = cache, store_of(cache) if cache else None

    @property
    def cache(self) -> Cache | None:
        return self._cache

    @releasing_frames
    @shielded
    def get(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        """The object's bytes, or `bytes[start:end]`. A range is read from a cache, never added."""
        if start is None and end is None:
            return self._read(url)
        return self._read_slices(url, [(start, end)])[0]

    @releasing_frames
    @shielded
    def get_ranges(self, url: str, ranges: Iterable[Slice]) -> list[bytes]:
        """`bytes[start:end]` for each pair, all of one version of the object.

        Ranges that lie close together share a request, and the requests run in parallel.
        """
        if not isinstance(ranges, Iterable):
            raise wrong_type("ranges", "(start, end) pairs", ranges)
        return self._read_slices(url, ranges)

    @overload
    def get_many(
        self, urls: Iterable[str], concurrency: int = 16, *, return_exceptions: Literal[False] = ...
    ) -> Generator[bytes, None, None]: ...

    @overload
    def get_many(
        self, urls: Iterable[str], concurrency: int = 16, *, return_exceptions: bool
    ) -> Generator[bytes | SafeClientError, None, None]: ...

    @shielded
    def get_many(
        self, urls: Iterable[str], concurrency: int = 16, *, return_exceptions: bool = False
    ) -> Generator[bytes | SafeClientError, None, None]:
        """Each object's bytes, in order, with up to `concurrency` being fetched ahead.

        `urls` may be endless. At most 256 MiB are held beyond the next object. A failure is raised
        in its turn, or with `return_exceptions` takes its object's place. Closing or dropping the
        iterator stops the work.
        """
        if isinstance(urls, str | bytes):
            raise InvalidArgumentError("get_many takes an iterable of URLs; for one, use get")
        if not isinstance(urls, Iterable) and not hasattr(urls, "__getitem__"):
            raise wrong_type("urls", "an iterable of URLs", urls)
        if not isinstance(concurrency, int) or not 1 <= concurrency <= MOST_THREADS:
            raise InvalidArgumentError(f"concurrency must be 1 to {MOST_THREADS}: {concurrency!r}")
        as_values = check_flag("return_exceptions", return_exceptions)
        window = Window(self._read, concurrency, GET_MANY_BUDGET)
        return _outcomes(fetch_in_order(window, urls, concurrency), as_values)

    @releasing_frames
    @shielded
    def download_file(self, remote: AnyPath, local: AnyPath, timeout: float | None = None) -> None:
        """Save an object as `local`: whole, or not at all.

        Makes parent folders, and replaces an existing file. The cache is not used.
        """
        context = self._request_factory.context_for(check_path("remote", remote), timeout)
        download.save(context, check_path("local", local))

    def local_path(self, url: str) -> contextlib.AbstractContextManager[Path]:
        """The object as a file in the cache, which is not evicted inside the `with` block."""
        if self._cache_store is None:
            raise InvalidArgumentError(
                f"local_path needs a cache: {type(self).__name__}"
                "(cache=safeclient.Cache(directory, limit))"
            )
        origin = self._request_factory.origin(url)
        return self._cache_store.pin(origin.name, origin, self._request_factory.timeout)

    @releasing_frames
    @shielded
    def open(self, url: str) -> io.BufferedReader:
        """A seekable binary file that reads ahead. The cache is not used.

        If the object is replaced, later reads raise `ObjectChangedError`.
        """
        return io.BufferedReader(ObjectReader(self._contexts(url)), 64 * 1024)

    @releasing_frames
    @shielded
    def stat(self, url: str) -> ObjectInfo:
        context, modified = self._request_factory.context_for(url), None
        version = current_version(context)
        with suppress(ValueError):
            modified = email.utils.parsedate_to_datetime(version.modified)
        return ObjectInfo(str(context.url), version.size, version.etag.strip('"'), modified)

    @releasing_frames
    @shielded
    def put(self, url: str, data: bytes | bytearray | memoryview) -> None:
        """Store `data`, in parts where it is large. A failure leaves no parts behind."""
        try:
            view = memoryview(data)
        except TypeError:
            raise InvalidArgumentError(f"put takes bytes, not {type(data).__name__}") from None
        # Released, or the caller could not close its mmap while an error is on its way.
        with view, view.cast("B") if view.c_contiguous and view.nbytes else _copied(view) as flat:
            self._upload(url, UploadSource(len(flat), lambda count, at: flat[at : at + count]))

    @releasing_frames
    @shielded
    def upload_file(self, local: AnyPath, url: str) -> None:
        """Store a file, in parts where it is large. A failure leaves no parts behind."""
        path = check_path("local", local)
        self._backend.parse(url)
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InvalidArgumentError(f"cannot upload {path!r}: it is not a regular file")
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                self._upload(url, UploadSource(size, lambda n, at: os.pread(file.fileno(), n, at)))
        except OSError as error:
            raise from_os_error(error, f"cannot upload {path!r}") from None

    def stats(self) -> FetcherStats:
        """What this fetcher has done in this process. A worker counts from zero."""
        return self._request_factory.metrics.get().stats()

    def _contexts(self, url: str, as_prefix: bool = False) -> Callable[[], Context]:
        return functools.partial(self._request_factory.context, self._backend.parse(url, as_prefix))

    def _read(self, url: str) -> bytes:
        parsed = self._backend.parse(url)
        if self._cache_store is None:
            return download.read(self._request_factory.context(parsed))[0]
        name = self._backend.cache_name(parsed)
        if (data := self._cache_store.peek(name)) is not None:
            return data
        origin = BackendOrigin(self._request_factory.context(parsed))
        return self._cache_store.get(name, origin, self._request_factory.timeout)

    def _read_slices(self, url: str, ranges: Iterable[Slice]) -> list[bytes]:
        parsed, slices = self._backend.parse(url), [_checked(each) for each in ranges]
        if not slices:
            return []
        name = self._backend.cache_name(parsed)
        cached = self._cache_store and self._cache_store.peek_slices(name, slices)
        return cached or read_slices(self._request_factory.context(parsed), slices)

    def _upload(self, url: str, source: UploadSource) -> None:
        name, store = self._backend.cache_name(self._backend.parse(url)), self._cache_store
        try:
            self._backend.upload(self._contexts(url), source)
            if store:
                store.forget(name)
        except BaseException:  # an upload whose answer was lost has replaced the object too
            if store:
                store.forget(name)
            raise

    # Last, since it hides the built-in from the annotations below it.
    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Every object whose URL starts with `prefix`, fetched a page at a time."""
        return self._backend.list(self._contexts(prefix, as_prefix=True))


def _outcomes(
    tasks: Generator[Task[bytes], None, None], errors_as_values: bool
) -> Generator[bytes | SafeClientError, None, None]:
    with contextlib.closing(tasks):
        for task in tasks:
            is_value = errors_as_values and isinstance(task.error, SafeClientError)
            yield task.take_error() if is_value else task.result()  # type: ignore[misc]


def _copied(view: memoryview) -> memoryview:
    return memoryview(view.tobytes())


def _checked(pair: Any) -> Slice:
    try:
        start, end = (None if each is None else operator.index(each) for each in pair)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"start and end must be integers: {pair!r}") from None
    return start, end
