"""A dataset whose samples point to files outside its shards."""

import contextlib
import functools
import itertools
import os
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal

import safeclient
from safeclient import _bad_samples as bad_samples
from safeclient._cache.cache import open_keeping_limit
from safeclient._callers import is_indexed_directly
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError, NotFoundError
from safeclient._job.signed_urls import let_reach_workers
from safeclient._migrations import file_dataset_state
from safeclient._splits import checked_splits, others_in_split
from safeclient._util.arguments import check_flag, check_optional
from safeclient._util.sizes import format_size, parse_size
from safeclient._util.variables import DEFAULT_TIMEOUT, timeout_in_force
from safeclient.streaming._compat import upstream
from safeclient.streaming._dataset import StreamingDataset
from safeclient.streaming._download import Downloader, Hook, shown
from safeclient.streaming._files.prefetch import FilePrefetcher
from safeclient.streaming._files.reader import SampleFiles

# The WebVid classes default to another order than StreamingDataset does.
_ORDER = upstream.defaults_of(
    upstream.WEBVID_CLASSES[0], ("partition_algo", "shuffle_algo", "shuffle_block_size")
)
_SUBSTITUTES_FROM_SHARD = 8
_SMALLEST_FILE_CACHE = 64 * 1024
_LEAST_AHEAD = 128
_FILES_NAMED = 4
_READ_BY_INDEX = (
    "not replaced: a wrapper read it by index, so any substitute might be from another split. Add "
    "dataset.replace_within(range(dataset.size)), or if the dataset is split, "
    "dataset.replace_within(train_indices, validation_indices)"
)

_policies: ProcessLocal[MutableMapping[object, bad_samples.Policy]] = ProcessLocal(
    weakref.WeakKeyDictionary
)


class _Epoch(threading.local):
    dataset: object = None  # the one whose own iterator is reading a sample


_epoch = _Epoch()


