"""An epoch's sample order, worked out by one worker of a node for all the others.

Working it out takes several times the memory of the order itself, so workers take turns.

Invariants:
- A buffer and its part of the file change only under its lock, and its key is written last.
- A plan is only a saving. A worker that finds none, or another epoch's, works it out itself.
"""

import mmap
import os
from collections.abc import Callable

import numpy as np

from safeclient._errors import releasing_frames
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files.atomic_file import write_at
from safeclient.streaming._compat.upstream import Ids
from safeclient.streaming._node.epoch_barrier import FIRST_PLAN_BYTE, PLAN_BUFFERS, EpochStart
from safeclient.streaming._node.shared_state import SharedState

_Plan = Callable[[], Ids]
_BUFFER_BYTES = 1 << 40
_MADV_REMOVE = 9
_KEY, _BYTES_EACH, _TAKEN = slice(0, 4), 4, 5


@releasing_frames
def share_of(
    state: SharedState, start: EpochStart, timeout: float, worker: int, readers: int, plan: _Plan
) -> Ids:
    """Row `worker` of what `plan` returns. The node's `readers` each ask for a row."""
    if readers == 1:
        return np.array(plan()[worker])
    number = start.epoch % PLAN_BUFFERS
    buffer, base = state["plans"][number], (number + 1) * _BUFFER_BYTES
    key = [1, start.turn, start.epoch, start.offset]

    with state.lock(FIRST_PLAN_BYTE + number, timeout):
        if buffer[_KEY].tolist() == key:
            size, path = int(buffer[_BYTES_EACH]), f"/proc/self/fd/{state.fd}"
            share = np.fromfile(path, np.int64, size // 8, offset=base + worker * size)
            if share.nbytes < size:
                raise EOFError("An epoch's order was cut short from outside")
        else:
            rows = np.ascontiguousarray(plan(), np.int64)
            share = rows[worker].copy()
            _discard(state.fd, buffer, base)
            try:
                write_at(state.fd, rows.reshape(-1).view(np.uint8).data, base)
            except unless_interrupt(OSError):  # /dev/shm is full
                _discard(state.fd, buffer, base)
                return np.asarray(share)
            buffer[_BYTES_EACH], buffer[_KEY] = share.nbytes, key
        buffer[_TAKEN] += 1
        if buffer[_TAKEN] >= readers:
            _discard(state.fd, buffer, base)
        return np.asarray(share)


def _discard(fd: int, buffer: Ids, start: int) -> None:
    """Give the buffer's memory back."""
    buffer[:] = 0
    if (length := min(os.fstat(fd).st_size - start, _BUFFER_BYTES)) > 0:
        with ignoring(OSError), mmap.mmap(fd, length, offset=start) as memory:
            memory.madvise(_MADV_REMOVE)
