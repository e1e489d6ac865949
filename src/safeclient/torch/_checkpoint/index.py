"""A checkpoint's metadata and checksums, verified before the pickle is run."""

import functools
import logging
import pickle
from typing import NamedTuple

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from safeclient._errors import NotFoundError, raise_if_interrupt
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import (
    INDEX,
    METADATA,
    RANK_METADATA,
    SIDE_FILE,
    Folder,
    own_name,
    rank_metadata,
    save_ids_in,
)
from safeclient.torch._checkpoint.side_file import SideFile, crc_of, damaged

_log = logging.getLogger("safeclient")
_AT_ONCE = 16


class Index(NamedTuple):
    metadata: Metadata
    checksums: dict[str, dict[str, int]]  # by file and offset; none for another writer's
    commit: int  # tells one save from another
    # Of a save without collectives: the `rank` and `ranks` that this index was read for.
    read_for: tuple[int, int | None] | None = None


def read_index(folder: Folder, rank: int, ranks: int | None) -> Index:
    """Of a save without collectives, `rank` gets its own part if `ranks` is None or as saved.

    On another number of ranks it gets all the parts, merged.
    """
    if not (commit := folder.current_commit()):
        raise _missing(folder, METADATA, "there is no complete checkpoint")
    save_id, side = _side_file(folder, commit.name, commit.data)
    if commit.name == METADATA:
        metadata = _unpickled(folder / METADATA, commit.data)
        return Index(metadata, side.items if side else {}, crc_of(commit.data))
    if side:
        saved_by = side.ranks
    else:
        saved_by = sum(bool(RANK_METADATA.fullmatch(name)) for name in folder.list())
    wanted = [rank]
    if ranks not in {None, saved_by}:
        wanted = sorted(range(saved_by), key=lambda each: each != rank)  # its own comes first
    read = functools.partial(_of_one_rank, folder, save_id)
    (metadata, checksums), *others = fetch_all(read, wanted, _AT_ONCE)
    for more, more_checksums in others:
        _merge(metadata, more)
        checksums |= more_checksums
    return Index(metadata, checksums, crc_of(commit.data), (rank, ranks))


def _side_file(folder: Folder, name: str, data: bytes) -> tuple[str | None, SideFile | None]:
    # Damage can give a second ID, and cannot hide the first, which stands there twice.
    for save_id in (save_ids := sorted(save_ids_in(data))):
        if side := _verified(folder, name, data, save_id):
            return save_id, side
    if save_ids:
        _log.warning("%r has lost its side file, and is loaded unverified", folder.url)
    return next(iter(save_ids), None), None


def _verified(
    folder: Folder, name: str, data: bytes, save_id: str, rank: int = 0
) -> SideFile | None:
    if (stored := folder.read(side_name := own_name(SIDE_FILE, save_id, rank))) is None:
        return None
    if (side := SideFile.decode(stored, folder / side_name)).metadata != crc_of(data):
        advice = f"If it was edited on purpose, remove {side_name}"
        raise damaged(folder / name, f"it does not match its checksum. {advice}")
    return side


def _of_one_rank(
    folder: Folder, save_id: str | None, rank: int
) -> tuple[Metadata, dict[str, dict[str, int]]]:
    name = own_name(INDEX, save_id, rank) if save_id else rank_metadata(rank)
    if (data := folder.read(name)) is None:
        raise _missing(folder, name, f"rank {rank}'s part of the checkpoint is missing")
    side = _verified(folder, name, data, save_id, rank) if save_id else None
    return _unpickled(folder / name, data), side.items if side else {}


def _unpickled(url: str, data: bytes) -> Metadata:
    try:
        metadata = pickle.loads(data)
    except (pickle.UnpicklingError, EOFError, ValueError, IndexError) as error:
        raise_if_interrupt(error)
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
