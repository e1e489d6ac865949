"""Credentials that one lookup provides to all threads and forked children.

Invariants:
- `_current` is an immutable value, replaced whole, so readers take no lock and a child can keep it.
- A process runs one lookup at a time, on a thread of its own: requests go on with the old keys
  meanwhile, and a source that hangs cannot outlast a caller's deadline.
- A pickle holds the profile's name and the `Environment`, and nothing that was looked up.
"""

import concurrent.futures
import contextlib
import contextvars
import logging
import os
import threading
import time
from typing import Any

import botocore.credentials

from safeclient._boto.credential_chain import Credentials, look_up
from safeclient._boto.credential_failures import FailureKind, LookupFailed
from safeclient._boto.credential_slot import SharedCredentialSlot
from safeclient._boto.environment import Environment, environment_digest
from safeclient._errors import CredentialsError, NoProgressError, SafeClientError
from safeclient._os.fork import ProcessLocal
from safeclient._os.wait import Deadline, sleep
from safeclient._request.retry import RetryPolicy
from safeclient._util.lru import LRUCache
from safeclient._util.text import printable

_log = logging.getLogger("safeclient")
backoff = RetryPolicy().backoff
_HUNG_LOOKUP_SECONDS = 120.0
_SECONDS_BETWEEN_FORCED_LOOKUPS = 0.5
# For a failure that may or may not pass. The time spares a helper that asks a person.
_FEW_TRIES, _FEW_TRIES_SECONDS = 5, 10.0

last_signed_with = contextvars.ContextVar[Credentials | None]("last_signed_with", default=None)


class _Running:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lookup: concurrent.futures.Future[Credentials] | None = None
        self.since = 0.0


