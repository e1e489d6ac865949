"""The size of a folder that other processes are changing, as the cache counts it."""

import contextlib
import os
import threading

BLOCK = 4096


def size_on_disk(folder, block=BLOCK):
    """What the files held together at one moment, or less.

    One walk would add a file that was evicted to the one that took its room. So this counts only
    what two walks both find, at the smaller of its sizes.
    """
    first, second = _sizes(folder), _sizes(folder)
    sizes = (min(size, second[file]) for file, size in first.items() if file in second)
    return sum(-(-size // block) * block for size in sizes)


def _sizes(folder):
    sizes = {}
    for root, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[root, name] = os.stat(os.path.join(root, name)).st_size
    return sizes


class PeakSize:
    """Watches from a thread, inside a `with` block. `block=1` counts lengths, as for shards."""

    def __init__(self, folder, interval=0.2, block=BLOCK):
        self.peak, self._block = 0, block
        self._folder, self._interval, self._stop = folder, interval, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self):
        while True:
            self.peak = max(self.peak, size_on_disk(self._folder, self._block))
            if self._stop.wait(self._interval):
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join(60)
