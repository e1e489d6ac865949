"""Noticing that nodes have different datasets or epochs. It never waits for another node.

Nodes agree as long as they make the same iterators. Where they do not, each would read its share
of another shuffle, so samples would be lost without a sign. An epoch that one node has only peeked
at is no such sign, so each node posts its first outcome of each epoch: left at its start, or read.
"""

import collections

from safeclient._errors import SafeClientError
from safeclient.streaming._node import peers
from safeclient.streaming._node.peers import Fingerprint, first_posted

_RULE = "Every rank has to make the same iterators over the dataset, and load the same state."
_MOST_SKIPS_POSTED = 4

Read = tuple[int, int]
"""An epoch, and how often the node has begun it before."""


def difference_from_first(
    mine: Fingerprint, ordinal: int, ranks: int, are_copies: bool
) -> str | None:
    """How this rank's nth dataset to be read differs from that of the first node to start it."""
    own = peers.own_record()
    posted = first_posted(f"dataset/{ordinal}", own.decode(), ranks).encode()
    ours, first = peers.parse_records([own, posted])
    assert ours and first
    theirs = first.nth_started(ordinal, mine) or mine
    # A node that peeks at a dataset by itself starts its datasets in another order.
    if first.may_have_built(lambda each: not mine.difference(each, are_copies)):
        return None
    if ours.may_have_built(lambda each: not theirs.difference(each, are_copies)):
        return None
    return mine.difference(theirs, are_copies)


class CrossNodeCheck:
    """Used by the first rank of each node."""

    def __init__(self, dataset: str, ranks: int) -> None:
        self._dataset, self._ranks = dataset, ranks
        self._begun: collections.Counter[int] = collections.Counter()
        self._next_epoch = 0
        self._barely_begun: Read | None = None
        self._posted: set[Read] = set()

    def begin(self, epoch: int, offset: int, seed: int | None, can_be_left: bool) -> Read:
        """Compare where this read starts. Without a shuffle, pass epoch 0 and no seed."""
        if not self._begun:
            self._compare_start("first", f"sample {offset}")
        read = epoch, self._begun[epoch]
        self._begun[epoch] += 1
        shuffle = "" if seed is None or offset else f" of epoch {epoch} with shuffle_seed {seed}"
        self._compare_start(read, f"sample {offset}{shuffle}")
        skipped = range(self._next_epoch, epoch)
        self._next_epoch = max(self._next_epoch, epoch + 1)
        left = [(each, 0) for each in (*skipped[:1], *skipped[-_MOST_SKIPS_POSTED:])]
        left += filter(None, [self._barely_begun])
        self._barely_begun = read if can_be_left else None
        for each in left:
            self._post(each, "left")
        return read

    def go_beyond_a_peek(self, read: Read) -> None:
        if self._barely_begun == read:
            self._barely_begun = None

    def count_as_read(self, read: Read) -> None:
        self.go_beyond_a_peek(read)
        self._post(read, "read")

    def _compare_start(self, key: object, start: str) -> None:
        if (theirs := self._first(f"start/{key}", start)) != start:
            raise SafeClientError(f"This node starts at {start}, but another at {theirs}. {_RULE}")

    def _post(self, read: Read, outcome: str) -> None:
        if read not in self._posted:
            self._posted.add(read)
            if self._first(f"outcome/{read}", outcome) != outcome:
                raise SafeClientError(
                    f"One node reads its share of epoch {read[0]}, which another has left at its "
                    f"start, so that epoch is incomplete. {_RULE}"
                )

    def _first(self, key: str, value: str) -> str:
        return first_posted(f"{self._dataset}/{key}", value, self._ranks)
