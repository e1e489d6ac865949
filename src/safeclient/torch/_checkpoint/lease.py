"""How others tell a live save from a dead one, and remove what a dead one has left.

Invariants:
- A save's lease is stored before its other files, and removed only after its commit or its failure.
  So a save that has files and no live lease can never commit.
- A pool thread stores it again every minute. torch does not tell a writer that it has given up a
  save, so such a save's lease lasts until the writer is dropped or its thread saves with it again.
- Where the role may not replace an object, as on GCS without the right to delete, each renewal is a
  new object, numbered where other files have a rank. The youngest counts.
- On the saver's own machine its process is looked for. Elsewhere only the lease's age counts, and
  every doubt falls on the side of "live".
- A save whose lease is old may only be suspended. A save stores a data file for each rank, and then
  commits if it finds no `REVOKED` mark. Others store a `REVOKED` mark, and then take the save for
  dead if a data file is missing. However late a request lands, one sees what the other stored.
- A save's files are removed only if it was found dead, and the commit that was read after that does
  not name it.
- A prune announces itself with a lease of the kind `PRUNING`: see `pruning.py`.
"""

import contextlib
import functools
import json
import os
import time
import weakref
from collections.abc import Iterable, Iterator

import psutil

from safeclient._concurrency import thread_pool, wait
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import (
    AccessDeniedError,
    NoSpaceError,
    SafeClientError,
    TransferError,
)
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files.node import node_id
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import (
    AT_ONCE,
    BACKUP,
    DATA,
    LEASE,
    MARKS,
    OWN_NAME,
    PRUNE_NAME,
    PRUNING,
    REVOKED,
    Folder,
    Listing,
    own_name,
    save_id_of,
    save_ids_in,
    written_at,
)
from safeclient.torch._checkpoint.side_file import RANK_COUNTS, crc_of

RENEW_SECONDS = 60.0
EXPIRY_SECONDS = 15 * 60.0
PRUNE_EXPIRY_SECONDS = 24 * 3600.0
COMMIT_EXPIRY_SECONDS = 7 * 24 * 3600.0
_ENDED = b'{"ended": true}'
_INSUFFICIENT_STORAGE = 507
_MALFORMED = ValueError, KeyError, TypeError, OverflowError, RecursionError
_LARGEST_CLOCK_ERROR = 24 * 3600.0

_held: ProcessLocal[dict[str, "weakref.ref[Lease]"]] = ProcessLocal(dict)


class Lease:
    def __init__(self, folder: Folder, save_id: str, ranks: int = 0, kind: str = LEASE) -> None:
        self.folder, self.ranks, self.save_id = folder, ranks, save_id
        self.name = own_name(kind, save_id)
        self.names = [self.name]  # with the renewals that could not replace it
        _held.get()[self.save_id] = weakref.ref(self)
        try:
            self._store(self.name)
        except BaseException:
            self.end()
            raise
        if kind == LEASE:
            thread_pool.start(lambda: _keep_alive(save_id), urgent=True)

    def renew(self) -> None:
        """A failure waits for the next period too, of which a lease outlasts many."""
        self.renewed_at = time.monotonic()
        if len(self.names) == 1:
            with contextlib.suppress(AccessDeniedError):
                return self._store(self.name)
        name = own_name(LEASE, self.save_id, len(self.names))
        self.names.append(name)
        self._store(name)

    def _store(self, name: str) -> None:
        holder = {"machine": _machine(), "pid": os.getpid(), "ranks": self.ranks}
        holder["folder"] = _folder_id(self.folder)
        self.folder.write(name, json.dumps(holder).encode())
        self.renewed_at = time.monotonic()

    def end(self) -> None:
        """Stop renewing it. Whoever cleans up removes its file."""
        _held.get().pop(self.save_id, None)


def mark_as_ended(folder: Folder, save_id: str) -> None:
    """Before a checkpoint is removed, so that what a kill leaves of it is known for leftovers."""
    with if_there_is_room():
        folder.write(own_name(LEASE, save_id), _ENDED)


@contextlib.contextmanager
def if_there_is_room() -> Iterator[None]:
    """For a mark ahead of a removal. A full store, or a role that only deletes, goes without."""
    try:
        yield
    except unless_interrupt(SafeClientError) as error:
        is_full = error.status == _INSUFFICIENT_STORAGE or "quota" in (error.code or "").lower()
        if not (is_full or isinstance(error, NoSpaceError | AccessDeniedError)):
            raise


def _own(save_id: str) -> Lease | None:
    reference = _held.get().get(save_id)
    return reference() if reference else None


def _keep_alive(save_id: str) -> None:
    while lease := _own(save_id):
        if time.monotonic() > lease.renewed_at + RENEW_SECONDS:
            with ignoring(SafeClientError):
                lease.renew()
        del lease
        time.sleep(wait.SLICE)
    _held.get().pop(save_id, None)


def _machine() -> str | None:
    """Equal where process IDs mean the same."""
    with ignoring(OSError):
        return f"{node_id()}-{os.stat('/proc/self/ns/pid').st_ino}"
    return None


def server_time(*listings: Listing) -> float:
    """A time that the server's clock has surely reached, whatever this machine's says."""
    seen = (written_at(info) for listing in listings for info in listing.values())
    return max(time.time() - _LARGEST_CLOCK_ERROR, max(seen, default=0))


