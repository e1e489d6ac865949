"""Credentials that one lookup provides to all threads and forked children.

Invariants:
- `_current` is an immutable value, replaced whole, so readers take no lock and a child can keep it.
- A process runs one lookup at a time, as a task that no caller can cancel: requests go on with the
  old credentials meanwhile, and a source that hangs cannot outlast a caller's deadline.
- The slot is anonymous memory: credentials reach no file and no unrelated process.
- The slot's lock only saves lookups. It dies with its holder, and whoever cannot get it goes on.
- A record in the slot that a kill or a race has torn reads as no record.
"""

import abc
import fcntl
import json
import logging
import mmap
import os
import struct
import time
import weakref
import zlib
from collections.abc import Callable

from safeclient._auth.credentials import PERMANENT, TRANSIENT, UNCLEAR, Credentials, LookupFailed
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.setup_lock import SetupLock
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import (
    SLICE,
    CancelScope,
    Deadline,
    block_on,
    check_cancelled,
    polls,
    sleep,
)
from safeclient._errors import CredentialsError, NoProgressError
from safeclient._http.retry import retry
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import try_lock
from safeclient._util.text import printable

_HEADER = struct.Struct("II")  # length and CRC of the record
_SLOT_SIZE = 64 * 1024
_LONGEST_WAIT_FOR_SLOT = 20.0
_log = logging.getLogger("safeclient")
CLIENT_TIMEOUT = 60.0  # a boto3 client has none of its own for a lookup
_HUNG_LOOKUP_SECONDS = 120.0
_SECONDS_BETWEEN_FORCED_LOOKUPS = 0.5
_UNCLEAR_SECONDS = 10.0  # spares a helper that asks a person


class _Slot:
    """Memory through which a process and all its forks share the newest credentials."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT_SIZE)
        # A record lock is per process even on an inherited descriptor, and a pipe needs no disk.
        unused, self._lock = os.pipe()
        os.close(unused)
        weakref.finalize(self, os.close, self._lock).atexit = False

    def lock(self) -> None:
        with ignoring(OSError):
            any(try_lock(self._lock, call=fcntl.lockf) for _ in polls(_LONGEST_WAIT_FOR_SLOT))

    def unlock(self) -> None:
        with ignoring(OSError):
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def read(self) -> Credentials | None:
        length, crc = _HEADER.unpack_from(self._memory)
        record = self._memory[_HEADER.size : _HEADER.size + length]
        return Credentials(*json.loads(record)) if record and zlib.crc32(record) == crc else None

    def write(self, credentials: Credentials) -> None:
        record = json.dumps(credentials).encode()
        if (end := _HEADER.size + len(record)) <= _SLOT_SIZE:
            self._memory[:end] = _HEADER.pack(len(record), zlib.crc32(record)) + record


class _Lookups:
    """One process's, one at a time."""

    def __init__(self) -> None:
        self.lock, self.hung_at = SetupLock(), 0.0
        self.last: Task[None] | None = None

    def join_or_start(self, job: Callable[[], None]) -> Task[None]:
        if self.last is None or self.last.done or time.monotonic() > self.hung_at:
            self.hung_at = time.monotonic() + _HUNG_LOOKUP_SECONDS
            self.last = Task(job, CancelScope(None)).start(urgent=True)
        return self.last


class SharedLookup(abc.ABC):
    def __init__(self) -> None:
        self._slot = _Slot()
        self._lookups = ProcessLocal(_Lookups)
        self._current: Credentials | None = None

    @abc.abstractmethod
    def _ask_the_source(self) -> Credentials:
        """Keeps nothing for the next time, which may be in a fork. Raises `LookupFailed`."""

    def are_at_hand(self) -> bool:
        """Whether `current` returns at once."""
        credentials = self._current
        return credentials is not None and time.time() + SLICE < credentials.usable_until

    def current(self, deadline: Deadline | None = None) -> Credentials:
        credentials, now = self._current, time.time()
        if credentials is None or now >= credentials.usable_until:
            return self._wait_for_newer(credentials, deadline or Deadline(CLIENT_TIMEOUT))
        if now >= credentials.refresh_at:
            self._start_lookup(credentials)
        return credentials

    def replace(self, rejected: Credentials, deadline: Deadline) -> bool:
        """Look again, since the server refused `rejected`. Says whether there are other keys."""
        if self._current is rejected:
            pause = rejected.found_at + _SECONDS_BETWEEN_FORCED_LOOKUPS - time.time()
            block_on(sleep(pause, deadline))
        if self._current is rejected:
            self._wait_for_newer(rejected, deadline)
        return not self.current(deadline).same_secret(rejected)

    def _wait_for_newer(self, old: Credentials | None, deadline: Deadline) -> Credentials:
        cause, policy, unclear_from = "no answer", TRANSIENT, 0.0

        def attempt() -> Credentials:
            nonlocal cause, policy, unclear_from
            lookup, left_at_start = self._start_lookup(old), deadline.left()
            while not lookup.wait(deadline.allot(SLICE)):
                check_cancelled()
                if deadline.left() <= 0:
                    raise CredentialsError(cause)
                lookup = self._start_lookup(old)  # the same one, unless that has hung
            if (failure := lookup.error) is None and self._current:
                return self._current
            if not isinstance(failure, LookupFailed):  # a signal cut it short, in the main thread
                failure = LookupFailed(failure or InterruptedError(), UNCLEAR)
            cause, policy = printable(str(failure).strip()), failure.policy
            if old and policy is not TRANSIENT:
                # A source that has worked before gets the benefit of the doubt for a few tries. An
                # instance's role gets it for good, since its failures all read "no credentials".
                policy = TRANSIENT if old.source == "iam-role" else UNCLEAR
            elif policy is UNCLEAR:
                unclear_from = unclear_from or left_at_start
                policy = PERMANENT if unclear_from - deadline.left() > _UNCLEAR_SECONDS else policy
            raise CredentialsError(f"no usable credentials: {cause}") from failure.error

        def log(error: Exception, failures: int, pause: float) -> float:
            _log.info("retrying the credential lookup: %s", cause)
            return pause

        try:
            return retry(
                attempt,
                lambda error: policy if isinstance(error, CredentialsError) else PERMANENT,
                deadline,
                log,
            )
        except CredentialsError:
            if policy is PERMANENT or deadline.left() > 0:
                raise
        raise NoProgressError(f"no credentials in time: {cause}")

    def _start_lookup(self, old: Credentials | None) -> Task[None]:
        lookups = self._lookups.get()
        return lookups.lock.run(lambda: lookups.join_or_start(lambda: self._renew(old)))

    def _renew(self, old: Credentials | None) -> None:
        try:
            self._slot.lock()
            newest = self._slot.read()
            if newest is None or newest == old or time.time() >= newest.refresh_at:
                newest = self._look_up(newest or old)
                self._slot.write(newest)
            self._current = newest
        finally:
            self._slot.unlock()

    def _look_up(self, old: Credentials | None) -> Credentials:
        try:
            return self._ask_the_source().following(old)
        except LookupFailed as error:
            now = time.time()
            if old is None or not old.refresh_at <= now < old.usable_until:
                raise
            _log.warning("keeping credentials that failed to refresh: %s", printable(str(error)))
            return old._replace(refresh_at=now + min((old.usable_until - now) / 2, 30))
