"""The pairs of versions that earlier syncs of two folders found equal, so that none is read twice.

It holds a hash for each pair and nothing else. So one that is lost, damaged or written by two
syncs at once costs time, and never gives a wrong answer.
"""

import hashlib
import os
from pathlib import Path

from safeclient._errors import SafeClientError
from safeclient._fetcher.folders.tree import Entry, Tree
from safeclient._interrupts import ignoring
from safeclient._local_files.atomic_file import publish_bytes

_FOLDER = "safeclient/sync-1"  # another format needs another number
_WIDTH = 16


class Record:
    def __init__(self, source: Tree, destination: Tree) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(home, _FOLDER, _hash(source.place, destination.place).hex())
        self._timeout = destination.requests.timeout
        data = b""
        with ignoring(OSError):
            data = self._path.read_bytes()
        self._earlier = {data[at : at + _WIDTH] for at in range(0, len(data), _WIDTH)}
        self._current: set[bytes] = set()

    def has(self, name: str, one: Entry, other: Entry) -> bool:
        if not self._earlier or (pair := _hash(name, one.etag, other.etag)) not in self._earlier:
            return False
        self._current.add(pair)
        return True

    def add(self, name: str, one: Entry, other: Entry) -> None:
        if one.is_settled and other.is_settled:
            self._current.add(_hash(name, one.etag, other.etag))

    def save(self) -> None:
        """Without the pairs that are gone. A machine with no home to write to does without."""
        if self._current != self._earlier and self._path.is_absolute():
            with ignoring(SafeClientError):
                publish_bytes(self._path, b"".join(self._current), self._timeout)


def _hash(*parts: str) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:_WIDTH]
