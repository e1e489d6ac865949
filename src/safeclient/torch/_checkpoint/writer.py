"""`CheckpointWriter`: torch's steps of a save, and a rank's items end to end in one object.

A rank's failure travels to the coordinator as its result. torch would skip `finish` after an
exception, and then nobody could end the lease and remove the other ranks' files.
"""

import dataclasses
import io
import logging
import pickle
import threading
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from safeclient._backends.base import refuse_to_write
from safeclient._concurrency.wait import shielded
from safeclient._errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    SafeClientError,
    TransferError,
)
from safeclient._fetcher.base import BaseFetcher
from safeclient._http.checksums import Crc32
from safeclient._interrupts import unless_interrupt
from safeclient._job.job_counters import saving
from safeclient._transfer.writer import lending_to
from safeclient._util.arguments import check_flag
from safeclient._util.sizes import parse_size
from safeclient.torch._checkpoint import compat, host_copies
from safeclient.torch._checkpoint.commit import (
    begin,
    check_each_ranks_own_can_commit,
    commit,
    commit_each_ranks_own,
    undoing,
)
from safeclient.torch._checkpoint.folder import (
    DATA,
    METADATA,
    SIDE_FILE,
    CheckpointId,
    Folder,
    Storage,
    own_name,
    rank_metadata,
    save_id_of,
)
from safeclient.torch._checkpoint.lease import Lease
from safeclient.torch._checkpoint.order import OrderSearch
from safeclient.torch._checkpoint.side_file import SideFile, crc_of
from safeclient.torch._checkpoint.tensors import TensorWriter

_log = logging.getLogger("safeclient")
_FORMAT_VERSION = "1.0.0"  # torch's
_COPY_AHEAD = 10_000_000  # torch's too


class _Place(NamedTuple):
    file: str
    offset: int
    length: int
    crc: int


class _Assignment(NamedTuple):
    """Names a rank's file. The coordinator sends it in that rank's plan."""

    save_id: str
    rank: int

    def __reduce__(self) -> tuple[Any, ...]:
        # A planner that caches plans swaps the one that arrives for an earlier save's, before the
        # writer sees it. So the assignment is noted as it arrives.
        return _receive, tuple(self)


def _receive(save_id: str, rank: int) -> _Assignment:
    _received.assignment = assignment = _Assignment(save_id, rank)
    return assignment


_received = threading.local()
# What this process has been told to write. A fork inherits it, as it inherits torch's cached plans.
_used: set[_Assignment] = set()


class _Save(threading.local):
    """Each `async_save` has a thread of its own, so saves that overlap can share a writer."""

    folder: Folder
    named: Folder | None = None  # by this save's `checkpoint_id`
    search: OrderSearch  # on the coordinator, from before torch plans
    save_id: str
    lease: Lease | None = None
    ranks_on_their_own: compat.Ranks | None = None  # with use_collectives=False


