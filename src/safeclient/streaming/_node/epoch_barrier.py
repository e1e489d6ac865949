"""Which epoch each iterator reads: the barrier at which a node's ranks start one together.

Every iterator that a rank makes takes that rank's next turn, and a row in a shared table. Once all
of the node's ranks have reached a turn, its rows are stamped with one epoch. A turn is counted
when its iterator is made, so ranks and nodes that run one program agree however late each is, and
whatever becomes of their workers.

Invariants:
- Rows change only under the mutex, except that a row's owner sets `read` and `finished`.
- A row is live while its byte is locked. Letting go of it never waits, and a kill does it too.
- A stamp never changes. All rows of one turn that are read have the same stamp.
- A turn that was waited for in vain is given back. One that was dropped unread is spent, unless
  another rank turns out to be reading it: then the dropper's next iterator takes it.
"""

import json
import logging
import math
import mmap
import time
from typing import Any, NamedTuple

import numpy as np

from safeclient._errors import InvalidArgumentError, NoProgressError, SafeClientError
from safeclient.streaming._node.shared_state import FIRST_FREE_BYTE, ByteLock, SharedState

_log = logging.getLogger("safeclient.streaming")

MOST_ITERATORS = 256
PLAN_SLOTS = 4
FIRST_PLAN_BYTE = FIRST_FREE_BYTE
_FIRST_RANK_BYTE = 1 << 16
_FIRST_ROW_BYTE = 1 << 32
_POLL_SECONDS = 0.003
_POLLS_A_LOOK = 16
_SECONDS_BEFORE_A_WARNING = 120.0
# A rank that only peeks at an epoch has gone on to the next by then.
_SECONDS_BEFORE_GOING_BACK = 5.0
_RULE = (
    "Every rank has to start each epoch. To read the whole dataset on some ranks only, build it "
    "with split_across_ranks=False."
)

_FLAGS = ("used", "arrived", "read", "finished", "withdrawn", "stamped", "uneven")
_ROW = np.dtype(
    [(name, np.int64) for name in ("loader", "reset", "turn", "workers")]
    + [(name, np.int64) for name in ("epoch", "offset", "passes")]
    + [(name, np.bool_) for name in _FLAGS]
    + [("order", "S320"), ("leaders_order", "S320")],
    align=True,
)
_STAMP = ("epoch", "offset", "leaders_order", "uneven", "stamped")


class IteratorId(NamedTuple):
    loader: int
    reset: int  # persistent workers serve one iterator after another


class Stamp(NamedTuple):
    turn: int
    epoch: int
    offset: int  # the samples of it that were read before a checkpoint
    order: dict[str, Any]  # the settings in which the node's first rank differs from this one


class Progress(NamedTuple):
    next_epoch: int = 0
    checkpoint: bytes = b""
    replaced_samples: int = 0


