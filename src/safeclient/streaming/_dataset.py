"""streaming's dataset, with its sample order and with downloads that end."""

import contextlib
import functools
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import safeclient
from safeclient import _migrations
from safeclient._concurrency.fork import current_process
from safeclient._errors import InvalidArgumentError, ObjectChangedError, releasing_frames
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._job.signed_urls import check_is_whole
from safeclient._look_ahead.window import NoRoom
from safeclient._patches.torch import dataset_of_running_loader
from safeclient._util.arguments import (
    ONCE,
    RevalidateAfter,
    check_flag,
    check_optional,
    check_revalidate_after,
    check_seconds,
)
from safeclient._util.sizes import parse_size
from safeclient._util.text import without_secrets
from safeclient._util.variables import DEFAULT_TIMEOUT, timeout_in_force
from safeclient.streaming._compat import accelerate, dataloader, upstream
from safeclient.streaming._compat.dataloader import IteratorId
from safeclient.streaming._compat.upstream import Ids, Layout
from safeclient.streaming._download import Downloader, Hook
from safeclient.streaming._files.prefetch import FilePrefetcher
from safeclient.streaming._fingerprint import fingerprint_of
from safeclient.streaming._node import folders, sample_order
from safeclient.streaming._node.coordinator import Coordinator, Order, Reading, is_position
from safeclient.streaming._node.epoch_barrier import EpochStart
from safeclient.streaming._node.ranks import ALONE, Ranks, by_variables, job_name
from safeclient.streaming._shards.cache import ShardCache
from safeclient.streaming._shards.local import may_change, snapshot_of, source_of
from safeclient.streaming._shards.prefetch import ShardPrefetcher
from safeclient.streaming._shards.table import ShardTable
from safeclient.streaming._stream import (
    Stream,
    adopt_stream,
    downloader_of_dataset,
    source_of_files,
)
from safeclient.streaming._versions.check import compare_versions
from safeclient.streaming._versions.webvid import refresh_file

_log = logging.getLogger("safeclient.streaming")
_NO_STATE = (
    "StatefulDataLoader will resume %s in the order of its first epoch, and so lose samples. Give "
    "it a state_dict() and a load_state_dict(state) that call the streaming dataset's."
)
# A rank may be busy with a checkpoint; torch.distributed allows it half an hour by default.
_EPOCH_TIMEOUT = 2 * 3600.0
# As in streaming, the node's first rank decides these for the others.
_ORDER = (
    "batch_size",
    "batching_method",
    "num_canonical_nodes",
    "partition_algo",
    "shuffle",
    "shuffle_algo",
    "shuffle_block_size",
    "shuffle_seed",
)
_SIZES = "samples_per_stream"  # in a state. streaming ignores it, and its own states lack it.
_PER_STREAM = ("split", "download_retry", "download_timeout", "validate_hash", "keep_zip")


