"""A dataset whose samples point to files outside its shards."""

import contextlib
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import safeclient
from safeclient._cache.cache import open_keeping_limit
from safeclient._errors import InvalidArgumentError, NotFoundError, raise_if_interrupt
from safeclient._util.arguments import check_flag, check_optional
from safeclient._util.sizes import format_size, parse_size
from safeclient.streaming._compat import upstream
from safeclient.streaming._dataset import StreamingDataset
from safeclient.streaming._download import Downloader, Hook
from safeclient.streaming._files.prefetch import FilePrefetcher
from safeclient.streaming._files.reader import SampleFiles

_log = logging.getLogger("safeclient.streaming")

# The WebVid classes default to another order than StreamingDataset does.
_ORDER = ("partition_algo", "shuffle_algo", "shuffle_block_size")
_SUBSTITUTES_FROM_SHARD, _SUBSTITUTES = 8, 64
_SMALLEST_FILE_CACHE = 64 * 1024
_LEAST_AHEAD = 128


class StreamingFileDataset(StreamingDataset):
    """Replaces `StreamingOutsideGIWebVid`: each sample gets the content of the files it names.

    Files come from `extra_remote`, ahead of time and concurrently, into a cache in `extra_local`
    of at most `extra_cache_limit`. A `cache_limit` given alone bounds shards and files together.
    With neither, `extra_local` keeps the limit that it has, if any.

    `file_columns` maps each column of paths to the column for its content. `transform` turns the
    filled sample into the item. With `as_paths` it gets local paths in place of bytes, valid until
    it returns. With `on_missing="replace"`, a sample that lacks a file gives way to another.
    """

    __module__ = "safeclient.streaming"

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
        if bool(extra_remote) != bool(extra_local):
            raise InvalidArgumentError("Give extra_remote and extra_local together")
        if as_paths and transform is None:
            raise InvalidArgumentError("as_paths needs a transform: paths are valid only inside it")
        if on_missing not in ("raise", "replace"):
            raise InvalidArgumentError(f"on_missing is 'raise' or 'replace', not {on_missing!r}")
        if extra_cache_limit is not None:
            extra_cache_limit = parse_size(extra_cache_limit, "extra_cache_limit")

        arguments = upstream.defaults_of(upstream.WEBVID_CLASSES[0], _ORDER) | arguments
        super().__init__(fetcher=fetcher, download_file=download_file, **arguments)
        settings = upstream.defaults_of(
            upstream.StockDataset, ["download_retry", "download_timeout"]
        )
        settings |= arguments
        self.download_timeout = settings["download_timeout"]
        self.extra_remote, self.extra_local = extra_remote, extra_local
        self._finish_sample = transform
        self._gives_paths, self._replaces_missing = as_paths, on_missing == "replace"
        self._sample_files = None
        if extra_remote and extra_local:
            if extra_cache_limit is None:
                extra_cache_limit = self._take_room_for_files()
            self._sample_files = SampleFiles(
                os.fspath(extra_remote),
                dict(columns),
                open_keeping_limit(extra_local)
                if extra_cache_limit is None
                else safeclient.Cache(extra_local, extra_cache_limit),
                Downloader.chosen(fetcher, download_file),
                settings["download_retry"],
                self.download_timeout,
            )

    @property
    def cache(self) -> "safeclient.Cache":
        """The cache of the per-sample files, which all the node's ranks and workers share."""
        if self._sample_files is None:
            raise AttributeError("A dataset without extra_remote has no cache of files")
        return self._sample_files.cache

    @property
    def replaced_samples(self) -> int:
        """How many reads on this node have been given another sample, for lack of a file."""
        return self._coordinator.barrier.replaced_samples

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Return a sample with the content of its files, through `transform` if there is one."""
        first_error = None
        for candidate in self._sample_and_substitutes(sample_id):
            sample = super().get_item(candidate)
            with contextlib.ExitStack() as pins:
                try:
                    if files := self._sample_files:
                        files.fill(sample, pins if self._gives_paths else None, self._shard_table)
                except NotFoundError as error:
                    raise_if_interrupt(error)
                    if not self._replaces_missing:
                        raise
                    first_error = first_error or str(error)
                    continue
                if first_error:
                    self._count_replacement(first_error)
                return sample if self._finish_sample is None else self._finish_sample(sample)
        raise NotFoundError(
            f"{first_error}. {_SUBSTITUTES} substitutes lack files too: check extra_remote."
        )

    def _sample_and_substitutes(self, sample_id: int) -> Iterator[int]:
        """Depends on nothing but the sample. Its own shard comes first, being at hand."""
        yield sample_id
        chance = random.Random(int(sample_id))
        shard = self.spanner[sample_id][0]
        stream = self.stream_per_shard[shard]
        near = self.sample_offset_per_shard[shard], self.samples_per_shard[shard]
        far = self.sample_offset_per_stream[stream], self.samples_per_stream[stream]
        for attempt in range(_SUBSTITUTES):
            first, count = near if attempt < _SUBSTITUTES_FROM_SHARD else far
            yield int(first) + int(chance.random() * count)

    def _count_replacement(self, reason: str) -> None:
        count = self._coordinator.barrier.count_replaced_sample()
        if count.bit_count() == 1:
            _log.warning("Replaced a sample that lacks a file (%d so far): %s", count, reason)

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
