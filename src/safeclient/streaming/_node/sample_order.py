"""An epoch's sample order, worked out by one worker of a node for all the others.

Working it out takes several times the memory of the order itself, so workers take turns.

Invariants:
- A slot and its part of the file change only under the slot's lock, and its key is written last.
- A plan is only a saving. A worker that finds none, or another epoch's, works it out itself.
"""

import contextlib
import mmap
import os
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from safeclient.streaming._node.epoch_barrier import FIRST_PLAN_BYTE, PLAN_SLOTS, Epochs, Stamp

Ids = npt.NDArray[np.int64]

_SLOT_BYTES = 1 << 40
_MADV_REMOVE = 9
_KEY, _BYTES_EACH, _TAKEN = slice(0, 4), 4, 5


def share_of(
    epochs: Epochs, stamp: Stamp, worker: int, readers: int, plan: Callable[[], Ids], timeout: float
) -> Ids:
    """Row `worker` of what `plan` returns. The node's `readers` each ask for a row."""
    if readers == 1:
        return np.array(plan()[worker])
    state, number = epochs.state, stamp.epoch % PLAN_SLOTS
    slot, start = state["plans"][number], (number + 1) * _SLOT_BYTES
    key = [1, stamp.turn, stamp.epoch, stamp.offset]

    with state.lock(FIRST_PLAN_BYTE + number, timeout):
        if slot[_KEY].tolist() == key:
            share = np.empty(slot[_BYTES_EACH] // 8, np.int64)
            _transfer(os.preadv, state.fd, share, start + worker * share.nbytes)
        else:
            rows = np.ascontiguousarray(plan(), np.int64)
            share = rows[worker].copy()
            _discard(state.fd, slot, start)
            try:
                _transfer(os.pwritev, state.fd, rows.reshape(-1), start)
            except OSError:  # /dev/shm is full
                _discard(state.fd, slot, start)
                return np.asarray(share)
            slot[_BYTES_EACH], slot[_KEY] = share.nbytes, key
        slot[_TAKEN] += 1
        if slot[_TAKEN] >= readers:
            _discard(state.fd, slot, start)
        return np.asarray(share)


def _transfer(
    call: Callable[[int, list[memoryview], int], int], fd: int, ids: Ids, at: int
) -> None:
    rest = ids.view(np.uint8).data
    while len(rest):
        if not (count := call(fd, [rest], at)):
            raise EOFError("An epoch's order was cut short from outside")
        rest, at = rest[count:], at + count


def _discard(fd: int, slot: Ids, start: int) -> None:
    """Give the slot's memory back."""
    slot[:] = 0
    if (length := min(os.fstat(fd).st_size - start, _SLOT_BYTES)) > 0:
        with contextlib.suppress(OSError), mmap.mmap(fd, length, offset=start) as memory:
            memory.madvise(_MADV_REMOVE)
