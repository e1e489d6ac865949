"""The two ends of the DataLoader inside a `Loader`: its sampler, and its dataset.

The sampler runs in the rank, and each batch that it sends says all that a worker has to do. So
workers know nothing of epochs, and share nothing but the cache.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from safeclient._concurrency.fork import ProcessLocal
from safeclient._fetcher.base import GET_MANY_BUDGET
from safeclient._shards.background import Background
from safeclient._shards.blocks import HELD_AHEAD_SHARE
from safeclient._shards.holds import Holds, SourceBlock
from safeclient._shards.schedule import Schedule, Split, Step, grouped
from safeclient.torch._data.batch_sampler import Batch, Outlook
from safeclient.torch._loader.sources import Source
from safeclient.torch._shard_dataset import ShardDataset, read_batch, reader_of


class _StepLimit(NamedTuple):
    steps: int
    samples_of_rank: int
    samples_of_all_ranks: int

    def for_split(self, split: Split) -> int:
        """The most steps that keep to all three limits, and at least one."""
        by_rank = self.samples_of_rank // split.batch_size
        by_all_ranks = self.samples_of_all_ranks // (split.batch_size * split.ranks)
        return max(min(self.steps, by_rank, by_all_ranks), 1)


_IN_A_STRETCH = _StepLimit(512, 2**13, 2**18)  # the steps that are worked out together
_KNOWN_AHEAD = _StepLimit(4096, 2**16, 2**21)  # the steps that are known before they are read
_FEWEST_STEPS_AHEAD = 8
_OBJECTS_AHEAD = 64  # for each worker


class Keys(NamedTuple):
    sources: list[int]
    keys: list[int]

    def of(self, source: int) -> list[int]:
        return [key for each, key in zip(*self, strict=True) if each == source]


class Work(NamedTuple):
    """What a worker does for one batch: the keys to read, and blocks to fetch and release."""

    epoch: int
    keys: Keys
    coming: list[Keys]  # the same worker's next batches, for datasets of objects
    fetch: list[SourceBlock]
    release: list[SourceBlock]


class Workers(NamedTuple):
    processes: int
    ranks_on_node: int


def plan_work(
    sources: Sequence[Source],
    schedule: Schedule,
    epoch: int,
    steps: Iterator[Step],
    split: Split,
    workers: Workers,
) -> Iterator[Work]:
    in_a_stretch, ahead = _IN_A_STRETCH.for_split(split), _KNOWN_AHEAD.for_split(split)
    stride = max(workers.processes, 1)
    has_objects = any(source.shards is None for source in sources)
    reach = stride * -(-_OBJECTS_AHEAD // split.batch_size) if has_objects else 0
    ahead = max(ahead, reach, _FEWEST_STEPS_AHEAD)
    holds = _new_holds(sources, workers.ranks_on_node)
    known: collections.deque[tuple[Any, Any]] = collections.deque()
    for number in itertools.count():
        while len(known) <= ahead and (some := list(itertools.islice(steps, in_a_stretch))):
            kinds, keys, bounds = schedule.stretch(epoch, some, split)
            step_of = np.repeat(np.arange(len(some)), np.diff(bounds)) + number + len(known)
            for kind, slots in grouped(kinds):
                source = sources[kind]
                keys[slots] = source.keys(keys[slots])
                if source.shards:
                    holds.note_uses(
                        kind, source.shards.index.blocks_of(keys[slots]), step_of[slots]
                    )
            known.extend((kinds[a:b], keys[a:b]) for a, b in itertools.pairwise(bounds))
        if not known:
            return
        now, fetch = _as_keys(known.popleft()), holds.to_fetch(number)
        coming = [_as_keys(each) for each in itertools.islice(known, stride - 1, reach, stride)]
        # Other workers may be a few steps behind. A released block stays until its room is needed.
        finished = number + 1 - (stride - 1 if known else 0)
        yield Work(epoch, now, coming, fetch, holds.to_release(finished))


def _as_keys(arrays: tuple[Any, Any]) -> Keys:
    return Keys(arrays[0].tolist(), arrays[1].tolist())


def _new_holds(sources: Sequence[Source], ranks_on_node: int) -> Holds:
    indexes = {at: source.shards.index for at, source in enumerate(sources) if source.shards}
    limits = [source.shards.cache.limit for source in sources if source.shards]
    room = min(limits, default=0) * HELD_AHEAD_SHARE / ranks_on_node
    return Holds(lambda block: indexes[block.source].size_of(block.block), room)


class Sampler:
    """torch may call `iter` twice as workers start, so only the first `next` takes the work."""

    def __init__(self) -> None:
        self.work: Iterator[Work] = iter(())

    def __iter__(self) -> Iterator[Work]:
        work, self.work = self.work, iter(())
        yield from work


class Batches(Dataset[Any]):
    """A `worker_init_fn` finds this in `get_worker_info().dataset`, where it expects the user's.

    So other attributes are those of the only dataset. Several datasets are in `datasets`.
    """

    datasets: Sequence[Any]
    _background: ProcessLocal[Background]

    def __init__(self, datasets: Sequence[Any]) -> None:
        background = ProcessLocal(functools.partial(_new_background, datasets))
        vars(self).update(datasets=datasets, _background=background)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle's and copy's methods must not be the dataset's
            raise AttributeError(name)
        return getattr(self._only_dataset(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._only_dataset(), name, value)

    def _only_dataset(self) -> Any:
        datasets = vars(self).get("datasets", ())
        if len(datasets) != 1:
            raise AttributeError(
                "This Loader has several datasets. They are in get_worker_info().dataset.datasets."
            )
        return datasets[0]

    def __getitems__(self, work: Work) -> list[Any]:
        kinds = dict.fromkeys(work.keys.sources)
        if len(kinds) == 1:
            items = self._read(work, work.keys.sources[0], work.keys.keys)
        else:
            parts = {kind: iter(self._read(work, kind, work.keys.of(kind))) for kind in kinds}
            items = [next(parts[kind]) for kind in work.keys.sources]
        for source, block in work.release:
            reader_of(self.datasets[source]).release(block)
        self._fetch_ahead(work.fetch)  # last, so that a first batch has the link to itself
        return items

    def _fetch_ahead(self, blocks: list[SourceBlock]) -> None:
        found = (reader_of(self.datasets[source]).job_to_fetch(block) for source, block in blocks)
        jobs = list(filter(None, found))
        if jobs:
            self._background.get().start(jobs)

    def _read(self, work: Work, kind: int, keys: list[int]) -> list[Any]:
        dataset = self.datasets[kind]
        if isinstance(dataset, ShardDataset):
            reader = reader_of(dataset)
            try:
                reader.epoch = work.epoch
                if type(dataset).__getitems__ is ShardDataset.__getitems__:
                    return read_batch(dataset, keys, self)
                return dataset.__getitems__(keys)
            finally:
                reader.epoch = None
        if getattr(type(dataset), "__getitems__", None) is None:
            return [dataset[key] for key in keys]
        coming = [each.of(kind) for each in work.coming]
        items: list[Any] = dataset.__getitems__(Batch(keys, Outlook(coming, GET_MANY_BUDGET)))
        return items


def _new_background(datasets: Sequence[Any]) -> Background:
    sharded = [each for each in datasets if isinstance(each, ShardDataset)]
    return Background(min(reader_of(each).at_once for each in sharded))
