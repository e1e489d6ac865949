"""Memory through which a process and all its forks share the newest keys.

Invariants:
- It is anonymous memory: keys reach no file and no unrelated process.
- The lock only saves lookups. It dies with its holder, and a process that cannot get it goes on.
- A record that a kill or a race has torn reads as no record.
"""

import contextlib
import fcntl
import json
import mmap
import os
import struct
import time
import weakref
import zlib
from collections.abc import Iterator

from safeclient._boto.credential_chain import Credentials

_HEADER = struct.Struct("II")  # length and CRC of the record
_SIZE = 64 * 1024
_LONGEST_WAIT = 20.0


class SharedCredentialSlot:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)
        # A record lock is per process even on an inherited descriptor, and a pipe needs no disk.
        unused, self._lock = os.pipe()
        os.close(unused)
        weakref.finalize(self, os.close, self._lock).atexit = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not self._try(fcntl.LOCK_EX | fcntl.LOCK_NB) and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            yield
        finally:
            self._try(fcntl.LOCK_UN)

    def _try(self, operation: int) -> bool:
        try:
            fcntl.lockf(self._lock, operation)
        except OSError as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True

    def read(self) -> Credentials | None:
        length, crc = _HEADER.unpack_from(self._memory)
        record = self._memory[_HEADER.size : _HEADER.size + length]
        return Credentials(*json.loads(record)) if record and zlib.crc32(record) == crc else None

    def write(self, credentials: Credentials) -> None:
        record = json.dumps(credentials).encode()
        if (end := _HEADER.size + len(record)) <= _SIZE:
            self._memory[:end] = _HEADER.pack(len(record), zlib.crc32(record)) + record
