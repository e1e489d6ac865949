"""What each rank has built and started to read, told to the others without a collective operation.

A collective would hang a dataset that is built before the process group, or on some ranks only.
So each rank overwrites one record of its own, in the group's store or else in the node's memory.
"""

import collections
import json
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import releasing_frames
from safeclient._job import launch
from safeclient._local_files.node import lock_scope
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node.shared_state import ROOT, SharedState, digest, path_for

_BUILT_REMEMBERED, _STARTED_REMEMBERED = 64, 16
_RECORD_BYTES = 16384

MIXES_DIFFER = "differ in epoch_size, replication, or the streams' weights or sampling"
ORDERS_DIFFER = (
    "differ in `shuffle`, its seed or another setting of the order, such as num_canonical_nodes"
)


class Fingerprint(NamedTuple):
    """Digests that tell whether two ranks mean the same dataset."""

    data: str
    folders: str
    order: str
    alone: bool  # whether the variables that streaming reads showed no other rank
    # The defaults let the fingerprint in an old pickle load.
    mix: str = ""  # how many samples an epoch takes from each stream, and how
    shards: str = ""  # their sizes
    remotes: str = ""  # whatever their order
    contents: str = ""  # equal for copies of the data, where that can be told

    @property
    def on_node(self) -> tuple[str, ...]:
        """Equal in ranks that share a folder. Their first rank decides the order."""
        return self.data, self.folders, self.mix

    def difference(self, other: "Fingerprint", are_copies: bool) -> str | None:
        """Why ranks with folders of their own cannot share one epoch of these two datasets."""
        is_reordered = self.remotes == other.remotes and self.data != other.data
        if self.shards != other.shards or is_reordered:
            return "have different datasets, or list their streams in another order"
        if self.mix != other.mix:
            return MIXES_DIFFER
        if self.order != other.order:
            return ORDERS_DIFFER
        if self.contents != other.contents and not are_copies:
            return "have different datasets, unless their remotes are copies of each other"
        return None


class RankRecord(NamedTuple):
    node: str
    built: list[Fingerprint]
    started: list[Fingerprint]
    starts: int

    def nth_started(self, ordinal: int, default: Fingerprint) -> Fingerprint | None:
        """None if it is yet to come, and `default` if it was too long ago."""
        back = self.starts - ordinal
        if back < 0:
            return None
        return self.started[-1 - back] if back < len(self.started) else default

    def may_have_built(self, is_alike: Callable[[Fingerprint], bool]) -> bool:
        """True also where it has built too many datasets to remember."""
        return len(self.built) == _BUILT_REMEMBERED or any(map(is_alike, self.built))


ReadRecords = Callable[[], list[RankRecord | None]]
"""Never waits. A rank that has published nothing gives None."""

# Kept until exit, since a rank may be asked about a dataset that it has dropped.
_node_records: ProcessLocal[dict[str, SharedState]] = ProcessLocal(dict)


class _History:
    """Forked ranks inherit it, and so agree on what came before them."""

    def __init__(self) -> None:
        self.built: collections.deque[Fingerprint] = collections.deque(maxlen=_BUILT_REMEMBERED)
        self.started: collections.deque[Fingerprint] = collections.deque(maxlen=_STARTED_REMEMBERED)
        self.starts = 0
        self.has_split = False

    def start(self, fingerprint: Fingerprint) -> int:
        """A rank's nth dataset to be read is every other rank's nth, whatever each has built."""
        self.started.append(fingerprint)
        self.starts += 1
        return self.starts


history = _History()


def first_posted(key: str, value: str, ranks: int) -> str:
    """The value that the first rank to get here gave. Without a group of `ranks`, it is `value`."""
    group = launch.process_group()
    if not (group and group.store and group.size == ranks):
        return value
    # torchrun keeps its store over a restart, and counts none where only the nodes have changed.
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{ranks}"
    return bytes(group.store.compare_set(f"safeclient/{attempt}/{key}", "", value)).decode()


def publish_in_group(group: launch.Group) -> ReadRecords:
    store, keys = group.store, [f"safeclient/datasets/{rank}" for rank in range(group.size)]
    store.set(keys[group.rank], own_record(_node_of(group)))
    return lambda: parse_records(store.multi_get(keys) if store.check(keys) else [b""] * len(keys))


@releasing_frames
def publish_on_node(layout: Layout) -> ReadRecords:
    path = path_for("ranks", layout.job, layout.node, layout.per_node)
    fields = {"records": (f"S{_RECORD_BYTES}", layout.per_node)}
    state = _node_records.get().setdefault(path, SharedState(path, fields))
    with state.lock():
        state["records"][layout.local_rank] = own_record()

    @releasing_frames
    def read() -> list[RankRecord | None]:
        with state.lock():
            return parse_records(state["records"])

    return read


def _node_of(group: launch.Group) -> str:
    """Ranks that share memory, and that the launcher counts as one node."""
    found = launch.placement(os.environ)
    first_rank = None
    if found and found.size == group.size and found.local_rank is not None:
        first_rank = group.rank - found.local_rank
    return digest(lock_scope(ROOT), first_rank)


def own_record(node: str = "") -> bytes:
    record = RankRecord(node, list(history.built), list(history.started), history.starts)
    return json.dumps(record).encode()


def parse_records(records: Iterable[bytes]) -> list[RankRecord | None]:
    def parse(node: str, built: list[Any], started: list[Any], starts: int) -> RankRecord:
        built, started = ([Fingerprint(*each) for each in some] for some in (built, started))
        return RankRecord(node, built, started, starts)

    return [parse(*json.loads(bytes(raw))) if raw else None for raw in records]
