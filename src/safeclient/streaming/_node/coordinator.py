"""A dataset's part in its job: its ranks, and the epoch that each iterator reads."""

import collections
import contextlib
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from safeclient._concurrency.fork import ProcessLocal
from safeclient.streaming._compat import dataloader
from safeclient.streaming._compat.dataloader import IteratorId
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node.epoch_barrier import EpochBarrier, EpochStart, EpochState
from safeclient.streaming._node.other_nodes import CrossNodeCheck, Read
from safeclient.streaming._node.position import Bookmark
from safeclient.streaming._node.ranks import ALONE, Ranks, check_still_alone
from safeclient.streaming._node.shared_state import ByteLock, digest, path_for

_BATCHES_IN_A_PEEK = 50
_BATCHES_THAT_COUNT_AS_READING = 200
_LOADERS_REMEMBERED = 256

# A rank's nth dataset of one fingerprint is every other rank's nth.
_bindings: ProcessLocal[collections.Counter[str]] = ProcessLocal(collections.Counter)


class Order(NamedTuple):
    """What an iterator needs to know of its dataset's settings."""

    settings: dict[str, Any]
    length: int
    replicated: bool


class Coordinator:
    layout: Layout
    _others: CrossNodeCheck | None
    _lone_loaders: tuple[int, ...] = ()  # whose workers started when no other rank was to be seen

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.ranks, self.timeout = ranks, timeout
        self.bookmark = Bookmark()
        self._rank_lock: ByteLock | None = None
        self._progress: EpochState | None = None
        self._passes: tuple[IteratorId | None, int] = None, 0
        self._announced: collections.deque[int] = collections.deque(maxlen=8)
        # Until the rank itself iterates, the ranks' child processes count their epochs here.
        self._bind(ranks.declared or ALONE, "built")
        self._barrier.state.keep()  # now, so that forked children share it

    def __getstate__(self) -> tuple[dict[str, Any], bool, dataloader.Workers | None]:
        progress = self._progress or self._barrier.progress()
        travels = {"_rank_lock": None, "_progress": progress, "bookmark": None}
        for_a_child = dataloader.is_pickled_for_a_child()
        workers = dataloader.current_workers.get() if for_a_child else None
        return vars(self) | travels, for_a_child, workers

    def __setstate__(self, state: tuple[dict[str, Any], bool, dataloader.Workers | None]) -> None:
        members, for_a_child, workers = state
        vars(self).update(members, bookmark=Bookmark())
        if workers:
            dataloader.current_workers.set(workers)
            dataloader.follow_loaders()
            return
        self.ranks.arrive(for_a_child)
        if not for_a_child and self.layout.size > 1:  # it must not be taken for one of that job's
            self._bind(ALONE, "built")

    @property
    def barrier(self) -> EpochBarrier:
        if progress := self._progress:
            self._barrier.take_over(progress)
            self._progress = None
        return self._barrier

    def settle(self) -> Layout:
        """Find the ranks, and share the count of epochs with those on this node."""
        layout = self.ranks.locate(self.timeout)
        provisional = self._phase == "built" and layout.size > 1 and not self.ranks.is_borrowed
        if layout != self.layout or provisional:
            self._progress = self._progress or self._barrier.progress()
            self._bind(layout, "iterated")
        self.barrier.state.keep()
        return layout

    def start_reading(
        self, iterator: IteratorId, workers: int, direct: bool, order: Order
    ) -> "Reading":
        """In the training process, when it makes an iterator whose workers will read."""
        self._announced.append(iterator.loader)
        if not iterator.reset and self.ranks.has_found_none:
            self._lone_loaders = (*self._lone_loaders[-_LOADERS_REMEMBERED:], iterator.loader)
        # A replica may make iterators and leave the reading to another, which then broadcasts.
        slot = self.barrier.take_slot(iterator, workers, order.settings, direct, order.replicated)
        return Reading(slot, self._others, order, direct, iterator.loader in self._lone_loaders)

    @property
    def is_announced(self) -> bool:
        """Whether this is a worker whose training process has taken a turn for it."""
        iterator = dataloader.iterator_of_this_worker()
        return iterator is not None and iterator.loader in self._announced

    @contextlib.contextmanager
    def epoch(self, workers: int, order: Order) -> Iterator[tuple[EpochStart, "Reading | None"]]:
        """Wait for the node's other ranks. The reading is given where no loader follows it."""
        iterator, later_passes = dataloader.iterator_of_this_worker(), 0
        if iterator:
            later_passes = self._passes[1] + 1 if self._passes[0] == iterator else 0
            self._passes = iterator, later_passes
            if self.is_announced:
                yield self.barrier.wait(iterator, later_passes, self.timeout), None
                return
        own = iterator or IteratorId(secrets.randbits(63), 0)
        slot = self.barrier.take_slot(own, workers, order.settings, arrived=True, read=True)
        reading = Reading(slot, self._others, order, True, self.ranks.has_found_none)
        with contextlib.closing(reading):
            yield self.barrier.wait(own, later_passes, self.timeout), None if iterator else reading

    def _bind(self, layout: Layout, phase: str) -> None:
        fingerprint = self.ranks.fingerprint
        name = digest(layout.job, layout.size, phase, fingerprint.data)
        _bindings.get()[name] += layout.size > 1
        name = digest(name, _bindings.get()[name])
        shared = (name, layout.node, fingerprint.folders)
        path = path_for("epochs", shared if layout.per_node > 1 else secrets.token_hex())
        barrier = EpochBarrier(path, layout.local_rank, layout.per_node)
        self._rank_lock = barrier.lock_rank() if layout.per_node > 1 else None
        self.layout, self._barrier, self._phase = layout, barrier, phase
        speaks_for_node = layout.size > layout.per_node and not layout.local_rank
        self._others = CrossNodeCheck(name, layout.size) if speaks_for_node else None


class Reading:
    """An iterator's hold on its slot, and how far it has been read. Nothing here waits."""

    def __init__(
        self,
        held: tuple[Any, ByteLock],
        others: CrossNodeCheck | None,
        order: Order,
        direct: bool,
        began_alone: bool,
    ) -> None:
        (self._slot, self._lock), self._others = held, others
        self._order, self._direct, self._began_alone = order, direct, began_alone
        self._read: Read | None = None

    def after(self, samples: int) -> None:
        """Called with 0 when the training loop asks for the first batch."""
        if self._began_alone:
            check_still_alone()
        if not samples and self._lock.is_open:
            self._slot["read"] = True
        if not self._others:
            return
        order, slot = self._order, self._slot
        if not self._read and self._lock.is_open and slot["assigned"]:
            epoch, offset = int(slot["epoch"]), int(slot["offset"])
            seed = order.settings["shuffle_seed"]
            if not order.settings["shuffle"]:
                epoch, seed = 0, None
            # A wrapper's batches say nothing of how far the dataset has been read.
            is_counted = self._direct and not (offset or order.replicated or seed is None)
            self._read = self._others.begin(epoch, offset, seed, can_be_left=is_counted)
        batches = samples / order.settings["batch_size"]
        if self._read and batches > _BATCHES_THAT_COUNT_AS_READING:
            self._others.count_as_read(self._read)
        elif self._read and (batches > _BATCHES_IN_A_PEEK or 2 * samples > order.length):
            self._others.go_beyond_a_peek(self._read)

    def finish(self) -> None:
        if self._lock.is_open:
            self._slot["finished"] = True
        if self._others and self._read:
            self._others.count_as_read(self._read)

    def close(self) -> None:
        self._lock.close()
