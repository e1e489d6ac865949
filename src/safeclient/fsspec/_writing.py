"""fsspec's calls that store whole files."""

import functools
import mimetypes
import os
import shutil
from collections.abc import Mapping
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._backends.base import WriteOptions
from safeclient._backends.file_source import file_source
from safeclient._backends.stores import shown
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.base import reader_of, requests_of, writes_of
from safeclient._transfer.copy import inherited
from safeclient.fsspec._bulk import COPY_SIZE, transfer_all
from safeclient.fsspec._files import Writer, logging_denial
from safeclient.fsspec._names import as_argument, is_local, local_names
from safeclient.fsspec._options import object_options
from safeclient.fsspec._plan import Plan
from safeclient.fsspec._reading import Reading
from safeclient.fsspec._selecting import only_a_folder
from safeclient.fsspec._transaction import Transactions

_FIXED_PART_SIZE = 50 * 2**20  # as in s3fs
_NOT_A_URL = "to copy from there, use copy"


class Writing(Reading):
    _transactions: Transactions
    _has_fixed_parts: bool

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        name, open_mode = self._name_to_write(path), _open_mode(mode)
        if self._transactions.current() or options.get("compression"):
            with self.open(name, open_mode, **options) as file:
                file.write(value)
            return
        with logging_denial():
            overwrite = open_mode == "wb"
            self.fetcher.put(self._url(name), value, overwrite=overwrite, **object_options(options))

    def pipe(
        self, path: Any, value: Any = None, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        if isinstance(path, Mapping) and value is not None:
            raise InvalidArgumentError("pipe takes a dict, or a path and a value")
        pairs = list(path.items()) if isinstance(path, Mapping) else [(path, value)]
        requests = requests_of(self.fetcher)
        objects = {requests.cache_name(self._url(self._name_to_write(each))) for each, _ in pairs}
        if len(objects) < len(pairs):
            raise InvalidArgumentError("nothing is stored: two of these paths name one object")
        pipe_one = self._transactions.lending(functools.partial(self.pipe_file, **options))
        transfer_all(pipe_one, [pairs], callback)

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        lpath, rpath = local_names(lpath, _NOT_A_URL), self._name_to_write(rpath)
        if os.path.isdir(lpath):
            raise only_a_folder(lpath, "put")
        guessed, encoding = mimetypes.guess_type(lpath)
        if not (encoding or writes_of(self.fetcher).defaults.content_type):
            options = {"content_type": guessed} | object_options(options)
        with file_source(lpath) as source:
            callback.set_size(source.size)
            if self._transactions.current():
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
        sources = local_names(lpath, _NOT_A_URL)
        plan = self._plan("put", sources, self._names(rpath), recursive, maxdepth)
        plan.refuse_specials()

        def put_one(source: str, to: str) -> None:
            if (source, to) not in plan.unchanged:
                self.put_file(source, as_argument(to), **options)

        transfer_all(self._transactions.lending(put_one), plan.rounds, callback)
        self._make_folders(plan)

    def touch(self, path: Any, truncate: bool = True, **options: Any) -> None:
        """A path that ends in "/" makes a folder's marker."""
        if (name := self._names(path)).endswith("/"):
            return self._make_folder(name.rstrip("/"), object_options(options))
        if not truncate and self.exists(path):
            raise InvalidArgumentError(f"an object's time cannot be set: {shown(name)!r} exists")
        self.pipe_file(path, b"", "overwrite" if truncate else "create", **options)

    def _name_to_write(self, path: Any) -> str:
        if (name := self._names(path)).endswith("/"):
            raise InvalidArgumentError(f"{name!r} names a folder: add the file's name")
        return str(self._strip_protocol(path))

    def _make_folders(self, plan: Plan) -> None:
        def make(source: str, to: str) -> None:
            if not plan.sources.markers.get(source) or is_local(to):
                self._make_folder(to, {})
            else:  # this marker holds data
                self._copy_object(f"{self._url_of(source)}/", f"{self._url_of(to)}/", {})

        transfer_all(self._transactions.lending(make), [plan.folders])

    def _make_folder(self, name: str, options: dict[str, Any]) -> None:
        transaction, url = self._transactions.current(), f"{self._url_of(name)}/"
        if is_local(name):
            os.makedirs(name, exist_ok=True)
        elif not self._is_root(name):
            with self._writer(url, writes_of(self.fetcher).options(options)) as file:
                file.hand_out("wb", not transaction, transaction)

    def _copy_object(self, source: str, url: str, options: dict[str, Any]) -> None:
        if transaction := self._transactions.current():
            with self._copy_of(source, url, writes_of(self.fetcher).options(options)) as file:
                file.hand_out("wb", False, transaction)
            return
        with logging_denial():
            self.fetcher.copy(source, url, **options)

    def _writer(self, url: str, options: WriteOptions) -> Writer:
        part_size = _FIXED_PART_SIZE if self._has_fixed_parts else None
        return writes_of(self.fetcher).open(url, options, part_size, Writer)

    def _copy_of(self, source: str, url: str, options: WriteOptions) -> Writer:
        """An open file at `url` that has the source's bytes, content type and metadata."""
        backend_for = requests_of(self.fetcher).backend_for
        with reader_of(self.fetcher, source, False) as old:
            chosen = inherited(old.version, backend_for(source), backend_for(url), options)
            file = self._writer(url, chosen)
            try:
                shutil.copyfileobj(old, file, COPY_SIZE)
            except BaseException:
                file.abort()
                raise
        return file


def _open_mode(mode: str) -> str:
    if mode not in {"overwrite", "create"}:
        raise InvalidArgumentError(f"mode must be 'overwrite' or 'create', not {mode!r}")
    return "wb" if mode == "overwrite" else "xb"
