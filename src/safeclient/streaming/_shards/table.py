"""What a dataset knows of its shards, and the table that all readers of its folders share."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from safeclient._errors import from_os_error
from safeclient.streaming._compat.dataloader import is_pickled_for_a_child
from safeclient.streaming._node.shared_state import FIRST_FREE_BYTE, ByteLock, SharedState, path_for

READERS = 256
PINNING_BYTE, _LIMIT_BYTE, FIRST_READER_BYTE = range(FIRST_FREE_BYTE, FIRST_FREE_BYTE + 3)
FIRST_CLAIM_BYTE = FIRST_READER_BYTE + READERS
_MOST_EXPECTED = 1024


class ShardFacts:
    """The table belongs to the folders and not to a job, so it needs no ranks to be found."""

    def __init__(self, dataset: Any) -> None:
        keeps_zip = np.array([stream.safe_keep_zip for stream in dataset.streams])
        refetchable = np.array([stream._can_fetch_again() for stream in dataset.streams])
        self.evictable = refetchable[dataset.stream_per_shard]
        self.peak_bytes = np.array([shard.get_max_size() for shard in dataset.shards], np.int64)
        raw_bytes = np.array([shard.get_raw_size() for shard in dataset.shards], np.int64)
        self.kept_bytes = np.where(keeps_zip[dataset.stream_per_shard], self.peak_bytes, raw_bytes)
        self.index_bytes: int = sum(stream.get_index_size() for stream in dataset.streams)
        self.set_folders(dataset.streams)

    def set_folders(self, streams: Sequence[Any]) -> None:
        """The table is looked up at its next use, on whichever machine that is."""
        self._folders = [(stream._local_path(), stream.remote) for stream in streams]
        self._state: SharedState | None = None
        self._limit_lock: ByteLock | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = self._state if is_pickled_for_a_child() else None
        return vars(self) | {"_limit_lock": None, "_state": state}

    @property
    def state(self) -> SharedState:
        if self._state is None:
            count = len(self.peak_bytes)
            folders = [(_identify(folder), remote) for folder, remote in self._folders]
            self._state = SharedState(
                path_for("shards", folders, self.peak_bytes.tobytes()),
                {
                    "counted": (np.bool_, 1),
                    "usage": (np.int64, 1),
                    "limit": (np.int64, 1),
                    "states": (np.uint8, count),
                    "times": (np.uint64, count),
                    "checked_bytes": (np.int64, count),
                    "downloads": (np.int64, count),
                    "expected": (np.int32, (READERS, min(count, _MOST_EXPECTED))),
                    "expected_until": (np.int64, READERS),
                    "failures": ("S2048", 16),
                },
            )
        return self._state

    def publish_limit(self, limit: int) -> None:
        """For as long as this dataset lives, it also binds those that name none."""
        self.state["limit"][0] = limit
        self._limit_lock = self._limit_lock or self.state.try_lock(_LIMIT_BYTE, shared=True)

    def limit_of_others(self) -> int:
        limit = int(self.state["limit"][0])
        return limit if limit and self.state.is_locked(_LIMIT_BYTE) else 0


class SharedColumn:
    """One of the table's arrays, with the interface of streaming's `SharedArray`."""

    def __init__(self, facts: ShardFacts, name: str) -> None:
        self._facts, self._name = facts, name

    def numpy(self) -> npt.NDArray[Any]:
        return self._facts.state[self._name]

    def __len__(self) -> int:
        return len(self.numpy())

    def __getitem__(self, index: Any) -> Any:
        return self.numpy()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.numpy()[index] = value


def _identify(folder: str) -> tuple[object, ...]:
    """Containers can have one path for two folders."""
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
        status = os.stat(folder)
    except OSError as error:
        raise from_os_error(error, f"Cannot keep shards in {folder}") from error
    return status.st_dev, status.st_ino
