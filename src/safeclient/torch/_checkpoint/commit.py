"""A save's steps beside its data: the lease, the side file, the write that commits, the clean-up.

Until that write, readers see the earlier checkpoint, whose files no save touches. A save whose
commit may have been stored never removes its own files. `lease.py` has what keeps a suspended save
safe, and `pruning.py` what keeps a commit safe from a prune that is under way.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator

from safeclient._concurrency.thread_pool import Task
from safeclient._errors import AccessDeniedError, AlreadyExistsError, SafeClientError, TransferError
from safeclient._interrupts import unless_interrupt
from safeclient.torch._checkpoint.compat import Ranks
from safeclient.torch._checkpoint.folder import (
    BACKUP,
    DATA,
    INDEX,
    METADATA,
    PRUNE_NAME,
    RANK_METADATA,
    REVOKED,
    SIDE_FILE,
    STOCK_DATA,
    Folder,
    Listing,
    own_name,
    rank_metadata,
    save_ids_in,
    saves_in,
    written_at,
)
from safeclient.torch._checkpoint.lease import (
    Lease,
    data_files,
    dead_saves,
    remove_saves,
    remove_unneeded,
    server_time,
)
from safeclient.torch._checkpoint.order import OrderSearch
from safeclient.torch._checkpoint.side_file import SideFile

_log = logging.getLogger("safeclient")


def begin(folder: Folder, search: OrderSearch, ranks: int) -> Lease:
    """Stores the lease while the search is under way, and another if the search changes the ID."""
    lease = Lease(folder, search.likely_id, ranks)
    try:
        save_id = search.final_id()
    except BaseException:
        _remove_lease(lease)
        raise
    if save_id == lease.save_id:
        return lease
    _remove_lease(lease)
    return Lease(folder, save_id, ranks)


def _remove_lease(lease: Lease) -> None:
    lease.end()
    with _only_warning(lease.folder):
        lease.folder.delete(lease.names)


def commit(lease: Lease, metadata: bytes, side: SideFile, overwrite: bool) -> None:
    """On the coordinator, for all ranks."""
    folder = lease.folder
    with undoing(lease):
        checking = Task(functools.partial(_checked_listing, lease, set(side.items))).start()
        folder.write(own_name(SIDE_FILE, lease.save_id), side.encode())
        listing = checking.join().result()
        _back_up_beside_a_prune(lease, listing, metadata)
        is_blind = not (overwrite or listing or folder.shows(lease.name))
    with _ending(lease):
        if is_blind:  # only a create-only write can tell it of a save without collectives
            folder.write(rank_metadata(0), metadata, overwrite)
        folder.write(METADATA, metadata, overwrite)
    _clean_up(lease, listing, set(side.items), ranks_with_metadata=0)


def check_each_ranks_own_can_commit(lease: Lease, overwrite: bool) -> None:
    """For a role that may not list, before any data is sent. A `.metadata` would hide the save."""
    folder = lease.folder
    if not _may_have_metadata(lease):
        return
    if overwrite:
        with contextlib.suppress(AccessDeniedError):
            return folder.delete([own_name(BACKUP, lease.save_id)])  # there is none: a trial
    raise AccessDeniedError(
        f"{folder.url} is not saved: with use_collectives=False, a save has to see that there is "
        f"no {METADATA}, or to delete it, and this role may not. Leave that argument out, or save "
        "to a new URL with a role that may get objects."
    )


def _may_have_metadata(lease: Lease) -> bool:
    """A role that cannot see its own lease cannot see anything."""
    return lease.folder.shows(METADATA) or not lease.folder.shows(lease.name)


def commit_each_ranks_own(
    ranks: Ranks,
    lease: Lease | None,
    folder: Folder,
    save_id: str,
    metadata: bytes,
    side: SideFile,
    overwrite: bool,
) -> None:
    """On every rank, of which the coordinator has the lease.

    Each stores its metadata twice. Our reader takes rank 0's for the commit, and then the copy
    that has that save's ID, so a kill between two ranks' writes cannot mix two steps.
    """
    rank, size = ranks.get_rank(), ranks.get_world_size()
    side_name, index_name = own_name(SIDE_FILE, save_id, rank), own_name(INDEX, save_id, rank)

    def prepare() -> list[str]:
        folder.write(side_name, side.encode())
        folder.write(index_name, metadata)
        return [*side.items, side_name, index_name]

    def check() -> None:
        assert lease
        listing.update(_checked_listing(lease, names))
        _back_up_beside_a_prune(lease, listing, metadata)

    def publish(is_its_turn: bool) -> None:
        if is_its_turn:
            folder.write(rank_metadata(rank), metadata, overwrite)

    def remove_metadata() -> None:
        assert lease
        if METADATA in listing if listing else _may_have_metadata(lease):
            folder.delete([METADATA])

    with undoing(lease):
        names = {name for each in ranks.all_gather("write", prepare) for name in each}
        listing: Listing = {}
        ranks.broadcast("check", check)
    with _ending(lease):
        ranks.all_gather("commit", lambda: publish(rank == 0))
        ranks.all_gather("commit", lambda: publish(rank != 0))
        # It would be read first, so over a save with collectives, this is the commit.
        ranks.broadcast("commit", remove_metadata)
    ranks.broadcast("commit", lambda: _clean_up(lease, listing, names, size) if lease else None)


@contextlib.contextmanager
def undoing(lease: Lease | None) -> Iterator[None]:
    """Removes the save's files if the block fails."""
    try:
        yield
    except BaseException:
        if lease:
            _undo(lease)
        raise


