"""One call by the user: its object, its deadline, and the means to cancel it.

The deadline moves on with every 64 KiB that arrives. Threads that share a call update it without
a lock: a lost update can only delay that by one piece.
"""

import copy
import time
from collections.abc import Callable

from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.url import S3Url
from safeclient._boto.credential_chain import Keys
from safeclient._errors import NoProgressError, SafeClientError
from safeclient._request.metrics import Meter
from safeclient._util.text import printable

PROGRESS_BYTES = 64 * 1024
CANCEL_CHECK_SECONDS = 0.2


class Cancelled(Exception):
    """Nobody wants the result any more."""


class Deadline:
    __slots__ = ("_bytes", "_timeout", "at")

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.renew()

    def renew(self) -> None:
        self.at = time.monotonic() + self._timeout
        self._bytes = 0

    def advance(self, count: int) -> None:
        self._bytes += count
        if self._bytes >= PROGRESS_BYTES:
            self.renew()


class Call:
    def __init__(self, endpoint: Endpoint, meter: Meter, url: S3Url, timeout: float) -> None:
        self.endpoint, self.meter, self.url, self.timeout = endpoint, meter, url, timeout
        self.on_progress: Callable[[int], object] | None = None
        self.deadline = Deadline(timeout)
        self.keys: Keys | None = None  # those last used
        self.cancelled = False
        self._parent: Call | None = None

    def branch(self) -> "Call":
        """A part of this call, with the same deadline, that can be cancelled by itself."""
        branch = copy.copy(self)
        branch._parent = self
        return branch

    def is_cancelled(self) -> bool:
        return self.cancelled or (self._parent is not None and self._parent.is_cancelled())

    def check_cancelled(self) -> None:
        if self.is_cancelled():
            raise Cancelled

    def seconds_left(self) -> float:
        return self.deadline.at - time.monotonic()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.check_cancelled()
            time.sleep(min(left, CANCEL_CHECK_SECONDS))

    def fetch_keys(self) -> Keys | None:
        try:
            keys = self.keys = self.endpoint.keys(max(self.seconds_left(), 0.01))
        except SafeClientError as error:
            raise self.error(type(error), str(error)) from None
        return keys

    def describe(self, what: object) -> str:
        """Names the object and the endpoint. `what` may be a server's words, so it is cleaned."""
        text = str(what)
        for secret in (self.keys.secret_key, self.keys.token) if self.keys else ():
            if secret and len(secret) >= 8:
                text = text.replace(secret, "...")
        return printable(f"{self.url} at {self.endpoint.name}: {text[:500]}")

    def error(self, kind: type[SafeClientError], what: object) -> SafeClientError:
        return kind(self.describe(what))

    def timed_out(self, last_setback: object) -> SafeClientError:
        return self.error(NoProgressError, f"no progress for {self.timeout:g} s: {last_setback}")