class SharedCredentials(botocore.credentials.Credentials):  # type: ignore[misc]
    def __init__(self, profile: str | None, environment: Environment) -> None:
        self._profile, self._environment = profile, environment
        self._regions: tuple[str, ...] = ()
        self._slot = SharedCredentialSlot()
        self._running = ProcessLocal(_Running)
        self._current: Credentials | None = None
        if profile is None and environment.had_keys and os.environ.get("AWS_ACCESS_KEY_ID"):
            with contextlib.suppress(Exception):  # the first use meets it again, and reports it
                self._current = look_up(None, environment)  # now, while the keys are still these

    def note_region(self, region: str | None) -> None:
        """Of a client that is about to sign with these keys. It helps to pick the STS endpoint."""
        if region and region not in self._regions:
            self._regions += (region,)

    def current(self, deadline: Deadline | None = None) -> Credentials:
        credentials, now = self._current, time.time()
        if credentials is None or now >= credentials.usable_until:
            return self._wait_for_newer(credentials, deadline or Deadline(60))
        if now >= credentials.refresh_at:
            self._start_lookup(credentials)
        return credentials

    def replace(self, rejected: Credentials, deadline: Deadline) -> bool:
        """Look again, since the server refused `rejected`. Says whether there are other keys."""
        if self._current is rejected:
            time.sleep(max(0, rejected.found_at + _SECONDS_BETWEEN_FORCED_LOOKUPS - time.time()))
        if self._current is rejected:
            self._wait_for_newer(rejected, deadline)
        return not self.current(deadline).same_secret(rejected)

    def read_again(self, rejected: Credentials, deadline: Deadline) -> bool:
        """`replace` for keys from a file, which is cheap enough to read at every refusal."""
        refused_at = time.time()
        for _ in range(3):  # a lookup under way, or another process's, may be from before that
            credentials = self.current(deadline)
            if not credentials.same_secret(rejected) or credentials.found_at >= refused_at:
                break
            self._wait_for_newer(credentials, deadline)
        return not self.current(deadline).same_secret(rejected)

    def _wait_for_newer(self, old: Credentials | None, deadline: Deadline) -> Credentials:
        failures, cause = 0, "no answer"
        doubts, doubt_until = 0, 0.0
        while deadline.left() > 0:
            lookup, asked_at = self._start_lookup(old), time.monotonic()
            if not concurrent.futures.wait([lookup], deadline.allot(_HUNG_LOOKUP_SECONDS)).done:
                continue
            if (error := lookup.exception()) is None:
                return lookup.result()
            failures, cause = failures + 1, printable(str(error).strip())
            kind = FailureKind.PERMANENT
            if isinstance(error, LookupFailed):
                kind, error = error.kind, error.error
            # A source that has worked before gets the benefit of the doubt for a few tries. An
            # instance's role gets it for good, since its failures all read "no credentials".
            if kind is not FailureKind.TRANSIENT and not (old and old.source == "iam-role"):
                doubts, doubt_until = doubts + 1, doubt_until or asked_at + _FEW_TRIES_SECONDS
                used_up = doubts == _FEW_TRIES or (not old and time.monotonic() > doubt_until)
                if used_up or (kind is FailureKind.PERMANENT and not old):
                    raise CredentialsError(f"no usable credentials: {cause}") from error
            _log.info("retrying the credential lookup: %s", cause)
            sleep(backoff(failures + 2, deadline.left()), deadline)
        raise NoProgressError(f"no credentials in time: {cause}")

    def _start_lookup(self, old: Credentials | None) -> "concurrent.futures.Future[Credentials]":
        running = self._running.get()
        with running.lock:
            lookup, now = running.lookup, time.monotonic()
            if lookup and not lookup.done() and now < running.since + _HUNG_LOOKUP_SECONDS:
                return lookup
            lookup = running.lookup = concurrent.futures.Future()
            running.since = now
        try:
            name = "safeclient-credentials"
            threading.Thread(target=self._run, args=(lookup, old), name=name, daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down
            self._run(lookup, old)
        return lookup

    def _run(
        self, lookup: "concurrent.futures.Future[Credentials]", old: Credentials | None
    ) -> None:
        try:
            with self._slot.locked():
                credentials = self._slot.read()
                if (
                    credentials is None
                    or credentials == old
                    or time.time() >= credentials.refresh_at
                ):
                    credentials = self._look_up(credentials or old)
                    self._slot.write(credentials)
            self._current = credentials
            lookup.set_result(credentials)
        except Exception as error:
            lookup.set_exception(error)

    def _look_up(self, old: Credentials | None) -> Credentials:
        try:
            return look_up(self._profile, self._environment, self._regions)
        except Exception as error:
            now = time.time()
            if old is None or not old.refresh_at <= now < old.usable_until:
                raise
            _log.warning("keeping credentials that failed to refresh: %s", printable(str(error)))
            return old._replace(refresh_at=now + min((old.usable_until - now) / 2, 30))

    # What botocore asks of credentials.

    def get_frozen_credentials(self) -> Any:
        try:
            credentials = self.current()
        except SafeClientError as error:
            raise error.__cause__ or error from None  # boto3's callers catch botocore's errors
        last_signed_with.set(credentials)
        frozen = botocore.credentials.ReadOnlyCredentials
        return frozen(*(getattr(credentials, field) for field in frozen._fields))

    access_key = property(lambda self: self.get_frozen_credentials().access_key)
    secret_key = property(lambda self: self.get_frozen_credentials().secret_key)
    token = property(lambda self: self.get_frozen_credentials().token)
    account_id = property(lambda self: self.current().account_id)
    method = property(lambda self: self._current.source if self._current else "deferred")

    def __reduce__(self) -> tuple[object, ...]:
        return shared_credentials, (self._profile, self._environment)


_shared: LRUCache[SharedCredentials] = LRUCache(32)


def shared_credentials(
    profile: str | None, environment: Environment | None = None
) -> SharedCredentials:
    kept = environment or Environment.capture()
    key = profile, kept, environment_digest()
    return _shared.get(key, lambda: SharedCredentials(profile, kept))
