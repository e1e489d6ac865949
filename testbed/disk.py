"""The size of a folder that other processes are changing, as the cache counts it."""

import contextlib
import os
import threading

BLOCK = 4096


def size_on_disk(folder):
    """Lists before it measures, so that a file and its replacement are never both counted."""
    paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    sizes = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(path)
            sizes[found.st_ino] = -(-found.st_size // BLOCK) * BLOCK
    return sum(sizes.values())


class PeakSize:
    """Watches from a thread, inside a `with` block."""

    def __init__(self, folder, interval=0.2):
        self.peak = 0
        self._folder, self._interval, self._stop = folder, interval, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self):
        while True:
            self.peak = max(self.peak, size_on_disk(self._folder))
            if self._stop.wait(self._interval):
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join(60)