def ranks_if_dead(folder: Folder, save_id: str, now: float) -> int | None:
    """None while the save is live. Else how many ranks it had, or 0 if it has left no lease.

    A save whose lease is old is revoked here, so that it cannot commit if it wakes up.
    """
    if _own(save_id):
        return None
    name = own_name(LEASE, save_id)
    data = folder.read(name)
    if data is None or data == _ENDED:
        return 0
    ranks = 0
    with contextlib.suppress(*_MALFORMED):
        count = int(json.loads(data)["ranks"])
        ranks = count if count in RANK_COUNTS else 0
    if _holder_has_ended(data):
        return ranks
    if _is_younger(folder, name, now, EXPIRY_SECONDS) or _may_commit(folder, save_id, ranks, now):
        return None
    with if_there_is_room():
        folder.write(own_name(REVOKED, save_id), b"")
    return None if _may_commit(folder, save_id, ranks, now) else ranks


def prune_is_dead(folder: Folder, prune_id: str, now: float) -> bool:
    name = own_name(PRUNING, prune_id)
    if _own(prune_id):
        return False
    if _holder_has_ended(folder.read(name) or b""):
        return True
    return not _is_younger(folder, name, now, PRUNE_EXPIRY_SECONDS)


def was_stored_here(folder: Folder, save_id: str) -> bool:
    """False if the save has no lease, or its lease came with a copy of the folder."""
    if (data := folder.read(own_name(LEASE, save_id))) is None:
        return False
    with contextlib.suppress(*_MALFORMED):
        return bool(json.loads(data)["folder"] == _folder_id(folder))
    return True


def _folder_id(folder: Folder) -> int:
    return crc_of(os.fsencode(folder.place))


def data_files(save_id: str, ranks: int) -> Iterator[str]:
    return (own_name(DATA, save_id, rank) for rank in range(ranks))


def _may_commit(folder: Folder, save_id: str, ranks: int, now: float) -> bool:
    """Whether it has renewed its lease under another name, or its commit may be on its way."""
    files = {name: info for name, info in folder.list().items() if save_id_of(name) == save_id}
    files.pop(own_name(REVOKED, save_id), None)
    if any(now - written_at(files[name]) < EXPIRY_SECONDS for name in files if _is_renewal(name)):
        return True
    if not ranks or not all(name in files for name in data_files(save_id, ranks)):
        return False
    if now - max(map(written_at, files.values())) >= COMMIT_EXPIRY_SECONDS:
        return False
    commit = folder.current_commit()
    return not (commit and save_id in save_ids_in(commit.data))


def _is_renewal(name: str) -> bool:
    match = OWN_NAME.fullmatch(name)
    return bool(match and match[3] == LEASE and int(match[1]))


def _is_younger(folder: Folder, name: str, now: float, seconds: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return now - written_at(folder.fetcher.stat(folder / name)) < seconds
    return False


def _holder_has_ended(lease: bytes) -> bool:
    with contextlib.suppress(*_MALFORMED):
        holder = json.loads(lease)
        if holder["machine"] and holder["machine"] == _machine():
            return _has_ended(holder["pid"])
    return False


def _has_ended(pid: int) -> bool:
    if pid == os.getpid() or not psutil.pid_exists(pid):  # a live save of ours is in `_held`
        return True
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return False


def dead_saves(folder: Folder, save_ids: Iterable[str], now: float) -> dict[str, int]:
    """With the number of ranks that may have left an unfinished upload."""
    found = {save_id: ranks_if_dead(folder, save_id, now) for save_id in save_ids}
    return {save_id: ranks for save_id, ranks in found.items() if ranks is not None}


def remove_unneeded(folder: Folder, listing: Listing, dead: dict[str, int]) -> None:
    """The commit is read only now, when these saves can no longer store one."""
    commit = folder.current_commit() if dead else None
    needed = save_ids_in(commit.data) if commit else set()
    if commit and not needed and b".distcp" not in commit.data:
        return  # nobody can say what it needs
    remove_saves(folder, listing, {each: dead[each] for each in dead.keys() - needed})
    spent = {own_name(kind, each) for each in needed & dead.keys() for kind in MARKS}
    spent |= {name for name in filter(_is_renewal, listing) if save_id_of(name) in dead}
    if commit and commit.name in listing and not any(map(PRUNE_NAME.fullmatch, listing)):
        spent |= {own_name(BACKUP, each) for each in needed & dead.keys()}
    folder.delete(listing.keys() & spent)


def remove_saves(folder: Folder, listing: Listing, dead: dict[str, int]) -> None:
    """The leases and marks go last, so that whoever comes after a kill finds the uploads too."""
    data = (name for save_id, ranks in dead.items() for name in data_files(save_id, ranks))
    unfinished = (name for name in data if name not in listing)
    fetch_all(functools.partial(_abort, folder), unfinished, AT_ONCE)
    marks = [own_name(kind, each) for each in dead for kind in MARKS]
    folder.delete(name for name in listing if save_id_of(name) in dead and name not in marks)
    folder.delete(marks)


def _abort(folder: Folder, name: str) -> None:
    # Listing uploads needs a right of its own.
    with contextlib.suppress(AccessDeniedError, TransferError):
        folder.backend.abort_uploads(folder.requests.contexts(folder / name))
