"""Who may build a list, and whether anyone holds it, as names of abstract Unix sockets.

Nothing is sent: binding a name is the lock. Unlike a file's lock it needs no folder, so it works
between tasks that each have a /tmp, a /proc and a user namespace of their own.

Invariants:
- A name ends with the process that bound it. Forked children do not keep it.
- No second lock is taken while one is held, unless the items themselves build or load a list.
"""

import contextlib
import errno
import logging
import socket
import weakref

from safeclient._concurrency.wait import polls
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files.file_locks import Descriptor
from safeclient._shared_list import discovery
from safeclient._shared_list.buffer import Buffer

STALL_TIMEOUT = 600.0

log = logging.getLogger("safeclient")


def acquire(name: str, label: str, subject: str) -> contextlib.AbstractContextManager[object]:
    """Wait until nobody else holds the lock, or nothing was added under `label` for a long time."""
    try:
        for _ in polls(STALL_TIMEOUT, lambda: discovery.bytes_written(label)):
            if bound := _try_to_bind(name):
                return bound
        log.warning("The builder of %s has stalled; building another.", subject)
    except unless_interrupt(OSError) as error:
        log.warning("Ranks may each keep a copy of %s: no Unix socket (%s).", subject, error)
    return contextlib.nullcontext()


def announce(buffer: Buffer) -> None:
    """Let `is_announced` tell, while the buffer lives. Call both under the list's lock."""
    with ignoring(OSError):
        if bound := _try_to_bind(f"{buffer.label}-held"):
            weakref.finalize(buffer, bound.close).atexit = False


def is_announced(label: str) -> bool:
    with ignoring(OSError):
        if not (bound := _try_to_bind(f"{label}-held")):
            return True
        bound.close()
    return False


def _try_to_bind(name: str) -> Descriptor | None:
    def bind() -> int:
        with socket.socket(socket.AF_UNIX) as unconnected:
            unconnected.bind(f"\0{name}")
            return unconnected.detach()

    try:
        return Descriptor.made_by(bind)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
