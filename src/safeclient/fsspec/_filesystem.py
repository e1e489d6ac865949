"""The filesystem: its fetcher, its pickle, its transaction and its open files.

Its other methods come from a chain of base classes: `Paths`, `Listing`, `Folders`, `Planning`,
`Transfers`, `Moving`, `Attributes`, `Awaitables`.
"""

import contextlib
import functools
import hashlib
import io
import json
import pickle
import uuid
import weakref
from typing import Any, NoReturn

import fsspec.compression
import fsspec.core
import fsspec.spec

from safeclient._backends.base import already_exists
from safeclient._backends.s3.url import is_s3
from safeclient._concurrency.wait import Deadline
from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import needed_store, reader_of, requests_of
from safeclient._fetcher.s3 import S3Fetcher, name_of_keys, settings_state
from safeclient._installers.fsspec_schemes import Schemes
from safeclient._util.arguments import check_flag, check_optional
from safeclient.fsspec._awaitables import Awaitables, Session
from safeclient.fsspec._errors import UnsupportedError
from safeclient.fsspec._files import CompressingWriter, Reader, TextWriter
from safeclient.fsspec._options import (
    check_batch_size,
    check_unused,
    fetcher_with,
    object_options,
    without_keys,
)
from safeclient.fsspec._transaction import Transaction, Transactions
from safeclient.fsspec._transfers import may_be_cached

_OF_AIOBOTOCORE = {"s3", "_s3", "get_s3", "session", "call_s3", "_call_s3"}
_SESSION = Session()
_origins: "weakref.WeakValueDictionary[str, _Origin]" = weakref.WeakValueDictionary()


class _Origin:
    """What a filesystem shares with its copies through JSON in this process, which zarr makes.

    Such a copy would otherwise write past an open transaction, and read the environment anew.
    """

    def __init__(self, fetcher: S3Fetcher | None, transactions: Transactions) -> None:
        if fetcher is None:
            fetcher = Schemes.current.get_fetcher() if Schemes.current else default_for_any_store()
        self.fetcher, self.transactions = fetcher, transactions

    @functools.cached_property
    def name(self) -> str:
        name = uuid.uuid4().hex
        _origins[name] = self
        return name


