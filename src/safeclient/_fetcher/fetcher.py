"""`S3Fetcher`, and the `download_file` hook on a default one."""

import contextlib
import dataclasses
import functools
import io
import math
import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from safeclient._backends.local import copy_local
from safeclient._backends.s3.endpoint import shared_endpoint
from safeclient._backends.s3.settings import Settings, complete
from safeclient._backends.s3.upload import upload
from safeclient._backends.s3.url import S3Url, is_s3, parse_prefix, parse_url
from safeclient._boto.credential_chain import Keys, cleaned
from safeclient._boto.environment import Environment, environment_digest
from safeclient._cache.cache import Cache
from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._fetcher.origin import S3Origin, cache_name
from safeclient._os.atomic_file import emptied, publish
from safeclient._os.fork import ProcessLocal
from safeclient._os.thread_pool import MOST_THREADS
from safeclient._request.context import Call
from safeclient._request.metrics import FetcherStats, Meter
from safeclient._transfer import download as transfer
from safeclient._transfer import metadata as objects
from safeclient._transfer import window as batch
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.metadata import ObjectInfo
from safeclient._util.lru import Recent

_Path = str | os.PathLike[str]


class S3Fetcher:
    """Reads and writes S3 objects. Safe to share between threads, to fork and to pickle.

    Settings left out come from the environment and the AWS profile, as in boto3, and are fixed
    when the fetcher is made. A call fails once `timeout` seconds, retries included, have brought
    less than 64 KiB. A pickle holds keys that you passed in, and none that were looked up.
    Fetchers with different `cache_namespace`s share a cache's room, and none of its objects.
    """

    def __init__(
        self,
        endpoint_url: str | None = None,
        profile: str | None = None,
        region: str | None = None,
        anonymous: bool = False,
        requester_pays: bool = False,
        timeout: float = 60,
        cache: Cache | None = None,
        direct: bool = True,
        *,
        verify: bool | _Path | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_session_token: str | None = None,
        cache_namespace: str | None = None,
    ) -> None:
        keys = _explicit_keys(aws_access_key_id, aws_secret_access_key, aws_session_token)
        if keys and anonymous:
            raise InvalidArgumentError("pass keys or anonymous=True, not both")
        if cache is not None and not isinstance(cache, Cache):
            raise InvalidArgumentError("cache must be a safeclient.Cache(directory, limit)")
        trust = verify if verify is None or isinstance(verify, bool) else os.fspath(verify)
        given = Settings(
            endpoint_url,
            profile,
            region,
            anonymous,
            requester_pays,
            trust,
            keys,
            direct,
            cache_namespace=_namespace(cache_namespace),
        )
        self.__setstate__((complete(given, environment_digest()), _seconds(timeout), cache))

    def __getstate__(self) -> tuple[Settings, float, Cache | None]:
        return self._endpoint.settings, self._timeout, self._cache

    def __setstate__(self, state: tuple[Settings, float, Cache | None]) -> None:
        settings, self._timeout, self._cache = state
        if settings.environment is None:  # an older pickle
            settings = dataclasses.replace(settings, environment=Environment.capture())
        self._endpoint = shared_endpoint(settings, environment_digest())
        self._meter = ProcessLocal(Meter)

    def __repr__(self) -> str:
        return f"<S3Fetcher for {self._endpoint.name}>"

    @property
    def cache(self) -> Cache | None:
        return self._cache

    def get(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        """The object's bytes, or `bytes[start:end]`. A range is read from a cache, never added."""
        parsed = parse_url(url)
        if start is None and end is None:
            if self._cache and (data := self._peek(parsed)) is not None:
                return data
            return self._fetch(self._call(parsed))
        start, end = _index(start), _index(end)
        if self._cache and (data := self._peek(parsed, start, end)) is not None:
            return data
        return transfer.read_slice(self._call(parsed), start or 0, end)

    def get_many(self, urls: Iterable[str], concurrency: int = 16) -> Generator[bytes, None, None]:
        """Each object's bytes, in order, with up to `concurrency` being fetched ahead.

        `urls` may be endless. At most 256 MiB are held beyond the next object. A failure is raised
        in its turn, and closing or dropping the iterator stops the work.
        """
        if isinstance(urls, str | bytes):
            raise InvalidArgumentError("get_many takes an iterable of URLs; for one, use get")
        if not isinstance(concurrency, int) or not 1 <= concurrency <= MOST_THREADS:
            raise InvalidArgumentError(f"concurrency must be 1 to {MOST_THREADS}: {concurrency!r}")
        return batch.fetch_in_order(
            urls, concurrency, lambda url: self._call(parse_url(url)), self._fetch
        )

    def download_file(self, remote: _Path, local: _Path, timeout: float | None = None) -> None:
        """Save an object, a local file or a `file://` URL as `local`: whole, or not at all.

        Makes parent folders, and replaces an existing file. The cache is not used.
        """
        self._download(os.fspath(remote), local, timeout)

    def local_path(self, url: str) -> contextlib.AbstractContextManager[Path]:
        """The object as a file in the cache, which is not evicted inside the `with` block."""
        if self._cache is None:
            raise InvalidArgumentError(
                "local_path needs a cache: S3Fetcher(cache=safeclient.Cache(directory, limit))"
            )
        origin = self._origin(url)
        return self._cache._store.pin(origin.name, origin, self._timeout)

    def open(self, url: str) -> io.BufferedReader:
        """A seekable binary file that reads ahead. The cache is not used.

        If the object is replaced, later reads raise `ObjectChangedError`.
        """
        return io.BufferedReader(ObjectReader(self._calls(parse_url(url))), 64 * 1024)

    def stat(self, url: str) -> ObjectInfo:
        return objects.stat(self._call(parse_url(url)))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Every object whose URL starts with `prefix`, fetched a page at a time."""
        return objects.list_objects(self._calls(parse_prefix(prefix)))

    def put(self, url: str, data: bytes | bytearray | memoryview) -> None:
        """Store `data`, in parts where it is large. A failure leaves no parts behind."""
        parsed = parse_url(url)
        try:
            memoryview(data)
        except TypeError:
            raise InvalidArgumentError(f"put takes bytes, not {type(data).__name__}") from None
        self._upload(parsed, io.BytesIO(data))

    def upload_file(self, local: _Path, url: str) -> None:
        """Store a file, in parts where it is large. A failure leaves no parts behind."""
        parsed, path = parse_url(url), os.fspath(local)
        try:
            if os.path.exists(path) and not os.path.isfile(path):
                raise InvalidArgumentError(f"cannot upload {path!r}: it is not a regular file")
            with open(path, "rb") as source:
                self._upload(parsed, source, path)
        except OSError as error:
            raise from_os_error(error, f"cannot upload {path!r}") from None

    def stats(self) -> FetcherStats:
        """What this fetcher has done in this process. A worker counts from zero."""
        return self._meter.get().stats()

    def _prepare_for_workers(self, url: str) -> None:
        """Work out the bucket's route, with no request, so forked workers need no boto3 client."""
        with contextlib.suppress(InvalidArgumentError):  # the first read meets it again
            self._endpoint.route(parse_prefix(url).bucket)

    def _call(self, url: S3Url, timeout: float | None = None) -> Call:
        seconds = self._timeout if timeout is None else _seconds(timeout)
        return Call(self._endpoint, self._meter.get(), url, seconds)

    def _calls(self, url: S3Url) -> Callable[[], Call]:
        return functools.partial(self._call, url)

    def _origin(self, url: str, timeout: float | None = None) -> S3Origin:
        return S3Origin(self._call(parse_url(url), timeout))

    def _peek(self, url: S3Url, start: int | None = None, end: int | None = None) -> bytes | None:
        assert self._cache
        return self._cache._store.peek(cache_name(self._endpoint.name_in_cache, *url), start, end)

    def _upload(self, url: S3Url, source: IO[bytes], path: str | None = None) -> None:
        try:
            upload(self._calls(url), source, path)
        finally:  # an upload whose answer was lost has replaced the object too
            if self._cache:
                self._cache._store.forget(cache_name(self._endpoint.name_in_cache, *url))

    def _fetch(self, call: Call, admit: Callable[[int], None] | None = None) -> bytes:
        if self._cache is None:
            return transfer.read(call, admit=admit)[0]
        origin = S3Origin(call, admit)
        return self._cache._store.get(origin.name, origin, call.timeout)

    def _download(
        self,
        remote: str,
        local: _Path,
        timeout: float | None = None,
        watch: Callable[[Call], None] | None = None,
    ) -> None:
        seconds = self._timeout if timeout is None else _seconds(timeout)
        if not is_s3(remote):
            return copy_local(remote, local, seconds)
        url = parse_url(remote)

        def fill(descriptor: int) -> None:
            call = self._call(url, seconds)
            if watch:
                watch(call)
            transfer.write(call, lambda size: emptied(descriptor))

        publish(local, f"{url} at {self._endpoint.name_in_cache}", seconds, fill)


def _explicit_keys(
    access_key: str | None, secret_key: str | None, token: str | None
) -> Keys | None:
    if access_key and secret_key:
        return Keys(*cleaned(access_key, secret_key, token))
    if access_key or secret_key or token:
        raise InvalidArgumentError("pass both aws_access_key_id and aws_secret_access_key")
    return None


def _namespace(name: Any) -> str | None:
    if name is None or (isinstance(name, str) and name and name.isprintable()):
        return name
    raise InvalidArgumentError(f"cache_namespace must be a name, such as the tenant's: {name!r}")


def _seconds(timeout: Any) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidArgumentError(f"timeout must be a positive number of seconds: {timeout!r}")
    return timeout


def _index(position: Any) -> int | None:
    try:
        return None if position is None else operator.index(position)
    except TypeError:
        raise InvalidArgumentError(f"start and end must be integers: {position!r}") from None


_default_fetchers: Recent[S3Fetcher] = Recent(4)


def default_fetcher() -> S3Fetcher:
    return _default_fetchers.get(environment_digest(), S3Fetcher)


def download_file(remote: _Path, local: _Path, timeout: float = 60) -> None:
    """`S3Fetcher().download_file`, in the form of mosaicml-streaming's download function."""
    if is_s3(source := os.fspath(remote)):
        default_fetcher().download_file(source, local, timeout)
    else:
        copy_local(source, local, _seconds(timeout))
