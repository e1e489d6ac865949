"""Removing what dead saves have left: earlier ones that were replaced, and those that failed.

The order is what makes it safe beside other saves. First a save is found dead, so that it can no
longer commit. Only then is the commit read, to learn whether the checkpoint needs its files.
"""

import functools
from collections.abc import Iterable

from safeclient._errors import AccessDeniedError, TransferError, suppress
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import (
    BACKUP,
    MARKS,
    PRUNE_NAME,
    Folder,
    Listing,
    own_name,
    save_id_of,
    save_ids_in,
)
from safeclient.torch._checkpoint.lease import data_files, ranks_if_dead

_AT_ONCE = 16


def dead_saves(folder: Folder, save_ids: Iterable[str], now: float) -> dict[str, int]:
    """With the number of ranks that may have left an unfinished upload."""
    found = {save_id: ranks_if_dead(folder, save_id, now) for save_id in save_ids}
    return {save_id: ranks for save_id, ranks in found.items() if ranks is not None}


def remove_unneeded(folder: Folder, listing: Listing, dead: dict[str, int]) -> None:
    commit = folder.current_commit() if dead else None
    needed = save_ids_in(commit.data) if commit else set()
    if commit and not needed and b".distcp" not in commit.data:
        return  # nobody can say what it needs
    remove(folder, listing, {each: dead[each] for each in dead.keys() - needed})
    spent = {own_name(kind, each) for each in needed & dead.keys() for kind in MARKS}
    if commit and commit.name in listing and not any(map(PRUNE_NAME.fullmatch, listing)):
        spent |= {own_name(BACKUP, each) for each in needed & dead.keys()}
    folder.delete(listing.keys() & spent)


def remove(folder: Folder, listing: Listing, dead: dict[str, int]) -> None:
    """The leases and marks go last, so that whoever comes after a kill finds the uploads too."""
    data = (name for save_id, ranks in dead.items() for name in data_files(save_id, ranks))
    unfinished = (name for name in data if name not in listing)
    fetch_all(functools.partial(_abort, folder), unfinished, _AT_ONCE)
    marks = [own_name(kind, each) for each in dead for kind in MARKS]
    folder.delete(name for name in listing if save_id_of(name) in dead and name not in marks)
    folder.delete(marks)


def _abort(folder: Folder, name: str) -> None:
    with suppress(AccessDeniedError, TransferError):  # listing uploads needs a right of its own
        folder.backend.abort_uploads(folder.requests.contexts(folder / name))
