"""Which shards to evict for a new one. A pure decision."""

import enum

import numpy as np
import numpy.typing as npt

_IN_USE_SECONDS = 0.05


class Priority(enum.Enum):
    PREFETCH = "may take only shards that no reader expects to need"
    DEMAND = "may also take expected shards that nobody is reading just now"
    OVERDUE = "may take any shard"


def choose_victims(
    shortfall: int,
    sizes: npt.NDArray[np.int64],
    idle_seconds: npt.NDArray[np.float64],
    expected: npt.NDArray[np.bool_],
    priority: Priority,
) -> list[int] | None:
    """Positions to evict to free `shortfall` bytes, or None if the caller has to wait.

    A reader that waits for an expected shard to be finished with may wait for ever: that shard's
    worker stands still until the training loop has had this one's batch.
    """
    allowed = ~expected | (priority is Priority.OVERDUE)
    if priority is Priority.DEMAND:
        allowed |= idle_seconds > _IN_USE_SECONDS
    order = np.lexsort((-idle_seconds, expected))
    order = order[allowed[order]]
    enough = int(np.searchsorted(np.cumsum(sizes[order]), shortfall)) + 1
    return [int(position) for position in order[:enough]] if enough <= len(order) else None
