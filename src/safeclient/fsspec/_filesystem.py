"""fsspec's reads and writes through a fetcher, with the bulk calls in parallel."""

import contextlib
import functools
import hashlib
import io
import mimetypes
import os
import pickle
import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import fsspec.compression
import fsspec.core
import fsspec.spec
from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._backends.base import WriteOptions, already_exists
from safeclient._backends.file_source import file_source
from safeclient._backends.s3.url import is_s3
from safeclient._backends.stores import is_web, shown
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    SafeClientError,
    TransferError,
    raise_if_interrupt,
    suppress,
)
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import needed_store, reader_of, requests_of, writes_of
from safeclient._fetcher.fsspec_schemes import Schemes
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._os.wait import Cancelled
from safeclient._os.window import Window, fetch_all, fetch_in_order
from safeclient._request.status import NO_SUCH_BUCKET
from safeclient._transfer import download
from safeclient._transfer.copy import inherited
from safeclient._transfer.ranges import Slice
from safeclient._util.arguments import check_flag, check_optional
from safeclient.fsspec._files import CompressingWriter, Reader, Writer, logging_denial
from safeclient.fsspec._listing import AT_ONCE, Listing
from safeclient.fsspec._options import check_reading, fetcher_with, object_options
from safeclient.fsspec._plan import Plan
from safeclient.fsspec._transaction import Transaction

_TRANSFERS_AT_ONCE = 32
_FIXED_PART_SIZE = 50 * 2**20  # as in s3fs
_COPY_SIZE = 8 * 2**20


