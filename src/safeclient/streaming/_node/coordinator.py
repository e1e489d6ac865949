"""A dataset's part in its job: its ranks, each iterator's epoch, and how far that has been read."""

import collections
import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from safeclient import _migrations
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError
from safeclient.streaming._compat import dataloader
from safeclient.streaming._compat.dataloader import IteratorId
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node.epoch_barrier import EpochBarrier, EpochStart, EpochState
from safeclient.streaming._node.other_nodes import CrossNodeCheck, Read
from safeclient.streaming._node.peers import history
from safeclient.streaming._node.ranks import ALONE, Ranks, check_still_alone
from safeclient.streaming._node.shared_state import ByteLock, digest, path_for

_BATCHES_IN_A_PEEK = 50
_BATCHES_THAT_COUNT_AS_READING = 200
_LOADERS_REMEMBERED = 256
_SAVED_VERSION = 3
_POSITION_MARK, _POSITION_VERSION = "safeclient_position", 1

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

    def __init__(self, ranks: Ranks, timeout: float, layout: Layout = ALONE) -> None:
        """Opens no shared memory for one rank alone, so that a pickle loads anywhere."""
        self.ranks, self.timeout = ranks, timeout
        self.bookmark = Bookmark()
        self._progress: EpochState | None = None
        self._passes: tuple[IteratorId | None, int] = None, 0
        self._announced: collections.deque[int] = collections.deque(maxlen=8)
        self._lone_loaders: tuple[int, ...] = ()  # whose workers saw no other rank at their start
        # Until the rank itself iterates, the ranks' child processes count their epochs here.
        self._bind(layout, "built")

    def saved(self) -> dict[str, Any]:
        """Plain data for a stored pickle: the arguments, and the position."""
        progress = self._progress or self._barrier.progress()
        own = {"version": _SAVED_VERSION, "epoch_timeout": self.timeout}
        return own | self.ranks.saved() | progress._asdict()

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Coordinator":
        if saved["version"] != _SAVED_VERSION:
            raise InvalidArgumentError("This dataset was pickled by a newer safeclient: upgrade it")
        coordinator = cls(Ranks.from_saved(saved), saved["epoch_timeout"])
        coordinator._progress = EpochState(*(saved[name] for name in EpochState._fields))
        return coordinator

    def __getstate__(self) -> dict[str, Any]:
        """A child process may be a rank's worker or helper, and so gets all that the rank knows."""
        if not dataloader.is_pickled_for_a_child():
            return self.saved()
        progress = self._progress or self._barrier.progress()
        members = vars(self) | {"_rank_lock": None, "_progress": progress, "bookmark": Bookmark()}
        return {"members": members, "workers": dataloader.current_workers.get()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.coordinator_state(state)
        dataloader.follow_loaders()
        if "members" not in state:
            vars(self).update(vars(self.from_saved(state)))
            return
        vars(self).update(state["members"])
        if state["workers"]:
            dataloader.current_workers.set(state["workers"])
        else:
            history.built.append(self.ranks.fingerprint)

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


@dataclasses.dataclass
class Position:
    """How far one worker has read, which torchdata's `StatefulDataLoader` saves and gives back."""

    epoch: int
    offset: int  # as in `EpochStart`
    samples: int = 0  # of this worker's share
    finished: bool = False


def is_position(state: Any) -> bool:
    return isinstance(state, dict) and _POSITION_MARK in state


class Bookmark:
    """Keeps a dataset's position in one process. No pickle holds it: its reader stays behind."""

    _reading: tuple[IteratorId | None, Position] | None = None
    _loaded: tuple[int, Position] | None = None  # with its turn
    _workers_read = False

    def note_new_iterator(self, barrier: EpochBarrier, has_workers: bool) -> None:
        self._reading, self._workers_read = None, has_workers
        if self._loaded and self._loaded[1].finished:
            barrier.set_next_epoch(self._loaded[1].epoch + 1)
            self._loaded = None

    def begin(self, start: EpochStart) -> Position:
        loaded, self._loaded = self._loaded, None
        is_resumed = loaded and (loaded[0], loaded[1].epoch) == (start.turn, start.epoch)
        position = loaded[1] if loaded and is_resumed else Position(start.epoch, start.offset)
        self._reading = dataloader.iterator_of_this_worker(), position
        return position

    def save(self, barrier: EpochBarrier, split: dict[str, Any]) -> dict[str, Any]:
        """`split` has all that decides which samples a worker gets."""
        iterator = dataloader.iterator_of_this_worker()
        if self._workers_read and not iterator:
            raise InvalidArgumentError(
                "Only its workers know how far this dataset has been read: call the state_dict() "
                "of a StatefulDataLoader or StreamingDataLoader, or pass num_samples"
            )
        if self._loaded:
            position = self._loaded[1]
        elif self._reading and self._reading[0] == iterator:
            position = self._reading[1]
        else:
            position = Position(*barrier.expected_start(iterator))
        return {_POSITION_MARK: _POSITION_VERSION, **vars(position), **split}

    def load(self, state: dict[str, Any], barrier: EpochBarrier, split: dict[str, Any]) -> None:
        if state[_POSITION_MARK] != _POSITION_VERSION:
            raise InvalidArgumentError("This state is from a newer safeclient: upgrade it")
        for name, value in split.items():
            if state[name] != value and name == "samples_per_stream":
                raise InvalidArgumentError(
                    f"This state was saved with {name}={state[name]}, and now it is {value}. To "
                    "go on with the next epoch, leave the loader's state out and set "
                    f"dataset.next_epoch = {state['epoch'] + 1}."
                )
            if state[name] != value:
                raise InvalidArgumentError(
                    f"This state was saved with {name}={state[name]}, and now it is {value}. To "
                    "resume on other ranks or workers, use streaming's StreamingDataLoader."
                )
        position = Position(*(state[field.name] for field in dataclasses.fields(Position)))
        turn = barrier.resume(dataloader.iterator_about_to_start(), position.epoch)
        self._loaded = turn, position
