"""`CheckpointReader`: torch's steps of a load. The metadata is verified before it is unpickled."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import pickle
import uuid
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import (
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from safeclient._concurrency.wait import shielded
from safeclient._errors import (
    AccessDeniedError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
)
from safeclient._fetcher.base import BaseFetcher
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.window import fetch_all
from safeclient._util.arguments import check_optional
from safeclient.torch._checkpoint import compat, sharing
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
from safeclient.torch._checkpoint.items import Item, ItemLoader, Place
from safeclient.torch._checkpoint.side_file import crc_of, damaged, find_side_file, read_side_file

_log = logging.getLogger("safeclient")


class _Index(NamedTuple):
    metadata: Metadata
    checksums: dict[str, dict[str, int]]  # by file and offset; none for another writer's
    commit: int  # tells one save from another
    # Of a save without collectives: the `rank` and `ranks` that this index was read for.
    read_for: tuple[int, int | None] | None = None


class _Offer(NamedTuple):
    """What a rank's plan tells the coordinator."""

    commit: int
    read_for: tuple[int, int | None] | None
    group: sharing.GroupId | None


@dataclasses.dataclass
class _Invitation:
    """The coordinator's answer to the ranks that are to share. It serves one `read_data`."""

    load_id: str


class CheckpointReader(Storage, StorageReader):
    """The `storage_reader` for `torch.distributed.checkpoint.load`.

    It loads any checkpoint in torch's format, and verifies each item of those that
    `CheckpointWriter` saved. The metadata is a pickle, so the bucket has to be trusted.

    With `share_with`, a process group, what several of its ranks need is downloaded by one and
    passed to the others. All of its ranks must pass it, in the same `dcp.load`. A load by one rank
    alone ignores it.
    """

    __module__ = "safeclient.torch"
    _call: _Index | SafeClientError | None = None
    _share_with: ProcessGroup | None = None

    def __init__(
        self,
        url: str,
        fetcher: BaseFetcher | None = None,
        *,
        share_with: ProcessGroup | None = None,
    ) -> None:
        Storage.__init__(self, url, fetcher)
        wanted = "a process group that this rank is in, such as torch.distributed.group.WORLD"
        self._share_with = check_optional("share_with", share_with, ProcessGroup, wanted)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["own"].pop("_share_with", None)  # a group cannot leave its process
        return state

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
        group = sharing.GroupId.of(self._share_with) if self._share_with else None
        return dataclasses.replace(plan, storage_data=_Offer(index.commit, index.read_for, group))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        found = [plan.storage_data for plan in plans if isinstance(plan.storage_data, _Offer)]
        if len({offer.commit for offer in found}) > 1:
            raise ObjectChangedError(
                f"the ranks have found different checkpoints, this one {self.checkpoint_id}: it "
                "was replaced just now, or they were given different URLs"
            )
        for rank, (_, read_for, _) in enumerate(found):
            if read_for and read_for[1] and read_for != (rank, len(plans)):
                raise TransferError(
                    f"{self.checkpoint_id} was saved with use_collectives=False, and with torch "
                    f"{torch.__version__} a rank cannot tell which part is its own. Load a local "
                    "copy with torch's FileSystemReader, on as many ranks as saved it."
                )
        groups = [getattr(plan.storage_data, "group", None) for plan in plans]
        if len(plans) == 1 or not any(groups):
            return plans
        sharing.check_all_are_loading(groups)
        invitation = _Invitation(uuid.uuid4().hex)
        return [
            dataclasses.replace(plan, storage_data=invitation) if group else plan
            for plan, group in zip(plans, groups, strict=True)
        ]

    @shielded
    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        loader, items = ItemLoader(self._folder, planner), _items_of(self._index, plan)
        invitation = plan.storage_data
        if self._share_with and isinstance(invitation, _Invitation) and invitation.load_id:
            load_id, invitation.load_id = invitation.load_id, ""
            items = sharing.load_together(self._share_with, load_id, loader, items)
        if self._index.read_for:  # such an index may not list all shards
            _check_all_is_read(self._folder, self._index.metadata, plan, planner)
        loader.load_alone(items)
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
    saved_by = side.ranks if side else _count_rank_metadata(folder)
    wanted = [rank]
    if ranks not in {None, saved_by}:
        wanted = sorted(range(saved_by), key=lambda each: each != rank)  # its own comes first
    read = functools.partial(_of_one_rank, folder, save_id)
    (metadata, checksums), *others = fetch_all(read, wanted, AT_ONCE)
    for more, more_checksums in others:
        _merge(metadata, more)
        checksums |= more_checksums
    return _Index(metadata, checksums, crc_of(commit.data), (rank, ranks))


def _count_rank_metadata(folder: Folder) -> int:
    try:
        return sum(bool(RANK_METADATA.fullmatch(name)) for name in folder.list())
    except AccessDeniedError:
        return next(rank for rank in itertools.count(1) if not folder.shows(rank_metadata(rank)))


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


def _items_of(index: _Index, plan: LoadPlan) -> dict[Place, Item]:
    items: dict[Place, Item] = {}
    for read in plan.items:
        stored = index.metadata.storage_data[read.storage_index]
        place = Place(stored.relative_path, stored.offset, stored.offset + stored.length)
        crc = index.checksums.get(place.file, {}).get(str(place.start))
        transforms = tuple(getattr(stored, "transform_descriptors", None) or ())
        items.setdefault(place, Item(place, crc, transforms, [])).reads.append(read)
    return items
