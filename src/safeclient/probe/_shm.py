"""Files left in /dev/shm, which no counter of any process shows once they are closed.

The kernel does not say who made a file. One counts as the job's if it appeared during the watch,
under the job's user, and no process outside the job was seen to hold it.
"""

import contextlib
import os
from collections.abc import Collection, Iterator

from safeclient.probe import _procfs


class ShmFiles:
    def __init__(self, folder: str, user: int) -> None:
        self._folder = folder
        self._user = user
        self._foreign = {key for key, _ in self._walk(folder)}
        self._ours: dict[tuple[str, int], int] = {}
        self._unchecked: set[tuple[str, int]] = set()

    def measure(self, job_pids: Collection[int]) -> int:
        """The bytes in the job's files. A new file counts from its second sighting."""
        sizes = dict(self._walk(self._folder))
        self._foreign &= sizes.keys()
        # Most files are batches in flight. Only those that stay are worth a search for holders.
        staying = self._unchecked & sizes.keys()
        if staying:
            held = self._held_outside(job_pids)
            self._foreign |= {key for key in sizes if key[0] in held}
        counted = (self._ours.keys() | staying) - self._foreign
        self._ours = {key: size for key, size in sizes.items() if key in counted}
        self._unchecked = sizes.keys() - self._foreign - counted
        return sum(self._ours.values())

    def _held_outside(self, job_pids: Collection[int]) -> set[str]:
        held: set[str] = set()
        for pid in _procfs.pids().difference(job_pids):
            with contextlib.suppress(OSError):
                held |= _procfs.files_held(pid, self._folder)
        return held

    def _walk(self, folder: str) -> Iterator[tuple[tuple[str, int], int]]:
        for parent, _, names in os.walk(folder):
            for name in names:
                path = os.path.join(parent, name)
                with contextlib.suppress(OSError):
                    status = os.lstat(path)
                    if status.st_uid == self._user:
                        yield (path, status.st_ino), status.st_blocks * 512
