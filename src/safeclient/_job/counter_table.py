"""A nameless memory file with a row of counters for each process of a family.

Invariants:
- A row is written only by the process that holds its byte's lock. Nobody waits for that lock, a
  fork does not inherit it, and a kill frees it.
- Counts only grow. A new process goes on in the row of one that has ended, so the table holds
  no more rows than there were processes at once.
- A row's parent row is written once, so rows form a tree, and counts never leave their branch.
- Every value is one aligned word, so a reader needs no lock.
"""

import enum
import fcntl
import mmap
import os
import resource
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from safeclient._local_files import memfd
from safeclient._local_files.file_locks import holder_of_byte, try_lock_byte_for_process
from safeclient._local_files.open_files import open_deleted

MOST_PROCESSES = 4096
NO_PARENT = -1
_LABEL = "safeclient-counters-2"  # another layout needs another number


class Counter(NamedTuple):
    name: str  # of its field in `JobStats`
    meaning: str
    exported_as: str  # to Prometheus


COUNTERS: list[Counter] = []


def _counter(name: str, meaning: str, exported_as: str = "") -> int:
    """Adds a counter to the table, and returns its place in a row."""
    COUNTERS.append(Counter(name, meaning, exported_as or name))
    return len(COUNTERS) - 1


REQUESTS = _counter("requests", "Requests sent, retries and hedges included")
BYTES = _counter("bytes", "Bytes of objects received", exported_as="received_bytes")
RETRIES = _counter("retries", "Requests sent again after a failure")
THROTTLES = _counter("throttles", "Replies that asked to slow down")
HEDGES = _counter("hedges", "Second copies of late requests")
ERRORS = _counter("errors", "Requests that failed for good")
CACHE_HITS = _counter("cache_hits", "Reads served by a cache")
CACHE_MISSES = _counter("cache_misses", "Reads that a cache had to download for")
REPLACED_SAMPLES = _counter("replaced_samples", "Bad samples that another stood in for")
WAIT_SECONDS = _counter("wait_seconds", "Time that callers waited for data")
LOADER_WAIT_SECONDS = _counter("loader_wait_seconds", "Time spent waiting for a batch")
WRITTEN_BYTES = _counter("written_bytes", "Bytes of objects sent")
SAVE_WAIT_SECONDS = _counter("save_wait_seconds", "Time that training was blocked in saves")

# The histogram of times to a GET's first byte follows the counters: its sum, then its buckets.
LATENCY_SECONDS = len(COUNTERS)
FIRST_BUCKET = LATENCY_SECONDS + 1
LATENCY_BOUNDS = [2 ** (quarters / 4) for quarters in range(-14 * 4, 7 * 4 + 1)]  # to 128 s
COUNTS = FIRST_BUCKET + len(LATENCY_BOUNDS) + 1
# During a wait, the clock less its origin is its count so far. Otherwise the origin is 0.
ORIGINS = {WAIT_SECONDS: COUNTS, LOADER_WAIT_SECONDS: COUNTS + 1, SAVE_WAIT_SECONDS: COUNTS + 2}
RANK_PLUS_ONE, WORKER_PLUS_ONE, READS_IN_A_THREAD = range(COUNTS + 3, COUNTS + 6)
ROW_WORDS = 128


class Shared(enum.IntEnum):
    """Words that any process may write. A lost update costs a warning too many at most."""

    THROTTLED_SINCE = 0
    THROTTLED_LAST = 1
    THROTTLES_SINCE = 2
    WARNED_OF_THROTTLING = 3
    WARNED_OF_SINGLE_READS = 4
    WARNED_OF_SCATTERED_READS = 5


_PARENTS_AT = ROW_WORDS  # each holds its parent's number plus two, or 0 while it is unused
_ROWS_AT = _PARENTS_AT + MOST_PROCESSES
_SIZE = 8 * (_ROWS_AT + MOST_PROCESSES * ROW_WORDS)  # only the pages in use take memory


class RowReading(NamedTuple):
    number: int
    parent: int
    pid: int | None  # None once it has ended, and 0 if it is outside this PID namespace
    rank: int | None
    worker: int | None
    reads_in_a_thread: bool
    counts: list[float]


class CounterTable:
    def __init__(self, fd: int, writable: bool = True) -> None:
        """Takes over the descriptor."""
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd, self.identity = fd, _identity(fd)
        memory = mmap.mmap(fd, _SIZE, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        self._words = memoryview(memory).cast("d")
        self.shared = self._words[:_PARENTS_AT]
        self._parents = self._words[_PARENTS_AT:_ROWS_AT]

    @classmethod
    def create(cls) -> "CounterTable":
        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _SIZE:
            raise OSError("files may not be so large")  # trying would raise SIGXFSZ
        fd = memfd.create(_LABEL)
        try:
            os.ftruncate(fd, _SIZE)
            # Above 2, or output to a closed stdout would be written into it.
            return cls(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3))
        finally:
            os.close(fd)

    def check_open(self) -> None:
        """Code that makes a daemon closes every descriptor, and the number is then used again."""
        if _identity(self.fd) != self.identity:
            raise OSError("the descriptor of the job's counters was closed")

    def claim(self, parent: int) -> int:
        self.check_open()
        fitting = 0, parent + 2
        for number in range(MOST_PROCESSES):
            is_held = self._parents[number] in fitting and try_lock_byte_for_process(
                self.fd, number
            )
            if is_held and self._parents[number] in fitting:  # another may have come and gone
                self._parents[number] = parent + 2
                for word in range(COUNTS, ROW_WORDS):
                    self.row(number)[word] = 0
                return number
        raise OSError(f"more than {MOST_PROCESSES} processes are counting")

    def row(self, number: int) -> "memoryview[float]":
        start = _ROWS_AT + number * ROW_WORDS
        return self._words[start : start + ROW_WORDS]

    def read(self, top: int = NO_PARENT) -> list[RowReading]:
        """A row and all below it, or the whole table. Parents come before their children."""
        children: dict[int, list[int]] = {}
        for number, word in enumerate(self._parents.tolist()):
            if word:
                children.setdefault(int(word) - 2, []).append(number)
        numbers = [top]
        for number in numbers:
            numbers += children.pop(number, [])
        return [self._read_row(number) for number in numbers if number != NO_PARENT]

    def _read_row(self, number: int) -> RowReading:
        now, words = time.monotonic(), self.row(number).tolist()
        counts: list[float] = list(words[:COUNTS])
        pid = holder_of_byte(self.fd, number)
        for field, origin in ORIGINS.items():
            if pid is not None and words[origin]:
                counts[field] = max(counts[field], now - words[origin])
        rank, worker = (int(word) - 1 if word else None for word in words[RANK_PLUS_ONE:][:2])
        parent = int(self._parents[number]) - 2
        return RowReading(number, parent, pid, rank, worker, bool(words[READS_IN_A_THREAD]), counts)


def tables_on_node() -> Iterator[CounterTable]:
    """This user's. Not for a process that counts: closing any opening frees its row."""
    seen = set()
    for fd, path in open_deleted(f"/memfd:{_LABEL}"):
        is_whole = path.endswith(_LABEL) and os.fstat(fd).st_size == _SIZE
        if is_whole and _identity(fd) not in seen:
            seen.add(_identity(fd))
            yield CounterTable(os.dup(fd), writable=False)


def total(rows: list[RowReading]) -> list[float]:
    return [sum(column) for column in zip([0.0] * COUNTS, *(r.counts for r in rows), strict=True)]


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino
