"""The pairs of versions that earlier syncs found or made equal, so that none is read twice.

It holds a hash for each pair and nothing else. So one that is lost, damaged or written by two
syncs at once costs time, and never gives a wrong answer.
"""

import hashlib
import os
import time
from pathlib import Path

from safeclient._backends.base import Context, Version
from safeclient._backends.file_source import file_etag
from safeclient._errors import SafeClientError
from safeclient._fetcher.folders.tree import Entry, Tree
from safeclient._interrupts import ignoring
from safeclient._local_files.atomic_file import publish_bytes
from safeclient._transfer import download

_FOLDER = "safeclient/sync-1"  # another format needs another number
_WIDTH = 16
_LONGEST_TICK = 0.02  # of the kernel's clock for files, twice over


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
        self._settled_at = 0.0

    def has(self, name: str, one: Entry, other: Entry) -> bool:
        if not self._earlier or (pair := _hash(name, one.etag, other.etag)) not in self._earlier:
            return False
        self._current.add(pair)
        return True

    def add(self, name: str, one: Entry, other: Entry) -> None:
        if one.is_settled and other.is_settled:
            self._current.add(_hash(name, one.etag, other.etag))

    def add_upload(self, name: str, source: Entry, path: str, etag: str) -> None:
        with ignoring(OSError):
            if etag and file_etag(os.stat(path)) == source.etag:  # so that version was sent
                self.add(name, source, Entry(source.size, etag))

    async def download(self, name: str, source: Entry, context: Context, path: str) -> None:
        """Saves the file, and notes that it equals its source."""
        marks = []

        def mark(descriptor: int, version: Version) -> None:
            """No later write can leave this time, even within the same tick of the clock."""
            if source.is_settled and version.etag.strip('"') == source.etag:
                with ignoring(OSError):
                    status = os.fstat(descriptor)
                    os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns - 1))
                    marks.append((status.st_ino, status.st_mtime_ns - 1))

        await download.save(context, path, mark)
        with ignoring(OSError):
            status = os.stat(path)
            if (status.st_ino, status.st_mtime_ns) in marks:  # so times have nanoseconds here
                self.add(name, source, Entry(status.st_size, file_etag(status)))
                self._settled_at = time.monotonic() + _LONGEST_TICK

    def save(self) -> None:
        """Without the pairs that are gone. A machine with no home to write to does without."""
        # The caller's next edit then changes a file's version, even if it puts the time back.
        time.sleep(max(self._settled_at - time.monotonic(), 0))
        if self._current != self._earlier and self._path.is_absolute():
            with ignoring(SafeClientError):
                publish_bytes(self._path, b"".join(self._current), self._timeout)
                self._earlier = self._current.copy()


def _hash(*parts: str) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:_WIDTH]
