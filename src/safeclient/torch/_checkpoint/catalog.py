"""Finding the complete checkpoints under a prefix, and removing the old ones."""

import io
import logging
import numbers
import pickle
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from safeclient._errors import IntegrityError, InvalidArgumentError, raise_if_interrupt, suppress
from safeclient._fetcher.base import BaseFetcher
from safeclient._os.wait import shielded
from safeclient._os.window import fetch_all
from safeclient.torch._checkpoint import leftovers
from safeclient.torch._checkpoint.folder import (
    DATA,
    INDEX,
    LEASE,
    METADATA,
    RANK_METADATA,
    SIDE_FILE,
    STOCK_DATA,
    Folder,
    Listing,
    fetcher_or_default,
    own_name,
    rank_metadata,
    save_ids_in,
    written_at,
)
from safeclient.torch._checkpoint.lease import EXPIRY_SECONDS, mark_as_ended, server_time
from safeclient.torch._checkpoint.side_file import SideFile, crc_of

_log = logging.getLogger("safeclient")
_AT_ONCE = 16


class _Found(NamedTuple):
    folder: Folder
    listing: Listing

    @property
    def commit(self) -> str | None:
        return next((name for name in (METADATA, rank_metadata(0)) if name in self.listing), None)


@shielded
def latest_checkpoint(prefix: str, fetcher: BaseFetcher | None = None) -> str | None:
    """The URL of the complete checkpoint that was committed last, or None if there is none.

    It looks at the folders directly under `prefix`, and at `prefix` itself.
    """
    root = Folder(prefix, fetcher_or_default(fetcher))
    itself = _Found(root, root.list())
    return next((found.folder.url for found, _ in _complete([itself, *_under(itself)])), None)


@shielded
def prune_checkpoints(prefix: str, keep: int, fetcher: BaseFetcher | None = None) -> list[str]:
    """Remove all but the `keep` latest checkpoints directly under `prefix`, and return their URLs.

    It also removes the files that killed saves have left. It skips a folder that is being saved to,
    and any file that is not part of a checkpoint.
    """
    if isinstance(keep, bool) or not isinstance(keep, numbers.Integral) or keep < 1:
        raise InvalidArgumentError(f"keep must be a whole number, 1 or more: {keep!r}")
    root = Folder(prefix, fetcher_or_default(fetcher))
    everything = _under(_Found(root, root.list()))
    now, removed = server_time(*(found.listing for found in everything)), []
    old = {found.folder: files for found, files in list(_complete(everything))[keep:]}
    for found in everything:
        folder, listing = found
        dead = leftovers.dead_saves(folder, saves := leftovers.saves_in(listing), now)
        if folder in old and len(dead) == len(saves) and _remove(found, old[folder], dead):
            removed.append(folder.url)
        elif not found.commit:
            # Recent files with no lease may be a checkpoint that is being copied here.
            is_recent = any(now - written_at(info) < EXPIRY_SECONDS for info in listing.values())
            known = {
                k: v for k, v in dead.items() if own_name(LEASE, k) in listing or not is_recent
            }
            leftovers.remove_unneeded(folder, listing, known)
        elif len(saves) > 1 or any(name.endswith(LEASE) for name in listing):
            leftovers.remove_unneeded(folder, listing, dead)
    return removed


def _remove(found: _Found, files: set[str], dead: dict[str, int]) -> bool:
    """The commit goes first, so that no reader finds a checkpoint with files missing."""
    folder, listing = found
    if folder.list() != listing:  # a save has begun meanwhile
        return False
    for save_id in dead:
        mark_as_ended(folder, save_id)
    folder.delete(name for name in listing if RANK_METADATA.fullmatch(name))
    folder.delete(listing.keys() & {METADATA})
    # For a rank or thread with no items, torch's writer leaves a file that no metadata names.
    empty = {name for name in listing if STOCK_DATA.fullmatch(name) and not listing[name].size}
    folder.delete(files | empty)
    leftovers.remove(folder, listing, dead)
    folder.remove_if_empty()
    return True


def _under(root: _Found) -> list[_Found]:
    def look(name: str) -> _Found:
        folder = Folder(root.folder / name, root.folder.fetcher)
        return _Found(folder, folder.list())

    return fetch_all(look, (name for name in root.listing if name.endswith("/")), _AT_ONCE)


def _complete(everything: list[_Found]) -> Iterator[tuple[_Found, set[str]]]:
    """The latest first, each with its data files."""

    def age(found: _Found) -> tuple[float, list[Any]]:
        pieces = re.split(r"([0-9]+)", found.folder.url)  # so that step-10 follows step-9
        name = [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
        return written_at(found.listing[found.commit or ""]), name

    for found in sorted((each for each in everything if each.commit), key=age, reverse=True):
        if (files := _files_if_complete(found)) is None:  # or replaced since it was listed
            found = _Found(found.folder, found.folder.list())
            files = _files_if_complete(found)
        if files is not None:
            yield found, files
        elif found.commit:
            _log.warning("%r is passed over: it is no complete checkpoint", found.folder.url)


def _files_if_complete(found: _Found) -> set[str] | None:
    (folder, listing), commit = found, found.commit
    if not commit or (data := folder.read(commit)) is None:
        return None
    if (sizes := _least_sizes(data)) is None:
        return None
    ranks = None
    for save_id in save_ids_in(data):
        if (side := folder.read(name := own_name(SIDE_FILE, save_id))) is not None:
            with suppress(IntegrityError):
                if (checksums := SideFile.decode(side, folder / name)).metadata == crc_of(data):
                    ranks = checksums.ranks
                    break
            return None
    needed = dict(sizes)
    if commit != METADATA:
        if ranks is None:  # nothing says how many ranks took part
            return None
        for rank in range(ranks):
            own = (own_name(kind, save_id, rank) for kind in (DATA, SIDE_FILE, INDEX))
            needed = dict.fromkeys(own, 0) | needed
    is_whole = all(name in listing and listing[name].size >= size for name, size in needed.items())
    return set(sizes) if is_whole else None


def _least_sizes(metadata: bytes) -> dict[str, int] | None:
    """Of the files that it names, or None if it is not torch's. None of the pickle's code runs."""
    try:
        places = _InertUnpickler(io.BytesIO(metadata)).load().state["storage_data"].values()
        sizes: dict[str, int] = {}
        for place in (each.state for each in places):
            end, name = place["offset"] + place["length"], place["relative_path"]
            sizes[name] = max(sizes.get(name, 0), end)
    except Exception as error:
        raise_if_interrupt(error)
        return None
    return sizes if b"torch.distributed.checkpoint" in metadata else None


class _Inert:
    """Stands for any class or function that a pickle names."""

    state: Any = None

    def __init__(self, *arguments: object, **named: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    __call__ = __setitem__ = append = extend = __init__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert


latest_checkpoint.__module__ = prune_checkpoints.__module__ = "safeclient.torch"
