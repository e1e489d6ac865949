"""fsspec's calls that read and store whole files and ranges."""

import contextlib
import functools
import mimetypes
import os
import shutil
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any

import fsspec.utils
from fsspec.callbacks import DEFAULT_CALLBACK, Callback

from safeclient._backends.base import PART_SIZES, Context, WriteOptions
from safeclient._backends.file_source import file_source
from safeclient._backends.s3.url import VERSION_MARK, VersionUrl, is_s3
from safeclient._backends.stores import shown
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    TransferError,
    releasing_frames,
)
from safeclient._fetcher import jobs
from safeclient._fetcher.base import overrides, reader_of, requests_of, writes_of
from safeclient._fetcher.reads import checked_slice
from safeclient._http.failures import NO_SUCH_BUCKET
from safeclient._http.source import UploadSource
from safeclient._job.job_counters import saving, waiting
from safeclient._transfer import download
from safeclient._transfer.bulk import Job, run_all, threaded
from safeclient._transfer.copy import inherited
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.ranges import Slice
from safeclient._util.arguments import check_bytes
from safeclient.fsspec._files import Receipt, Writer, logging_denial
from safeclient.fsspec._listing import AT_ONCE, is_pattern
from safeclient.fsspec._options import (
    check_unused,
    fit_a_fetcher,
    note_unused,
    object_options,
    write_options,
)
from safeclient.fsspec._plan import Plan, Planning, missing, only_a_folder
from safeclient.fsspec._transaction import Transaction, Transactions
from safeclient.fsspec._tree import as_argument, is_local, local_names

_COPY_SIZE = 8 * 2**20
TRANSFERS_AT_ONCE = 32
_FIXED_PART_SIZE = 50 * 2**20  # as in s3fs
_IF_TO_A_URL = "to store it there, use copy"
_IF_FROM_A_URL = "to copy from there, use copy"

Transfer = Callable[[Any, Any], Coroutine[Any, Any, object]]
_waiting_for = waiting(block_on)


class Transfers(Planning):
    _cache_blocks: bool
    _has_fixed_parts: bool
    _write_defaults: dict[str, Any]
    """The options for every write that the fetcher has no argument for."""
    _transactions: Transactions

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        path = self._at_version(path, options.pop("version_id", None))
        check_unused(options)
        return self._read(path, [(start, end)])[0]

    def read_block(
        self, fn: Any, offset: int, length: int | None, delimiter: bytes | None = None
    ) -> bytes:
        """As fsspec's, which fails where the block starts past the end."""
        with self.open(fn) as file:
            rest = max(file.size - offset, 0)
            length = rest if length is None else min(length, rest)
            return bytes(fsspec.utils.read_block(file, offset, length, delimiter))

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        check_on_error(on_error, "raise", "return", "omit")
        maxdepth, is_one = options.pop("maxdepth", None), not isinstance(path, list | tuple)
        at_once = self._at_once(options.pop("batch_size", None), AT_ONCE)
        if is_one and not recursive and not is_pattern(self._names(path)):
            return self.cat_file(path, **options)
        paths = self._files_to_read([path] if is_one else path, recursive, maxdepth)
        if is_one and paths == [self._strip_protocol(path)]:
            return self.cat_file(path, **options)
        read: Job[Any, bytes] = self._read_whole
        if options or self._overrides(Transfers.cat_file):
            read = threaded(functools.partial(self.cat_file, **options))
        found = _outcomes_of(read, paths, on_error, at_once)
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
        check_on_error(on_error, "raise", "return")
        at_once = self._at_once(options.pop("batch_size", None), AT_ONCE)
        check_unused(options | {"max_gap": max_gap})
        starts, ends = (
            list(each) if isinstance(each, Iterable) else [each] * len(paths)
            for each in (starts, ends)
        )
        if not isinstance(paths, list) or not len(paths) == len(starts) == len(ends):
            raise InvalidArgumentError("paths must be a list, with a start and an end for each")
        slices: dict[Any, list[Slice]] = {}
        for path, start, end in zip(paths, starts, ends, strict=True):
            slices.setdefault(self._at_version(path), []).append((start, end))
        found = _outcomes_of(
            lambda path: self._read_ranges(path, slices[path]), slices, on_error, at_once
        )
        by_path = dict(zip(slices, found, strict=True))
        outcomes = (by_path[path] for path in paths)
        return [each if isinstance(each, Exception) else next(each) for each in outcomes]

    @releasing_frames
    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        version_id: str | None = None,
        **options: Any,
    ) -> None:
        """An open `outfile` takes the place of `lpath`, and is left open."""
        check_unused(options)
        rpath = self._at_version(rpath, version_id)
        if outfile is not None and not hasattr(outfile, "write"):
            raise InvalidArgumentError("outfile must be an open file: pass a path as lpath")
        if outfile is None and lpath is None:
            raise InvalidArgumentError("get_file needs lpath, or an open file as outfile")
        if outfile is not None or fsspec.utils.isfilelike(lpath):
            with self.open(rpath) as file:
                callback.set_size(file.size)
                shutil.copyfileobj(file, lpath if outfile is None else outfile, _COPY_SIZE)
                callback.relative_update(file.size)
            return
        path = local_names(lpath, _IF_TO_A_URL)
        if callback is DEFAULT_CALLBACK:
            return _waiting_for(self._save(rpath, path))
        callback.set_size(self.size(rpath))
        _waiting_for(self._save(rpath, path, callback.relative_update))

    async def _save(
        self, rpath: Any, path: str, on_progress: Callable[[int], object] | None = None
    ) -> None:
        context = requests_of(self.fetcher).context_for(self._locate(rpath))
        context.on_progress = on_progress
        try:
            await download.save(context, path)
        except NotFoundError:
            await self._refuse_a_folder(rpath, "get")
            raise

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        at_once = self._at_once(options.pop("batch_size", None), TRANSFERS_AT_ONCE)
        rpath = self._at_version(rpath, options.pop("version_id", None))
        check_unused(options)
        destination = local_names(lpath, _IF_TO_A_URL)
        plan = self._plan("get", self._names(rpath), destination, recursive, maxdepth)
        plan.refuse_specials()

        save: Transfer = self._save
        if self._overrides(Transfers.get_file) or _has_branches(callback):
            save = threaded(functools.partial(_branching(self.get_file, callback), **options))

        async def get_one(source: str, to: str) -> None:
            if (source, to) not in plan.unchanged:
                await save(as_argument(source), to)

        transfer_all(get_one, plan.rounds, callback, at_once, uses_disk=True)
        for _, folder in plan.folders:
            os.makedirs(folder, exist_ok=True)

    async def _refuse_a_folder(self, path: Any, call: str) -> None:
        with contextlib.suppress(AccessDeniedError):
            if await threaded(self.isdir)(path):
                raise only_a_folder(self._names(path), call) from None

    def _files_to_read(self, paths: Any, recursive: bool, maxdepth: int | None) -> list[str]:
        """A missing file stays among them, so that its error comes in its place."""
        found, names = set[str](), self._names(paths)
        trees = self._select_all(names, recursive, maxdepth)
        for path, name, tree in zip(paths, names, trees, strict=True):
            self._refuse_keys_like_versions(tree.files.keys() - {name})
            if not is_pattern(name) and not (recursive and tree.folders):
                found.add(self._strip_protocol(path))
            elif tree.folders and not tree.files and not recursive:
                raise only_a_folder(name, "cat")
            elif not tree.names() and len(names) == 1:
                raise missing(name)
            elif not tree.names():
                found.add(self._strip_protocol(path))
            else:
                found.update(map(as_argument, tree.files))
        return sorted(found)

    async def _read_whole(self, path: Any) -> bytes:
        with _only_a_key_is_missing(url := self._locate(path)):
            if not may_be_cached(url):
                return (await download.read(requests_of(self.fetcher).context_for(url)))[0]
            return await jobs.get(self.fetcher, url)

    async def _read_ranges(self, path: Any, slices: list[Slice]) -> Iterator[bytes]:
        if slices == [(None, None)]:
            return iter([await self._read_whole(path)])
        if self._cache_blocks:
            return iter(await threaded(self._read)(path, slices))
        with _only_a_key_is_missing(url := self._locate(path)):
            return iter(await jobs.get_ranges(self.fetcher, url, slices))

    def _read(self, path: Any, slices: list[Slice]) -> list[bytes]:
        with _only_a_key_is_missing(url := self._locate(path)):
            if slices == [(None, None)] and may_be_cached(url):
                return [self.fetcher.get(url)]
            if not (self._cache_blocks and may_be_cached(url)):
                return self.fetcher.get_ranges(url, slices)
            slices = [checked_slice(each) for each in slices]
            with reader_of(self.fetcher, url, True) as file:
                whole = range(file.version.size)
                return file.read_spans([whole[start:end] for start, end in slices])

    @releasing_frames
    @saving
    def pipe_file(
        self, path: Any, value: Any = None, mode: str = "overwrite", **options: Any
    ) -> dict[str, str]:
        """Returns the `ETag` and the `VersionId`, where the store has told them by then."""
        if value is None:
            value = options.pop("data", None)  # s3fs's name for it
        name, open_mode = self._name_to_write(path), _open_mode(mode)
        if self._transactions.current() or options.get("compression"):
            with self.open(name, open_mode, **options) as file, check_bytes("pipe", value) as view:
                _fill(file, UploadSource.of(view), None)
            return {}
        url, overwrite = self._locate(name), open_mode == "wb"
        context = block_on(self._store(url, value, overwrite, object_options(options)))
        etag, version_id = (context.stored_etag, context.stored_version_id) if context else ("", "")
        told = {"ETag": etag and f'"{etag}"', "VersionId": version_id}
        return {key: value for key, value in told.items() if value}

    async def _store(
        self, url: str, value: Any, overwrite: bool, options: dict[str, Any]
    ) -> Context | None:
        """Returns the context of the last request, unless a subclass's `put` has made it."""
        with logging_denial():
            if overrides(self.fetcher, "put") and fit_a_fetcher(self._write_defaults | options):
                await jobs.put(self.fetcher, url, value, overwrite, options)
                return None
            chosen = self._write_options(url, options, overwrite)
            with check_bytes("put", value) as view:
                return await writes_of(self.fetcher).store(url, UploadSource.of(view), chosen)

    def _write_options(
        self, url: str, options: dict[str, Any], overwrite: bool = True
    ) -> WriteOptions:
        defaults = writes_of(self.fetcher).defaults
        return write_options(url, defaults, self._write_defaults, options, overwrite)

    @saving
    def pipe(
        self, path: Any, value: Any = None, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        if isinstance(path, Mapping) and value is not None:
            raise InvalidArgumentError("pipe takes a dict, or a path and a value")
        at_once = self._at_once(options.pop("batch_size", None), TRANSFERS_AT_ONCE)
        pairs = list(path.items()) if isinstance(path, Mapping) else [(path, value)]
        requests = requests_of(self.fetcher)
        urls = [self._url_of(self._name_to_write(each)) for each, _ in pairs]
        if len(set(map(requests.cache_name, urls))) < len(pairs):
            raise InvalidArgumentError("nothing is stored: two of these paths name one object")
        if options.get("compression") or self._needs_threads(Transfers.pipe_file):
            pipe_one = self._in_threads(self.pipe_file, options)
            return transfer_all(pipe_one, [pairs], callback, at_once)
        overwrite = _open_mode(options.pop("mode", "overwrite")) == "wb"
        store = functools.partial(self._store, overwrite=overwrite, options=object_options(options))
        values = [value for _, value in pairs]
        transfer_all(store, [list(zip(urls, values, strict=True))], callback, at_once)

    @releasing_frames
    @saving
    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        transaction = self._transactions.current()
        block_on(self._upload(transaction, lpath, rpath, callback, mode, **options))

    async def _upload(
        self,
        transaction: Transaction | None,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        """With a transaction it blocks, and so cannot run on the I/O loop."""
        lpath, rpath = local_names(lpath, _IF_FROM_A_URL), self._name_to_write(rpath)
        if os.path.isdir(lpath):
            raise only_a_folder(lpath, "put")
        guessed, encoding = mimetypes.guess_type(lpath)
        if not (encoding or writes_of(self.fetcher).defaults.content_type):
            options = {"content_type": guessed} | object_options(options)
        with file_source(lpath) as source:
            callback.set_size(source.size)
            if transaction:
                with self.open(rpath, _open_mode(mode), **options) as file:
                    _fill(file, source, callback.relative_update)
                return
            writes, url = writes_of(self.fetcher), self._locate(rpath)
            chosen = self._write_options(url, object_options(options), _open_mode(mode) == "wb")
            with logging_denial():
                await writes.upload(url, source, chosen, callback.relative_update)

    @saving
    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        at_once = self._at_once(options.pop("batch_size", None), TRANSFERS_AT_ONCE)
        sources = local_names(lpath, _IF_FROM_A_URL)
        plan = self._plan("put", sources, self._names(rpath), recursive, maxdepth)
        plan.refuse_specials()

        upload: Transfer = functools.partial(self._upload, None, **options)
        if self._needs_threads(Transfers.put_file) or _has_branches(callback):
            upload = self._in_threads(_branching(self.put_file, callback), options)
        elif plan.rounds and not mimetypes.inited:
            mimetypes.init()  # it reads files, which would hold the loop up

        async def put_one(source: str, to: str) -> None:
            if (source, to) not in plan.unchanged:
                await upload(source, as_argument(to))

        transfer_all(put_one, plan.rounds, callback, at_once, uses_disk=True)
        self._make_folders(plan)

    def touch(self, path: Any, truncate: bool = True, **options: Any) -> dict[str, str]:
        """A path that ends in "/" makes a folder's marker."""
        if (name := self._names(path)).endswith("/"):
            self._make_folder(name.rstrip("/"), object_options(options))
            return {}
        if not truncate and self.exists(path):
            raise InvalidArgumentError(f"an object's time cannot be set: {shown(name)!r} exists")
        return self.pipe_file(path, b"", "overwrite" if truncate else "create", **options)

    def merge(self, path: Any, filelist: Iterable[Any], **options: Any) -> None:
        """Stores these files' bytes, in order, as one object. They pass through this process."""
        if isinstance(filelist, str | bytes):
            raise InvalidArgumentError("filelist must be a list of paths")
        with self.open(path, "wb", **options) as merged:
            for source in filelist:
                with self.open(source) as file:
                    shutil.copyfileobj(file, merged, _COPY_SIZE)

    def _needs_threads(self, method: Any) -> bool:
        """Whether a bulk write has to call that method for each file, and not its coroutine."""
        return bool(self._transactions.current()) or self._overrides(method)

    def _in_threads(self, write: Callable[..., object], options: dict[str, Any]) -> Transfer:
        return threaded(self._transactions.lending(functools.partial(write, **options)))

    def _name_to_write(self, path: Any) -> str:
        if (name := self._names(path)).endswith("/"):
            raise InvalidArgumentError(f"{name!r} names a folder: add the file's name")
        self._refuse_to_change_versions([name])
        return str(self._strip_protocol(path) if is_local(name) else name)

    def _make_folders(self, plan: Plan) -> None:
        def make(source: str, to: str) -> None:
            if not plan.sources.markers.get(source) or is_local(to):
                self._make_folder(to, {})
            else:  # this marker holds data
                self._copy_object(f"{self._url_of(source)}/", f"{self._url_of(to)}/", {})

        transfer_all(self._in_threads(make, {}), [plan.folders])

    def _make_folder(self, name: str, options: dict[str, Any]) -> None:
        transaction, url = self._transactions.current(), f"{self._url_of(name)}/"
        if is_local(name):
            os.makedirs(name, exist_ok=True)
        elif not self._is_root(name):
            with self._writer(url, self._write_options(url, options)) as file:
                file.hand_out("wb", not transaction, transaction)

    def _copy_object(self, source: str, url: str, options: dict[str, Any]) -> None:
        if transaction := self._transactions.current():
            chosen = self._write_options(url, options)
            with reader_of(self.fetcher, source, False) as old:
                # The bytes pass through buffers here, since a server's own copy shows at once.
                is_large = old.version.size > _COPY_SIZE
                turn = next(transaction.turns_to_copy) if is_large else contextlib.nullcontext()
                with turn, self._filled_from(old, source, url, chosen) as file:
                    file.hand_out("wb", False, transaction)
            return
        block_on(self._copy_at_once(source, url, options))

    async def _copy_at_once(self, source: str, url: str, options: dict[str, Any]) -> None:
        with logging_denial():
            if fit_a_fetcher(self._write_defaults | options):
                return await jobs.copy(self.fetcher, source, url, options)
            await writes_of(self.fetcher).copy(source, url, self._write_options(url, options))

    def _writer(self, url: str, options: WriteOptions, block_size: Any = None) -> Writer:
        part_size = _FIXED_PART_SIZE if self._has_fixed_parts else None
        if part_size and isinstance(block_size, int) and block_size >= PART_SIZES[0]:
            part_size = block_size
        elif block_size is not None:
            note_unused("block_size")
        receipt = Receipt(requests_of(self.fetcher).contexts(url))
        file = writes_of(self.fetcher).open(url, options, part_size, Writer, receipt.new_context)
        file.receipt = receipt
        return file

    def _appending_to(self, url: str, options: WriteOptions) -> Writer:
        """An open file that has the object's bytes, and all about it that `options` do not set."""
        with reader_of(self.fetcher, url, False) as old:
            return self._filled_from(old, url, url, _stored_as(old.version.headers or {}, options))

    def _filled_from(
        self, old: ObjectReader, source: str, url: str, options: WriteOptions
    ) -> Writer:
        requests = requests_of(self.fetcher)
        context, destination = requests.context_for(source), requests.backend_for(url)
        chosen = inherited(old.version, context, destination, options)
        file = self._writer(url, chosen)
        try:
            shutil.copyfileobj(old, file, max(min(_COPY_SIZE, old.version.size), 1))
        except BaseException:
            file.abort()
            raise
        return file


def may_be_cached(url: str) -> bool:
    """Unlike any other, the version "null" is replaced by a write of its key."""
    return not (type(url) is VersionUrl and url.endswith(f"{VERSION_MARK}null"))


def _stored_as(headers: Mapping[str, str], options: WriteOptions) -> WriteOptions:
    """With the storage class and the encryption that S3's reply tells, which a copy leaves out."""
    options = options._replace(
        storage_class=options.storage_class or headers.get("x-amz-storage-class")
    )
    if options.encryption:
        return options
    return options._replace(
        encryption=headers.get("x-amz-server-side-encryption"),
        kms_key_id=headers.get("x-amz-server-side-encryption-aws-kms-key-id"),
    )


def _has_branches(callback: Any) -> bool:
    """Whether it wants a callback of its own for each file's bytes."""
    kind = type(callback)
    return any(
        getattr(kind, name, None) not in {None, getattr(Callback, name)}
        for name in ("branch", "branched")
    )


def _branching(transfer: Callable[..., None], callback: Any) -> Callable[..., None]:
    def with_a_branch(source: str, to: str, **options: Any) -> None:
        with callback.branched(source, to) as branch:
            transfer(source, to, callback=branch, **options)

    return with_a_branch if _has_branches(callback) else transfer


def _fill(file: Any, source: UploadSource, on_progress: Callable[[int], object] | None) -> None:
    if isinstance(file, Writer):
        return file.write_whole(source, on_progress)
    for piece in source.pieces():  # through a compressor
        count = file.write(piece)
        if on_progress:
            on_progress(count)


@contextlib.contextmanager
def _only_a_key_is_missing(url: str) -> Iterator[None]:
    """zarr takes a FileNotFoundError for a chunk of zeros."""
    try:
        yield
    except NotFoundError as error:
        if error.code == NO_SUCH_BUCKET or (is_s3(url) and not error.code):
            other = TransferError(str(error))
            vars(other).update(vars(error))
            raise other from None
        raise


def _open_mode(mode: str) -> str:
    if mode not in {"overwrite", "create"}:
        raise InvalidArgumentError(f"mode must be 'overwrite' or 'create', not {mode!r}")
    return "wb" if mode == "overwrite" else "xb"


def check_on_error(on_error: str, *choices: str) -> None:
    if on_error not in choices:
        raise InvalidArgumentError(f"on_error must be one of {choices}, not {on_error!r}")


def _outcomes_of(
    read: Job[Any, Any], paths: Iterable[Any], on_error: str, at_once: int
) -> list[Any]:
    found: list[Any] = []
    run_all(read, paths, at_once, found.append, None if on_error == "raise" else found.append)
    return found


def transfer_all(
    move: Transfer,
    rounds: list[list[tuple[Any, Any]]],
    callback: Any = DEFAULT_CALLBACK,
    at_once: int = TRANSFERS_AT_ONCE,
    uses_disk: bool = False,
) -> None:
    callback.set_size(sum(map(len, rounds)))
    for pairs in rounds:
        run_all(
            lambda pair: move(*pair),
            pairs,
            at_once,
            lambda _: callback.relative_update(),
            uses_disk=uses_disk,
        )
