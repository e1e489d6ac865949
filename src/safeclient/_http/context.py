"""What the requests of one call share: its object, its deadline and where they are counted."""

import logging
import random
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from safeclient._concurrency.loop import one_at_a_time
from safeclient._concurrency.wait import SLICE, Deadline, sleep
from safeclient._errors import NoProgressError, NotFoundError, ObjectChangedError, SafeClientError
from safeclient._http.connection import Connection
from safeclient._http.failures import InvalidResponse, RequestFailure, RetryAction
from safeclient._http.metrics import Metrics
from safeclient._http.response import Headers
from safeclient._http.retry import RetryPolicy, Tries
from safeclient._util.text import printable

T = TypeVar("T")

_log = logging.getLogger("safeclient")
BRIEF_TIMEOUT = 10.0
_WARN_AT_FAILURE = 6
_MOST_WINDOWS = 3  # in a row for one request, since other readers may use a new window up first
_LONGEST_UNANNOUNCED_WAIT = 10.0
_announced_until = 0.0


class Server(Hashable, Protocol):
    kind: str  # such as "S3"
    name: str  # such as the endpoint's URL


S = TypeVar("S", bound=Server, covariant=True)


class Sent(NamedTuple):
    """A GET that is on its way."""

    connection: Connection
    head: bytes


class RequestContext(Generic[S]):
    on_progress: Callable[[int], object] | None = None  # given 0 while it is busy without bytes
    secrets: tuple[str | None, ...] = ()  # those last sent
    furthest = 0  # in a body that each try has to read from its start
    may_be_missing = False  # so that is not counted as an error
    lost_a_reply = False  # so a write that failed may have been carried out
    stored_etag = ""  # of the object that a write has made, where the backend tells it
    stored_version_id: str | None = None  # likewise, in a versioned bucket
    sent: Sent | None = None  # for the next `HedgedRequest` to go on with
    sent_with: Any = None  # its credentials, which may have been replaced since

    def __init__(self, backend: S, url: Any, metrics: Metrics, timeout: float) -> None:
        """`url` is what the backend's `parse` gave."""
        self.backend, self.url, self.metrics, self.timeout = backend, url, metrics, timeout
        self.deadline = Deadline(timeout)

    def drop_sent(self) -> None:
        sent, self.sent = self.sent, None
        if sent:
            sent.connection.close()

    def brief(self) -> "RequestContext[S]":
        """For a last request after a failure, which should not double the caller's wait."""
        return RequestContext(
            self.backend, self.url, self.metrics, min(self.timeout, BRIEF_TIMEOUT)
        )

    def describe(self, what: object) -> str:
        """Names the object and the server. `what` may be a server's words, so it is cleaned."""
        text = str(what)
        if isinstance(what, InvalidResponse):
            text = f"the reply is not one that {self.backend.kind} would give: {text}"
        for secret in self.secrets:
            if secret and len(secret) >= 8:
                text = text.replace(secret, "...")
        return printable(f"{self.url} at {self.backend.name}: {text[:500]}")

    def error(self, kind: type[SafeClientError], what: object) -> SafeClientError:
        error = kind(self.describe(what))
        error.url = str(self.url)
        return error

    def log_request(self, request: str, headers: Headers, outcome: object, sent_at: float) -> None:
        """Of the headers, only the range is shown."""
        if _log.isEnabledFor(logging.DEBUG):
            milliseconds = (time.monotonic() - sent_at) * 1000
            request = " ".join([request, *(value for name, value in headers if name == "range")])
            _log.debug("%s %s, after %.1f ms", request, self.describe(outcome), milliseconds)


class _Cause(NamedTuple):
    """A failure without its traceback, which would make a reference cycle."""

    text: str
    status: int | None
    code: str | None


class Retries:
    """Repeats a request as its failures ask, and turns the last one into the caller's error."""

    def __init__(self, context: RequestContext[Server], stall_timeout: float) -> None:
        self._context = context
        self.stall_timeout = stall_timeout
        """How long a request may bring under 64 KiB before another is tried."""

    async def run(self, request: Callable[[], Awaitable[T]]) -> T:
        tries, telling, windows = None, None, 0
        try:
            while True:
                try:
                    return await request()
                except RequestFailure as failure:
                    telling = _more_telling(failure, telling)
                    policy = await self._classify(failure)
                    if failure.window_ends_in and windows < _MOST_WINDOWS:
                        windows += 1
                        await self._wait_for_next_window(failure)
                        continue
                    tries = tries or Tries(self._context.deadline, self._before_retry)
                    if not await tries.pause_after(failure, policy):
                        raise
        except RequestFailure as failure:
            raise self._counted(self._as_error(failure, telling)) from None
        except SafeClientError as error:
            self._counted(error)
            raise

    async def _wait_for_next_window(self, failure: RequestFailure) -> None:
        """It does not count against the timeout, here or for those who wait for this download."""
        global _announced_until
        context, now = self._context, time.monotonic()
        seconds = failure.window_ends_in + random.SystemRandom().random()  # not all at once
        level = logging.INFO
        if seconds > _LONGEST_UNANNOUNCED_WAIT and now > _announced_until:
            level, _announced_until = logging.WARNING, now + seconds
        _log.log(level, "waiting %.0f s for a rate limit: %s", seconds, context.describe(failure))
        context.metrics.retried()
        while (left := now + seconds - time.monotonic()) > 0:
            await sleep(min(left, SLICE))
            context.deadline.renew()
            if context.on_progress:
                context.on_progress(0)

    def _counted(self, error: SafeClientError) -> SafeClientError:
        is_an_answer = self._context.may_be_missing and isinstance(error, NotFoundError)
        if not (is_an_answer or isinstance(error, ObjectChangedError)):  # that one starts over
            self._context.metrics.failed()
        return error

    async def _classify(self, failure: RequestFailure) -> RetryPolicy:
        context = self._context
        if failure.action is RetryAction.SLOW_DOWN:
            context.metrics.throttled(context.backend.kind)
        elif failure.action is RetryAction.WAIT_LONGER:
            self.stall_timeout *= 2
        remedy = failure.remedy
        if remedy and not await one_at_a_time(context.backend, remedy, context.deadline):
            failure.action = RetryAction.NONE
        return failure.action.value

    def _before_retry(self, failure: Any, failures: int, pause: float) -> float:
        context = self._context
        if failure.brought_bytes:
            pause = 0.0
        elif pause:
            pause += min(failure.retry_after, context.deadline.left() / 2)
        level = logging.WARNING if failures == _WARN_AT_FAILURE else logging.INFO
        _log.log(level, "retry %d in %.2f s: %s", failures, pause, context.describe(failure))
        context.metrics.retried()
        return pause

    def _as_error(self, failure: RequestFailure, telling: _Cause | None) -> SafeClientError:
        context, status, code = self._context, failure.status, failure.code
        if failure.action is not RetryAction.NONE and context.deadline.left() <= 0:
            why = str(failure)
            if telling and telling.text != why:
                why, status, code = f"{telling.text}, and then {why}", telling.status, telling.code
            error = context.error(NoProgressError, f"no progress for {context.timeout:g} s: {why}")
        else:
            error = context.error(failure.error, failure)
            error.errno = failure.errno or error.errno
        error.status, error.code = status, code
        return error


def _more_telling(failure: RequestFailure, earlier: _Cause | None) -> _Cause | None:
    """The deadline cuts the last try short, so how that one ends says little of the cause."""
    is_silence = failure.action is RetryAction.WAIT_LONGER
    if is_silence or (earlier and earlier.status and not failure.status):
        return earlier
    return _Cause(str(failure), failure.status, failure.code)
