"""What each rank has built, told to the others without a collective operation.

A collective would hang a dataset that is built before the process group, or on some ranks only.
So each rank overwrites one record of its own, in the group's store or else in the node's memory.
"""

import collections
import json
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from safeclient._errors import releasing_frames
from safeclient._os import launch
from safeclient._os.fork import ProcessLocal
from safeclient._os.node import lock_scope
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node.shared_state import ROOT, SharedState, digest, path_for

_REMEMBERED = 64
_RECORD_BYTES = 8192


class Fingerprint(NamedTuple):
    """Digests that tell whether two ranks mean the same dataset."""

    data: str
    folders: str
    order: str
    alone: bool  # whether the variables that streaming reads showed no other rank


class RankRecord(NamedTuple):
    node: str
    built: int
    latest: list[Fingerprint]

    def nth(self, ordinal: int, default: Fingerprint) -> Fingerprint | None:
        """None if it is yet to be built, and `default` if it was built too long ago."""
        back = self.built - ordinal
        if back < 0:
            return None
        return self.latest[-1 - back] if back < len(self.latest) else default


ReadRecords = Callable[[], list[RankRecord | None]]
"""Never waits. A rank that has published nothing gives None."""

# Kept until exit, since a rank may be asked about a dataset that it has dropped.
_node_records: ProcessLocal[dict[str, SharedState]] = ProcessLocal(dict)
# Forked ranks inherit these, and so agree on what was built before them.
_latest: collections.deque[Fingerprint] = collections.deque(maxlen=_REMEMBERED)
_built = 0


def note_built(fingerprint: Fingerprint) -> int:
    """Returns the dataset's ordinal in this process."""
    global _built
    _latest.append(fingerprint)
    _built += 1
    return _built


def publish_in_group(group: launch.Group) -> ReadRecords:
    store, keys = group.store, [f"safeclient/datasets/{rank}" for rank in range(group.size)]
    store.set(keys[group.rank], _own_record(_node_of(group)))
    return lambda: _parse(store.multi_get(keys) if store.check(keys) else [b""] * len(keys))


@releasing_frames
def publish_on_node(layout: Layout) -> ReadRecords:
    path = path_for("ranks", layout.job, layout.node, layout.per_node)
    fields = {"records": (f"S{_RECORD_BYTES}", layout.per_node)}
    state = _node_records.get().setdefault(path, SharedState(path, fields))
    with state.lock():
        state["records"][layout.local_rank] = _own_record(node="")

    @releasing_frames
    def read() -> list[RankRecord | None]:
        with state.lock():
            return _parse(state["records"])

    return read


def _node_of(group: launch.Group) -> str:
    """Ranks that share memory, and that the launcher counts as one node."""
    found = launch.placement(os.environ)
    first_rank = None
    if found and found.size == group.size and found.local_rank is not None:
        first_rank = group.rank - found.local_rank
    return digest(lock_scope(ROOT), first_rank)


def _own_record(node: str) -> bytes:
    return json.dumps(RankRecord(node, _built, list(_latest))).encode()


def _parse(records: Iterable[bytes]) -> list[RankRecord | None]:
    def parse(node: str, built: int, latest: list[Any]) -> RankRecord:
        return RankRecord(node, built, [Fingerprint(*each) for each in latest])

    return [parse(*json.loads(bytes(raw))) if raw else None for raw in records]