def _undo(lease: Lease) -> None:
    lease.end()
    with _only_warning(lease.folder):
        try:
            listing = lease.folder.list()
        except AccessDeniedError:
            listing = {}
            kinds = itertools.product([DATA, SIDE_FILE, INDEX], range(lease.ranks))
            lease.folder.delete(own_name(kind, lease.save_id, rank) for kind, rank in kinds)
        remove_saves(lease.folder, listing, {lease.save_id: lease.ranks})


@contextlib.contextmanager
def _ending(lease: Lease | None) -> Iterator[None]:
    try:
        yield
    except AlreadyExistsError:
        if lease:
            _undo(lease)
        raise
    finally:
        if lease:
            lease.end()


def _checked_listing(lease: Lease, needed: set[str]) -> Listing:
    """Checks that the save is whole, and gives the listing: empty for a role that may not list."""
    folder = lease.folder
    try:
        listing = folder.list()
    except AccessDeniedError:
        return {}
    if own_name(REVOKED, lease.save_id) in listing or lease.name not in listing:
        raise TransferError(
            f"{folder.url} is not saved: the job was suspended, and taken for dead. Save again."
        )
    missing = needed.union(data_files(lease.save_id, lease.ranks)) - listing.keys()
    if missing:
        raise TransferError(
            f"{folder.url} is not saved: {min(missing)} was written, and is not there. Either "
            "the ranks have different URLs, or the job was suspended and taken for dead."
        )
    return listing


def _back_up_beside_a_prune(lease: Lease, listing: Listing, metadata: bytes) -> None:
    """Readers can take the backup for the commit, so the save has to be whole by now."""
    if any(map(PRUNE_NAME.fullmatch, listing)):
        lease.folder.write(own_name(BACKUP, lease.save_id), metadata)


def _clean_up(lease: Lease, listing: Listing, needed: set[str], ranks_with_metadata: int) -> None:
    """`listing` is from before the commit."""
    folder, missing = lease.folder, False
    looking = Task(folder.list).start() if listing else None
    _remove_lease(lease)
    with _only_warning(folder):
        now = looking.join().result() if looking else {}
        # Another tool can remove files between the check and the commit.
        if looking and needed - now.keys():
            commit = folder.current_commit()
            missing = bool(commit and lease.save_id in save_ids_in(commit.data))
        else:
            others = saves_in(now) - {lease.save_id}
            dead = dead_saves(folder, others, server_time(now))
            # What a save has committed since ours is not among what ours replaced.
            if len(dead) == len(others) and others <= saves_in(listing):
                folder.delete(_replaced(listing, ranks_with_metadata))
            remove_unneeded(folder, now, dead)
    if missing:
        raise TransferError(
            f"{folder.url} is not saved: its files were removed as it was committed"
        )


def _replaced(listing: Listing, ranks_with_metadata: int) -> Iterator[str]:
    """Files without a save's ID. Data that is newer than any commit may be a live stock save's."""
    commits = [name for name in listing if name == METADATA or RANK_METADATA.fullmatch(name)]
    committed_at = max((written_at(listing[name]) for name in commits), default=0)
    for name, info in listing.items():
        match = RANK_METADATA.fullmatch(name)
        belongs_to_removed_rank = match and int(match[1]) >= ranks_with_metadata
        is_old_stock_data = STOCK_DATA.fullmatch(name) and written_at(info) <= committed_at
        if belongs_to_removed_rank or is_old_stock_data:
            yield name


@contextlib.contextmanager
def _only_warning(folder: Folder) -> Iterator[None]:
    try:
        yield
    except unless_interrupt(SafeClientError) as error:
        _log.warning("%r keeps leftovers until a later save or prune: %s", folder.url, str(error))
