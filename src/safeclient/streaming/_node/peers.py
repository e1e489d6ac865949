"""What each rank has built, told to the others without a collective operation.

A collective would hang a dataset that is built before the process group, or on some ranks only.
So each rank overwrites one post of its own, in the group's store or else in the node's memory.
"""

import collections
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from safeclient._os.fork import ProcessLocal
from safeclient.streaming._node.shared_state import SharedState, path_for

_REMEMBERED = 64
_POST_BYTES = 8192


class Description(NamedTuple):
    """Digests that tell whether two ranks mean the same dataset."""

    data: str
    folders: str
    order: str
    alone: bool  # whether the variables that streaming reads showed no other rank


class Post(NamedTuple):
    node: str
    built: int
    latest: list[Description]

    def nth(self, ordinal: int, default: Description) -> Description | None:
        """None if it is yet to be built, and `default` if it was built too long ago."""
        back = self.built - ordinal
        if back < 0:
            return None
        return self.latest[-1 - back] if back < len(self.latest) else default


class Board(Protocol):
    def put(self, rank: int, post: bytes) -> None: ...

    def get(self, ranks: Sequence[int]) -> list[bytes]:
        """Never waits. What has not been posted is empty."""


class StoreBoard:
    def __init__(self, store: Any) -> None:
        self._store = store

    def put(self, rank: int, post: bytes) -> None:
        self._store.set(f"safeclient/datasets/{rank}", post)

    def get(self, ranks: Sequence[int]) -> list[bytes]:
        keys = [f"safeclient/datasets/{rank}" for rank in ranks]
        if self._store.check(keys):
            return [bytes(post) for post in self._store.multi_get(keys)]
        return [b""] * len(keys)


# Kept until exit, since a rank may be asked about a dataset that it has dropped.
_node_boards: ProcessLocal[dict[str, SharedState]] = ProcessLocal(dict)


class NodeBoard:
    def __init__(self, job: str, node: int, ranks: int) -> None:
        path = path_for("ranks", job, node, ranks)
        fields = {"posts": (f"S{_POST_BYTES}", ranks)}
        self._state, self._ranks = (
            _node_boards.get().setdefault(path, SharedState(path, fields)),
            ranks,
        )

    def put(self, rank: int, post: bytes) -> None:
        with self._state.lock():
            self._state["posts"][rank % self._ranks] = post

    def get(self, ranks: Sequence[int]) -> list[bytes]:
        with self._state.lock():
            return [bytes(self._state["posts"][rank % self._ranks]) for rank in ranks]


# Forked ranks inherit these, and so agree on what was built before them.
_latest: collections.deque[Description] = collections.deque(maxlen=_REMEMBERED)
_built = 0


def record(description: Description) -> int:
    """Returns the dataset's ordinal in this process."""
    global _built
    _latest.append(description)
    _built += 1
    return _built


def publish(board: Board, rank: int, node: str = "") -> None:
    board.put(rank, os.fsencode(json.dumps(Post(node, _built, list(_latest)))))


def read(board: Board, ranks: Sequence[int]) -> list[Post | None]:
    return [_parse(raw) if raw else None for raw in board.get(ranks)]


def _parse(raw: bytes) -> Post:
    node, built, latest = json.loads(raw)
    return Post(node, built, [Description(*each) for each in latest])