class FileSystem(Awaitables):
    """An fsspec filesystem for `bucket/key` in S3, and for the whole URL of any other store.

    Args:
        fetcher: By default the one given to `install`, or else a `Fetcher()`.
        cache_blocks: Keep what is read of files and ranges in the fetcher's cache.
        storage_options: s3fs's. One that cannot be honoured is refused by its name.
    """

    __module__ = "safeclient.fsspec"
    protocol: tuple[str, ...] = ("safeclient", "s3", "s3a")
    cachable = False  # fsspec's cache tells fetchers apart by their repr, and misses a new install
    _newest: "FileSystem | None" = None

    def __init__(
        self,
        fetcher: S3Fetcher | None = None,
        *,
        cache_blocks: bool = False,
        **storage_options: Any,
    ) -> None:
        super().__init__()
        self._followed_links, self._turns = set(), weakref.WeakValueDictionary()
        self._buckets_seen_here = set()
        take = storage_options.pop
        origin = _origins.get(take("origin", ""))  # from `to_dict`
        self._has_fixed_parts = check_flag("fixed_upload_size", take("fixed_upload_size", False))
        self.asynchronous = check_flag("asynchronous", take("asynchronous", False))
        self._loop, self.batch_size = take("loop", None), check_batch_size(take("batch_size", None))
        self.version_aware = check_flag("version_aware", take("version_aware", False))
        if self.version_aware and self._scheme != "s3":
            raise UnsupportedError("version_aware is only for S3: leave it out")
        self._given = check_optional("fetcher", fetcher, S3Fetcher, "a safeclient.Fetcher")
        self._options, self._cache_blocks = (
            storage_options,
            check_flag("cache_blocks", cache_blocks),
        )
        self._derive_from(origin if origin and not fetcher else _Origin(fetcher, Transactions()))
        if self._cache_blocks:
            needed_store(self.fetcher, "cache_blocks")
        if fetcher is None:  # or its cache could never be closed
            type(self)._newest = self  # noqa: SLF001

    def _derive_from(self, origin: _Origin) -> None:
        self._origin, self._transactions = origin, origin.transactions
        base = origin.fetcher
        self.fetcher, self._write_defaults = fetcher_with(base, self._options, self._scheme)

    def _own_options(self) -> dict[str, Any]:
        """All that its fetcher does not hold."""
        rare = {
            "asynchronous": self.asynchronous,
            "batch_size": self.batch_size,
            "version_aware": self.version_aware,
            "s3_additional_kwargs": dict(sorted(self._write_defaults.items())),
        }
        usual = {"cache_blocks": self._cache_blocks, "fixed_upload_size": self._has_fixed_parts}
        return usual | {name: value for name, value in rare.items() if value}

    def __reduce__(self) -> Any:
        return fsspec.spec.make_instance, (type(self), (self.fetcher,), self._own_options())

    def __getattr__(self, name: str) -> NoReturn:
        if name in _OF_AIOBOTOCORE:
            raise AttributeError(
                f"safeclient's filesystem has no {name!r}: call S3 through safeclient.client('s3')"
            )
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @classmethod
    def current(cls) -> Any:
        """The newest filesystem of this class that was made without a fetcher, or a new one."""
        return vars(cls).get("_newest") or cls()

    @classmethod
    def clear_instance_cache(cls) -> None:
        cls._newest = None

    @functools.cached_property
    def async_impl(self) -> bool:
        """Whether libraries are told of the awaitable methods, which are there in any case.

        Unless it is `asynchronous`, zarr then copies the filesystem through JSON, which cannot hold
        a fetcher or a subclass's state. Otherwise zarr wraps it, and that always works.
        """
        if self.asynchronous:
            return True
        try:
            json.dumps(self._options)
        except (TypeError, ValueError):
            return False
        return self._given is None and type(self).__module__ == FileSystem.__module__

    @property
    def anon(self) -> bool:
        return self._endpoint.settings.anonymous

    @property
    def endpoint_url(self) -> str | None:
        return self._endpoint.settings.endpoint_url

    def connect(self, refresh: bool = False, kwargs: Any = None) -> Session:
        """No call needs it. With `refresh`, the settings and keys in variables are read again."""
        check_unused(kwargs or {})
        if check_flag("refresh", refresh):
            self._derive_from(_Origin(self._given, self._transactions))
        return _SESSION

    def get_delegated_s3pars(self, exp: int = 3600) -> dict[str, Any]:
        """The options with which another machine reads as this filesystem does."""
        endpoint = self._endpoint
        if endpoint.settings.anonymous or not endpoint.settings.keys:
            return {"anon": endpoint.settings.anonymous}
        keys = endpoint.credentials(Deadline(requests_of(self.fetcher).timeout))
        if not (keys and keys.token):
            raise UnsupportedError(
                "get_delegated_s3pars makes no temporary keys: get them from "
                f"safeclient.client('sts').get_session_token(DurationSeconds={exp})"
            )
        return {
            "key": keys.access_key,
            "secret": keys.secret_key,
            "token": keys.token,
            "anon": False,
        }

    @functools.cached_property
    def _fs_token(self) -> str:
        # Not the whole fetcher, since what a subclass adds may change, or refuse to be pickled.
        kinds = type(self), type(self.fetcher)
        parts = kinds, settings_state(self.fetcher), self._own_options()
        return hashlib.sha256(pickle.dumps(parts)).hexdigest()[:32]

    def to_dict(self, *, include_password: bool = False) -> dict[str, Any]:
        """Without `include_password`, keys are left out, and a name that is no secret stands in."""
        found: dict[str, Any] = super().to_dict()
        if self._given is None:
            found["origin"] = self._origin.name
        if include_password:
            return found
        public = without_keys(found)
        if public != found and (name := name_of_keys(self.fetcher)):
            public["withheld_keys"] = name
        return public

    def to_json(self, *, include_password: bool = False) -> str:
        return json.dumps(self.to_dict(include_password=include_password))

    @property
    def transaction(self) -> Transaction:
        return self._transactions.own()

    def start_transaction(self) -> Transaction:
        return self.transaction.__enter__()

    def end_transaction(self) -> None:
        (self._transactions.current() or self.transaction).complete()

    # fsspec's own methods set it too.
    _intrans = property(lambda self: self._transactions.are_open, lambda self, value: None)

    def invalidate_cache(self, path: Any = None) -> None:
        """No listing is ever cached."""

    def invalidate_region_cache(self) -> None:
        """A bucket's region is learned again whenever the server names another."""

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: Any = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "r" in mode:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        name = self._name_to_write(path)
        codec = fsspec.core.get_compression(name, compression)
        text = {key: options.pop(key, None) for key in ("encoding", "errors", "newline")}
        check_unused({"cache_options": cache_options} | (text if "b" in mode else {}))
        options["block_size"] = block_size
        file: Any = self._open(name, mode.replace("t", "").replace("b", "") + "b", **options)
        try:
            if codec:
                file = CompressingWriter(fsspec.compression.compr[codec](file, mode="w"), file)
            return file if "b" in mode else TextWriter(file, **text)
        except BaseException:
            file.discard()
            raise

    def _open(
        self, path: str, mode: str = "rb", autocommit: bool | None = None, **options: Any
    ) -> io.BufferedIOBase:
        pays = options.pop("requester_pays", None)
        if pays is not None and pays != self._endpoint.settings.requester_pays:
            return self._paying(pays)._open(path, mode, autocommit, **options)  # noqa: SLF001
        cache_blocks = options.pop("cache_blocks", self._cache_blocks)
        if mode == "rb":
            return self._reader(path, cache_blocks, **options)
        url, block_size = self._locate(self._name_to_write(path)), options.pop("block_size", None)
        if mode not in {"wb", "xb", "ab"}:
            raise InvalidArgumentError(f"an object is opened to read, write or append: {mode!r}")
        transaction = None if autocommit else self._transactions.current()
        with contextlib.suppress(AccessDeniedError):  # this is only to fail early
            if mode == "xb" and self.fetcher.exists(url):
                raise already_exists(requests_of(self.fetcher).context_for(url))
        chosen = self._write_options(url, object_options(options), overwrite=mode != "xb")
        base = self._version_of(url) if mode == "ab" else None
        file = self._appending_to(url, chosen) if base else self._writer(url, chosen, block_size)
        if mode == "ab":
            file.is_base_current = lambda: self._version_of(url) == base
        file.fs, file.path = self, path
        file.hand_out(mode, not transaction and autocommit is not False, transaction)
        return file

    def _reader(
        self,
        path: str,
        cache_blocks: bool,
        version_id: str | None = None,
        size: int | None = None,
        **options: Any,
    ) -> Reader:
        check_unused(options)
        name = self._at_version(path, version_id)
        if self.version_aware and is_s3(url := self._locate(name)) and not self._is_a_version(url):
            current = self.fetcher.stat(url).version_id  # which outlasts a write of the key
            name = self._at_version(name, None if current == "null" else current)
        url = self._locate(name)
        raw = reader_of(self.fetcher, url, may_be_cached(url) and cache_blocks)
        file = Reader(raw, self, path, requests_of(self.fetcher).context_for(url))
        if size is not None and size != file.size:
            file.close()
            raise InvalidArgumentError(
                f"size={size!r}, but {raw.name!r} has {file.size} bytes: leave size out"
            )
        return file

    def _paying(self, requester_pays: bool) -> "FileSystem":
        """This filesystem, transactions and all, with another answer to who pays."""
        other: FileSystem = object.__new__(type(self))
        other.__dict__ = {name: value for name, value in vars(self).items() if name != "_fs_token"}
        changes = {"requester_pays": requester_pays}
        other.fetcher, _ = fetcher_with(self.fetcher, changes, self._scheme)
        return other

    def _version_of(self, url: str) -> tuple[int, str | None] | None:
        with contextlib.suppress(NotFoundError):
            found = self.fetcher.stat(url)
            return found.size, found.etag
        return None


# `install` registers these, since fsspec asks a class for its schemes. Pickles name them,
# as members of `safeclient.fsspec`.
class _S3(FileSystem):
    __module__, protocol = "safeclient.fsspec", ("s3", "s3a")


class _Gcs(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("gs", "gcs"), "gs"


class _Azure(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("abfs", "az", "abfss"), "az"


class _Hub(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("hf",), "hf"


class _Web(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("https", "http"), "https"