class StreamingDataset(upstream.DatasetBase):
    """A `streaming.StreamingDataset` with the same arguments, samples and order.

    `index.json` and every shard come through `fetcher`, an `S3Fetcher`, or `download_file`, any
    function of `(remote, local, timeout)`; the default is `safeclient.download_file`. An epoch is
    complete or it raises, and `cache_limit` includes downloads in flight. The dataset may be forked
    and pickled at any time.

    It is split over the ranks of any launcher, also where it is built before they exist.
    `split_across_ranks=False` gives every rank the whole, and `True` splits it even where the ranks
    differ in `remote`, `local` or seed. `epoch_timeout` is how many seconds a rank waits for the
    node's others to start an epoch.

    It reads the data as the remote had it when the dataset was made, and raises
    `ObjectChangedError` rather than mix two versions. With `revalidate_after=None`, what `local`
    holds is used without a request. With seconds, an earlier check that is younger is trusted.
    """

    __module__ = "safeclient.streaming"

    _made_by_loader = False  # whether a wrapper built or loaded it while a DataLoader read that
    _gave_share = False  # whether `len()` has returned one of several shares
    _skipped = 0, 0  # the number and size of the batches that a new iterator seeks past
    _revalidate_after: RevalidateAfter = ONCE
    # After loading: our arguments and the position, and the objects that reach only our own job.
    _saved: dict[str, Any]
    _live: JobOnly[dict[str, Any]] | dict[str, Any]
    # When it was made, or first used after it was loaded from a stored pickle. Until then, None.
    _began: JobOnly[float | None] | None = None

    @upstream.showing_arguments_of(upstream.StockDataset)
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
        epoch_timeout: float = _EPOCH_TIMEOUT,
        revalidate_after: RevalidateAfter = ONCE,
        stream_name: str = "safeclient",
        stream_config: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        downloader = Downloader.chosen(fetcher, download_file)
        split = split_across_ranks
        split = None if split is None else check_flag("split_across_ranks", split)
        epoch_timeout = check_seconds("epoch_timeout", epoch_timeout)
        self._revalidate_after = check_revalidate_after(revalidate_after)
        check_optional("streams", streams, Iterable, "a list of Stream objects")
        check_optional("stream_config", stream_config, Mapping, "a dict")
        if bool(streams) == bool(remote or local):
            raise InvalidArgumentError(
                "You must provide either `streams` or `remote`/`local`, but not both."
            )
        limit = None if cache_limit is None else parse_size(cache_limit, "cache_limit")
        self._chooses_lookahead = arguments.get("predownload") is None
        arguments.setdefault("download_timeout", timeout_in_force(DEFAULT_TIMEOUT))
        if not streams:
            settings = {name: arguments[name] for name in _PER_STREAM if name in arguments}
            settings = upstream.defaults_of(upstream.StockDataset, _PER_STREAM) | settings
            settings |= {"remote": remote, "local": local}
            streams = [_stream_class(stream_name)(**((stream_config or {}) | settings))]
        for stream in streams:
            adopt_stream(stream, downloader, self._revalidate_after, split)
        if split is not False:
            by_variables()  # streaming's own errors for these name no cause
        remotes = _remote_by_folder(streams, arguments.get("split"))
        registration = folders.Registration(remotes, limit, job_name())
        folders.refuse_clash(registration)  # before the index in another's folder is replaced
        self._began = JobOnly(time.time(), None)
        super().__init__(streams=streams, cache_limit=limit, **arguments)
        self._join_job(split, epoch_timeout)
        folders.register(registration, self)
        self._shard_table = ShardTable(self)
        self._shard_cache().trim(recount=not self._layout_in_force().local_rank)

    def _join_job(self, split: bool | None, timeout: float) -> None:
        is_alone = self._layout_in_force().size == 1  # by the variables that streaming reads
        ranks = Ranks(fingerprint_of(self, is_alone, may_read=split is not False), split)
        if split is not False:
            ranks.declare()
        self._coordinator = Coordinator(ranks, timeout, ranks.declared or ALONE)
        self._coordinator.barrier.state.keep()  # now, so that forked children share it
        if ranks.declared:
            self._follow(ranks.declared)
        dataloader.follow_loaders()
        self._made_by_loader = dataset_of_running_loader() is not None

    def __getstate__(self) -> Any:
        """A stored pickle gets `_saved` in place of our objects, which are made anew from it."""
        state = getattr(super(), "__getstate__", vars(self).copy)()  # object has none before 3.11
        if not isinstance(state, dict):
            return state
        live: dict[str, Any] = {"table": self._shard_table} if self._began else {}
        if dataloader.is_pickled_for_a_child() or dataloader.iterator_of_this_worker():
            live["coordinator"] = self._coordinator
        state = state | {"_saved": self._coordinator.saved(), "_live": JobOnly(live, {})}
        state.pop("_coordinator", None)
        state.pop("_shard_table", None)
        return downloader_of_dataset(self.streams[0]).withholding_secret(state, "extra_remote")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Touches neither the disk nor the network, so that a checkpoint loads on any machine."""
        self.__dict__.update(_migrations.streaming_dataset_state(state, fingerprint_of))
        if "extra_remote" in state:
            self.extra_remote = unwrapped(state["extra_remote"])
        began = self._time_of_start()
        self._began = JobOnly(began, None) if began else None
        self._made_by_loader = dataset_of_running_loader() is not None
        self._coordinator = self._coordinator  # now, so that the loaders are followed

    # These two are made at their first use, since a subclass may have a `__setstate__` of its own.
    @functools.cached_property
    def _coordinator(self) -> Coordinator:
        dataloader.follow_loaders()
        return unwrapped(self._live).get("coordinator") or Coordinator.from_saved(self._saved)

    @functools.cached_property
    def _shard_table(self) -> ShardTable:
        return unwrapped(self._live).get("table") or self._check_after_loading()

    @property
    def next_epoch(self) -> int:
        """The epoch that the next iterator reads."""
        return self._coordinator.barrier.next_epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self._coordinator.barrier.set_next_epoch(epoch)

    @property
    def cache_usage(self) -> int:
        """The bytes of the indexes and of the shards on disk."""
        return int(self._shard_table.state["usage"][0])

    @cache_usage.setter
    def cache_usage(self, usage: int) -> None:
        self._shard_table.state["usage"][0] = usage

    def state_dict(
        self, num_samples: int | None = None, from_beginning: bool = False
    ) -> dict[str, Any]:
        """The state to resume from, as streaming's. With no arguments, this worker's position."""
        if num_samples is None:
            return self._coordinator.bookmark.save(
                self._coordinator.barrier, self._split_settings()
            )
        self._count_shares()
        state = dict(super().state_dict(num_samples, from_beginning))
        # Not in a fresh state, all of whose keys `dcp.load` would demand of an older checkpoint.
        if state["sample_in_epoch"]:
            state[_SIZES] = self.samples_per_stream.tolist()
        return state

    def load_state_dict(self, obj: dict[str, Any]) -> None:
        """Have the next iterator go on from this state."""
        if is_position(obj):
            coordinator = self._coordinator
            return coordinator.bookmark.load(obj, coordinator.barrier, self._split_settings())
        if not (isinstance(obj, dict) and {"epoch", "sample_in_epoch"} <= obj.keys()):
            raise InvalidArgumentError("This is not what a streaming dataset's state_dict returns")
        state, sizes = dict(obj), self.samples_per_stream.tolist()
        saved = list(state.pop(_SIZES, sizes))
        if state["sample_in_epoch"] and saved != sizes:
            raise InvalidArgumentError(
                f"This state is a position in data of {saved} samples, and now there are {sizes}, "
                "so the epoch would repeat some and miss others. To go on with the next epoch, "
                'first call state.update(epoch=state["epoch"] + 1, sample_in_epoch=0).'
            )
        self._coordinator.barrier.load_checkpoint(json.dumps(state, sort_keys=True).encode())

    def __len__(self) -> int:
        """The number of samples that this rank gets in an epoch."""
        if self._count_shares() > 1 and not upstream.is_building_ours():
            self._gave_share = self._coordinator.ranks.is_inferred
        return int(self.length)

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Return a sample, waiting for its shard if need be. No eviction can make it fail."""
        if self._gave_share:
            self._refuse_indices_from_a_share()
        shard_id, index = self.spanner[sample_id]
        reader = functools.partial(self.shards[shard_id].__getitem__, index)
        sample = self._shard_cache().read(shard_id, reader)
        if self._is_webvid:  # which reads the file next
            self._fetch_webvid_file(sample)
        return sample

    def _refuse_indices_from_a_share(self) -> None:
        outermost = dataset_of_running_loader()
        if outermost is not None and not dataloader.is_iterable_style(outermost):
            raise InvalidArgumentError(
                "A DataLoader reads this streaming dataset by index, but its len() was one rank's "
                "share, so indices made from it miss the rest. Pass split_across_ranks=False, and "
                "len() is the whole for a sampler to split. If the indices come from its `size`, "
                "pass split_across_ranks=True."
            )

    def _fetch_webvid_file(self, sample: Mapping[str, Any]) -> None:
        if not (self.extra_remote and self.extra_local):
            return
        name, began = sample["content_path"], self._time_of_start()
        places = os.fspath(self.extra_remote), os.fspath(self.extra_local)
        source = source_of_files(self.streams[0], *places, self.download_timeout)
        if began and self._revalidate_after is not None:
            refresh_file(source, name, began)
        if not os.path.exists(source.path(name)):
            source.request_file(name, name)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.batch_size, int):
            raise InvalidArgumentError(
                "Please pass `batch_size` to StreamingDataset, the same as to the DataLoader."
            )
        if not self._coordinator.is_announced:
            self._settle()
            self._check_unannounced_loader()
        with self._coordinator.epoch(self._detect_workers(), self._order()) as (start, reading):
            place = self._coordinator.bookmark.begin(start)
            turns, skipped = self._place_after_seeking()
            place.samples += skipped
            start = start._replace(offset=place.offset)
            sample_ids = self._sample_ids(start, turns)[place.samples :]
            if reading:
                reading.after(0)
            shards = ShardPrefetcher(self._shard_cache(), sample_ids, self._chooses_lookahead)
            files, process = self._file_prefetcher(sample_ids), current_process()
            try:
                for position, sample_id in enumerate(sample_ids):
                    shards.advance(position)
                    if files:
                        files.advance(position)
                    sample = self._read_in_epoch(sample_id)
                    if reading:
                        reading.after(position + 1)
                    place.samples += 1
                    yield sample
                place.finished = True
                # A shard can be read before its download has tidied up, and a worker exits next.
                shards.close(wait=True)
            finally:
                if process is current_process():  # a forked child may collect its parent's epoch
                    shards.close()
                    if files:
                        files.close()
            if reading:
                reading.finish()

    @releasing_frames
    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """Download a shard. Unless `blocking`, skip it if another has begun or there is no room."""
        cache = self._shard_cache()
        with contextlib.suppress(NoRoom):
            if blocking:
                cache.prepare(shard_id, lambda: None)
            elif claim := cache.claim_ahead(shard_id):
                cache.fill(claim, lambda: None)

    def evict_shard(self, shard_id: int) -> None:
        """Evict a shard, unless it is being downloaded or is the only copy."""
        self._shard_cache().evict(shard_id)

    def evict_coldest_shard(self) -> None:
        """Evict the shard that was read longest ago."""
        self._shard_cache().evict(None)

    def _read_in_epoch(self, sample_id: int) -> Any:
        return self[sample_id]

    def _shard_cache(self) -> ShardCache:
        if not self._began:
            self._check_after_loading()
        return ShardCache(self, self._shard_table)

    def _time_of_start(self) -> float | None:
        return self._began.value if isinstance(self._began, JobOnly) else self._began

    def _check_after_loading(self) -> ShardTable:
        """A dataset from a stored pickle reads the data as it is at its first use."""
        for remote in (*(each.remote for each in self.streams), vars(self).get("extra_remote")):
            check_is_whole(remote)
        began = time.time()
        for stream, shards in self._shards_by_stream():
            if may_change(stream):
                ours = upstream.layout_of_shards(shards)
                if upstream.layout_of_shards(self._read_index_again(stream)) != ours:
                    raise ObjectChangedError(
                        f"The data has changed: {source_of(stream).shown('index.json')} is not "
                        "the index that this dataset was pickled with. Build the dataset again."
                    )
        self._shard_table, self._began = ShardTable(self), JobOnly(began, None)
        self._shard_cache().trim(recount=True)
        return self._shard_table

    def _file_prefetcher(self, sample_ids: Ids) -> FilePrefetcher | None:
        return None

    def _can_seek(self) -> bool:
        return type(self).__iter__ is StreamingDataset.__iter__

    @contextlib.contextmanager
    def _seeking(self, batch_size: int, batches: int) -> Iterator[None]:
        """A loader that starts in this block begins after that many of its batches."""
        self._skipped = batches, batch_size
        try:
            yield
        finally:
            del self._skipped

    def _place_after_seeking(self) -> tuple[int, int]:
        """How many workers further on this one's share lies, and how much of it is skipped.

        A loader asks its workers in turn and begins with the first, which must therefore stand in
        for the worker whose turn it was.
        """
        batches, batch_size = self._skipped
        world = self._parallel_worker_world
        rounds = (batches + world.worker_of_rank) // world.workers_per_rank
        return batches % world.workers_per_rank, rounds * batch_size

    def _sample_ids(self, start: EpochStart, turns: int = 0) -> Ids:
        state, timeout = self._coordinator.barrier.state, self._coordinator.timeout

        def share_of(worker: int, *rest: Any) -> Ids:
            workers = self._parallel_worker_world.workers_per_rank
            worker += (worker + turns) % workers - worker % workers
            return sample_order.share_of(state, start, timeout, worker, *rest)

        own = {name: getattr(self, name) for name in start.order}
        self.__dict__.update(start.order)
        try:
            return self._own_sample_ids(start.epoch, start.offset, share_of)
        finally:
            self.__dict__.update(own)

    def _stored_checkpoint(self) -> bytes:
        return self._coordinator.barrier.checkpoint

    def _order(self) -> Order:
        settings = {name: getattr(self, name) for name in _ORDER}
        replicated = self._shares_in_force() < self._layout_in_force().size
        return Order(settings, int(self.length), replicated)

    def _split_settings(self) -> dict[str, Any]:
        settings = self._with_defaults([*_ORDER, "sampling_method", "sampling_granularity"])
        settings |= {"ranks": self._shares_in_force(), "num_workers": self._detect_workers()}
        settings["ranks_per_node"] = self._layout_in_force().per_node
        settings["samples_per_stream"] = [stream.choose for stream in self.streams]
        return dict(json.loads(json.dumps(settings, default=int)))

    def _settle(self) -> None:
        self._shard_cache()  # in the rank, so that its workers all get one version
        self._follow(self._coordinator.settle())
        if self._coordinator.layout.size > 1:
            snapshots = ((each, snapshot_of(each)) for each in self.streams)
            checked = [(source_of(stream), snapshot) for stream, snapshot in snapshots if snapshot]
            compare_versions(checked, self._coordinator.layout)
            self._coordinator.ranks.compare_with_other_nodes(self._coordinator.layout)

    def _count_shares(self) -> int:
        """How many different shares the ranks have. It needs less of them than an epoch does."""
        if not upstream.is_building_ours():
            coordinator = self._coordinator
            self._follow(coordinator.ranks.locate(coordinator.timeout, size_only=True))
        return self._shares_in_force()

    def _is_split(self) -> bool:
        return self._count_shares() > 1 or self._layout_in_force().size > 1

    def _follow(self, layout: Layout) -> None:
        if layout[:3] != self._layout_in_force()[:3] or self.replication:
            self._enforce(layout)

    def _check_loader(self, loader: Any) -> None:
        """In the rank, before a loader that has found this dataset makes an iterator."""
        self._shard_cache()  # now, so that the workers all get one version
        if not dataloader.is_iterable_style(loader.dataset):
            return
        self._settle()
        has_workers = bool(loader.num_workers)
        self._coordinator.bookmark.note_new_iterator(self._coordinator.barrier, has_workers)
        is_stateful = hasattr(loader, "snapshot_every_n_steps")  # torchdata's
        if is_stateful and not hasattr(loader.dataset, "state_dict"):
            self._object_to_hidden_state(loader)
        if self._is_split():
            accelerate.refuse_second_split(loader.dataset, self._shares_in_force(), has_workers)

    def _check_unannounced_loader(self) -> None:
        """A loader that reads this dataset may not have found it among its wrappers' attributes."""
        outermost = dataset_of_running_loader()
        if not dataloader.is_iterable_style(outermost):
            return
        if self._is_split():
            in_a_worker = dataloader.iterator_of_this_worker() is not None
            accelerate.refuse_second_split(outermost, self._shares_in_force(), in_a_worker)
        is_hidden = not (self._made_by_loader or self in dataloader.datasets_in(outermost))
        if is_hidden and (self.shuffle or self._is_split()):
            raise InvalidArgumentError(
                "The DataLoader did not find this streaming dataset, so other ranks or a resumed "
                "job could read another epoch's order and lose samples. Keep it in an attribute of "
                f"{type(outermost).__name__}, the loader's dataset, as in `self.source = dataset`."
            )

    def _object_to_hidden_state(self, loader: Any) -> None:
        """A program that has set `next_epoch` itself resumes in the right order."""
        wrapper = type(loader.dataset).__name__
        if getattr(loader, "next_iter_state", None) and self.shuffle and not self.next_epoch:
            raise InvalidArgumentError(
                f"{_NO_STATE % wrapper} This state was saved without them, so resume without the "
                "loader's state, at the start of an epoch: dataset.next_epoch = epoch."
            )
        _log.warning(_NO_STATE, wrapper)

    def _start_reading(self, iterator: IteratorId, workers: int, direct: bool) -> Reading:
        return self._coordinator.start_reading(iterator, workers, direct, self._order())


def _remote_by_folder(streams: Sequence[Any], default_split: str | None) -> dict[str, str | None]:
    remotes = {}
    for stream in streams:
        split = stream.split or default_split or ""
        remote = stream.remote and without_secrets(os.path.join(stream.remote, split, ""))
        remotes[os.path.abspath(os.path.join(stream.local, split))] = remote
    return remotes


def _stream_class(name: str) -> Any:
    if name in ("safeclient", "stream"):
        return Stream
    if upstream.streams_registry is not None and name in upstream.streams_registry:
        return upstream.streams_registry.get(name)
    raise InvalidArgumentError(f"stream_name is {name!r}, but no such stream is registered")
