"""`CheckpointReader`: the items that a rank needs, by sorted, merged and parallel ranges.

The metadata is verified before its pickle is run. Pool threads fetch and verify the items. Only
the caller's thread touches the planner and the tensors. A tensor beyond the budget of memory is
verified after it has been copied, and is wiped if it was damaged.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import math
import pickle
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from safeclient._concurrency.wait import block_on, shielded
from safeclient._errors import (
    IntegrityError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
)
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.window import Window, fetch_all, fetch_in_order
from safeclient._transfer import download
from safeclient._transfer.ranges import merged
from safeclient.torch._checkpoint import compat
from safeclient.torch._checkpoint.folder import (
    AT_ONCE,
    INDEX,
    METADATA,
    RANK_METADATA,
    CheckpointId,
    Folder,
    Storage,
    own_name,
    rank_metadata,
)
from safeclient.torch._checkpoint.side_file import crc_of, damaged, find_side_file, read_side_file
from safeclient.torch._checkpoint.slabs import Part, SlabbedTensor, takes_slabs
from safeclient.torch._checkpoint.tensors import TensorReader

_log = logging.getLogger("safeclient")
_AHEAD = 32
_BUDGET = 256 * 2**20
_LARGEST_REQUEST = 4 * 2**20  # of several items
_LARGEST_GAP = 4096


class _Index(NamedTuple):
    metadata: Metadata
    checksums: dict[str, dict[str, int]]  # by file and offset; none for another writer's
    commit: int  # tells one save from another
    # Of a save without collectives: the `rank` and `ranks` that this index was read for.
    read_for: tuple[int, int | None] | None = None


class _Item(NamedTuple):
    offset: int
    length: int
    crc: int | None
    transforms: tuple[str, ...]
    reads: list[ReadItem]  # several, where it is split between this rank's tensors


class CheckpointReader(Storage, StorageReader):
    """The `storage_reader` for `torch.distributed.checkpoint.load`.

    It loads any checkpoint in torch's format, and verifies each item of those that
    `CheckpointWriter` saved. The metadata is a pickle, so the bucket has to be trusted.
    """

    __module__ = "safeclient.torch"
    _call: _Index | SafeClientError | None = None

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        earlier = self.checkpoint_id
        super().reset(checkpoint_id)
        if self.checkpoint_id != earlier:
            vars(self).pop("_call", None)

    @shielded
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        size: int | None
        if ranks := compat.calling_ranks():
            rank, size = ranks.get_rank(), ranks.get_world_size()
        elif (asked := kwargs.get("rank")) is not None:
            rank, size = asked, None
        else:
            rank, size = 0, 1
        try:
            self._call = index = _read_index(self._folder, rank, size)
        except unless_interrupt(SafeClientError) as error:
            if not ranks:
                raise
            self._call = error.with_traceback(None)  # here, torch would make it "metadata is None"
            return Metadata({})
        meta = getattr(index.metadata, "storage_meta", None) or StorageMeta()
        meta.load_id = str(uuid.uuid4())  # in place, since an older torch's lacks some fields
        index.metadata.storage_meta = meta
        return index.metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._call is None:  # the caller has read it elsewhere
            self.read_metadata(**kwargs)
        self._call = self._index._replace(metadata=metadata)

    @property
    def _index(self) -> _Index:
        """Raises the failure that `read_metadata` has kept back."""
        if not isinstance(self._call, _Index):
            raise vars(self).pop("_call", RuntimeError("set_up_storage_reader comes first"))
        return self._call

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        index = self._index
        return dataclasses.replace(plan, storage_data=(index.commit, index.read_for))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        found = [plan.storage_data for plan in plans if isinstance(plan.storage_data, tuple)]
        if len({commit for commit, _ in found}) > 1:
            raise ObjectChangedError(
                f"the ranks have found different checkpoints, this one {self.checkpoint_id}: it "
                "was replaced just now, or they were given different URLs"
            )
        for rank, (_, read_for) in enumerate(found):
            if read_for and read_for[1] and read_for != (rank, len(plans)):
                raise TransferError(
                    f"{self.checkpoint_id} was saved with use_collectives=False, and with torch "
                    f"{torch.__version__} a rank cannot tell which part is its own. Load a local "
                    "copy with torch's FileSystemReader, on as many ranks as saved it."
                )
        return plans

    @shielded
    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if self._index.read_for:  # such an index may not list all shards
            _check_all_is_read(self._folder, self._index.metadata, plan, planner)
        files, tensors = _items_by_file(self._index, plan), TensorReader()
        for item in itertools.chain.from_iterable(files.values()):
            if not item.length:  # a planner's own bytes can be empty, and no range asks for none
                _load(item, memoryview(b""), tensors, planner)
        fetch = functools.partial(_fetch, self._folder, {})
        for name, items in files.items():
            files[name] = [item for item in items if not _load_in_slabs(fetch, name, item, planner)]
        window = Window(fetch, AT_ONCE, _BUDGET)
        with contextlib.closing(fetch_in_order(window, _requests(files), _AHEAD)) as tasks:
            for task in tasks:
                _load_all(task.result(), tensors, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _read_index(folder: Folder, rank: int, ranks: int | None) -> _Index:
    """Of a save without collectives, `rank` gets its own part if `ranks` is None or as saved.

    On another number of ranks it gets all the parts, merged.
    """
    if not (commit := folder.current_commit()):
        raise _missing(folder, METADATA, "there is no complete checkpoint")
    save_id, side = find_side_file(folder, commit.name, commit.data)
    if save_id and not side:
        _log.warning("%r has lost its side file, and is loaded unverified", folder.url)
    if commit.name == METADATA:
        metadata = _unpickled(folder / METADATA, commit.data)
        return _Index(metadata, side.items if side else {}, crc_of(commit.data))
    if side:
        saved_by = side.ranks
    else:
        saved_by = sum(bool(RANK_METADATA.fullmatch(name)) for name in folder.list())
    wanted = [rank]
    if ranks not in {None, saved_by}:
        wanted = sorted(range(saved_by), key=lambda each: each != rank)  # its own comes first
    read = functools.partial(_of_one_rank, folder, save_id)
    (metadata, checksums), *others = fetch_all(read, wanted, AT_ONCE)
    for more, more_checksums in others:
        _merge(metadata, more)
        checksums |= more_checksums
    return _Index(metadata, checksums, crc_of(commit.data), (rank, ranks))


def _of_one_rank(
    folder: Folder, save_id: str, rank: int
) -> tuple[Metadata, dict[str, dict[str, int]]]:
    name = own_name(INDEX, save_id, rank) if save_id else rank_metadata(rank)
    if (data := folder.read(name)) is None:
        raise _missing(folder, name, f"rank {rank}'s part of the checkpoint is missing")
    side = read_side_file(folder, name, data, save_id, rank) if save_id else None
    return _unpickled(folder / name, data), side.items if side else {}


def _unpickled(url: str, data: bytes) -> Metadata:
    try:
        metadata = pickle.loads(data)
    except (pickle.UnpicklingError, EOFError, ValueError, IndexError):
        metadata = None
    if not isinstance(metadata, Metadata):
        raise damaged(url, "it is not the metadata of a torch checkpoint")
    return metadata


def _merge(metadata: Metadata, more: Metadata) -> None:
    """Shards are added up. Of what several ranks saved alike, the first is kept."""
    metadata.storage_data = more.storage_data | metadata.storage_data
    for name, entry in more.state_dict_metadata.items():
        known = metadata.state_dict_metadata.setdefault(name, entry)
        if isinstance(known, TensorStorageMetadata) and isinstance(entry, TensorStorageMetadata):
            chunks = {chunk.offsets: chunk for chunk in known.chunks}
            for chunk in entry.chunks:
                first = chunks.get(chunk.offsets)
                # An empty shard can have the offsets, and so the index, of one that is not.
                if chunk.sizes.numel() and not (first and first.sizes.numel()):
                    chunks[chunk.offsets], index = chunk, MetadataIndex(name, chunk.offsets)
                    metadata.storage_data[index] = more.storage_data[index]
            known.chunks = list(chunks.values())
    if isinstance(metadata.planner_data, dict):
        metadata.planner_data = more.planner_data | metadata.planner_data


def _missing(folder: Folder, name: str, what: str) -> NotFoundError:
    error = NotFoundError(f"{folder.url}: {what} (no {name})")
    error.url = folder / name
    return error


def _check_all_is_read(
    folder: Folder, metadata: Metadata, plan: LoadPlan, planner: LoadPlanner
) -> None:
    """torch passes over any part of a tensor for which it finds no shard."""
    planned: collections.Counter[str] = collections.Counter()
    for read in plan.items:
        planned[read.dest_index.fqn] += math.prod(read.lengths)
    for name, value in getattr(planner, "state_dict", {}).items():
        is_saved = hasattr(metadata.state_dict_metadata.get(name), "chunks")
        if (
            is_saved
            and isinstance(value, torch.Tensor)
            and planned[name] < compat.local_size(value)
        ):
            raise TransferError(
                f"{folder.url} lacks part of this rank's {name!r}. It was saved with "
                "use_collectives=False: a rank's files are missing, or it was sharded otherwise."
            )


def _items_by_file(index: _Index, plan: LoadPlan) -> dict[str, list[_Item]]:
    files: dict[str, dict[tuple[int, int], _Item]] = {}
    for read in plan.items:
        place = index.metadata.storage_data[read.storage_index]
        crc = index.checksums.get(place.relative_path, {}).get(str(place.offset))
        transforms = tuple(getattr(place, "transform_descriptors", None) or ())
        new = _Item(place.offset, place.length, crc, transforms, [])
        items = files.setdefault(place.relative_path, {})
        items.setdefault((place.offset, place.length), new).reads.append(read)
    return {name: list(items.values()) for name, items in files.items()}


def _requests(files: dict[str, list[_Item]]) -> Iterator[tuple[str, list[_Item]]]:
    for name, items in files.items():
        spans = [(item.offset, item.offset + item.length) for item in items]
        for group in merged(spans, _LARGEST_GAP, _LARGEST_REQUEST):
            yield name, [items[number] for number in group]


def _fetch(
    folder: Folder, etags: dict[str, str], request: tuple[str, list[_Item]]
) -> list[tuple[_Item, memoryview]]:
    name, items = request
    context, start = folder.requests.context_for(folder / name), items[0].offset

    async def attempt() -> tuple[list[tuple[_Item, memoryview]], str]:
        end = items[-1].offset + items[-1].length
        data, version = await download.read_writable(context, start, end)
        pieces: list[tuple[_Item, memoryview]] = []
        for item in items:
            at = item.offset - start
            piece = data[at : at + item.length]
            if len(piece) < item.length:
                raise _damaged(folder / name, item, "is cut short")
            if item.crc not in {None, crc_of(piece)}:
                raise _damaged(folder / name, item, "does not match its checksum")
            pieces.append((item, piece))
        return pieces, version.etag

    pieces, etag = block_on(download.starting_over(context, attempt))
    if etags.setdefault(name, etag) != etag:  # torch's own writer saves over its files
        raise context.error(ObjectChangedError, "it was replaced while it was being loaded")
    return pieces


def _damaged(url: str, item: _Item, why: str) -> IntegrityError:
    return damaged(url, f"{item.reads[0].storage_index.fqn!r}, at byte {item.offset:,}, {why}")


def _load_in_slabs(
    fetch: Callable[[tuple[str, list[_Item]]], list[tuple[_Item, memoryview]]],
    name: str,
    item: _Item,
    planner: LoadPlanner,
) -> bool:
    """False if it has to be fetched whole. That also tells a passing damage from a lasting one."""
    read, *others = item.reads  # a planner may lend one buffer to each read in turn
    if item.length <= _BUDGET or item.transforms or others or read.type == LoadItemType.BYTE_IO:
        return False

    def fetch_span(span: range) -> memoryview:
        part = item._replace(offset=item.offset + span.start, length=len(span), crc=None)
        return fetch((name, [part]))[0][1]

    saved = SlabbedTensor(fetch_span, item.length)
    if not saved.holds(read.storage_offsets, read.lengths):
        return False
    target = planner.resolve_tensor(read).detach()
    if not takes_slabs(target) or target.shape != read.lengths:
        return False
    if item.crc not in {None, saved.fill(Part(read.storage_offsets, target))}:
        target.zero_()
        return False
    planner.commit_tensor(read, target)
    return True


def _load_all(
    pieces: list[tuple[_Item, memoryview]], tensors: TensorReader, planner: LoadPlanner
) -> None:
    """It empties `pieces`, so that their memory is free before the next large item is fetched."""
    for item, data in pieces:
        _load(item, data, tensors, planner)
    pieces.clear()


def _load(item: _Item, data: memoryview, tensors: TensorReader, planner: LoadPlanner) -> None:
    if item.transforms:
        data = memoryview(bytearray(compat.untransformed(io.BytesIO(data), item.transforms)))
    if item.reads[0].type == LoadItemType.BYTE_IO:
        for read in item.reads:
            planner.load_bytes(read, io.BytesIO(data))
        return
    saved = tensors.read(data)
    for read in item.reads:
        part = compat.narrowed(saved, read.storage_offsets, read.lengths)
        target = planner.resolve_tensor(read).detach()
        if target.shape != part.shape:
            name = read.storage_index.fqn
            raise ValueError(
                f"{name!r} was saved as {tuple(part.shape)}, not {tuple(target.shape)}"
            )
        target.copy_(part)
        planner.commit_tensor(read, target)
