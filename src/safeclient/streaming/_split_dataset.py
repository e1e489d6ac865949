"""A dataset as one of several ranks has it: its share of the samples, and its epochs."""

import contextlib
import contextvars
import json
import math
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from safeclient._errors import InvalidArgumentError
from safeclient.streaming._compat import accelerate, dataloader, upstream
from safeclient.streaming._node import sample_order
from safeclient.streaming._node.coordinator import Coordinator, Order, Reading
from safeclient.streaming._node.epoch_barrier import IteratorId, Stamp
from safeclient.streaming._node.peers import Description
from safeclient.streaming._node.ranks import ALONE, Layout, Ranks, by_variables, digest

# A rank may be busy with a checkpoint; torch.distributed allows it half an hour by default.
EPOCH_TIMEOUT = 2 * 3600.0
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

_stamp: contextvars.ContextVar[Stamp] = contextvars.ContextVar("stamp")


class SplitDataset(upstream.DatasetBase):
    def __init__(self, split: bool | None, timeout: float, /, **arguments: Any) -> None:
        if split not in (None, True, False):
            raise InvalidArgumentError(f"split_across_ranks is True, False or None, not {split!r}")
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise InvalidArgumentError(f"epoch_timeout must be seconds above 0, not {timeout!r}")
        split = None if split is None else bool(split)
        if split is not False:
            by_variables()  # streaming's own errors for these name no cause
        super().__init__(**arguments)
        self._set_up_ranks(split, timeout)
        if declared := self._coordinator.ranks.declared:
            self._follow(declared)

    def _set_up_ranks(self, split: bool | None, timeout: float) -> None:
        seen, streams = self._layout_in_force(), self.streams
        sources = [(stream.remote or stream.local, stream.split) for stream in streams]
        description = Description(
            data=digest(sources, self.samples_per_shard.tobytes()),
            folders=digest([os.path.abspath(stream.local) for stream in streams]),
            order=digest(self.shuffle and self.shuffle_seed),
            alone=seen.size == 1,
        )
        self._coordinator = Coordinator(Ranks(seen, description, split), timeout)
        self._worlds_as_set = self._worlds()
        self._is_overruled = False
        dataloader.watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Touches neither the disk nor the network, so that a checkpoint loads on any machine."""
        super().__setstate__(state)
        dataloader.watch(self)
        if "_coordinator" not in state:
            self._migrate()

    def _migrate(self) -> None:
        """Fill in what the first form of pickle lacks. It held no epoch."""
        delattr(self, "_node_job")
        replication, self.replication = self.replication, None
        self._enforce(ALONE)
        self.replication = replication
        self._set_up_ranks(None, EPOCH_TIMEOUT)

    @property
    def next_epoch(self) -> int:
        """The epoch that the next iterator reads."""
        return 0 if upstream.is_building_ours() else self._coordinator.epochs.next_epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        if not upstream.is_building_ours():
            self._coordinator.epochs.set_next_epoch(epoch)

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """The state to resume from, as streaming's."""
        self._count_shares()
        return dict(super().state_dict(num_samples, from_beginning))

    def load_state_dict(self, obj: dict[str, Any]) -> None:
        """Have the next iterator go on from this state."""
        if not (isinstance(obj, dict) and {"epoch", "sample_in_epoch"} <= obj.keys()):
            raise InvalidArgumentError("This is not what a streaming dataset's state_dict returns")
        self._coordinator.epochs.load_checkpoint(json.dumps(obj, sort_keys=True).encode())

    def __len__(self) -> int:
        """The number of samples that this rank gets in an epoch."""
        self._count_shares()
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.batch_size, int):
            raise InvalidArgumentError(
                "Please pass `batch_size` to StreamingDataset, the same as to the DataLoader."
            )
        if not self._coordinator.is_announced:
            self._settle()
        with self._coordinator.epoch(self._detect_workers(), self._order()) as (stamp, reading):
            sample_ids = self._sample_ids(stamp)
            if reading:
                reading.after(0)
            with contextlib.closing(self._iterate(sample_ids)) as samples:
                for count, sample in enumerate(samples, 1):
                    if reading:
                        reading.after(count)
                    yield sample
            if reading:
                reading.finish()

    def _iterate(self, sample_ids: npt.NDArray[np.int64]) -> Generator[Any, None, None]:
        raise NotImplementedError

    def _sample_ids(self, stamp: Stamp) -> npt.NDArray[np.int64]:
        own = {name: getattr(self, name) for name in stamp.order}
        self.__dict__.update(stamp.order)
        token = _stamp.set(stamp)
        try:
            return self._own_sample_ids()
        finally:
            _stamp.reset(token)
            self.__dict__.update(own)

    def _epoch_and_offset(self) -> tuple[int, int]:
        return _stamp.get().epoch, _stamp.get().offset

    def _share_of(self, row: int, plan: Callable[[], npt.NDArray[np.int64]]) -> Any:
        coordinator, readers = self._coordinator, self._count_readers_on_node()
        return sample_order.share_of(
            coordinator.epochs, _stamp.get(), row, readers, plan, coordinator.timeout
        )

    def _stored_checkpoint(self) -> bytes:
        return self._coordinator.epochs.checkpoint

    def _order(self) -> Order:
        settings = {name: getattr(self, name) for name in _ORDER}
        replicated = self._shares_in_force() < self._layout_in_force().size
        return Order(settings, int(self.length), replicated)

    def _settle(self) -> None:
        self._notice_subclass()
        self._follow(self._coordinator.settle())

    def _count_shares(self) -> int:
        """How many different shares the ranks have. It needs less of them than an epoch does."""
        if not upstream.is_building_ours():
            self._notice_subclass()
            coordinator = self._coordinator
            self._follow(coordinator.ranks.locate(coordinator.timeout, size_only=True))
        return self._shares_in_force()

    def _is_split(self) -> bool:
        return self._count_shares() > 1 or self._layout_in_force().size > 1

    def _notice_subclass(self) -> None:
        if self._worlds() != self._worlds_as_set:
            self._worlds_as_set, self._is_overruled = self._worlds(), True
            self._coordinator.ranks.overrule(self._layout_in_force())

    def _follow(self, layout: Layout) -> None:
        is_stale = layout[:3] != self._layout_in_force()[:3] or self.replication
        if is_stale and not self._is_overruled:
            self._enforce(layout)
            self._worlds_as_set = self._worlds()

    def _check_loader(self, loader: Any, wrappers: list[object]) -> None:
        if dataloader.is_iterated(loader):
            self._settle()
            if self._is_split():
                shares = self._shares_in_force()
                accelerate.refuse_second_split(wrappers, shares, bool(loader.num_workers))
        elif self._coordinator.ranks.description.alone:
            with contextlib.suppress(TypeError):
                if len(loader.dataset) == self.length < self.size:
                    raise InvalidArgumentError(
                        "len() of a streaming dataset is one rank's share, so the dataset around "
                        "it would miss the rest. Use its `size`, or pass split_across_ranks=False."
                    )

    def _start_reading(self, iterator: IteratorId, workers: int, direct: bool) -> Reading:
        return self._coordinator.start_reading(iterator, workers, direct, self._order())
