"""Items that several ranks need: one downloads each, and the process group passes it on.

Invariants:
- No rank starts a collective until all of the group are known to have come to `load_together`.
  They meet in the group's store, where one that never comes holds nobody up for long.
- Before each round, and after the last, all ranks agree on whether one has failed. Whatever can
  fail on one rank alone is done between a round's transfers and the next agreement.
- An owner verifies whole items before it sends them. Each rank verifies an item that was cut.
- Only the caller's thread uses the group.
"""

import collections
import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import polls
from safeclient._errors import InvalidArgumentError, SafeClientError, TransferError
from safeclient._util.buffers import new_buffer
from safeclient.torch._checkpoint import compat
from safeclient.torch._checkpoint.items import Item, ItemLoader, Place
from safeclient.torch._checkpoint.rounds import Piece, Rounds, hops, plan_rounds
from safeclient.torch._checkpoint.side_file import crc_of

_log = logging.getLogger("safeclient")
_SECONDS_TO_MEET = 20.0  # the ranks have all just left a collective of torch's

_Arrival = tuple[Piece, memoryview]


class GroupId(NamedTuple):
    """The same on all ranks of a group, and small however many they are."""

    name: str
    size: int
    members: int  # a hash of their ranks

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "GroupId":
        return cls(group.group_name, group.size(), hash(tuple(dist.get_process_group_ranks(group))))


def check_all_are_loading(groups: list[GroupId | None]) -> None:
    """`groups` has the `share_with` of each rank of one `dcp.load`."""
    for group, count in collections.Counter(groups).items():
        if group and count != group.size:
            raise InvalidArgumentError(
                f"share_with is a group of {group.size} ranks, and only {count} of them pass it in "
                "this load. On each rank, write dcp.load(state, process_group=group, "
                "storage_reader=CheckpointReader(url, share_with=group))"
            )


def load_together(
    group: dist.ProcessGroup, load_id: str, loader: ItemLoader, items: dict[Place, Item]
) -> dict[Place, Item]:
    """Returns the items that are left for this rank to load alone."""
    if not _all_have_come(group, load_id):
        _log.warning("a rank of share_with has not come to load its part, so each loads alone")
        return items
    exchange, left = _Exchange(group), dict(items)
    if not (rounds := exchange.plan(list(items))):
        return left
    own = [piece for pieces in rounds for piece in pieces if piece.owner == group.rank()]
    requests = (
        [items[place].part(piece.cut) if piece.cut else items[place] for place in piece.places]
        for piece in own
    )
    with exchange, contextlib.closing(loader.fetch_ahead(requests)) as downloads:
        arrivals = itertools.chain.from_iterable(exchange.run(each, downloads) for each in rounds)
        for piece, data in arrivals:
            arrived = [left.pop(place) for place in piece.places]
            if not piece.cut:
                loader.load(arrived, data)
            elif not _load_cut(loader, arrived[0], _CutItem(data, arrivals)):
                left[piece.places[0]] = arrived[0]
    # Checksums tell two versions of a file apart, and another writer's checkpoint has none.
    unverified = {place.file for place, item in items.items() if item.crc is None}
    for etags in exchange.gather({k: v for k, v in loader.etags.items() if k in unverified}):
        for file, etag in etags.items():
            loader.check_version(file, etag)
    return left


def _all_have_come(group: dist.ProcessGroup, load_id: str) -> bool:
    """The first answer that is stored holds for all, also for a rank that comes later."""
    store, key = compat.store_of(group), f"safeclient/{load_id}"
    is_last = store.add(f"{key}/count", 1) == group.size()
    for _ in () if is_last else polls(_SECONDS_TO_MEET):
        if store.check([key]):
            break
    return bool(store.compare_set(key, "", "all" if is_last else "some") == b"all")


class _Exchange:
    """As a context manager, it tells the other ranks of a failure in its block."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = group, group.rank()
        self._global_ranks = dist.get_process_group_ranks(group)
        self._device = compat.device_of(group)
        self._others_expect_agreement = True

    def plan(self, needs: list[Place]) -> Rounds:
        first = self._global_ranks[0]
        all_needs: Any = [None] * self._group.size() if self._rank == 0 else None
        dist.gather_object(needs, all_needs, first, self._group)
        own: list[Any] = [None]
        dist.scatter_object_list(own, all_needs and plan_rounds(all_needs), first, self._group)
        return own[0]  # type: ignore[no-any-return]

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._others_expect_agreement:
            self._agree(error)

    def run(self, pieces: list[Piece], downloads: Iterator[Task[memoryview]]) -> Iterator[_Arrival]:
        buffers = [
            next(downloads).result() if piece.owner == self._rank else new_buffer(piece.size)
            for piece in pieces
        ]
        on_host = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]
        on_device = [tensor.to(self._device) for tensor in on_host]  # on a CPU, the same ones
        self._agree(None)
        self._transfer(pieces, on_device)
        self._others_expect_agreement = True
        for piece, host, device in zip(pieces, on_host, on_device, strict=True):
            if piece.owner != self._rank and device is not host:
                host.copy_(device)
        return zip(pieces, buffers, strict=True)

    def _agree(self, error: BaseException | None) -> None:
        """If any rank has an error, those without one raise it."""
        self._others_expect_agreement = False
        failed = torch.tensor([-1 if error is None else self._rank], device=self._device)
        dist.all_reduce(failed, dist.ReduceOp.MAX, self._group)
        if (rank := int(failed)) < 0:
            return
        source = self._global_ranks[rank]
        told = [error]
        if not isinstance(error, SafeClientError):  # it may not survive a pickle
            told = [TransferError(f"rank {source} failed to load: {type(error).__name__}")]
        dist.broadcast_object_list(told, source, self._group)
        if error is None and told[0]:
            raise told[0]

    def _transfer(self, pieces: list[Piece], tensors: list[torch.Tensor]) -> None:
        steps = collections.defaultdict[int, list[dist.P2POp]](list)
        for piece, tensor in zip(pieces, tensors, strict=True):
            for step, sender, receiver in hops(piece, self._rank):
                call, peer = (
                    (dist.isend, receiver) if sender == self._rank else (dist.irecv, sender)
                )
                steps[step].append(dist.P2POp(call, tensor, self._global_ranks[peer], self._group))
        for step in sorted(steps):
            for work in dist.batch_isend_irecv(steps[step]):
                work.wait()


class _CutItem:
    """An item that arrives in pieces. Only the latest piece is kept, so it is read forwards."""

    def __init__(self, first: memoryview, arrivals: Iterator[_Arrival]) -> None:
        self._arrivals = arrivals
        self._data, self.start = first, 0  # of the latest piece

    def read(self, span: range) -> memoryview:
        result = new_buffer(len(span))
        at = span.start
        while at < span.stop:
            while at >= self.start + len(self._data):
                self.start += len(self._data)
                _, self._data = next(self._arrivals)
            part = self._data[at - self.start : span.stop - self.start]
            result[at - span.start : at - span.start + len(part)] = part
            at += len(part)
        return result


def _load_cut(loader: ItemLoader, item: Item, cut: _CutItem) -> bool:
    """False if it came damaged. The rank's own download then tells whether the stored one is."""
    is_loaded = loader.load_in_slabs(item, cut.read, in_turn=True)
    if not is_loaded and not cut.start:  # only its head has been read
        data = cut.read(range(item.place.size))
        if is_loaded := item.crc in {None, crc_of(data)}:
            loader.load([item], data)
    return is_loaded
