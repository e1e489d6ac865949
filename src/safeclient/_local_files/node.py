"""Which machine this is, and when a file that some process left behind counts as abandoned.

On GPFS, BeeGFS and some Lustre and NFS mounts, a lock is seen only by the node that took it. So a
temporary file carries its writer's `lock_scope` in its name, and a free lock proves the writer dead
only within that scope. Anyone else has to wait until the file `is_stale`.

Every doubt falls on the side of "another node", which only delays a clean-up.
"""

import functools
import hashlib
import os
import time

from safeclient._interrupts import ignoring

# Far beyond any timeout and any difference between clocks. A suspended job can outlast it, so a
# writer must cope with finding its file gone.
STALE_SECONDS = 3600.0
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_CLOCK_BOOTTIME = 7  # a Python built against old headers lacks the name


def node_id() -> str:
    """12 hex digits that differ between machines, and between boots of one."""
    # The host name tells apart virtual machines that were restored from one snapshot.
    return _short(_boot(), os.uname().nodename)


def lock_scope(folder: str | os.PathLike[str]) -> str:
    """12 hex digits, equal for processes that are sure to see each other's locks in `folder`."""
    # Two mounts of one remote folder can each keep their own locks.
    return _short(node_id(), os.stat(folder).st_dev)


def is_stale(last_write: float) -> bool:
    """Whether a file last written at this `st_mtime` is abandoned, whoever wrote it."""
    return time.time() - last_write > STALE_SECONDS


def boot_time() -> float:
    """When this machine started. It moves only when the clock is set."""
    # A pause between the two readings lowers the result, so the highest is the truest.
    return max(time.time() - time.clock_gettime(_CLOCK_BOOTTIME) for _ in range(5))


def _boot() -> str | int:
    # Read once a second, and not once: a process can be restored on another machine.
    return _read_boot_id(_BOOT_ID, int(time.monotonic())) or int(boot_time() * 100)


@functools.lru_cache(maxsize=1)
def _read_boot_id(path: str, second: int) -> str:
    with ignoring(OSError), open(path, encoding="ascii", errors="replace") as file:
        return file.read().strip()
    return ""


@functools.lru_cache(maxsize=16)
def _short(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
