"""Whether a folder holds a whole checkpoint, from its metadata. None of the pickle's code runs."""

import io
import os
import pickle
from typing import Any, NamedTuple

from safeclient._errors import IntegrityError, SafeClientError, raise_if_interrupt, suppress
from safeclient.torch._checkpoint.folder import (
    DATA,
    INDEX,
    SIDE_FILE,
    Folder,
    Listing,
    commit_in,
    is_by_rank,
    own_name,
    save_ids_in,
    written_at,
)
from safeclient.torch._checkpoint.order import highest_order
from safeclient.torch._checkpoint.side_file import SideFile, crc_of

NO_COMMIT = "it has no metadata"
UNKNOWN_RANKS = "torch's writer saved it with use_collectives=False, so ranks may be missing"


class Contents(NamedTuple):
    flaw: str | None  # why it is not whole
    order: int | None = None
    files: frozenset[str] = frozenset()  # the data files that the metadata names
    has_its_own_times: bool = (
        False  # it lies where it was saved, so its times are those of the save
    )


def examine(folder: Folder, listing: Listing) -> Contents:
    commit = commit_in(listing)
    if not commit or (data := folder.read(commit)) is None:
        return Contents(NO_COMMIT)
    save_ids = save_ids_in(data)
    order = highest_order(save_ids)
    if (parsed := _parse(data)) is None:
        return Contents("its metadata is damaged, or is not torch's", order)
    sizes, saved_to = parsed
    needed = dict(sizes)
    try:
        save_id, ranks = _id_and_ranks(folder, save_ids, data)
    except IntegrityError as error:
        raise_if_interrupt(error)
        return Contents("its metadata or its side file is damaged", order)
    if is_by_rank(commit, listing):
        if not ranks:
            return Contents("it lacks its side file" if save_ids else UNKNOWN_RANKS, order)
        for rank in range(ranks):
            for kind in DATA, SIDE_FILE, INDEX:
                needed.setdefault(own_name(kind, save_id, rank), 0)
    for name, size in needed.items():
        if name not in listing or listing[name].size < size:
            return Contents(f"it lacks {name}, or part of it", order)
    # A save stores its metadata last. A copy back to the same place seldom does.
    is_last = all(written_at(listing[name]) <= written_at(listing[commit]) for name in sizes)
    return Contents(None, order, frozenset(sizes), is_last and _is_at(folder, saved_to))


def _id_and_ranks(folder: Folder, save_ids: set[str], metadata: bytes) -> tuple[str, int]:
    """No ranks if there is no side file."""
    for save_id in sorted(save_ids):
        if (stored := folder.read(name := own_name(SIDE_FILE, save_id))) is not None:
            side = SideFile.decode(stored, folder / name)
            if side.metadata != crc_of(metadata):
                raise IntegrityError(name)
            return save_id, side.ranks
    return "", 0


def _is_at(folder: Folder, url: str) -> bool:
    with suppress(SafeClientError):
        return Folder(url, folder.fetcher).place == folder.place
    return False


def _parse(metadata: bytes) -> tuple[dict[str, int], str] | None:
    """The least size of each file that it names, and where it was saved. None if not torch's."""
    try:
        fields = _InertUnpickler(io.BytesIO(metadata)).load().state
        sizes: dict[str, int] = {}
        for place in (each.state for each in fields["storage_data"].values()):
            end, name = place["offset"] + place["length"], place["relative_path"]
            sizes[name] = max(sizes.get(name, 0), end)
        saved_to = meta.state.get("checkpoint_id") if (meta := fields.get("storage_meta")) else ""
        if isinstance(saved_to, _Inert):  # a `Path`
            saved_to = os.path.join("", *map(str, saved_to.arguments))
    except Exception as error:
        raise_if_interrupt(error)
        return None
    return (sizes, str(saved_to or "")) if b"torch.distributed.checkpoint" in metadata else None


class _Inert:
    """Stands for any class or function that a pickle names."""

    state: Any = None
    arguments: tuple[object, ...] = ()

    def __init__(self, *arguments: object, **named: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    __call__ = __setitem__ = append = extend = __init__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert
