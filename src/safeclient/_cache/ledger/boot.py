"""Whether the machine has restarted since a ledger was last checked."""

import struct
import uuid
from pathlib import Path

from safeclient._interrupts import ignoring
from safeclient._local_files.node import boot_time

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_BY_CLOCK = struct.Struct("<8sd")
_MARK = b"booted@ "
_SLACK = 2.0  # a restart moves the time of boot by the whole of the last uptime


def boot_id() -> bytes:
    """The kernel's ID for this boot or, where /proc hides it, the time of boot."""
    with ignoring(OSError, ValueError):
        return uuid.UUID(_BOOT_ID.read_text().strip()).bytes
    return _BY_CLOCK.pack(_MARK, boot_time())


def is_this_boot(stamp: bytes, current: bytes) -> bool:
    """A clock that was set looks like a restart, which costs only a recount."""
    if stamp.startswith(_MARK):
        return bool(abs(_BY_CLOCK.unpack(stamp)[1] - boot_time()) < _SLACK)
    return stamp == current
