"""The filesystem: its fetcher, its pickle, its transaction and its open files.

Its other methods come from a chain of base classes: `Listing`, then `Reading`, then `Writing`.
"""

import functools
import hashlib
import io
import pickle
import shutil
from typing import Any

import fsspec.compression
import fsspec.core
import fsspec.spec

from safeclient._backends.base import WriteOptions, already_exists
from safeclient._errors import AccessDeniedError, InvalidArgumentError, suppress
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import needed_store, reader_of, requests_of, writes_of
from safeclient._fetcher.fsspec_schemes import Schemes
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._transfer.copy import inherited
from safeclient._util.arguments import check_flag, check_optional
from safeclient.fsspec._bulk import COPY_SIZE
from safeclient.fsspec._files import CompressingWriter, Reader, Writer
from safeclient.fsspec._options import check_reading, fetcher_with, object_options
from safeclient.fsspec._transaction import Transaction
from safeclient.fsspec._writing import Writing

_FIXED_PART_SIZE = 50 * 2**20  # as in s3fs


class FileSystem(Writing):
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
        self._transaction = Transaction.of_this_thread()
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
        return hashlib.sha256(pickle.dumps(self)).hexdigest()[:32]

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        found: dict[str, Any] = super().to_dict(include_password=include_password)
        secret = () if include_password else ("secret", "token", "client_kwargs")
        return {name: value for name, value in found.items() if name not in secret}

    @property
    def transaction(self) -> Transaction:
        if self._transaction.is_used_up:
            self._transaction = Transaction.of_this_thread()
        return self._transaction

    def start_transaction(self) -> Transaction:
        return self.transaction.__enter__()

    def end_transaction(self) -> None:
        self._transaction.complete()

    # fsspec's own methods set it too.
    _intrans = property(lambda self: self._transaction.is_open, lambda self, value: None)

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: Any = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "b" not in mode or "r" in mode or not compression:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        codec = fsspec.core.get_compression(self._strip_protocol(path), compression)
        file = super().open(path, mode, **options)
        if codec:
            beneath = file
            file = CompressingWriter(fsspec.compression.compr[codec](beneath, mode="w"), beneath)
            if not beneath.autocommit:
                self.transaction.files[-1] = file
        return file

    def _open(
        self, path: str, mode: str = "rb", autocommit: bool = True, **options: Any
    ) -> io.BufferedIOBase:
        url, cache_blocks = self._url(path), options.pop("cache_blocks", self._cache_blocks)
        if mode == "rb":
            check_reading(options)
            return Reader(reader_of(self.fetcher, url, cache_blocks), self, path)
        if mode not in {"wb", "xb", "ab"}:
            raise InvalidArgumentError(f"an object is opened to read, write or append: {mode!r}")
        with suppress(AccessDeniedError):  # this is only to fail early
            if mode == "xb" and self.fetcher.exists(url):
                raise already_exists(requests_of(self.fetcher).context_for(url))
        chosen = writes_of(self.fetcher).options(object_options(options), overwrite=mode != "xb")
        file = self._appending(url, chosen) if mode == "ab" else self._writer(url, chosen)
        file.autocommit, file.fs, file.path = autocommit, self, path
        return file

    def _writer(self, url: str, options: WriteOptions) -> Writer:
        part_size = _FIXED_PART_SIZE if self._has_fixed_parts else None
        return writes_of(self.fetcher).open(url, options, part_size, Writer)

    def _appending(self, url: str, options: WriteOptions) -> Writer:
        context = requests_of(self.fetcher).context_for(url)
        if self._intrans and any(file.name == str(context.url) for file in self.transaction.files):
            raise context.error(InvalidArgumentError, "this transaction has written it already")
        if not self.fetcher.exists(url):
            return self._writer(url, options)
        with reader_of(self.fetcher, url, False) as old:
            backend = context.backend
            file = self._writer(url, inherited(old.version, backend, backend, options))
            try:
                shutil.copyfileobj(old, file, COPY_SIZE)
            except BaseException:
                file.abort()
                raise
        return file
