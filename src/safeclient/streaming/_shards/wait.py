"""Waiting for another reader's download: how long, and what to raise if it fails."""

import json
import time

import numpy as np

from safeclient import _errors
from safeclient._errors import NoProgressError, SafeClientError, TransferError
from safeclient._os.partial_files import last_staged_write
from safeclient.streaming._compat.upstream import PREPARING, DatasetBase
from safeclient.streaming._download import shown, stall_timeout
from safeclient.streaming._node.shared_state import SharedState
from safeclient.streaming._stream import Stream

_POLL_SECONDS = 0.005
_LOOK_FOR_PROGRESS_EVERY = 0.2


def publish_failure(state: SharedState, shard_id: int, error: SafeClientError) -> None:
    """Tell those who wait, or each would sit through the same failure in turn."""
    failures = state["failures"]
    record = [int(shard_id), time.time_ns(), type(error).__name__, str(error)]
    failures[shard_id % len(failures)] = json.dumps(record).encode()


class Watch:
    """Ends a wait on downloads that have stood still for longer than their owners would allow."""

    def __init__(self, dataset: DatasetBase, state: SharedState) -> None:
        self._dataset, self._states, self._failures = dataset, state["states"], state["failures"]
        self._began_ns = time.time_ns()
        self._seen: dict[int, float] = {}
        self._looked = self._moved = time.monotonic()

    def raise_if_failed(self, shard_id: int) -> None:
        """Raise what another reader's download of the shard has raised during this wait."""
        try:
            failed, at, kind, message = json.loads(self._failures[shard_id % len(self._failures)])
        except ValueError:  # none, torn or too long
            return
        if failed == shard_id and at >= self._began_ns:
            raise getattr(_errors, kind, TransferError)(message)

    def pause(self, shard_id: int) -> None:
        time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        if now - self._looked < _LOOK_FOR_PROGRESS_EVERY:
            return
        self._looked, dataset = now, self._dataset
        preparing = [int(each) for each in np.flatnonzero(self._states == PREPARING)]
        awaited = [shard_id] if shard_id in preparing else preparing  # or for the room they hold
        seen, allowed = {}, 0.0
        for each in awaited:
            stream = stream_of(dataset, each)
            seen[each] = last_staged_write(
                stream._local_path(), stream._label(dataset.shards[each])
            )
            attempts = max(stream.download_retry, 1)
            allowed = max(allowed, attempts * (stall_timeout(stream.download_timeout) + 1))
        if seen != self._seen or not awaited:
            self._seen, self._moved = seen, now
        elif now - self._moved > allowed:
            raise NoProgressError(
                f"Gave up waiting for {url_of(dataset, shard_id)}: another reader's download of "
                f"{url_of(dataset, awaited[0])} has stood still for {allowed:.0f} s"
            )


def stream_of(dataset: DatasetBase, shard_id: int) -> Stream:
    stream: Stream = dataset.streams[dataset.stream_per_shard[shard_id]]
    return stream


def url_of(dataset: DatasetBase, shard_id: int) -> str:
    stream = stream_of(dataset, shard_id)
    return shown(stream._remote_path(stream._label(dataset.shards[shard_id])))
