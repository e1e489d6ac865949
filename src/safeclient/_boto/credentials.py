"""AWS's credentials, shared by a process and its forks, in the form that botocore takes.

A pickle holds the profile's name and the `Environment`, and nothing that was looked up.
"""

import contextlib
import contextvars
import copy
import os
import time
from typing import Any

import botocore.credentials

from safeclient._auth.credentials import Credentials, LookupFailed
from safeclient._auth.shared import SharedLookup
from safeclient._boto.credential_chain import look_up
from safeclient._boto.environment import Changes, Environment, environment_digest
from safeclient._concurrency.wait import Deadline
from safeclient._errors import CredentialsError
from safeclient._util.lru import LRUCache

last_signed_with = contextvars.ContextVar[Credentials | None]("last_signed_with", default=None)


class SharedCredentials(SharedLookup, botocore.credentials.Credentials):  # type: ignore[misc]
    def __init__(self, profile: str | None, environment: Environment) -> None:
        SharedLookup.__init__(self)
        self._profile, self._environment = profile, environment
        self._regions: tuple[str, ...] = ()
        if profile is None and environment.had_keys and os.environ.get("AWS_ACCESS_KEY_ID"):
            with contextlib.suppress(LookupFailed):  # the first use meets it again, and reports it
                self._current = look_up(None, environment, ())  # while the variables are these

    def note_region(self, region: str | None) -> None:
        """Of a client that is about to sign with these keys. It helps to pick the STS endpoint."""
        if region and region not in self._regions:
            self._regions += (region,)

    def read_again(self, rejected: Credentials, deadline: Deadline) -> bool:
        """`replace` for keys from a file, which is cheap enough to read at every refusal."""
        refused_at = time.time()
        for _ in range(3):  # a lookup under way, or another process's, may be from before that
            credentials = self.current(deadline)
            if not credentials.same_secret(rejected) or credentials.found_at >= refused_at:
                break
            self._wait_for_newer(credentials, deadline)
        return not self.current(deadline).same_secret(rejected)

    def _ask_the_source(self) -> Credentials:
        return look_up(self._profile, self._environment, self._regions)

    # What botocore asks of credentials.

    def get_frozen_credentials(self) -> Any:
        try:
            credentials = self.current()
        except CredentialsError as error:
            # boto3's callers catch botocore's errors. All who waited share this one, hence a copy.
            raise copy.copy(error.__cause__ or error) from None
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
    profile: str | None, environment: Environment | Changes | None = None
) -> SharedCredentials:
    kept = Environment.of(environment)
    key = profile, kept, environment_digest()
    return _shared.get(key, lambda: SharedCredentials(profile, kept))
