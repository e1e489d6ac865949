"""Memory through which a process and all its forks share the newest credentials.

Invariants:
- It is anonymous memory: credentials reach no file and no unrelated process.
- The lock only saves lookups. It dies with its holder, and a process that cannot get it goes on.
- A record that a kill or a race has torn reads as no record.
"""

import fcntl
import json
import mmap
import os
import struct
import weakref
import zlib

from safeclient._auth.credentials import Credentials
from safeclient._concurrency.wait import polls
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import try_lock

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

    def lock(self) -> None:
        with ignoring(OSError):
            any(try_lock(self._lock, call=fcntl.lockf) for _ in polls(_LONGEST_WAIT))

    def unlock(self) -> None:
        with ignoring(OSError):
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def read(self) -> Credentials | None:
        length, crc = _HEADER.unpack_from(self._memory)
        record = self._memory[_HEADER.size : _HEADER.size + length]
        return Credentials(*json.loads(record)) if record and zlib.crc32(record) == crc else None

    def write(self, credentials: Credentials) -> None:
        record = json.dumps(credentials).encode()
        if (end := _HEADER.size + len(record)) <= _SIZE:
            self._memory[:end] = _HEADER.pack(len(record), zlib.crc32(record)) + record
