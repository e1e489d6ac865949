"""streaming's dataset, with its sample order and with downloads that end."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

import safeclient
from safeclient._errors import InvalidArgumentError
from safeclient._fork import current_process
from safeclient._sizes import parse_size
from safeclient.streaming import _stock
from safeclient.streaming._download import Downloader, Hook
from safeclient.streaming._shard_prefetch import ShardPrefetcher
from safeclient.streaming._shards import ShardFacts, Shards
from safeclient.streaming._stream import Stream

_PER_STREAM = ("split", "download_retry", "download_timeout", "validate_hash", "keep_zip")


class Prefetcher(Protocol):
    def advance(self, position: int) -> None: ...

    def close(self) -> None: ...


class StreamingDataset(_stock.DatasetBase):
    """A `streaming.StreamingDataset` with the same arguments, samples and order.

    `index.json` and every shard come through `fetcher`, an `S3Fetcher`, or `download_file`, any
    function of `(remote, local, timeout)`; the default is `safeclient.download_file`. An epoch is
    complete or it raises, and `cache_limit` includes downloads in flight. The dataset may be forked
    and pickled at any time.
    """

    def __init__(
        self,
        *,
        streams: Sequence[Any] | None = None,
        remote: str | os.PathLike[str] | None = None,
        local: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        fetcher: "safeclient.S3Fetcher | None" = None,
        download_file: Hook | None = None,
        stream_name: str = "safeclient",
        stream_config: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        downloader = Downloader.chosen(fetcher, download_file)
        if bool(streams) == bool(remote or local):
            raise InvalidArgumentError(
                "You must provide either `streams` or `remote`/`local`, but not both."
            )
        limit = None if cache_limit is None else parse_size(cache_limit, "cache_limit")
        self._chooses_lookahead = arguments.get("predownload") is None
        if not streams:
            settings = {name: arguments[name] for name in _PER_STREAM if name in arguments}
            settings = _stock.defaults_of(_stock.StockDataset, _PER_STREAM) | settings
            settings |= {"remote": remote, "local": local}
            streams = [_stream_class(stream_name)(**((stream_config or {}) | settings))]
        for stream in streams:
            Stream._adopt(stream, downloader)
        super().__init__(streams=streams, cache_limit=limit, **arguments)
        self._shard_facts = ShardFacts(self)
        self._shard_cache().trim()

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Return a sample, waiting for its shard if need be. No eviction can make it fail."""
        shard_id, index = self.spanner[sample_id]
        try:
            sample = self.shards[shard_id][index]
        except FileNotFoundError:
            pass  # handled below, to keep it out of the traceback of a failed download
        else:
            self._mark_shard_read(shard_id)
            return sample
        reader = functools.partial(self.shards[shard_id].__getitem__, index)
        return self._shard_cache().read(shard_id, reader)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.batch_size, int):
            # streaming checks this in one worker only, so other ranks would not learn the cause.
            raise InvalidArgumentError(
                "Please pass `batch_size` to StreamingDataset, the same as to the DataLoader."
            )
        sample_ids = self._begin_epoch()
        prefetchers, process = self._make_prefetchers(sample_ids), current_process()
        try:
            for position, sample_id in enumerate(sample_ids):
                for prefetcher in prefetchers:
                    prefetcher.advance(position)
                yield self[sample_id]
        finally:
            if process is current_process():  # a forked child may collect its parent's epoch
                for prefetcher in prefetchers:
                    prefetcher.close()

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """Download a shard. Unless `blocking`, skip it if another has begun or there is no room."""
        if blocking:
            self._shard_cache().prepare(shard_id)
        else:
            self._shard_cache().prefetch(shard_id, lambda download: download())

    def evict_shard(self, shard_id: int) -> None:
        """Evict a shard, unless it is being downloaded or is the only copy."""
        self._shard_cache().evict(shard_id)

    def evict_coldest_shard(self) -> None:
        """Evict the shard that was read longest ago."""
        self._shard_cache().evict(None)

    def _shard_cache(self) -> Shards:
        return Shards(self, self._shard_facts)

    def _make_prefetchers(self, sample_ids: npt.NDArray[np.int64]) -> list[Prefetcher]:
        shards = ShardPrefetcher(
            self._shard_cache(),
            sample_ids,
            self.sample_offset_per_shard,
            max(self.predownload, 1),
            self._chooses_lookahead,
        )
        return [shards]


def _stream_class(name: str) -> Any:
    if name in ("safeclient", "stream"):
        return Stream
    if found := _stock.registered_stream(name):
        return found
    raise InvalidArgumentError(f"stream_name is {name!r}, but no such stream is registered")
