"""Who downloads each item that several ranks need, and in which round it is passed on. No I/O.

Invariants:
- A rank gets only pieces that it needs, and at most `_ROUND_SIZE` bytes of them in a round.
- Any two ranks have their common pieces in the same rounds and in the same order.
- A rank gets the pieces of an item that was cut in their order, with no other piece between them.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from safeclient.torch._checkpoint.items import Place, requests_for

_ROUND_SIZE = 64 * 2**20
_CUT_SIZE = 8 * 2**20


class Piece(NamedTuple):
    places: list[Place]  # of whole items that lie together, or of the one item that was cut
    cut: range | None  # within that item
    ranks: tuple[int, ...]
    owner: int  # the one of `ranks` that downloads it

    @property
    def size(self) -> int:
        return len(self.cut) if self.cut else self.places[-1].end - self.places[0].start


Rounds = list[list[Piece]]


def plan_rounds(needs: list[list[Place]]) -> list[Rounds]:
    """For each rank. All have the same number of rounds."""
    queues = _queues(needs)
    plans: list[Rounds] = [[] for _ in needs]
    while queues:
        room = [_ROUND_SIZE] * len(needs)
        for plan in plans:
            plan.append([])
        for queue in sorted(queues, key=_is_in_mid_item, reverse=True):
            ranks, taken = queue[0].ranks, []
            left = free = min(room[rank] for rank in ranks)
            while queue and queue[0].size <= left:
                taken.append(queue.popleft())
                left -= taken[-1].size
            for rank in ranks:
                plans[rank][-1] += taken
                room[rank] = 0 if _is_in_mid_item(queue) else room[rank] - (free - left)
        queues = [queue for queue in queues if queue]
    return plans


def _is_in_mid_item(queue: collections.deque[Piece]) -> bool:
    return bool(queue and queue[0].cut and queue[0].cut.start)


def _queues(needs: list[list[Place]]) -> list[collections.deque[Piece]]:
    """One for each set of ranks that have items in common."""
    needed_by = collections.defaultdict[Place, list[int]](list)
    for rank, places in enumerate(needs):
        for place in places:
            needed_by[place].append(rank)
    common = collections.defaultdict[tuple[int, ...], list[Place]](list)
    for place, needing in needed_by.items():
        if len(needing) > 1 and place.size:
            common[tuple(needing)].append(place)
    downloaded, queues = [0] * len(needs), []
    for ranks, places in common.items():
        queues.append(collections.deque[Piece]())
        for request, cut in _cut(requests_for(places)):
            piece = Piece(request, cut, ranks, min(ranks, key=downloaded.__getitem__))
            downloaded[piece.owner] += piece.size
            queues[-1].append(piece)
    return queues


def _cut(requests: list[list[Place]]) -> Iterator[tuple[list[Place], range | None]]:
    for request in requests:
        if request[-1].end - request[0].start <= _ROUND_SIZE:
            yield request, None
            continue
        for place in request:
            for start in range(0, place.size, _CUT_SIZE):
                yield [place], range(start, min(start + _CUT_SIZE, place.size))


def hops(piece: Piece, rank: int) -> Iterator[tuple[int, int, int]]:
    """The step, sender and receiver of each transfer of the piece that `rank` takes part in.

    Each step doubles the ranks that have it, so the owner of a thousand ranks' piece sends it ten
    times.
    """
    ranks, count = piece.ranks, len(piece.ranks)
    at = ranks.index(rank)
    from_owner = (at - ranks.index(piece.owner)) % count
    for step in range((count - 1).bit_length()):
        reach = 2**step
        if reach <= from_owner < 2 * reach:
            yield step, ranks[at - reach], rank
        elif from_owner < min(reach, count - reach):
            yield step, rank, ranks[(at + reach) % count]
