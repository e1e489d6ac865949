"""Removing old steps, and what dead saves and prunes have left, while others save and prune.

Invariants:
- A file with a save's ID is removed only once that save is dead (`lease.py`).
- The commit has no ID, so a delete that lands late can hit the commit of a newer save. Not every
  store has a conditional delete, and no save should wait for a prune. So a prune stores a `PRUNING`
  lease and then lists, and a save stores its lease and then lists. Either the prune sees the save
  and stops, or the save sees the prune and stores a `BACKUP` of its metadata before its commit.
- Readers take a backup for a missing commit, and this prune or the next stores the commit again.
- Files that may be a copy in progress are removed only where the whole checkpoint would be too.
"""

import contextlib
import secrets
from collections.abc import Iterator

from safeclient._backends.scratch import is_scratch
from safeclient._errors import AlreadyExistsError
from safeclient.torch._checkpoint.folder import (
    BACKUP,
    INDEX,
    LEASE,
    MARKS,
    METADATA,
    OWN_NAME,
    PRUNE_NAME,
    PRUNING,
    RANK_METADATA,
    STOCK_DATA,
    Folder,
    Listing,
    commit_in,
    is_by_rank,
    is_of_a_save,
    own_name,
    rank_metadata,
    save_id_of,
    saves_in,
    written_at,
)
from safeclient.torch._checkpoint.lease import (
    EXPIRY_SECONDS,
    Lease,
    dead_saves,
    if_there_is_room,
    mark_as_ended,
    prune_is_dead,
    remove_saves,
    remove_unneeded,
    server_time,
    was_stored_here,
)
from safeclient.torch._checkpoint.order import highest_order, order_of
from safeclient.torch._checkpoint.ranking import is_surely_later, was_saved_again_after
from safeclient.torch._checkpoint.run import Part, Run, Step, examine, has_other_parts


def superseded(steps: list[Step], kept: list[Step]) -> list[Step]:
    """Those of `steps` in which every save, committed or not, came before all of `kept`."""

    def is_earlier(step: Step, other: Step) -> bool:
        if step.committed and (
            not is_surely_later(other, step) or was_saved_again_after(step, other)
        ):
            return False
        for path, part in step.parts.items():
            order = highest_order(saves_in(part.head))
            limit = other.committed[path].order if path in other.committed else None
            if order and not part.commit and order >= (limit or other.order or 0):
                return False
        return bool(step.committed) or _has_an_order(step) or step.numbers < other.numbers

    found = [step for step in steps if step.parts and all(is_earlier(step, each) for each in kept)]
    return sorted(found, key=lambda step: (step.order or 0, step.time, step.numbers))


def _has_an_order(step: Step) -> bool:
    return all(highest_order(saves_in(part.head)) for part in step.parts.values())


def prune(run: Run, old: list[Step]) -> list[str]:
    """Old steps go first, since the marks for the rest need room."""
    steps = [step for step in run.numbered if f"{step.name}/" not in run.links]
    others = list(run.unnumbered_parts())
    parts = [*(part for step in steps for part in step.parts.values()), *others]
    now = server_time(*(part.head for part in parts))
    removed = [step for step in old if _remove_step(run, step, now)]
    for step in steps:
        for part in () if step in removed else step.parts.values():
            _tidy(part, now, is_superseded=step in old)
        if step in old:
            _remove_empty_folders(step)
    for part in others:
        _tidy(part, now, is_superseded=False)
    return [step.folder.url for step in removed]


def _remove_step(run: Run, step: Step, now: float) -> bool:
    """No part goes unless every save in the step is dead."""
    if not step.committed:
        return False
    doomed = []
    for part in step.parts.values():
        folder, listing = part.folder, part.folder.list()
        dead = dead_saves(folder, saves_in(listing), now)
        if not part.is_still_in(listing) or dead.keys() != saves_in(listing):
            return False
        contents = examine(folder, listing)
        if part.commit and contents.order != part.order:
            return False
        # A broken checkpoint may still be arriving, or may be another tool's.
        if part.commit and contents.flaw and not (part.order and _is_quiet(listing, now)):
            return False
        if any(name.endswith("/") for name in listing) and has_other_parts(run.root, step):
            return False
        doomed.append((folder, listing, contents.files, dead))
    return all(_remove(*each, now) for each in doomed)


