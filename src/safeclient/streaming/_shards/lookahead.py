"""Which shards the node's readers are about to need. It only steers eviction.

Invariant: a reader writes only the row whose byte it holds, so none can clear another's, and
none ever waits.
"""

import time

import numpy as np
import numpy.typing as npt

from safeclient.streaming._node.shared_state import SharedState
from safeclient.streaming._shards.table import FIRST_READER_BYTE, READERS

_EXPECTED_FOR_NS = 60 * 10**9  # so that the plans of a dead or paused reader are forgotten


class Expectations:
    """One reader's. Beyond the last row, readers go without."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        free = (row for row in range(READERS) if not state.is_locked(FIRST_READER_BYTE + row))
        locks = ((row, state.try_lock(FIRST_READER_BYTE + row)) for row in free)
        self._row, self._lock = next((each for each in locks if each[1]), (0, None))

    def set(self, shard_ids: npt.NDArray[np.int64]) -> None:
        """The soonest first, and at least one."""
        if self._lock and self._lock.is_held:
            row = self._state["expected"][self._row]
            row[:] = np.resize(shard_ids, len(row))
            self._state["expected_until"][self._row] = time.time_ns() + _EXPECTED_FOR_NS

    def close(self) -> None:
        if self._lock and self._lock.is_held:
            self._state["expected_until"][self._row] = 0
            self._lock.close()


def expected_shards(state: SharedState) -> npt.NDArray[np.bool_]:
    expected = np.zeros(len(state["states"]), np.bool_)
    expected[state["expected"][state["expected_until"] > time.time_ns()]] = True
    return expected
