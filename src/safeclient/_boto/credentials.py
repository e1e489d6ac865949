"""Credentials that one lookup provides to all threads and forked children.

Invariants:
- `_keys` is an immutable value, replaced whole, so readers take no lock and a child can keep it.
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

from safeclient._boto.credential_chain import Keys, look_up
from safeclient._boto.credential_failures import LookupFailed, Outlook
from safeclient._boto.credential_slot import Noticeboard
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

last_signed_with = contextvars.ContextVar[Keys | None]("last_signed_with", default=None)


class _Running:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lookup: concurrent.futures.Future[Keys] | None = None
        self.since = 0.0


class SharedCredentials(botocore.credentials.Credentials):  # type: ignore[misc]
    def __init__(self, profile: str | None, environment: Environment) -> None:
        self._profile, self._environment = profile, environment
        self._regions: tuple[str, ...] = ()
        self._board = Noticeboard()
        self._running = ProcessLocal(_Running)
        self._keys: Keys | None = None
        if profile is None and environment.had_keys and os.environ.get("AWS_ACCESS_KEY_ID"):
            with contextlib.suppress(Exception):  # the first use meets it again, and reports it
                self._keys = look_up(None, environment)  # now, while the keys are still these

    def note_region(self, region: str | None) -> None:
        """Of a client that is about to sign with these keys. It helps to pick the STS endpoint."""
        if region and region not in self._regions:
            self._regions += (region,)

    def current(self, deadline: Deadline | None = None) -> Keys:
        keys, now = self._keys, time.time()
        if keys is None or now >= keys.usable_until:
            return self._wait_for_newer(keys, deadline or Deadline(60))
        if now >= keys.refresh_at:
            self._start_lookup(keys)
        return keys

    def replace(self, rejected: Keys, deadline: Deadline) -> bool:
        """Look again, since the server refused `rejected`. Says whether there are other keys."""
        if self._keys is rejected:
            time.sleep(max(0, rejected.found_at + _SECONDS_BETWEEN_FORCED_LOOKUPS - time.time()))
        if self._keys is rejected:
            self._wait_for_newer(rejected, deadline)
        return not self.current(deadline).same_secret(rejected)

    def read_again(self, rejected: Keys, deadline: Deadline) -> bool:
        """`replace` for keys from a file, which is cheap enough to read at every refusal."""
        refused_at = time.time()
        for _ in range(3):  # a lookup under way, or another process's, may be from before that
            keys = self.current(deadline)
            if not keys.same_secret(rejected) or keys.found_at >= refused_at:
                break
            self._wait_for_newer(keys, deadline)
        return not self.current(deadline).same_secret(rejected)

    def _wait_for_newer(self, old: Keys | None, deadline: Deadline) -> Keys:
        failures, cause = 0, "no answer"
        doubts, doubt_until = 0, 0.0
        while deadline.left() > 0:
            lookup, asked_at = self._start_lookup(old), time.monotonic()
            if not concurrent.futures.wait([lookup], deadline.allot(_HUNG_LOOKUP_SECONDS)).done:
                continue
            if (error := lookup.exception()) is None:
                return lookup.result()
            failures, cause = failures + 1, printable(str(error).strip())
            outlook = Outlook.LASTING
            if isinstance(error, LookupFailed):
                outlook, error = error.outlook, error.error
            # A source that has worked before gets the benefit of the doubt for a few tries. An
            # instance's role gets it for good, since its failures all read "no credentials".
            if outlook is not Outlook.PASSING and not (old and old.source == "iam-role"):
                doubts, doubt_until = doubts + 1, doubt_until or asked_at + _FEW_TRIES_SECONDS
                used_up = doubts == _FEW_TRIES or (not old and time.monotonic() > doubt_until)
                if used_up or (outlook is Outlook.LASTING and not old):
                    raise CredentialsError(f"no usable credentials: {cause}") from error
            _log.info("retrying the credential lookup: %s", cause)
            sleep(backoff(failures + 2, deadline.left()), deadline)
        raise NoProgressError(f"no credentials in time: {cause}")

    def _start_lookup(self, old: Keys | None) -> "concurrent.futures.Future[Keys]":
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

    def _run(self, lookup: "concurrent.futures.Future[Keys]", old: Keys | None) -> None:
        try:
            with self._board.locked():
                keys = self._board.read()
                if keys is None or keys == old or time.time() >= keys.refresh_at:
                    keys = self._look_up(keys or old)
                    self._board.write(keys)
            self._keys = keys
            lookup.set_result(keys)
        except Exception as error:
            lookup.set_exception(error)

    def _look_up(self, old: Keys | None) -> Keys:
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
            keys = self.current()
        except SafeClientError as error:
            raise error.__cause__ or error from None  # boto3's callers catch botocore's errors
        last_signed_with.set(keys)
        frozen = botocore.credentials.ReadOnlyCredentials
        return frozen(*(getattr(keys, field) for field in frozen._fields))

    access_key = property(lambda self: self.get_frozen_credentials().access_key)
    secret_key = property(lambda self: self.get_frozen_credentials().secret_key)
    token = property(lambda self: self.get_frozen_credentials().token)
    account_id = property(lambda self: self.current().account_id)
    method = property(lambda self: self._keys.source if self._keys else "deferred")

    def __reduce__(self) -> tuple[object, ...]:
        return shared_credentials, (self._profile, self._environment)


_shared: LRUCache[SharedCredentials] = LRUCache(32)


def shared_credentials(
    profile: str | None, environment: Environment | None = None
) -> SharedCredentials:
    kept = environment or Environment.capture()
    key = profile, kept, environment_digest()
    return _shared.get(key, lambda: SharedCredentials(profile, kept))
