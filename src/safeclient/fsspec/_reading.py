"""fsspec's calls that read whole files and ranges."""

import functools
import os
import shutil
from collections.abc import Iterable
from typing import Any

import fsspec.utils
from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._backends.s3.url import is_s3
from safeclient._backends.stores import is_web
from safeclient._errors import (
    InvalidArgumentError,
    NotFoundError,
    TransferError,
    raise_if_interrupt,
)
from safeclient._fetcher.base import reader_of, requests_of
from safeclient._request.status import NO_SUCH_BUCKET
from safeclient._transfer import download
from safeclient._transfer.ranges import Slice
from safeclient.fsspec._bulk import COPY_SIZE, as_text, outcomes_of, transfer_all
from safeclient.fsspec._listing import Listing
from safeclient.fsspec._options import check_reading
from safeclient.fsspec._plan import Plan


class Reading(Listing):
    _cache_blocks: bool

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
        check_reading(options)
        if outfile or fsspec.utils.isfilelike(lpath):
            with self.open(rpath) as file:
                return shutil.copyfileobj(file, outfile or lpath, COPY_SIZE)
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
        plan, (rpath, lpath) = Plan(self), map(as_text, (rpath, lpath))
        if not plan.add_web(rpath, lpath, os.path.isdir):
            plan.get(rpath, lpath, recursive, maxdepth=maxdepth)
        for source in (source for source, _ in plan.pairs if source in plan.known):
            if ".." in source.split("/"):
                raise InvalidArgumentError(f"{source!r} would be saved outside of its folder")

        def get_one(source: str, destination: str) -> None:
            if plan.is_known_folder(source):
                return os.makedirs(destination, exist_ok=True)
            self.get_file(source, destination, **options)

        transfer_all(get_one, plan.pairs, callback)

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

    def _expanded(self, path: Any, recursive: bool, maxdepth: int | None) -> tuple[Plan, list[str]]:
        names = self._strip_protocol(path if isinstance(path, list | tuple) else [path])
        plan, web = Plan(self), [name for name in names if is_web(name)]
        others = [name for name in names if not is_web(name)]
        return plan, web + (plan.expand_path(others, recursive, maxdepth) if others else [])