class Epochs:
    """One rank's view of the table."""

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.state = SharedState(
            path,
            {
                "anchor": (np.int64, 2),  # a turn and its epoch, where no row tells better
                "checkpoint": (f"S{mmap.PAGESIZE}", 1),
                "replaced_samples": (np.int64, 1),
                "rows": (_ROW, (ranks, MOST_ITERATORS)),
                "plans": (np.int64, (PLAN_SLOTS, 8)),
            },
        )

    def take_place(self) -> ByteLock:
        """Hold this rank's place, so that no other job can be taken for this one."""
        if not (place := self.state.try_lock(_FIRST_RANK_BYTE + self._rank)):
            raise InvalidArgumentError(
                f"Another process is local rank {self._rank} of this dataset already. If it is "
                "another job's, give each job its own MASTER_PORT or its own `local`."
            )
        return place

    @property
    def checkpoint(self) -> bytes:
        with self.state.lock():
            return bytes(self.state["checkpoint"][0])

    def load_checkpoint(self, checkpoint: bytes) -> None:
        if len(checkpoint) >= mmap.PAGESIZE:
            raise InvalidArgumentError(f"This is no dataset's state: {len(checkpoint)} bytes long")
        with self.state.lock():
            self.state["checkpoint"][0] = checkpoint

    @property
    def next_epoch(self) -> int:
        with self.state.lock():
            rows = self._own_rows()
            return self._anchor(rows[rows["stamped"]])[1]

    def set_next_epoch(self, epoch: int) -> None:
        with self.state.lock():
            self.state["anchor"][:] = self._next_turn(), epoch

    @property
    def replaced_samples(self) -> int:
        return int(self.state["replaced_samples"][0])

    def count_replaced_sample(self) -> int:
        with self.state.lock():
            self.state["replaced_samples"][0] += 1
            return self.replaced_samples

    def progress(self) -> Progress:
        return Progress(self.next_epoch, self.checkpoint, self.replaced_samples)

    def take_over(self, progress: Progress) -> None:
        """Go on from where the dataset was before it came here, unless epochs have begun."""
        with self.state.lock():
            if not self.state["rows"]["stamped"].any():
                self.state["anchor"][1] = max(self.state["anchor"][1], progress.next_epoch)
                replaced = max(self.replaced_samples, progress.replaced_samples)
                self.state["replaced_samples"][0] = replaced
                if progress.checkpoint:
                    self.state["checkpoint"][0] = progress.checkpoint

    def claim(
        self, iterator: IteratorId, workers: int, order: dict[str, Any], arrived: bool, read: bool
    ) -> "Claim":
        """Take the next turn, or join an iterator's own. It has `arrived` if it will surely ask."""
        with self.state.lock():
            index = self._find(iterator)
            if index is None:
                turn, index = self._next_turn(), self._free_row()
                row = self._own_rows()[index]
                row["loader"], row["reset"], row["turn"], row["workers"] = *iterator, turn, workers
                row["order"] = json.dumps(order, default=int).encode()
                row["arrived"], row["read"], row["used"] = arrived, read, True
            lock = self.state.try_lock(self._byte(self._rank, index), shared=True)
            assert lock
            row = self._own_rows()[index]
            self._stamp_if_all_have_come(row)
            return Claim(row, lock)

    def wait(self, iterator: IteratorId, later_passes: int, timeout: float) -> Stamp:
        """The iterator's epoch. A wrapper that reads the dataset again gets the following ones.

        Time is counted in polls, so that a suspended job does not use it up.
        """
        waited, apart_since, warned = 0.0, math.inf, False
        while True:
            with self.state.lock():
                row = self._live_row(iterator)
                row["arrived"] = True
                lower_turn = self._turn_to_go_back_to(row)
                apart_since = math.inf if lower_turn is None else min(apart_since, waited)
                if lower_turn is not None and waited - apart_since >= _SECONDS_BEFORE_GOING_BACK:
                    self._go_back(row, lower_turn)
                late = self._stamp_if_all_have_come(row)
                if row["stamped"]:
                    return self._read_stamp(row, later_passes)
                row["withdrawn"] = gave_up = waited >= timeout
            if gave_up:
                raise NoProgressError(
                    f"Gave up waiting for local rank {late} to start the epoch, after "
                    f"{timeout:g} s (epoch_timeout). {_RULE}"
                )
            if waited >= _SECONDS_BEFORE_A_WARNING and not warned:
                warned = True
                _log.warning("Still waiting for local rank %s to start the epoch. %s", late, _RULE)
            for _ in range(_POLLS_A_LOOK):
                if not row["stamped"]:
                    time.sleep(_POLL_SECONDS)
                    waited += _POLL_SECONDS

    def _live_row(self, iterator: IteratorId) -> Any:
        index = self._find(iterator)
        if index is None or not self._is_live(self._rank, index):
            raise SafeClientError("Cannot start the epoch: its iterator has been dropped")
        row = self._own_rows()[index]
        if row["withdrawn"]:
            raise NoProgressError(
                f"Gave up waiting for the other ranks to start the epoch. {_RULE}"
            )
        return row

    def _read_stamp(self, row: Any, later_passes: int) -> Stamp:
        if row["uneven"]:
            raise InvalidArgumentError("Give the DataLoader the same num_workers on every rank")
        row["passes"] = max(row["passes"], later_passes)
        own, leaders = json.loads(row["order"]), json.loads(row["leaders_order"])
        return Stamp(
            int(row["turn"]),
            int(row["epoch"]) + later_passes,
            0 if later_passes else int(row["offset"]),
            {name: value for name, value in leaders.items() if value != own[name]},
        )

    def _stamp_if_all_have_come(self, row: Any) -> int | None:
        """Returns a rank that is still awaited."""
        if row["stamped"]:
            return None
        rows, turn = self.state["rows"], row["turn"]
        company = [
            (int(rank), rows[rank, index])
            for rank, index in np.argwhere(rows["used"] & (rows["turn"] == turn))
            if self._has_come(rank, index)
        ]
        if late := set(range(self._ranks)) - {rank for rank, _ in company}:
            return min(late)
        stamp = next((other for _, other in company if other["stamped"] and other["read"]), None)
        if stamp is None:
            stamp = next((other for _, other in company if other["stamped"]), None)
        if stamp is None:
            epoch, offset = self._epoch_of(int(turn))
            stamp = {
                "epoch": epoch,
                "offset": offset,
                "leaders_order": company[0][1]["order"],
                "uneven": len({int(other["workers"]) for _, other in company}) > 1,
                "stamped": True,
            }
        for _, other in company:
            if not other["stamped"]:
                for name in _STAMP:
                    other[name] = stamp[name]
        return None

    def _has_come(self, rank: int, index: int) -> bool:
        row = self.state["rows"][rank, index]
        if row["stamped"] or row["withdrawn"]:
            return bool(row["stamped"])
        return bool(row["arrived"] if self._is_live(rank, index) else not row["read"])

    def _epoch_of(self, turn: int) -> tuple[int, int]:
        rows = self.state["rows"]
        first, epoch = self._anchor(rows[rows["stamped"] & rows["read"] & (rows["turn"] < turn)])
        if raw := self.state["checkpoint"][0]:
            checkpoint = json.loads(raw)
            if checkpoint["epoch"] >= epoch:
                return checkpoint["epoch"], checkpoint["sample_in_epoch"]
        return max(epoch + turn - first, 0), 0

    def _anchor(self, stamped: Any) -> tuple[int, int]:
        """The turn after the last of these rows, and its epoch."""
        turn, epoch = map(int, self.state["anchor"])
        if not len(stamped) or stamped["turn"].max() < turn:
            return turn, epoch
        last = stamped[stamped["turn"] == stamped["turn"].max()]
        return int(last["turn"][0]) + 1, int((last["epoch"] + last["passes"]).max()) + 1

    def _next_turn(self) -> int:
        rows = self._own_rows()
        for index in np.flatnonzero(rows["used"] & rows["read"] & ~rows["stamped"]):
            if rows[index]["withdrawn"] or not self._is_live(self._rank, index):
                rows["used"][index] = False
        return int(rows["turn"][rows["used"]].max(initial=-1)) + 1

    def _free_row(self) -> int:
        rows = self._own_rows()
        for index in map(int, np.lexsort((rows["turn"], rows["used"]))):
            if not self._is_live(self._rank, index):
                if rows[index]["stamped"] and rows[index]["read"]:
                    self.state["anchor"][:] = self._anchor(rows[index : index + 1])
                rows[index] = np.zeros((), _ROW)
                return index
        raise InvalidArgumentError(f"A dataset can have {MOST_ITERATORS} live iterators in a rank")

    def _turn_to_go_back_to(self, row: Any) -> int | None:
        """A turn that another rank is reading, where this one has only dropped iterators since."""
        if row["stamped"] or not row["read"]:
            return None
        own = self._own_rows()
        for rank, rows in enumerate(self.state["rows"]):
            index = int(np.where(rows["used"], rows["turn"], -1).argmax())
            last = rows[index]
            reading = last["used"] and last["read"] and not last["withdrawn"]
            if reading and last["turn"] < row["turn"]:
                since = np.flatnonzero(own["used"] & (own["turn"] >= last["turn"]))
                kept = sum(own[i]["read"] or self._is_live(self._rank, i) for i in since)
                if kept == 1 and (last["finished"] or self._is_live(rank, index)):
                    return int(last["turn"])
        return None

    def _go_back(self, row: Any, turn: int) -> None:
        rows = self._own_rows()
        dropped = rows["used"] & ~rows["read"] & (rows["turn"] >= turn)
        rows[dropped] = np.zeros((), _ROW)
        row["turn"] = turn
        self.state["anchor"][0] = min(self.state["anchor"][0], turn)

    def _find(self, iterator: IteratorId) -> int | None:
        rows = self._own_rows()
        found = (rows["loader"] == iterator.loader) & (rows["reset"] == iterator.reset)
        return next(map(int, np.flatnonzero(found & rows["used"])), None)

    def _own_rows(self) -> Any:
        return self.state["rows"][self._rank]

    def _is_live(self, rank: int, index: int) -> bool:
        return self.state.is_locked(self._byte(rank, index))

    @staticmethod
    def _byte(rank: int, index: int) -> int:
        return _FIRST_ROW_BYTE + int(rank) * MOST_ITERATORS + int(index)


class Claim:
    """An iterator's hold on its turn. Nothing here waits."""

    def __init__(self, row: Any, lock: ByteLock) -> None:
        self._row, self._lock = row, lock

    def mark(self, flag: str) -> None:
        """Note that the training loop has `read` from the iterator, or has `finished` it."""
        if self._lock.is_held:
            self._row[flag] = True

    @property
    def start(self) -> tuple[int, int] | None:
        """The epoch and the offset in it, once they are known."""
        if self._lock.is_held and self._row["stamped"]:
            return int(self._row["epoch"]), int(self._row["offset"])
        return None

    def close(self) -> None:
        self._lock.close()
