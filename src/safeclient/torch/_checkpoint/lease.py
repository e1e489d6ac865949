"""How others tell a live save from a dead one's leftovers.

Invariants:
- A save's lease is stored before its other files, and removed only after its commit or its failure.
  So a save that has files and no live lease can never commit.
- A pool thread stores it again every minute, for as long as the save runs.
- On the saver's own machine its process is looked for. Elsewhere only the lease's age counts, and
  every doubt falls on the side of "live".
"""

import json
import os
import secrets
import time
import weakref
from collections.abc import Callable

import psutil

from safeclient._errors import AccessDeniedError, SafeClientError, suppress
from safeclient._os import thread_pool, wait
from safeclient._os.fork import ProcessLocal
from safeclient._os.node import node_id
from safeclient.torch._checkpoint.folder import LEASE, Folder, Listing, own_name, written_at
from safeclient.torch._checkpoint.side_file import RANK_COUNTS

RENEW_SECONDS = 60.0
EXPIRY_SECONDS = 15 * 60.0
_ENDED = b'{"ended": true}'
_LARGEST_CLOCK_ERROR = 24 * 3600.0

_held: ProcessLocal[dict[str, "weakref.ref[Lease]"]] = ProcessLocal(dict)


class Lease:
    def __init__(self, folder: Folder, ranks: int, is_running: Callable[[], bool]) -> None:
        self.is_running = is_running
        self.folder, self.ranks, self.save_id = folder, ranks, secrets.token_hex(16)
        self.name = own_name(LEASE, self.save_id)
        _held.get()[self.save_id] = weakref.ref(self)
        try:
            self.renew()
        except BaseException:
            self.end()
            raise
        save_id = self.save_id
        thread_pool.start(lambda: _keep_alive(save_id), urgent=True)

    def renew(self) -> None:
        holder = {"machine": _machine(), "pid": os.getpid(), "ranks": self.ranks}
        self.folder.write(self.name, json.dumps(holder).encode())
        self.renewed_at = time.monotonic()

    def end(self) -> None:
        """Stop renewing it. Whoever cleans up removes its file."""
        _held.get().pop(self.save_id, None)
        self.is_running = lambda: False  # which lets go of the save's frame


def mark_as_ended(folder: Folder, save_id: str) -> None:
    """Before a checkpoint is removed, so that what a kill leaves of it is known for leftovers."""
    with suppress(AccessDeniedError):
        folder.write(own_name(LEASE, save_id), _ENDED)


def _own(save_id: str) -> Lease | None:
    reference = _held.get().get(save_id)
    if (lease := reference() if reference else None) and not lease.is_running():
        lease.end()
        return None
    return lease


def _keep_alive(save_id: str) -> None:
    while lease := _own(save_id):
        if time.monotonic() > lease.renewed_at + RENEW_SECONDS:
            with suppress(SafeClientError):
                lease.renew()
        del lease
        time.sleep(wait.SLICE)
    _held.get().pop(save_id, None)


def _machine() -> str | None:
    """Equal where process IDs mean the same."""
    with suppress(OSError):
        return f"{node_id()}-{os.stat('/proc/self/ns/pid').st_ino}"
    return None


def server_time(*listings: Listing) -> float:
    """A time that the server's clock has surely reached, whatever this machine's says."""
    seen = (written_at(info) for listing in listings for info in listing.values())
    return max(time.time() - _LARGEST_CLOCK_ERROR, max(seen, default=0))


def ranks_if_dead(folder: Folder, save_id: str, now: float) -> int | None:
    """None while the save is live. Else how many ranks it had, or 0 if it has left no lease."""
    if _own(save_id):
        return None
    if (data := folder.read(name := own_name(LEASE, save_id))) in {None, _ENDED}:
        return 0
    ranks = 0
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        holder = json.loads(data or b"")
        ranks = count if (count := int(holder["ranks"])) in RANK_COUNTS else 0
        if holder["machine"] and holder["machine"] == _machine() and _has_ended(holder["pid"]):
            return ranks
    with suppress(FileNotFoundError):
        if now - written_at(folder.fetcher.stat(folder / name)) < EXPIRY_SECONDS:
            return None
    return ranks


def _has_ended(pid: int) -> bool:
    if pid == os.getpid() or not psutil.pid_exists(pid):  # a live save of ours is in `_held`
        return True
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return False
