"""fsspec's calls that store, copy and remove whole files."""

import functools
import mimetypes
import os
import shutil
from collections.abc import Iterable, Mapping
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._backends.file_source import file_source
from safeclient._backends.stores import shown
from safeclient._errors import InvalidArgumentError, NotFoundError
from safeclient._fetcher.base import writes_of
from safeclient._request.status import NO_SUCH_BUCKET
from safeclient.fsspec._bulk import COPY_SIZE, as_text, transfer_all
from safeclient.fsspec._files import logging_denial
from safeclient.fsspec._options import object_options
from safeclient.fsspec._plan import Plan
from safeclient.fsspec._reading import Reading


class Writing(Reading):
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
        transfer_all(functools.partial(self.pipe_file, **options), pairs)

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
        (plan := Plan(self)).put(as_text(lpath), as_text(rpath), recursive, maxdepth=maxdepth)
        transfer_all(functools.partial(self.put_file, **options), plan.pairs, callback)

    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        try:
            if self._intrans:
                with self.open(path1) as source, self.open(path2, "wb", **options) as file:
                    return shutil.copyfileobj(source, file, COPY_SIZE)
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
        on_error = on_error or ("ignore" if recursive else "raise")
        self._copy(path1, path2, recursive, maxdepth, on_error, options)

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
        self._remove(Plan(self), [], [path])

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any) -> None:
        paths = as_text(path if isinstance(path, list | tuple) else [path])
        markers = [each for each in paths if each.endswith("/") and not recursive]
        others = [each for each in paths if recursive or not each.endswith("/")]
        self._remove(*self._expanded(others, recursive, maxdepth), markers)

    def rmdir(self, path: Any) -> None:
        if self.ls(path):
            raise InvalidArgumentError(f"{shown(self._url(path))!r} is not an empty folder")
        self.rm(path, recursive=True)

    def touch(self, path: Any, truncate: bool = True, **options: Any) -> None:
        """Without `truncate`, an object that exists stays as it is."""
        if truncate or not self.exists(path):
            self.pipe_file(path, b"", "overwrite" if truncate else "create", **options)

    def _copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool,
        maxdepth: int | None,
        on_error: str,
        options: dict[str, Any],
    ) -> Plan:
        plan, callback = Plan(self), options.pop("callback", DEFAULT_CALLBACK)
        if not plan.add_web(as_text(path1), as_text(path2), plan.isdir):
            plan.copy(as_text(path1), as_text(path2), recursive, maxdepth)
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
                # Only a source that has gone may be ignored.
                if on_error == "raise" or error.code in {NO_SUCH_BUCKET, "NoSuchUpload"}:
                    raise

        transfer_all(copy_one, plan.pairs, callback)
        return plan

    def _remove(self, plan: Plan, paths: list[str], as_typed: Iterable[Any] = ()) -> None:
        """Of those `as_typed`, one that ends in "/" is a folder's marker."""
        self._refuse_in_a_transaction("remove")
        typed = [self._url(path) + "/" * as_text(path).endswith("/") for path in as_typed]
        for folder in filter(plan.is_known_folder, paths):
            self._forget_folder(folder)
        files = [self._url(path) for path in paths if not plan.is_known_folder(path)]
        marked = [path for path in paths if plan.known.get(path, {}).get("has_marker")]
        self.fetcher.delete([*typed, *files, *(f"{self._url(path)}/" for path in marked)])

    def _refuse_in_a_transaction(self, verb: str) -> None:
        if self._intrans:
            raise InvalidArgumentError(f"cannot {verb} in a transaction, which could not undo it")


def _open_mode(mode: str) -> str:
    if mode not in {"overwrite", "create"}:
        raise InvalidArgumentError(f"mode must be 'overwrite' or 'create', not {mode!r}")
    return "wb" if mode == "overwrite" else "xb"
