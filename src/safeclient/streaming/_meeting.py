"""Where a node's workers meet to start an epoch. It stands in for streaming's barrier.

That barrier counts arrivals, so one worker that is killed in it, as a DataLoader does when its
iterator is dropped early, stalls every later epoch. Here only the living count.

Invariants:
- A worker holds the lock of its seat for the whole meeting, and takes it with a blank row.
- Seats are taken and tested, and rows change, only under the `meeting` lock.
- The first step gives all rows one new number. From then on the company is fixed: a seat that is
  empty or has another number will never arrive, so those who wait for it raise.
"""

import logging
import time

import numpy as np
import numpy.typing as npt

from safeclient._errors import NoProgressError, SafeClientError
from safeclient._fork import Descriptor
from safeclient.streaming._job import Job, Segment
from safeclient.streaming._locks import lock_if_abandoned, try_lock, wait_for_lock

_log = logging.getLogger("safeclient.streaming")

_NUMBER, _ARRIVED, _RELEASED = _COLUMNS = range(3)
_POLL_SECONDS = 0.003
_LOOK_AROUND_EVERY = 0.2
_SECONDS_BEFORE_A_WARNING = 120.0
# A rank may be busy with a checkpoint; torch.distributed allows it half an hour by default.
_LONGEST_WAIT = 2 * 3600.0
_RULE = "Every rank has to start each epoch, with the same number of workers."


class Meeting:
    """One worker's part in the start of one epoch. Each call is a step that all take together."""

    lock = None  # streaming would otherwise make one

    def __init__(self, job: Job, seat: int, seats: int, seats_per_rank: int) -> None:
        self._job, self._seat, self._seats_per_rank = job, seat, seats_per_rank
        table = Segment(job.path(f"seats-{seats}"), size=8 * len(_COLUMNS) * seats)
        self._rows = table.integers().reshape(seats, len(_COLUMNS))
        self._own = self._rows[seat]
        self._step = 0

    def __enter__(self) -> "Meeting":
        for _ in range(1 + int(_LONGEST_WAIT / _LOOK_AROUND_EVERY)):
            with self._lock():
                if held := try_lock(self._path_of(self._seat), create=True):
                    self._held, self._own[:] = held, 0
                    return self
            time.sleep(_LOOK_AROUND_EVERY)  # for the same worker of another iterator
        raise NoProgressError(
            f"Cannot start the epoch: {self._name_of(self._seat)} of another iterator over this "
            f"dataset has been starting one for {_LONGEST_WAIT:.0f} s."
        )

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def __call__(self, seats: int) -> None:
        self._step += 1
        with self._lock():
            self._own[_ARRIVED] = self._step
            if self._step == 1 and not len(self._awaited()):
                self._rows[[self._is_empty(seat) for seat in range(seats)]] = 0
            if not len(self._awaited()):
                self._rows[:, _NUMBER] = self._own[_NUMBER] or time.monotonic_ns()
                self._rows[:, _RELEASED] = self._step
        looked, looks = time.monotonic(), 0
        while self._own[_RELEASED] != self._step:
            time.sleep(_POLL_SECONDS)
            if (now := time.monotonic()) - looked > _LOOK_AROUND_EVERY:
                self._look_around(looks)
                looked, looks = now, looks + 1

    def _look_around(self, looks: int) -> None:
        """Time is counted in looks, so that a suspended job does not use it up."""
        with self._lock():
            if self._own[_RELEASED] == self._step:
                return
            awaited = self._awaited()
            for seat in awaited if self._step > 1 else ():
                if self._rows[seat, _NUMBER] != self._own[_NUMBER] or self._is_empty(seat):
                    raise SafeClientError(
                        f"Cannot start the epoch: {self._name_of(seat)} failed or was killed while "
                        "starting it. That rank reports the cause."
                    )
        late = self._name_of(awaited[0]) if len(awaited) else "the other workers"
        if looks == int(_SECONDS_BEFORE_A_WARNING / _LOOK_AROUND_EVERY):
            _log.warning("Still waiting for %s to start the epoch. %s", late, _RULE)
        if looks * _LOOK_AROUND_EVERY >= _LONGEST_WAIT:
            raise NoProgressError(
                f"Gave up waiting for {late} to start the epoch, after {_LONGEST_WAIT:.0f} s. "
                f"{_RULE} If a rank may be busy for so long, put a barrier before the epoch."
            )

    def _awaited(self) -> npt.NDArray[np.intp]:
        strangers = self._rows[:, _NUMBER] != self._own[_NUMBER]
        return np.flatnonzero(strangers | (self._rows[:, _ARRIVED] != self._step))

    def _is_empty(self, seat: int) -> bool:
        if lock := lock_if_abandoned(self._path_of(seat)):
            lock.close()
        return bool(lock)

    def _name_of(self, seat: int) -> str:
        rank, worker = divmod(seat, self._seats_per_rank)
        return f"worker {worker} of local rank {rank}"

    def _path_of(self, seat: int) -> str:
        return self._job.path(f"seat-{seat}")

    def _lock(self) -> Descriptor:
        return wait_for_lock(self._job.path("meeting"))
