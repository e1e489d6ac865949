"""Which epoch each iterator reads: the barrier at which a node's ranks start one together.

Every iterator that a rank makes takes that rank's next turn, and a slot in a shared table. Once all
of the node's ranks have reached a turn, its slots are assigned one epoch. A turn is counted when
its iterator is made, so ranks and nodes that run one program agree however late each is, and
whatever becomes of their workers.

Invariants:
- Slots change only under the mutex, except that a slot's owner sets `read` and `finished`.
- A slot is live while its byte is locked. Letting go of it never waits, and a kill does it too.
- A slot's epoch changes only by `resume`, before its first sample. All slots of one turn that are
  read have the same one.
- A turn that was waited for in vain is given back. One that was dropped unread is spent, unless
  another rank turns out to be reading it: then the dropper's next iterator takes it.
"""

import contextlib
import json
import logging
import mmap
from typing import Any, NamedTuple

import numpy as np

from safeclient._concurrency.wait import Deadline, polls
from safeclient._errors import (
    InvalidArgumentError,
    NoProgressError,
    SafeClientError,
    releasing_frames,
)
from safeclient.streaming._compat.dataloader import IteratorId
from safeclient.streaming._node.shared_state import FIRST_FREE_BYTE, ByteLock, SharedState

_log = logging.getLogger("safeclient.streaming")

MOST_ITERATORS = 256
PLAN_BUFFERS = 4
FIRST_PLAN_BYTE = FIRST_FREE_BYTE
_FIRST_RANK_BYTE = 1 << 16
_FIRST_SLOT_BYTE = 1 << 32
_POLL_SECONDS, _SECONDS_BETWEEN_LOCKS = 0.003, 0.05
_SECONDS_TO_WAIT_FOR_A_READ = 1.0
_SECONDS_BEFORE_A_WARNING = 120.0
# A rank that only peeks at an epoch has gone on to the next by then.
_SECONDS_BEFORE_GOING_BACK = 5.0
_RULE = (
    "Every rank has to start each epoch. To read the whole dataset on some ranks only, build it "
    "with split_across_ranks=False."
)

_FLAGS = ("used", "arrived", "read", "finished", "withdrawn", "assigned", "uneven")
_SLOT = np.dtype(
    [(name, np.int64) for name in ("loader", "reset", "turn", "workers")]
    + [(name, np.int64) for name in ("epoch", "offset", "passes")]
    + [(name, np.bool_) for name in _FLAGS]
    + [("order", "S320"), ("leaders_order", "S320")],
    align=True,
)
_ASSIGNED = ("epoch", "offset", "leaders_order", "uneven", "assigned")


class EpochStart(NamedTuple):
    turn: int
    epoch: int
    offset: int  # the samples of it that were read before a checkpoint
    order: dict[str, Any]  # the settings in which the node's first rank differs from this one


class EpochState(NamedTuple):
    next_epoch: int = 0
    checkpoint: bytes = b""
    replaced_samples: int = 0