class StreamingFileDataset(StreamingDataset):
    """Replaces `StreamingOutsideGIWebVid`: each sample gets the content of the files it names.

    Files come from `extra_remote`, ahead of time and concurrently, into a cache in `extra_local`
    of at most `extra_cache_limit`. A `cache_limit` given alone bounds shards and files together.
    With neither, `extra_local` keeps the limit that it has, if any.

    `file_columns` maps each column of paths to the column for its content. `transform` turns the
    filled sample into the item. With `as_paths` it gets local paths in place of bytes, valid until
    it returns. With `on_missing="replace"`, a sample that lacks a file is replaced by another.
    `on_error="replace"` does so too where `transform` fails, up to `max_error_rate` of the samples.
    With `full_urls`, the columns may hold URLs of any store, and `extra_remote` may be left out.
    """

    __module__ = "safeclient.streaming"
    _splits: Sequence[Any] = ()  # until `replace_within`
    _saved_files: dict[str, Any]

    @upstream.showing_arguments_of(StreamingDataset, **_ORDER)
    def __init__(
        self,
        *,
        extra_remote: str | os.PathLike[str] | None = None,
        extra_local: str | os.PathLike[str] | None = None,
        extra_cache_limit: int | str | None = None,
        file_columns: Mapping[str, str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        as_paths: bool = False,
        on_missing: Literal["raise", "replace"] = "raise",
        on_error: Literal["raise", "replace"] = "raise",
        max_error_rate: float = bad_samples.MAX_ERROR_RATE,
        full_urls: bool = False,
        fetcher: "safeclient.S3Fetcher | None" = None,
        download_file: Hook | None = None,
        **arguments: Any,
    ) -> None:
        columns = {"content_path": "content"} if file_columns is None else file_columns
        if not (isinstance(columns, Mapping) and columns):
            raise InvalidArgumentError(
                f"file_columns must map path columns to content columns, not be {columns!r}"
            )
        check_optional("extra_remote", extra_remote, str | os.PathLike, "a URL or a path")
        check_optional("extra_local", extra_local, str | os.PathLike, "a path")
        check_optional("transform", transform, Callable, "a function")
        as_paths = check_flag("as_paths", as_paths)
        full_urls = check_flag("full_urls", full_urls)
        if full_urls and not extra_local:
            raise InvalidArgumentError("full_urls needs extra_local, the folder for their cache")
        if not full_urls and bool(extra_remote) != bool(extra_local):
            raise InvalidArgumentError("Give extra_remote and extra_local together")
        if as_paths and transform is None:
            raise InvalidArgumentError("as_paths needs a transform: paths are valid only inside it")
        replaces_missing = bad_samples.replaces(on_missing, "on_missing")
        rate = bad_samples.check_rate(max_error_rate)
        self._max_error_rate = rate if bad_samples.replaces(on_error) else None
        if extra_cache_limit is not None:
            extra_cache_limit = parse_size(extra_cache_limit, "extra_cache_limit")

        arguments = _ORDER | {"download_timeout": timeout_in_force(DEFAULT_TIMEOUT)} | arguments
        super().__init__(fetcher=fetcher, download_file=download_file, **arguments)
        settings = upstream.defaults_of(upstream.StockDataset, ["download_retry"]) | arguments
        self.download_timeout = settings["download_timeout"]
        self.extra_remote, self.extra_local = extra_remote, extra_local
        let_reach_workers(extra_remote)
        self._finish_sample = transform
        self._gives_paths, self._replaces_missing = as_paths, replaces_missing
        self._sample_files = None
        if extra_local:
            if extra_cache_limit is None:
                extra_cache_limit = self._take_room_for_files()
            self._sample_files = SampleFiles(
                os.fspath(extra_remote or ""),
                dict(columns),
                open_keeping_limit(extra_local, self._revalidate_after)
                if extra_cache_limit is None
                else safeclient.Cache(
                    extra_local, extra_cache_limit, revalidate_after=self._revalidate_after
                ),
                Downloader.chosen(fetcher, download_file),
                settings["download_retry"],
                self.download_timeout,
                full_urls,
            )

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        if isinstance(state, dict) and self._sample_files:
            state.pop("_sample_files", None)
            state["_saved_files"] = self._sample_files.__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(file_dataset_state(state))

    @functools.cached_property
    def _sample_files(self) -> SampleFiles | None:
        """After loading. It is made at its first use, as the coordinator is."""
        files = object.__new__(SampleFiles)
        files.__setstate__(self._saved_files)
        return files

    @property
    def cache(self) -> "safeclient.Cache":
        """The cache of the per-sample files, which all the node's ranks and workers share."""
        if self._sample_files is None:
            raise AttributeError("A dataset without extra_remote has no cache of files")
        return self._sample_files.cache

    @property
    def replaced_samples(self) -> int:
        """How many reads on this node have been given another sample."""
        return self._coordinator.barrier.replaced_samples

    def replace_within(self, *splits: Iterable[int]) -> None:
        """Replace a bad sample within its split, where a wrapper or a sampler reads by index.

        Give the indices of each split, or `range(dataset.size)` if there is only one.
        """
        self._splits = checked_splits(splits, self.size)

    def _read_in_epoch(self, sample_id: int) -> Any:
        outer = _epoch.dataset
        try:
            _epoch.dataset = self
            return self[sample_id]
        finally:
            _epoch.dataset = outer

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Return a sample with the content of its files, through `transform` if there is one."""
        try:
            return self._attempt(sample_id)
        except Exception as error:
            if not bad_samples.is_replaceable(error):
                raise
            failure = error
        # Outside the handler, so that a candidate's error does not get this one as its cause.
        try:
            candidates, advice = self._candidates(int(sample_id)), bad_samples.NO_SUBSTITUTE
            if candidates is None:
                advice = _READ_BY_INDEX
            elif isinstance(failure, NotFoundError):
                advice += ": check extra_remote"
            count = self._coordinator.barrier.count_replaced_sample
            return self._policy().substitute(
                self._attempt, sample_id, failure, candidates or (), advice, count
            )
        finally:
            del failure  # this frame is in its traceback

    def _attempt(self, sample_id: int) -> Any:
        sample = super().get_item(sample_id)  # a shard's failure is never a bad sample
        if self._max_error_rate is None and not self._replaces_missing:
            return self._finished(sample, sample_id)
        return self._policy().attempt(self._finished, sample, sample_id)

    def _finished(self, sample: dict[str, Any], sample_id: int) -> Any:
        files = self._sample_files
        if not files:
            return self._transformed(sample, sample_id, [])
        with contextlib.ExitStack() as pins:
            try:
                urls = files.urls_of(sample)
                files.fill(sample, pins if self._gives_paths else None, self._shard_table)
            except NotFoundError as error:
                if self._replaces_missing:
                    bad_samples.excuse(error)
                raise
            return self._transformed(sample, sample_id, urls)

    def _transformed(self, sample: dict[str, Any], sample_id: int, urls: list[str]) -> Any:
        try:
            return sample if self._finish_sample is None else self._finish_sample(sample)
        except Exception as error:
            files = "".join(f", {shown(url)}" for url in urls[:_FILES_NAMED])
            bad_samples.name_object(error, f"sample {sample_id}{files}")
            raise

    def _policy(self) -> bad_samples.Policy:
        policies = _policies.get()
        if self._coordinator not in policies:
            policies[self._coordinator] = bad_samples.Policy(self._max_error_rate, self.size)
        return policies[self._coordinator]

    def _candidates(self, sample_id: int) -> Iterator[int] | None:
        """None if a sampler or a wrapper may have split the samples, in a way that is not known."""
        if _epoch.dataset is self or (not self._splits and is_indexed_directly(self)):
            return self._others_in_stream(sample_id)
        return others_in_split(self._splits, sample_id)

    def _others_in_stream(self, sample_id: int) -> Iterator[int]:
        """They depend on nothing but the sample. Its own shard comes first, being at hand."""
        chance = random.Random(sample_id)
        shard = self.spanner[sample_id][0]
        stream = self.stream_per_shard[shard]
        near = self.sample_offset_per_shard[shard], self.samples_per_shard[shard]
        far = self.sample_offset_per_stream[stream], self.samples_per_stream[stream]
        for attempt in itertools.count():
            first, count = near if attempt < _SUBSTITUTES_FROM_SHARD else far
            yield int(first) + int(chance.random() * count)

    def _take_room_for_files(self) -> int | None:
        """Split `cache_limit`: shards get a quarter, or four shards, but no more than they fill."""
        if not self.cache_limit:
            return None
        total = self.cache_limit
        sizes, indexes = self._shard_table.peak_bytes, self._shard_table.index_bytes
        wanted = max(total // 4, indexes + 4 * int(sizes.max()))
        for_shards = min(wanted, indexes + int(sizes.sum()))
        if total - for_shards < _SMALLEST_FILE_CACHE:
            raise InvalidArgumentError(
                f"cache_limit ({format_size(total)}) leaves no room for files once shards have "
                f"their {format_size(for_shards)}. Raise it, or give extra_cache_limit as well."
            )
        self.cache_limit = for_shards
        self._shard_cache().trim()
        return total - for_shards

    def _file_prefetcher(self, sample_ids: upstream.Ids) -> FilePrefetcher | None:
        if not self._sample_files:
            return None
        ahead = max(self.predownload, _LEAST_AHEAD if self._chooses_lookahead else 0)
        readers = self._count_readers_on_node()
        return FilePrefetcher(self._sample_files, self, sample_ids, ahead, readers)
