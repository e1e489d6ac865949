"""The filesystem: its fetcher, its pickle, its transaction and its open files.

Its other methods come from a chain of base classes: `Listing`, `Planning`, `Transfers`, `Moving`.
"""

import contextlib
import functools
import hashlib
import io
import json
import pickle
from typing import Any

import fsspec.compression
import fsspec.core
import fsspec.spec

from safeclient._backends.base import already_exists
from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import needed_store, reader_of, requests_of, writes_of
from safeclient._fetcher.s3 import S3Fetcher, name_of_keys, settings_state
from safeclient._installers.fsspec_schemes import Schemes
from safeclient._util.arguments import check_flag, check_optional
from safeclient.fsspec._files import CompressingWriter, Reader, TextWriter
from safeclient.fsspec._moving import Moving
from safeclient.fsspec._options import check_unused, fetcher_with, object_options, without_keys
from safeclient.fsspec._transaction import Transaction, Transactions


class FileSystem(Moving):
    """An fsspec filesystem for `bucket/key` in S3, and for the whole URL of any other store.

    Args:
        fetcher: By default the one given to `install`, or else a `Fetcher()`.
        cache_blocks: Keep what is read of files and ranges in the fetcher's cache.
        storage_options: s3fs's. One that cannot be honoured is refused by its name.
    """

    __module__ = "safeclient.fsspec"
    protocol: tuple[str, ...] = ("safeclient", "s3", "s3a")
    cachable = False  # fsspec's cache tells fetchers apart by their repr, and misses a new install

    def __init__(
        self,
        fetcher: S3Fetcher | None = None,
        *,
        cache_blocks: bool = False,
        **storage_options: Any,
    ) -> None:
        super().__init__()
        self._transactions, self._followed_links = Transactions(), set()
        check_optional("fetcher", fetcher, S3Fetcher, "a safeclient.Fetcher")
        if fetcher is None:
            fetcher = Schemes.current.get_fetcher() if Schemes.current else default_for_any_store()
        has_fixed_parts = storage_options.pop("fixed_upload_size", False)
        self._has_fixed_parts = check_flag("fixed_upload_size", has_fixed_parts)
        self.fetcher = fetcher_with(fetcher, storage_options, self._scheme)
        self._cache_blocks = check_flag("cache_blocks", cache_blocks)
        if self._cache_blocks:
            needed_store(self.fetcher, "cache_blocks")

    def __reduce__(self) -> Any:
        options = {"cache_blocks": self._cache_blocks, "fixed_upload_size": self._has_fixed_parts}
        return fsspec.spec.make_instance, (type(self), (self.fetcher,), options)

    @functools.cached_property
    def _fs_token(self) -> str:
        # Not the whole fetcher, since what a subclass adds may change, or refuse to be pickled.
        kinds = type(self), type(self.fetcher)
        parts = kinds, settings_state(self.fetcher), self._cache_blocks, self._has_fixed_parts
        return hashlib.sha256(pickle.dumps(parts)).hexdigest()[:32]

    def to_dict(self, *, include_password: bool = False) -> dict[str, Any]:
        """Without `include_password`, keys are left out, and a name that is no secret stands in."""
        found: dict[str, Any] = super().to_dict()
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
        url, cache_blocks = self._url(path), options.pop("cache_blocks", self._cache_blocks)
        if mode == "rb":
            check_unused(options)
            return Reader(reader_of(self.fetcher, url, cache_blocks), self, path)
        if mode not in {"wb", "xb", "ab"}:
            raise InvalidArgumentError(f"an object is opened to read, write or append: {mode!r}")
        transaction = None if autocommit else self._transactions.current()
        with contextlib.suppress(AccessDeniedError):  # this is only to fail early
            if mode == "xb" and self.fetcher.exists(url):
                raise already_exists(requests_of(self.fetcher).context_for(url))
        chosen = writes_of(self.fetcher).options(object_options(options), overwrite=mode != "xb")
        base = self._version_of(url) if mode == "ab" else None
        file = self._copy_of(url, url, chosen) if base else self._writer(url, chosen)
        if mode == "ab":
            file.is_base_current = lambda: self._version_of(url) == base
        file.fs, file.path = self, path
        file.hand_out(mode, not transaction and autocommit is not False, transaction)
        return file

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