class FileSystem(Listing):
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
        if not check_optional("fetcher", fetcher, S3Fetcher, "a safeclient.Fetcher") or not fetcher:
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

    # Reading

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
                shutil.copyfileobj(old, file, _COPY_SIZE)
            except BaseException:
                file.abort()
                raise
        return file

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        check_reading(options)
        return self._read(path, [(start, end)])[0]

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        plan, paths = self._expanded(path, recursive, options.pop("maxdepth", None))
        if not isinstance(path, list | tuple) and paths == [self._strip_protocol(path)]:
            return self.cat_file(path, **options)
        paths = [each for each in paths if not plan.is_known_folder(each)]
        found = _outcomes(functools.partial(self.cat_file, **options), paths, on_error)
        pairs = zip(paths, found, strict=True)
        return {name: data for name, data in pairs if on_error != "omit" or isinstance(data, bytes)}

    def cat_ranges(
        self,
        paths: list[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[Any]:
        """The ranges of one file are of one version, and those that lie close share a request."""
        check_reading(options)
        starts, ends = (
            list(each) if isinstance(each, Iterable) else [each] * len(paths)
            for each in (starts, ends)
        )
        if not isinstance(paths, list) or not len(paths) == len(starts) == len(ends):
            raise InvalidArgumentError("paths must be a list, with a start and an end for each")
        slices: dict[Any, list[Slice]] = {}
        for path, start, end in zip(paths, starts, ends, strict=True):
            slices.setdefault(path, []).append((start, end))
        found = _outcomes(lambda path: iter(self._read(path, slices[path])), slices, on_error)
        by_path = dict(zip(slices, found, strict=True))
        outcomes = (by_path[path] for path in paths)
        return [each if isinstance(each, Exception) else next(each) for each in outcomes]

    def get_file(
        self,
        rpath: Any,
        lpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        check_reading(options)
        if outfile or fsspec.utils.isfilelike(lpath):
            with self.open(rpath) as file:
                return shutil.copyfileobj(file, outfile or lpath, _COPY_SIZE)
        context = requests_of(self.fetcher).context_for(self._url(rpath))
        if callback is not DEFAULT_CALLBACK:
            callback.set_size(self.size(rpath))
            context.on_progress = callback.relative_update
        try:
            download.save(context, lpath)
        except NotFoundError:
            if not self.isdir(rpath):
                raise
            os.makedirs(lpath, exist_ok=True)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        plan, (rpath, lpath) = Plan.of(self), map(_as_text, (rpath, lpath))
        if not plan.add_web(rpath, lpath, os.path.isdir):
            plan.get(rpath, lpath, recursive, maxdepth=maxdepth)
        for source in (source for source, _ in plan.pairs if source in plan.known):
            if ".." in source.split("/"):
                raise InvalidArgumentError(f"{source!r} would be saved outside of its folder")

        def get_one(source: str, destination: str) -> None:
            if plan.is_known_folder(source):
                return os.makedirs(destination, exist_ok=True)
            self.get_file(source, destination, **options)

        _transfer(get_one, plan.pairs, callback)

    # Writing

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        if self._intrans:
            with self.open(path, _open_mode(mode), **options) as file:
                file.write(value)
            return
        with logging_denial():
            overwrite = _open_mode(mode) == "wb"
            self.fetcher.put(self._url(path), value, overwrite=overwrite, **object_options(options))

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        pairs = list(path.items()) if isinstance(path, Mapping) else [(path, value)]
        _transfer(functools.partial(self.pipe_file, **options), pairs)

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        if os.path.isdir(lpath):
            return
        guessed, encoding = mimetypes.guess_type(lpath)
        if not (encoding or writes_of(self.fetcher).defaults.content_type):
            options = {"content_type": guessed} | object_options(options)
        with file_source(os.fspath(lpath)) as source:
            callback.set_size(source.size)
            if self._intrans:
                with self.open(rpath, _open_mode(mode), **options) as file:
                    for piece in source.pieces():
                        callback.relative_update(file.write(piece))
                return
            writes = writes_of(self.fetcher)
            chosen = writes.options(object_options(options), _open_mode(mode) == "wb")
            with logging_denial():
                writes.upload(self._url(rpath), source, chosen, callback.relative_update)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        (plan := Plan.of(self)).put(_as_text(lpath), _as_text(rpath), recursive, maxdepth=maxdepth)
        _transfer(functools.partial(self.put_file, **options), plan.pairs, callback)

    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        try:
            if self._intrans:
                with self.open(path1) as source, self.open(path2, "wb", **options) as file:
                    return shutil.copyfileobj(source, file, _COPY_SIZE)
            with logging_denial():
                self.fetcher.copy(self._url(path1), self._url(path2), **object_options(options))
        except NotFoundError:
            if not self.isdir(path1):
                raise

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        self._copy(
            path1,
            path2,
            recursive,
            maxdepth,
            on_error or ("ignore" if recursive else "raise"),
            options,
        )

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """Removes exactly what it has copied."""
        self._refuse_in_a_transaction("move")
        if self._strip_protocol(path1) != self._strip_protocol(path2):
            plan = self._copy(path1, path2, recursive, maxdepth, "raise", options)
            kept = {self._url(destination) for _, destination in plan.pairs}
            self._remove(plan, [each for each, _ in plan.pairs if self._url(each) not in kept])

    def rm_file(self, path: Any) -> None:
        self._remove(Plan.of(self), [], [path])

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any) -> None:
        paths = _as_text(path if isinstance(path, list | tuple) else [path])
        markers = [each for each in paths if each.endswith("/") and not recursive]
        others = [each for each in paths if each not in markers]
        self._remove(*self._expanded(others, recursive, maxdepth), markers)

    def rmdir(self, path: Any) -> None:
        if self.ls(path):
            raise InvalidArgumentError(f"{shown(self._url(path))!r} is not an empty folder")
        self.rm(path, recursive=True)

    def touch(self, path: Any, truncate: bool = True, **options: Any) -> None:
        """Without `truncate`, an object that exists stays as it is."""
        if truncate or not self.exists(path):
            self.pipe_file(path, b"", "overwrite" if truncate else "create", **options)

    def _read(self, path: Any, slices: list[Slice]) -> list[bytes]:
        url = self._url(path)
        try:
            if slices == [(None, None)]:
                return [self.fetcher.get(url)]
            if not self._cache_blocks:
                return self.fetcher.get_ranges(url, slices)
            with reader_of(self.fetcher, url, True) as file:
                spans = (range(*slice(*each).indices(file.version.size)) for each in slices)
                return [(file.seek(each.start), file.read(len(each)))[1] for each in spans]
        except NotFoundError as error:
            raise_if_interrupt(error)
            # zarr takes a FileNotFoundError for a chunk of zeros.
            if error.code == NO_SUCH_BUCKET or (is_s3(url) and not error.code):
                other = TransferError(str(error))
                vars(other).update(vars(error))
                raise other from None
            raise

    def _expanded(self, path: Any, recursive: bool, maxdepth: int | None) -> tuple[Plan, list[str]]:
        names = self._strip_protocol(path if isinstance(path, list | tuple) else [path])
        plan, web = Plan.of(self), [name for name in names if is_web(name)]
        others = [name for name in names if not is_web(name)]
        return plan, web + (plan.expand_path(others, recursive, maxdepth) if others else [])

    def _copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool,
        maxdepth: int | None,
        on_error: str,
        options: dict[str, Any],
    ) -> Plan:
        plan, callback = Plan.of(self), options.pop("callback", DEFAULT_CALLBACK)
        if not plan.add_web(_as_text(path1), _as_text(path2), plan.isdir):
            plan.copy(_as_text(path1), _as_text(path2), recursive, maxdepth)
        files = [(source, to) for source, to in plan.pairs if not plan.is_known_folder(source)]
        if len(dict(files)) > len({self._url(to) for _, to in files}):
            raise InvalidArgumentError("two of these files would be copied to the same name")

        def copy_one(source: str, destination: str) -> None:
            if plan.known.get(source, {}).get("has_marker") and not self._intrans:
                self.fetcher.put(f"{self._url(destination)}/", b"")
            try:
                if not plan.is_known_folder(source) and self._url(source) != self._url(destination):
                    self.cp_file(source, destination, **options)
            except NotFoundError as error:
                if on_error == "raise" or error.code == NO_SUCH_BUCKET:
                    raise

        _transfer(copy_one, plan.pairs, callback)
        return plan

    def _remove(self, plan: Plan, paths: list[str], as_typed: Iterable[Any] = ()) -> None:
        """Of those `as_typed`, one that ends in "/" is a folder's marker."""
        self._refuse_in_a_transaction("remove")
        typed = [self._url(path) + "/" * _as_text(path).endswith("/") for path in as_typed]
        for folder in filter(plan.is_known_folder, paths):
            self._forget_folder(folder)
        files = [self._url(path) for path in paths if not plan.is_known_folder(path)]
        marked = [path for path in paths if plan.known.get(path, {}).get("has_marker")]
        self.fetcher.delete([*typed, *files, *(f"{self._url(path)}/" for path in marked)])

    def _refuse_in_a_transaction(self, verb: str) -> None:
        if self._intrans:
            raise InvalidArgumentError(f"cannot {verb} in a transaction, which could not undo it")


def _as_text(paths: Any) -> Any:
    return (
        [*map(_as_text, paths)]
        if isinstance(paths, list | tuple)
        else fsspec.utils.stringify_path(paths)
    )


def _open_mode(mode: str) -> str:
    if mode not in {"overwrite", "create"}:
        raise InvalidArgumentError(f"mode must be 'overwrite' or 'create', not {mode!r}")
    return "wb" if mode == "overwrite" else "xb"


def _outcomes(read: Callable[[Any], Any], paths: Iterable[Any], on_error: str) -> list[Any]:
    def read_or_fail(path: Any) -> Any:
        try:
            return read(path)
        except SafeClientError as error:
            raise_if_interrupt(error)
            return error.with_traceback(None)

    return fetch_all(read if on_error == "raise" else read_or_fail, paths, AT_ONCE)


def _transfer(
    move: Callable[[Any, Any], None], pairs: list[tuple[Any, Any]], callback: Any = DEFAULT_CALLBACK
) -> None:
    """The first failure stops the rest, and is raised once they have cleaned up."""
    callback.set_size(len(pairs))
    window: Window[tuple[Any, Any], None]
    window = Window(lambda pair: move(*pair), _TRANSFERS_AT_ONCE, stop_at=Exception)
    with contextlib.closing(fetch_in_order(window, pairs, 1000, wait_at_close=True)) as tasks:
        for task in tasks:
            if not isinstance(task.error, Cancelled):  # by a later one, which comes in its turn
                task.result()
                callback.relative_update()
