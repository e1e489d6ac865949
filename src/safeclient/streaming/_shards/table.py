"""The sizes of a dataset's shards, and their state, which all readers of its folders share.

Invariant: a reader writes only the lookahead row whose byte it holds, so none can clear
another's, and none ever waits for one.
"""

import contextlib
import json
import os
import time
from typing import Any

import numpy as np
import numpy.typing as npt

from safeclient import _errors
from safeclient._errors import SafeClientError, TransferError, from_os_error
from safeclient._job.signed_urls import as_stored
from safeclient.streaming._compat.dataloader import is_pickled_for_a_child
from safeclient.streaming._compat.upstream import Ids
from safeclient.streaming._node.shared_state import (
    FIRST_FREE_BYTE,
    ByteLock,
    SharedState,
    digest,
    path_for,
)
from safeclient.streaming._shards.local import (
    LocalShard,
    can_fetch_again,
    local_path,
    may_change,
    snapshot_of,
)

_LAYOUT = 2  # of the arrays, so that a job of another release never joins them
_READERS = 256
PINNING_BYTE, _LIMIT_BYTE, _FIRST_READER_BYTE = range(FIRST_FREE_BYTE, FIRST_FREE_BYTE + 3)
FIRST_CLAIM_BYTE = _FIRST_READER_BYTE + _READERS
_MOST_EXPECTED = 1024
_EXPECTED_FOR_NS = 60 * 10**9  # so that the plans of a dead or paused reader are forgotten
_FAILURES = 16


class ShardTable:
    """It belongs to the folders and not to a job, so it needs no ranks to be found."""

    def __init__(self, dataset: Any) -> None:
        streams = dataset.streams
        keeps_zip = np.array([stream.safe_keep_zip for stream in streams])
        refetchable = np.array([can_fetch_again(stream) for stream in streams])
        self.evictable = refetchable[dataset.stream_per_shard]
        self.peak_bytes = np.array([shard.get_max_size() for shard in dataset.shards], np.int64)
        raw_bytes = np.array([shard.get_raw_size() for shard in dataset.shards], np.int64)
        self.kept_bytes = np.where(keeps_zip[dataset.stream_per_shard], self.peak_bytes, raw_bytes)
        self.index_bytes = 0
        for stream in streams:
            with contextlib.suppress(FileNotFoundError):  # an unchecked one may have no index yet
                self.index_bytes += stream.get_index_size()
        self._folders = [(local_path(stream), as_stored(stream.remote)) for stream in streams]
        self._state: SharedState | None = None
        self._checks: SharedState | None = None
        self._limit_lock: ByteLock | None = None
        # What the data is now is what the dataset reads from here on.
        self.originals = np.zeros(len(self.peak_bytes), np.int64)
        for shard_id in np.flatnonzero(~self.evictable):
            if may_change(stream := streams[dataset.stream_per_shard[shard_id]]):
                shard = LocalShard(stream, dataset.shards[shard_id])
                self.originals[shard_id] = shard.original_signature()
        scopes = [snapshot and snapshot.scope for snapshot in map(snapshot_of, streams)]
        self._scope = digest(scopes, self.originals.tobytes())

    def __getstate__(self) -> dict[str, Any]:
        shared = {} if is_pickled_for_a_child() else {"_state": None, "_checks": None}
        return vars(self) | {"_limit_lock": None} | shared

    @property
    def checks(self) -> SharedState:
        """What is known of the files, which only readers of the same version share."""
        if self._checks is None:
            count = len(self.peak_bytes)
            self._checks = SharedState(
                path_for("shards", self.state.path, self._scope),
                {"signatures": (np.int64, count), "crcs": (np.int64, count)},
            )
        return self._checks

    @property
    def state(self) -> SharedState:
        if self._state is None:
            count = len(self.peak_bytes)
            folders = [(_identify(folder), remote) for folder, remote in self._folders]
            self._state = SharedState(
                path_for("shards", _LAYOUT, folders, self.peak_bytes.tobytes()),
                {
                    "counted": (np.bool_, 1),
                    "usage": (np.int64, 1),
                    "limit": (np.int64, 1),
                    "states": (np.uint8, count),
                    "times": (np.uint64, count),
                    "downloads": (np.int64, count),
                    "expected": (np.int32, (_READERS, min(count, _MOST_EXPECTED))),
                    "expected_until": (np.int64, _READERS),
                    "failures": ("S2048", _FAILURES),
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

    def publish_failure(self, shard_id: int, error: SafeClientError) -> None:
        """Tell those who wait, or each would sit through the same failure in turn."""
        record = [int(shard_id), time.time_ns(), type(error).__name__, str(error)]
        self.state["failures"][shard_id % _FAILURES] = json.dumps(record).encode()

    def raise_if_failed(self, shard_id: int, since_ns: int) -> None:
        failed, at, kind, message = -1, 0, "", ""
        with contextlib.suppress(ValueError):  # none, torn or too long
            failed, at, kind, message = json.loads(self.state["failures"][shard_id % _FAILURES])
        if failed == shard_id and at >= since_ns:
            raise getattr(_errors, kind, TransferError)(message)

    def expected(self) -> npt.NDArray[np.bool_]:
        """Which shards are in some reader's lookahead."""
        expected = np.zeros(len(self.peak_bytes), np.bool_)
        expected[self.state["expected"][self.state["expected_until"] > time.time_ns()]] = True
        return expected


class Lookahead:
    """The shards that one reader needs next. It only steers eviction, so some may go without."""

    def __init__(self, table: ShardTable) -> None:
        self._state = state = table.state
        state.keep()
        table.checks.keep()
        free = (row for row in range(_READERS) if not state.is_locked(_FIRST_READER_BYTE + row))
        locks = ((row, state.try_lock(_FIRST_READER_BYTE + row)) for row in free)
        self._row, self._lock = next((each for each in locks if each[1]), (0, None))

    def set(self, shard_ids: Ids) -> None:
        """The soonest first, and at least one."""
        if self._lock and self._lock.is_open:
            row = self._state["expected"][self._row]
            row[:] = np.resize(shard_ids, len(row))
            self._state["expected_until"][self._row] = time.time_ns() + _EXPECTED_FOR_NS

    def close(self) -> None:
        if self._lock and self._lock.is_open:
            self._state["expected_until"][self._row] = 0
            self._lock.close()


def _identify(folder: str) -> tuple[object, ...]:
    """Containers can have one path for two folders."""
    try:
        os.makedirs(folder, exist_ok=True)
        status = os.stat(folder)
    except OSError as error:
        raise from_os_error(error, f"Cannot keep shards in {folder}") from error.__cause__
    return status.st_dev, status.st_ino