class EpochBarrier:
    """One rank's view of the table."""

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.state = SharedState(
            path,
            {
                "anchor": (np.int64, 2),  # a turn and its epoch, where no slot tells better
                "checkpoint": (f"S{mmap.PAGESIZE}", 1),
                "replaced_samples": (np.int64, 1),
                "slots": (_SLOT, (ranks, MOST_ITERATORS)),
                "plans": (np.int64, (PLAN_BUFFERS, 8)),
            },
        )

    def lock_rank(self) -> ByteLock:
        """Held for as long as the dataset lives, so that no other job can be taken for this one."""
        if not (lock := self.state.try_lock(_FIRST_RANK_BYTE + self._rank)):
            raise InvalidArgumentError(
                f"Another process is local rank {self._rank} of this dataset already. If it is "
                "another job's, give each job its own MASTER_PORT or its own `local`. If it is "
                "another DataLoader worker, build the dataset in the rank."
            )
        return lock

    @property
    @releasing_frames
    def checkpoint(self) -> bytes:
        with self._lock_to_read():
            return bytes(self.state["checkpoint"][0])

    @releasing_frames
    def load_checkpoint(self, checkpoint: bytes) -> None:
        if len(checkpoint) >= mmap.PAGESIZE:
            raise InvalidArgumentError(f"This is no dataset's state: {len(checkpoint)} bytes long")
        with self.state.lock():
            self.state["checkpoint"][0] = checkpoint

    @property
    @releasing_frames
    def next_epoch(self) -> int:
        with self._lock_to_read():
            slots = self._own_slots()
            return self._anchor(slots[slots["assigned"]])[1]

    @releasing_frames
    def set_next_epoch(self, epoch: int) -> None:
        with self.state.lock():
            self.state["anchor"][:] = self._next_turn(), epoch

    @releasing_frames
    def expected_start(self, iterator: IteratorId | None) -> tuple[int, int]:
        """The epoch and offset of an iterator, or else of the next, without waiting for a rank."""
        with self.state.lock():
            slot = self._slot_of(iterator)
            if slot is not None and slot["assigned"]:
                return int(slot["epoch"]), int(slot["offset"])
            return self._epoch_of(self._next_turn() if slot is None else int(slot["turn"]))

    @releasing_frames
    def resume(self, iterator: IteratorId | None, epoch: int) -> int:
        """Have an iterator, or else the next, read this epoch. Returns its turn."""
        with self.state.lock():
            slot, slots = self._slot_of(iterator), self.state["slots"]
            turn = self._next_turn() if slot is None else int(slot["turn"])
            self.state["anchor"][:] = turn, epoch
            slots["epoch"][slots["assigned"] & (slots["turn"] == turn)] = epoch
            return turn

    def _slot_of(self, iterator: IteratorId | None) -> Any:
        index = self._find(iterator) if iterator else None
        return None if index is None else self._own_slots()[index]

    @property
    def replaced_samples(self) -> int:
        return int(self.state["replaced_samples"][0])

    @releasing_frames
    def count_replaced_sample(self) -> int:
        with self.state.lock():
            self.state["replaced_samples"][0] += 1
            return self.replaced_samples

    def progress(self) -> EpochState:
        return EpochState(self.next_epoch, self.checkpoint, self.replaced_samples)

    @releasing_frames
    def take_over(self, progress: EpochState) -> None:
        """Go on from where the dataset was before it came here, unless epochs have begun."""
        with self.state.lock():
            if not self.state["slots"]["assigned"].any():
                self.state["anchor"][1] = max(self.state["anchor"][1], progress.next_epoch)
                replaced = max(self.replaced_samples, progress.replaced_samples)
                self.state["replaced_samples"][0] = replaced
                if progress.checkpoint:
                    self.state["checkpoint"][0] = progress.checkpoint

    @releasing_frames
    def take_slot(
        self, iterator: IteratorId, workers: int, order: dict[str, Any], arrived: bool, read: bool
    ) -> tuple[Any, ByteLock]:
        """Take the next turn, or join an iterator's own. It has `arrived` if it will surely ask."""
        with self.state.lock():
            index = self._find(iterator)
            if index is None:
                turn, index = self._next_turn(), self._free_slot()
                slot = self._own_slots()[index]
                slot["loader"], slot["reset"] = iterator
                slot["turn"], slot["workers"] = turn, workers
                slot["order"] = json.dumps(order, default=int).encode()
                slot["arrived"], slot["read"], slot["used"] = arrived, read, True
            lock = self.state.try_lock(self._byte(self._rank, index), shared=True)
            assert lock
            slot = self._own_slots()[index]
            self._assign_if_all_have_come(slot)
            return slot, lock

    @releasing_frames
    def wait(self, iterator: IteratorId, later_passes: int, timeout: float) -> EpochStart:
        """The iterator's epoch. A wrapper that reads the dataset again gets the following ones."""
        slot, late, warned = None, None, False
        next_lock, warning = Deadline(_SECONDS_BETWEEN_LOCKS), Deadline(_SECONDS_BEFORE_A_WARNING)
        going_back = Deadline(_SECONDS_BEFORE_GOING_BACK)
        for _ in polls(timeout, longest_pause=_POLL_SECONDS):
            if slot is not None and not slot["assigned"] and next_lock.left() > 0:
                continue
            next_lock.renew()
            with self.state.lock():
                slot = self._live_slot(iterator)
                slot["arrived"] = True
                if (lower_turn := self._turn_to_go_back_to(slot)) is None:
                    going_back.renew()
                elif going_back.left() <= 0:
                    self._go_back(slot, lower_turn)
                if (late := self._assign_if_all_have_come(slot)) is None:
                    return self._start_of(slot, later_passes)
            if not warned and (warned := warning.left() <= 0):
                _log.warning("Still waiting for local rank %s to start the epoch. %s", late, _RULE)
        with self.state.lock():
            if (slot := self._live_slot(iterator))["assigned"]:
                return self._start_of(slot, later_passes)
            slot["withdrawn"] = True
        raise NoProgressError(
            f"Gave up waiting for local rank {late} to start the epoch, after {timeout:g} s "
            f"(epoch_timeout). {_RULE}"
        )

    def _lock_to_read(self) -> contextlib.AbstractContextManager[object]:
        """A signal handler that saves a checkpoint may have interrupted the mutex's holder."""
        with contextlib.suppress(NoProgressError):
            return self.state.lock(timeout=_SECONDS_TO_WAIT_FOR_A_READ)
        return contextlib.nullcontext()

    def _live_slot(self, iterator: IteratorId) -> Any:
        index = self._find(iterator)
        if index is None or not self._is_live(self._rank, index):
            raise SafeClientError("Cannot start the epoch: its iterator has been dropped")
        slot = self._own_slots()[index]
        if slot["withdrawn"]:
            raise NoProgressError(
                f"Gave up waiting for the other ranks to start the epoch. {_RULE}"
            )
        return slot

    def _start_of(self, slot: Any, later_passes: int) -> EpochStart:
        if slot["uneven"]:
            raise InvalidArgumentError("Give the DataLoader the same num_workers on every rank")
        slot["passes"] = max(slot["passes"], later_passes)
        own, leaders = json.loads(slot["order"]), json.loads(slot["leaders_order"])
        return EpochStart(
            int(slot["turn"]),
            int(slot["epoch"]) + later_passes,
            0 if later_passes else int(slot["offset"]),
            {name: value for name, value in leaders.items() if value != own[name]},
        )

    def _assign_if_all_have_come(self, slot: Any) -> int | None:
        """Returns a rank that is still awaited."""
        if slot["assigned"]:
            return None
        slots, turn = self.state["slots"], slot["turn"]
        arrivals = [
            (int(rank), slots[rank, index])
            for rank, index in np.argwhere(slots["used"] & (slots["turn"] == turn))
            if self._has_come(rank, index)
        ]
        if late := set(range(self._ranks)) - {rank for rank, _ in arrivals}:
            return min(late)
        assigned = [other for _, other in arrivals if other["assigned"]]
        if assigned:
            start = max(assigned, key=lambda other: bool(other["read"]))
        else:
            epoch, offset = self._epoch_of(int(turn))
            start = {
                "epoch": epoch,
                "offset": offset,
                "leaders_order": arrivals[0][1]["order"],
                "uneven": len({int(other["workers"]) for _, other in arrivals}) > 1,
                "assigned": True,
            }
        for _, other in arrivals:
            if not other["assigned"]:
                for name in _ASSIGNED:
                    other[name] = start[name]
        return None

    def _has_come(self, rank: int, index: int) -> bool:
        slot = self.state["slots"][rank, index]
        if slot["assigned"] or slot["withdrawn"]:
            return bool(slot["assigned"])
        return bool(slot["arrived"] if self._is_live(rank, index) else not slot["read"])

    def _epoch_of(self, turn: int) -> tuple[int, int]:
        slots = self.state["slots"]
        earlier = slots["assigned"] & slots["read"] & (slots["turn"] < turn)
        first, epoch = self._anchor(slots[earlier])
        if raw := self.state["checkpoint"][0]:
            checkpoint = json.loads(raw)
            if checkpoint["epoch"] >= epoch:
                return checkpoint["epoch"], checkpoint["sample_in_epoch"]
        return max(epoch + turn - first, 0), 0

    def _anchor(self, assigned: Any) -> tuple[int, int]:
        """The turn after the last of these slots, and its epoch."""
        turn, epoch = map(int, self.state["anchor"])
        if not len(assigned) or assigned["turn"].max() < turn:
            return turn, epoch
        last = assigned[assigned["turn"] == assigned["turn"].max()]
        return int(last["turn"][0]) + 1, int((last["epoch"] + last["passes"]).max()) + 1

    def _next_turn(self) -> int:
        slots = self._own_slots()
        for index in np.flatnonzero(slots["used"] & slots["read"] & ~slots["assigned"]):
            never_asked = slots[index]["finished"] and not slots[index]["arrived"]
            if never_asked or slots[index]["withdrawn"] or not self._is_live(self._rank, index):
                slots["used"][index] = False
        return int(slots["turn"][slots["used"]].max(initial=-1)) + 1

    def _free_slot(self) -> int:
        slots = self._own_slots()
        for index in map(int, np.lexsort((slots["turn"], slots["used"]))):
            if not self._is_live(self._rank, index):
                if slots[index]["assigned"] and slots[index]["read"]:
                    self.state["anchor"][:] = self._anchor(slots[index : index + 1])
                slots[index] = np.zeros((), _SLOT)
                return index
        raise InvalidArgumentError(f"A dataset can have {MOST_ITERATORS} live iterators in a rank")

    def _turn_to_go_back_to(self, slot: Any) -> int | None:
        """A turn that another rank is reading, where this one has only dropped iterators since."""
        if slot["assigned"] or not slot["read"]:
            return None
        own = self._own_slots()
        for rank, slots in enumerate(self.state["slots"]):
            index = int(np.where(slots["used"], slots["turn"], -1).argmax())
            last = slots[index]
            reading = last["used"] and last["read"] and not last["withdrawn"]
            if reading and last["turn"] < slot["turn"]:
                since = np.flatnonzero(own["used"] & (own["turn"] >= last["turn"]))
                kept = sum(own[i]["read"] or self._is_live(self._rank, i) for i in since)
                if kept == 1 and (last["finished"] or self._is_live(rank, index)):
                    return int(last["turn"])
        return None

    def _go_back(self, slot: Any, turn: int) -> None:
        slots = self._own_slots()
        dropped = slots["used"] & ~slots["read"] & (slots["turn"] >= turn)
        slots[dropped] = np.zeros((), _SLOT)
        slot["turn"] = turn
        self.state["anchor"][0] = min(self.state["anchor"][0], turn)

    def _find(self, iterator: IteratorId) -> int | None:
        slots = self._own_slots()
        found = (slots["loader"] == iterator.loader) & (slots["reset"] == iterator.reset)
        return next(map(int, np.flatnonzero(found & slots["used"])), None)

    def _own_slots(self) -> Any:
        return self.state["slots"][self._rank]

    def _is_live(self, rank: int, index: int) -> bool:
        return self.state.is_locked(self._byte(rank, index))

    @staticmethod
    def _byte(rank: int, index: int) -> int:
        return _FIRST_SLOT_BYTE + int(rank) * MOST_ITERATORS + int(index)