class CheckpointWriter(Storage, StorageWriter, BlockingAsyncStager):
    """The `storage_writer` for `torch.distributed.checkpoint.save` and `async_save`.

    It writes torch's own format. A save replaces the checkpoint at `url` whole or not at all, and
    with `overwrite=False` it refuses to replace one.

    Args:
        cache_staged_state_dict: `async_save` copies GPU tensors into pinned memory, which blocks
            training for less time. The process keeps that memory for later saves, by any writer.
        per_thread_copy_ahead: How many bytes `save` copies from a GPU while it writes earlier
            ones. With 0, it copies one tensor at a time and pins no memory.
    """

    __module__ = "safeclient.torch"
    per_thread_copy_ahead = _COPY_AHEAD

    def __init__(
        self,
        url: str,
        fetcher: BaseFetcher | None = None,
        *,
        overwrite: bool = True,
        cache_staged_state_dict: bool = False,
        per_thread_copy_ahead: int | str = _COPY_AHEAD,
    ) -> None:
        Storage.__init__(self, url, fetcher)
        # As torch's own writer stages. Its default stager cannot copy FSDP1's sharded tensors.
        BlockingAsyncStager.__init__(
            self, check_flag("cache_staged_state_dict", cache_staged_state_dict)
        )
        self.per_thread_copy_ahead = parse_size(per_thread_copy_ahead, "per_thread_copy_ahead")
        self.overwrite = check_flag("overwrite", overwrite)

    @property
    def _save(self) -> _Save:
        return vars(self).setdefault("_call", _Save())  # type: ignore[no-any-return]

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        if checkpoint_id:
            self._folder = self._save.named = Folder(checkpoint_id, self._folder.fetcher)

    @saving
    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        # torch's own cache is one snapshot, which it writes over while a save may be reading it.
        if self.cache_staged_state_dict or not compat.staging_copies():
            return host_copies.snapshot(state_dict, pinned=self.cache_staged_state_dict)
        return super().stage(state_dict)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id)

    @shielded
    @saving
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        save, alone = self._save, not kwargs.get("use_collectives", True)
        save.folder, save.named, save.lease = save.named or self._folder, None, None
        if save.folder.backend.is_read_only:
            refuse_to_write(save.folder.requests.context_for(save.folder / METADATA))
        save.ranks_on_their_own = compat.calling_ranks() if alone else None
        if alone and not save.ranks_on_their_own:
            raise InvalidArgumentError(
                f"use_collectives=False cannot be atomic here, with torch {torch.__version__}: "
                "leave it out"
            )
        if is_coordinator:
            save.search = OrderSearch(save.folder)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    @shielded
    @saving
    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        save, ranks = self._save, self._save.ranks_on_their_own
        if ranks:
            save.save_id = ranks.broadcast("plan", lambda: self._begin(ranks.get_world_size()))
        else:
            save.save_id = self._begin(len(plans))
        first_rank = ranks.get_rank() if ranks else 0
        if len(plans) == 1:  # torch may hand it over without a pickle
            _receive(save.save_id, first_rank)
        return [
            dataclasses.replace(plan, storage_data=_Assignment(save.save_id, rank))
            for rank, plan in enumerate(plans, first_rank)
        ]

    def _begin(self, ranks: int) -> str:
        folder = self._save.folder
        for name in () if self.overwrite else (METADATA, rank_metadata(0)):
            if folder.shows(name):
                raise AlreadyExistsError(f"{folder.url} has a checkpoint, and overwrite is False")
        if not self.overwrite:  # or the commit would be refused, after all data has been sent
            folder.check_create_only(METADATA)
        lease = begin(folder, self._save.search, ranks)
        if self._save.ranks_on_their_own and not self._save.search.has_listed:
            with undoing(lease):
                check_each_ranks_own_can_commit(lease, self.overwrite)
        self._save.lease = lease
        return lease.save_id

    @shielded
    @saving
    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        name = "a rank's file"
        results: list[WriteResult] = []
        try:
            name = own_name(DATA, *_new_assignment(self._save.folder, plan))
            # Also with no items: the files show how far a save has come (`lease.py`).
            results = _write_items(
                self._save.folder, name, plan.items, planner, self.per_thread_copy_ahead
            )
        except unless_interrupt(Exception) as error:
            if not isinstance(error, SafeClientError):
                _log.exception("writing %s failed", name)
            # Its frames lead to the future, and no collector sees through torch's futures.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            results = [WriteResult(MetadataIndex(name), 0, error)]
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    @shielded
    @saving
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        save, ranks = self._save, self._save.ranks_on_their_own
        lease, save.lease, save.ranks_on_their_own = save.lease, None, None
        encoded: list[tuple[bytes, SideFile]] = []

        def encode() -> None:
            size = ranks.get_world_size() if ranks else len(results)
            metadata.storage_meta = dataclasses.replace(
                self.storage_meta() or StorageMeta(),  # a subclass may have its own
                checkpoint_id=save.folder.url,
                save_id=own_name(SIDE_FILE, save.save_id),
            )
            encoded.append(_encode(metadata, _places(save, metadata, results), size))

        with undoing(lease):
            if ranks:
                ranks.all_gather("write", encode)  # so that one rank's failure is raised on all
            else:
                encode()
        if ranks:
            commit_each_ranks_own(
                ranks, lease, save.folder, save.save_id, *encoded[0], self.overwrite
            )
        else:
            assert lease
            commit(lease, *encoded[0], self.overwrite)


def _write_items(
    folder: Folder, name: str, items: list[WriteItem], planner: SavePlanner, copy_ahead: int
) -> list[WriteResult]:
    """The state's own memory is sent from where it lies. Copies of it go through buffers."""
    results = []
    with folder.fetcher.open(folder / name, "wb") as file:
        size = sum(item.tensor_storage_size() or 0 for item in items)
        tensors = TensorWriter(file.write, lending_to(file, size))
        for item, data in host_copies.resolved(items, planner, copy_ahead):
            offset = file.tell()
            if isinstance(data, io.BytesIO):
                file.write(value := data.getvalue())
                crc = Crc32.of(value)
            else:
                data = _on_its_own(data)
                crc = tensors.write(data, stays=compat.is_in_state(data, planner, item.index.fqn))
            place = _Place(name, offset, crc.length, crc.value)
            results.append(WriteResult(item.index, place.length, place))
    return results


def _on_its_own(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _new_assignment(folder: Folder, plan: SavePlan) -> _Assignment:
    """Never the same twice, since that would write over an earlier save's data."""
    for assignment in vars(_received).pop("assignment", None), plan.storage_data:
        if isinstance(assignment, _Assignment) and assignment not in _used:
            _used.add(assignment)
            return assignment
    raise InvalidArgumentError(
        f"{folder.url} is not saved: the planner gave a plan that is not this save's. With torch "
        f"{torch.__version__}, pass enable_plan_caching=False, and keep each plan's storage_data."
    )


def _places(
    save: _Save, metadata: Metadata, results: list[list[WriteResult]]
) -> dict[MetadataIndex, _Place]:
    """Raises a rank's failure, or that something planned was not written by this save."""
    places = {result.index: result.storage_data for each in results for result in each}
    for place in places.values():
        if isinstance(place, BaseException):
            raise place
    for name, entry in metadata.state_dict_metadata.items():
        chunks = getattr(entry, "chunks", None)
        for offsets in [None] if chunks is None else (chunk.offsets for chunk in chunks):
            place = places.get(MetadataIndex(name, offsets))
            if not place or save_id_of(place.file) != save.save_id:
                raise TransferError(f"{save.folder.url} is not saved: no rank wrote {name!r}")
    return places


def _encode(
    metadata: Metadata, places: dict[MetadataIndex, _Place], ranks: int
) -> tuple[bytes, SideFile]:
    metadata.storage_data = {index: compat.StorageInfo(*at[:3]) for index, at in places.items()}
    metadata.version = _FORMAT_VERSION
    items: dict[str, dict[str, int]] = {}
    for place in places.values():  # as written, so an empty item yields its offset to the next
        items.setdefault(place.file, {})[str(place.offset)] = place.crc
    pickled = pickle.dumps(metadata, protocol=4)
    return pickled, SideFile(ranks, crc_of(pickled), items)
