"""Noticing that nodes are in different epochs. It never waits for another node.

Nodes agree as long as they make the same iterators. Where they do not, each would read its share
of another shuffle, so samples would be lost without a sign.
"""

from safeclient._errors import SafeClientError
from safeclient._os import launch

_RULE = "Every rank has to make the same iterators over the dataset, and load the same state."


class OtherNodes:
    """Used by the first rank of each node. Reads are numbered in the order in which they begin."""

    def __init__(self, dataset: str, ranks: int) -> None:
        self._dataset, self._ranks = dataset, ranks
        self._reads = 0
        self._barely_begun: int | None = None

    def begin(self, start: str, can_be_left: bool) -> int:
        """Compare where this read starts. Returns its number."""
        self._reads += 1
        left, self._barely_begun = self._barely_begun, self._reads if can_be_left else None
        if (theirs := self._first(f"start/{self._reads}", start)) != start:
            raise SafeClientError(f"This node starts at {start}, but another at {theirs}. {_RULE}")
        if left:
            self._end(left, "left")
        return self._reads

    def pass_half_way(self, read: int) -> None:
        if self._barely_begun == read:
            self._barely_begun = None

    def finish(self, read: int) -> None:
        self.pass_half_way(read)
        self._end(read, "finished")

    def _end(self, read: int, how: str) -> None:
        if self._first(f"end/{read}", how) != how:
            raise SafeClientError(
                "One node has read its whole share of an epoch that another left at its start, so "
                f"that epoch is incomplete. {_RULE}"
            )

    def _first(self, key: str, value: str) -> str:
        """The value that the first node to get here gave."""
        group = launch.process_group()
        if not (group and group.store and group.size == self._ranks):
            return value
        found = group.store.compare_set(f"safeclient/{self._dataset}/{key}", "", value)
        return bytes(found).decode()
