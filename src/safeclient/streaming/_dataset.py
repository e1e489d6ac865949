"""streaming's dataset, with its sample order and with downloads that end."""

import functools
import os
import time
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

import safeclient
from safeclient._errors import InvalidArgumentError
from safeclient._os.fork import current_process
from safeclient._util.sizes import parse_size
from safeclient._util.text import without_secrets
from safeclient.streaming._compat import upstream
from safeclient.streaming._download import Downloader, Hook
from safeclient.streaming._node import shared_state
from safeclient.streaming._node.folders import Use, announce
from safeclient.streaming._shards.cache import Shards, is_as_checked
from safeclient.streaming._shards.prefetch import ShardPrefetcher
from safeclient.streaming._shards.table import ShardFacts, SharedColumn
from safeclient.streaming._split_dataset import EPOCH_TIMEOUT, SplitDataset
from safeclient.streaming._stream import Stream

_PER_STREAM = ("split", "download_retry", "download_timeout", "validate_hash", "keep_zip")


class Prefetcher(Protocol):
    def advance(self, position: int) -> None: ...

    def close(self) -> None: ...


class StreamingDataset(SplitDataset):
    """A `streaming.StreamingDataset` with the same arguments, samples and order.

    `index.json` and every shard come through `fetcher`, an `S3Fetcher`, or `download_file`, any
    function of `(remote, local, timeout)`; the default is `safeclient.download_file`. An epoch is
    complete or it raises, and `cache_limit` includes downloads in flight. The dataset may be forked
    and pickled at any time.

    It is split over the ranks of any launcher, also where it is built before they exist.
    `split_across_ranks=False` gives every rank the whole, and `True` splits it even where the ranks
    differ in `remote`, `local` or seed. `epoch_timeout` is how many seconds a rank waits for the
    node's others to start an epoch.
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
        split_across_ranks: bool | None = None,
        epoch_timeout: float = EPOCH_TIMEOUT,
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
            settings = upstream.defaults_of(upstream.StockDataset, _PER_STREAM) | settings
            settings |= {"remote": remote, "local": local}
            streams = [_stream_class(stream_name)(**((stream_config or {}) | settings))]
        for stream in streams:
            Stream._adopt(stream, downloader)
        super().__init__(
            split_across_ranks, epoch_timeout, streams=streams, cache_limit=limit, **arguments
        )
        remotes = {
            os.path.abspath(stream._local_path()): stream.remote
            and without_secrets(stream._remote_path(""))
            for stream in self.streams
        }
        announce(Use(remotes, limit), self)
        shared_state.sweep()
        self._shard_facts = ShardFacts(self)
        self._share_shard_table()
        self._shard_cache().trim(recount=not self._layout_in_force().local_rank)

    def _share_shard_table(self) -> None:
        self._use_shard_table(*(SharedColumn(self._shard_facts, n) for n in ("states", "times")))

    def _migrate(self) -> None:
        super()._migrate()
        for name in ("expected_until", "unfinished", "downloads"):
            delattr(self._shard_facts, name)
        self._shard_facts.set_folders(self.streams)
        self._share_shard_table()

    @property
    def cache_usage(self) -> int:
        """The bytes of the indexes and of the shards on disk."""
        return 0 if upstream.is_building_ours() else int(self._shard_facts.state["usage"][0])

    @cache_usage.setter
    def cache_usage(self, usage: int) -> None:
        if not upstream.is_building_ours():
            self._shard_facts.state["usage"][0] = usage

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Return a sample, waiting for its shard if need be. No eviction can make it fail."""
        shard_id, index = self.spanner[sample_id]
        if at_hand := self._read_if_at_hand(shard_id, index):
            self._shard_facts.state["times"][shard_id] = time.time_ns()
            return at_hand[0]
        reader = functools.partial(self.shards[shard_id].__getitem__, index)
        return self._shard_cache().read(shard_id, reader)

    def _read_if_at_hand(self, shard_id: int, index: int) -> list[Any]:
        """The sample, or nothing if it takes a download or a check, or cannot be decoded."""
        if not self._shard_facts.state["checked_bytes"][shard_id]:
            return []
        try:
            sample = self.shards[shard_id][index]
        except Exception:
            return []
        return [sample] if is_as_checked(self, self._shard_facts, shard_id) else []

    def _iterate(self, sample_ids: npt.NDArray[np.int64]) -> Generator[Any, None, None]:
        shards = ShardPrefetcher(
            self._shard_cache(),
            sample_ids,
            self.sample_offset_per_shard,
            max(self.predownload, 1),
            self._chooses_lookahead,
        )
        prefetchers: list[Prefetcher] = [shards, *self._more_prefetchers(sample_ids)]
        process = current_process()
        try:
            for position, sample_id in enumerate(sample_ids):
                for prefetcher in prefetchers:
                    prefetcher.advance(position)
                yield self[sample_id]
            shards.finish()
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

    def _more_prefetchers(self, sample_ids: npt.NDArray[np.int64]) -> list[Prefetcher]:
        return []


def _stream_class(name: str) -> Any:
    if name in ("safeclient", "stream"):
        return Stream
    if found := upstream.registered_stream(name):
        return found
    raise InvalidArgumentError(f"stream_name is {name!r}, but no such stream is registered")
