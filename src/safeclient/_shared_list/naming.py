"""One rank builds a named list, and the others attach.

The right to build is a lock on one byte of an empty file, which all of a user's lists share. It
ends with its holder, and a waiter then builds in its place. No other lock is taken under it,
unless the items themselves build a named list.
"""

import collections
import contextlib
import hashlib
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterator

from safeclient._byte_locks import try_lock_byte, unlock_byte
from safeclient._errors import AccessDeniedError
from safeclient._fork import Descriptor
from safeclient._shared_list import holders
from safeclient._shared_list.launch import launch_identity

PATIENCE = 600.0

_uses: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
log = logging.getLogger("safeclient")


def next_label(name: str) -> str:
    """A process's nth list of a name is every other rank's nth, so a name can be used again."""
    scope = ascii((launch_identity(), name, next(_uses[name])))
    return f"safeclient-list-{hashlib.sha256(scope.encode()).hexdigest()[:32]}"


@contextlib.contextmanager
def turn_to_build(label: str, name: str) -> Iterator[None]:
    """Wait until nobody else is building, or the builder has added nothing for a long time."""
    path = os.path.join(tempfile.gettempdir(), f"safeclient-lists-{os.geteuid()}.lock")
    byte = int(label[-15:], 16)
    with Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as file:
        if os.fstat(file.fd).st_uid != os.geteuid():
            raise AccessDeniedError(f"{path} belongs to another user: set TMPDIR to another folder")
        written, deadline = 0, time.monotonic() + PATIENCE
        while not try_lock_byte(file.fd, byte):
            if time.monotonic() >= deadline:
                before, written = written, holders.bytes_written(label)
                if written == before:
                    log.warning("The builder of SharedList %r has stalled; building another.", name)
                    break
                deadline = time.monotonic() + PATIENCE
            time.sleep(0.01)
        try:
            yield
        finally:
            if file.fd >= 0:
                unlock_byte(file.fd, byte)