def _remove(
    folder: Folder, listing: Listing, files: frozenset[str], dead: dict[str, int], now: float
) -> bool:
    """The commit goes first, so that no reader finds a checkpoint with files missing."""
    with _announced(folder):
        for save_id in dead:
            mark_as_ended(folder, save_id)
        if _saved_files(folder.list(), dead) != _saved_files(listing, dead):
            # A save has begun meanwhile, or another prune is at work.
            marks = {own_name(LEASE, save_id) for save_id in dead}
            folder.delete(marks - listing.keys())
            return False
        copies = [name for name in listing if RANK_METADATA.fullmatch(name) or _is_backup(name)]
        folder.delete(copies)
        folder.delete(listing.keys() & {METADATA})
        _restore_commit(folder, folder.head())
        # For a rank or thread with no items, torch's writer leaves a file that no metadata names.
        empty = {name for name in listing if STOCK_DATA.fullmatch(name) and not listing[name].size}
        folder.delete(files | empty | set(filter(is_scratch, listing)))
        remove_saves(folder, listing, dead)
    _remove_dead_prunes(folder, listing, now)
    return True


@contextlib.contextmanager
def _announced(folder: Folder) -> Iterator[None]:
    """After a failure the lease stays, since a delete may still be on its way."""
    lease = None
    with if_there_is_room():
        lease = Lease(folder, secrets.token_hex(16), kind=PRUNING)
    try:
        yield
        folder.delete([lease.name] if lease else [])
    finally:
        if lease:
            lease.end()


def _saved_files(listing: Listing, dead: dict[str, int]) -> Listing:
    """Without the marks that prunes store."""
    marks = {own_name(kind, save_id) for save_id in dead for kind in MARKS}
    names = (name for name in listing.keys() - marks if not PRUNE_NAME.fullmatch(name))
    return {name: listing[name] for name in names if is_of_a_save(name)}


def _is_backup(name: str) -> bool:
    return bool(save_id_of(name)) and name.endswith(BACKUP)


def _restore_commit(folder: Folder, head: Listing) -> None:
    """From a backup, for torch's own reader. Rank 0's metadata comes last."""
    backup = commit_in(head)
    if not backup or not (save_id := save_id_of(backup)):
        return
    copies = {METADATA: backup}
    if is_by_rank(backup, head):
        ranks = {int(match[1]) for match in map(OWN_NAME.fullmatch, folder.list()) if match}
        copies = {rank_metadata(n): own_name(INDEX, save_id, n) for n in sorted(ranks)[::-1]}
    for name, source in copies.items():
        if (data := folder.read(source)) is not None:
            with if_there_is_room(), contextlib.suppress(AlreadyExistsError):
                folder.write(name, data, overwrite=False)


def _tidy(part: Part, now: float, is_superseded: bool) -> None:
    """Removes the leftovers in a folder whose checkpoint, if it has one, stays."""
    folder, saves = part.folder, saves_in(part.head)
    has_marks = any(name.endswith((*MARKS, BACKUP, PRUNING)) for name in part.head)
    is_alone = len(saves) <= 1 and not any(map(STOCK_DATA.fullmatch, part.head))
    if not has_marks and (not saves or (part.commit and is_alone)):
        return
    _remove_dead_prunes(folder, part.head, now)
    if not part.is_still_in(listing := folder.list()):
        return
    if _is_backup(part.commit or ""):
        _restore_commit(folder, listing)
        listing = folder.list()
    is_quiet = _is_quiet(listing, now)

    def is_no_copy_in_progress(save_id: str) -> bool:
        if part.order and (order_of(save_id) or 0) <= part.order:
            return True
        is_as_old = bool(part.commit) and not order_of(save_id)
        return (is_quiet and (is_superseded or is_as_old)) or was_stored_here(folder, save_id)

    dead = dead_saves(folder, filter(is_no_copy_in_progress, saves_in(listing)), now)
    remove_unneeded(folder, listing, dead)
    if dead and not part.commit:
        folder.remove_if_empty()


def _remove_dead_prunes(folder: Folder, listing: Listing, now: float) -> None:
    leases = filter(None, map(PRUNE_NAME.fullmatch, listing))
    folder.delete([match[0] for match in leases if prune_is_dead(folder, match[1], now)])


def _is_quiet(listing: Listing, now: float) -> bool:
    files = (info for name, info in listing.items() if not name.endswith("/"))
    return all(now - written_at(info) >= EXPIRY_SECONDS for info in files)


def _remove_empty_folders(step: Step) -> None:
    """The innermost first."""
    paths = {""}
    for path in step.parts:
        paths.update(path[: at + 1] for at, letter in enumerate(path) if letter == "/")
    for path in sorted(paths, reverse=True):
        step.folder.child(path).remove_if_empty()
