"""fsspec's calls that read whole files and ranges."""

import functools
import os
import shutil
from collections.abc import Iterable
from typing import Any

import fsspec.utils
from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._backends.s3.url import is_s3
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    TransferError,
    raise_if_interrupt,
    suppress,
)
from safeclient._fetcher.base import reader_of, requests_of
from safeclient._http.failures import NO_SUCH_BUCKET
from safeclient._transfer import download
from safeclient._transfer.ranges import Slice
from safeclient.fsspec._bulk import COPY_SIZE, check_on_error, outcomes_of, transfer_all
from safeclient.fsspec._names import as_argument, local_names
from safeclient.fsspec._options import check_unused
from safeclient.fsspec._plan import Planning
from safeclient.fsspec._selecting import is_pattern, missing, only_a_folder

_NOT_A_URL = "to store it there, use copy"


class Reading(Planning):
    _cache_blocks: bool

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        check_unused(options)
        return self._read(path, [(start, end)])[0]

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        check_on_error(on_error, "raise", "return", "omit")
        maxdepth, is_one = options.pop("maxdepth", None), not isinstance(path, list | tuple)
        if is_one and not recursive and not is_pattern(self._names(path)):
            return self.cat_file(path, **options)
        paths = self._files_to_read([path] if is_one else path, recursive, maxdepth)
        if is_one and paths == [self._strip_protocol(path)]:
            return self.cat_file(path, **options)
        found = outcomes_of(functools.partial(self.cat_file, **options), paths, on_error)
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
        check_unused(options)
        starts, ends = (
            list(each) if isinstance(each, Iterable) else [each] * len(paths)
            for each in (starts, ends)
        )
        if not isinstance(paths, list) or not len(paths) == len(starts) == len(ends):
            raise InvalidArgumentError("paths must be a list, with a start and an end for each")
        slices: dict[Any, list[Slice]] = {}
        for path, start, end in zip(paths, starts, ends, strict=True):
            slices.setdefault(path, []).append((start, end))
        found = outcomes_of(lambda path: iter(self._read(path, slices[path])), slices, on_error)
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
        check_unused(options)
        if outfile is not None or fsspec.utils.isfilelike(lpath):
            with self.open(rpath) as file:
                callback.set_size(file.size)
                shutil.copyfileobj(file, lpath if outfile is None else outfile, COPY_SIZE)
                callback.relative_update(file.size)
            return
        path = local_names(lpath, _NOT_A_URL)
        context = requests_of(self.fetcher).context_for(self._url(rpath))
        if callback is not DEFAULT_CALLBACK:
            callback.set_size(self.size(rpath))
            context.on_progress = callback.relative_update
        try:
            download.save(context, path)
        except NotFoundError:
            self._refuse_a_folder(rpath, "get")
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
        check_unused(options)
        destination = local_names(lpath, _NOT_A_URL)
        plan = self._plan("get", self._names(rpath), destination, recursive, maxdepth)
        plan.refuse_specials()

        def get_one(source: str, to: str) -> None:
            if (source, to) not in plan.unchanged:
                self.get_file(as_argument(source), to, **options)

        transfer_all(get_one, plan.rounds, callback)
        for _, folder in plan.folders:
            os.makedirs(folder, exist_ok=True)

    def _refuse_a_folder(self, path: Any, call: str) -> None:
        with suppress(AccessDeniedError):
            if self.isdir(path):
                raise only_a_folder(self._names(path), call) from None

    def _files_to_read(self, paths: Any, recursive: bool, maxdepth: int | None) -> list[str]:
        """A missing file stays among them, so that its error comes in its place."""
        found, names = set[str](), self._names(paths)
        trees = self._select_all(names, recursive, maxdepth)
        for path, name, tree in zip(paths, names, trees, strict=True):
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

    def _read(self, path: Any, slices: list[Slice]) -> list[bytes]:
        url = self._url(path)
        try:
            if slices == [(None, None)]:
                return [self.fetcher.get(url)]
            if not self._cache_blocks:
                return self.fetcher.get_ranges(url, slices)
            with reader_of(self.fetcher, url, True) as file:
                pieces = []
                for start, end in slices:
                    span = range(file.version.size)[start:end]
                    file.seek(span.start)
                    pieces.append(file.read(len(span)))
                return pieces
        except NotFoundError as error:
            raise_if_interrupt(error)
            # zarr takes a FileNotFoundError for a chunk of zeros.
            if error.code == NO_SUCH_BUCKET or (is_s3(url) and not error.code):
                other = TransferError(str(error))
                vars(other).update(vars(error))
                raise other from None
            raise
