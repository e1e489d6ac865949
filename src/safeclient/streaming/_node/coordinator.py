"""A dataset's part in its job: its ranks, and the epoch that each iterator reads."""

import collections
import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from typing import Any

from safeclient._os.fork import ProcessLocal
from safeclient.streaming._compat import dataloader
from safeclient.streaming._node.epoch_barrier import Claim, Epochs, IteratorId, Progress, Stamp
from safeclient.streaming._node.other_nodes import OtherNodes, Read
from safeclient.streaming._node.ranks import ALONE, Layout, Ranks, digest
from safeclient.streaming._node.shared_state import ByteLock, path_for

_BATCHES_IN_A_PEEK = 50
_BATCHES_THAT_COUNT_AS_READING = 200

# A rank's nth dataset of one description is every other rank's nth.
_bindings: ProcessLocal[collections.Counter[str]] = ProcessLocal(collections.Counter)


@dataclasses.dataclass(frozen=True)
class Order:
    """What an iterator needs to know of its dataset's settings."""

    settings: dict[str, Any]
    length: int
    replicated: bool


class Coordinator:
    layout: Layout
    _others: OtherNodes | None

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.ranks, self.timeout = ranks, timeout
        self._place: ByteLock | None = None
        self._progress: Progress | None = None
        self._passes: tuple[IteratorId | None, int] = None, 0
        self._announced: collections.deque[int] = collections.deque(maxlen=8)
        # Until the rank itself iterates, the ranks' child processes count their epochs here.
        self._bind(ranks.declared or ALONE, "built")
        self._epochs.state.keep()  # now, so that forked children share it

    def __getstate__(self) -> tuple[dict[str, Any], bool, dataloader.Workers | None]:
        progress = self._progress or self._epochs.progress()
        travels = {"_place": None, "_progress": progress}
        return (
            vars(self) | travels,
            dataloader.is_pickled_for_a_child(),
            dataloader.starting_workers(),
        )

    def __setstate__(self, state: tuple[dict[str, Any], bool, dataloader.Workers | None]) -> None:
        members, for_a_child, workers = state
        vars(self).update(members)
        if workers:
            dataloader.become_one_of(workers)
            return
        self.ranks.arrive(for_a_child)
        if not for_a_child and self.layout.size > 1:  # it must not be taken for one of that job's
            self._bind(ALONE, "built")

    @property
    def epochs(self) -> Epochs:
        if progress := self._progress:
            self._epochs.take_over(progress)
            self._progress = None
        return self._epochs

    def settle(self) -> Layout:
        """Find the ranks, and share the count of epochs with those on this node."""
        layout = self.ranks.locate(self.timeout)
        provisional = self._phase == "built" and layout.size > 1 and not self.ranks.is_borrowed
        if layout != self.layout or provisional:
            self._progress = self._progress or self._epochs.progress()
            self._bind(layout, "iterated")
        self.epochs.state.keep()
        return layout

    def start_reading(
        self, iterator: IteratorId, workers: int, direct: bool, order: Order
    ) -> "Reading":
        """In the training process, when it makes an iterator whose workers will read."""
        self._announced.append(iterator.loader)
        # A replica may make iterators and leave the reading to another, which then broadcasts.
        claim = self.epochs.claim(iterator, workers, order.settings, direct, order.replicated)
        return Reading(claim, self._others, order, direct)

    @property
    def is_announced(self) -> bool:
        """Whether this is a worker whose training process has taken a turn for it."""
        iterator = dataloader.iterator_of_this_worker()
        return iterator is not None and iterator.loader in self._announced

    @contextlib.contextmanager
    def epoch(self, workers: int, order: Order) -> Iterator[tuple[Stamp, "Reading | None"]]:
        """Wait for the node's other ranks. The reading is given where no loader follows it."""
        iterator, later_passes = dataloader.iterator_of_this_worker(), 0
        if iterator:
            later_passes = self._passes[1] + 1 if self._passes[0] == iterator else 0
            self._passes = iterator, later_passes
            if self.is_announced:
                yield self.epochs.wait(iterator, later_passes, self.timeout), None
                return
        own = iterator or IteratorId(secrets.randbits(63), 0)
        claim = self.epochs.claim(own, workers, order.settings, arrived=True, read=True)
        with contextlib.closing(Reading(claim, self._others, order, direct=True)) as reading:
            yield self.epochs.wait(own, later_passes, self.timeout), None if iterator else reading

    def _bind(self, layout: Layout, phase: str) -> None:
        description = self.ranks.description
        name = digest(layout.job, layout.size, phase, description.data)
        _bindings.get()[name] += layout.size > 1
        name = digest(name, _bindings.get()[name])
        shared = (name, layout.node, description.folders)
        path = path_for("epochs", shared if layout.per_node > 1 else secrets.token_hex())
        epochs = Epochs(path, layout.local_rank, layout.per_node)
        self._place = epochs.take_place() if layout.per_node > 1 else None
        self.layout, self._epochs, self._phase = layout, epochs, phase
        speaks_for_node = layout.size > layout.per_node and not layout.local_rank
        self._others = OtherNodes(name, layout.size) if speaks_for_node else None


class Reading:
    def __init__(self, claim: Claim, others: OtherNodes | None, order: Order, direct: bool) -> None:
        self._claim, self._others, self._order, self._direct = claim, others, order, direct
        self._read: Read | None = None

    def before_first(self) -> None:
        self._claim.mark("read")

    def after(self, samples: int) -> None:
        if not self._others:
            return
        order = self._order
        if not self._read and (start := self._claim.start):
            (epoch, offset), seed = start, order.settings["shuffle_seed"]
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
        self._claim.mark("finished")
        if self._others and self._read:
            self._others.count_as_read(self._read)

    def close(self) -> None:
        self._claim.close()
