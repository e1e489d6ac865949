"""Where finished uploads keep what they need for their commit, at no descriptor or memory each.

Invariants:
- A stage lasts while it holds a file. Its lock orders the files that come and go, so none is moved
  into a stage that is being removed.
- A file is moved only by a rename, so it can be renamed again to its destination.
"""

import contextlib
import functools
import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO

from safeclient._interrupts import ignoring
from safeclient._local_files import atomic_file


class Stage:
    """A staging folder that begins with room for one file, `first`, and can take in others."""

    def __init__(self, folder: str, label: str) -> None:
        self._lock, self._cleanup = threading.RLock(), contextlib.ExitStack()
        self._folder = self._cleanup.enter_context(atomic_file.staging(folder, label))
        self.first = f"{self._folder}/file"
        self._paths = {self.first}

    def take_in(self, path: str) -> str | None:
        """The file's new path, or None if the stage is gone or on another file system."""
        moved = f"{self._folder}/{secrets.token_hex(8)}"
        with self._lock, ignoring(OSError):
            if self._paths:
                os.rename(path, moved)
                self._paths.add(moved)
                return moved
        return None

    def release(self, path: str) -> None:
        """Remove the file if it is still there, and with the last one the stage."""
        with self._lock:
            self._paths.discard(path)
            if self._paths:
                with ignoring(OSError):
                    os.unlink(path)
            else:
                self._cleanup.close()


class Shelf:
    """Shared by the uploads that are committed together. Any thread may call it."""

    def __init__(self) -> None:
        self._stages: list[Stage] = []  # one for each file system
        self._lock = threading.RLock()
        self._spool: IO[bytes] | None = None
        self._spooled = 0

    def keep_file(self, stage: Stage, path: str) -> tuple[Stage, str]:
        """Where the file is from now on. A stage holds a descriptor, so files share one."""
        with self._lock:
            for shared in self._stages:
                if moved := shared.take_in(path):
                    stage.release(path)
                    return shared, moved
            self._stages.append(stage)
        return stage, path

    def keep_bytes(self, data: bytes) -> Callable[[], bytes]:
        """Returns what reads them back from a nameless file."""
        with self._lock:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close).atexit = False
            offset, self._spooled = self._spooled, self._spooled + len(data)
        atomic_file.write_at(self._spool.fileno(), data, offset)
        return functools.partial(self._read, offset, len(data))

    def _read(self, offset: int, size: int) -> bytes:
        assert self._spool
        return os.pread(self._spool.fileno(), size, offset)
