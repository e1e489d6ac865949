"""Fake origins, an independent audit of a cache folder, and real child processes."""

import contextlib
import fcntl
import hashlib
import multiprocessing
import os
import signal
import threading
import time
import zlib
from pathlib import Path

from safeclient._cache import maintenance
from safeclient._cache.entry import PREFETCHED, RESIDENT
from safeclient._cache.origin import WITHOUT_CREDENTIALS
from safeclient._cache.stamp import Revision
from safeclient._concurrency.wait import block_on

KIB = 1024
DEADLINE = 60
FORK = multiprocessing.get_context("fork")


def content(name, size):
    return (hashlib.sha256(name.encode()).digest() * (size // 32 + 1))[:size]


def blocks(size):
    return (size + 4095) // 4096 * 4096


def room_for(count, size):
    """The smallest limit that holds up to 20 objects of this size."""
    return 32 * KIB + count * blocks(size)


class Source:
    """An origin in memory. `midway` runs in each download, when half the bytes are written."""

    reader = WITHOUT_CREDENTIALS

    def __init__(self, data, midway=None):
        self.data = data
        self.midway = midway or (lambda progress: None)
        self.requests = self.downloads = 0

    def __str__(self):
        return "s3://bucket/key"

    @property
    def version(self):
        return Revision.of(f'"{zlib.crc32(self.data):x}"')

    async def read(self, known_version, progress):
        self.requests += 1
        if known_version == self.version:
            return None
        self.midway(progress)
        self.downloads += 1
        return self.data, self.version

    async def write(self, known_version, allocate, progress):
        self.requests += 1
        if known_version == self.version:
            return None
        fd, half = allocate(len(self.data)), len(self.data) // 2
        os.pwrite(fd, self.data[:half], 0)
        self.midway(progress)
        os.pwrite(fd, self.data[half:], half)
        self.downloads += 1
        return None, self.version


def read(store, *arguments):
    return block_on(store.get(*arguments))


def read_ahead(store, *arguments):
    return block_on(store.prefetch(*arguments))


def get(cache, name, size=10 * KIB, timeout=DEADLINE):
    """Read as the fetcher does, check the bytes, and say whether they had to be downloaded."""
    source = Source(content(name, size))
    data = cache._store.peek(name)
    if data is None:
        data = read(cache._store, name, source, timeout)
    assert data == source.data
    return bool(source.downloads)


def pin(cache, name, size=10 * KIB, timeout=DEADLINE, midway=None):
    return cache._store.pin(name, Source(content(name, size), midway), timeout)


def prefetch(cache, name, size=10 * KIB):
    return read_ahead(cache._store, name, Source(content(name, size)), DEADLINE)


def fill(cache, count, size=10 * KIB, prefix="object"):
    names = [f"{prefix}-{number}" for number in range(count)]
    for name in names:
        get(cache, name, size)
    return names


def ledger_of(cache):
    return cache.directory / "safeclient-v1/ledger"


def object_files(cache):
    return sorted(cache.directory.glob("safeclient-v1/objects-*/*"))


def downloads(cache):
    return sorted(cache.directory.glob("safeclient-v1/incoming/*"))


def folder_size(directory):
    """Files and folders in whole blocks, as they all were at one moment or less.

    A plain walk beside a running job would add a file that was evicted to the one that took its
    place. So this counts only what two walks both find, at the smaller of its sizes.
    """
    first, second = _walk(directory), _walk(directory)
    return sum(min(size, second[key]) for key, size in first.items() if key in second)


def _walk(directory):
    sizes = {}
    for folder, _, names in os.walk(directory):
        for path in folder, *(f"{folder}/{name}" for name in names):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path)
                sizes[path, status.st_ino] = blocks(status.st_size)
    return sizes


@contextlib.contextmanager
def watching(directory):
    """Yields a list that gets the folder's size, over and over."""
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.001):
            sizes.append(folder_size(directory))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
        sizes.append(folder_size(directory))


def audit(cache):
    """With no user left: accounts equal the folder, files are whole, and nothing is left over."""
    stats = cache.stats()

    def accounts(txn):
        pages = map(txn.page, range(txn.header.buckets))
        return txn.header, [entry for page in pages for entry in page.entries()]

    header, entries = maintenance.run(cache._store, accounts)
    files = object_files(cache)
    assert files == sorted(Path(entry.path(cache._store.layout.root)) for entry in entries)
    for path in files:
        _, size, checksum = path.name.split("-")
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if a pin is left
            data = file.read()
        assert (len(data), zlib.crc32(data)) == (int(size, 16), int(checksum[:8], 16))
    assert downloads(cache) == []
    assert (header.reserved, stats.entries) == (0, len(files))
    assert header.stored == sum(blocks(path.stat().st_size or 1) for path in files)
    assert header.resident == sum(blocks(e.size or 1) for e in entries if e.state == RESIDENT)
    assert header.prefetched == sum(blocks(e.size or 1) for e in entries if e.state == PREFETCHED)
    assert folder_size(cache.directory) <= stats.bytes <= stats.limit


@contextlib.contextmanager
def child(target, *arguments, context=FORK):
    process = context.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    process.kill()
    wait_until(lambda: process.exitcode is not None)  # join() waits for its children too


def finish(*processes, deadline=DEADLINE):
    for process in processes:
        process.join(deadline)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def in_parallel(count, target, context=FORK, deadline=DEADLINE):
    """Run `target(number)` in that many processes, and require that all succeed."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(child(target, n, context=context)) for n in range(count)]
        finish(*started, deadline=deadline)


def hang(*_):
    time.sleep(2 * DEADLINE)


class Signal:
    """An event between processes that, unlike multiprocessing's, survives a user's SIGKILL."""

    def __init__(self):
        self._reader, self._writer = FORK.Pipe(duplex=False)

    def send(self, value=None):
        self._writer.send(value)

    def wait(self):
        assert self._reader.poll(DEADLINE)
        return self._reader.recv()

    def then_hang(self, *_):
        self.send()
        hang()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
