"""What went wrong with one request, sorted by what can be done about it. No I/O here."""

# ruff: noqa: PIE796
import contextlib
import email.utils
import enum
import math
import re
import socket
import ssl
from collections.abc import Callable, Mapping

from safeclient._errors import (
    AccessDeniedError,
    CredentialsError,
    IntegrityError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
)
from safeclient._http.retry import NEVER, RetryPolicy


class RetryAction(enum.Enum):
    """Policies that look alike are distinct, and count their tries apart."""

    NONE = NEVER
    BACK_OFF = RetryPolicy()
    RECONNECT = RetryPolicy(immediate=1)  # in case the connection was only stale
    SLOW_DOWN = RetryPolicy()  # and stop hedging
    WAIT_LONGER = RetryPolicy(immediate=math.inf)
    A_FEW_TRIES = RetryPolicy(tries=3)  # no store would say this, but a middlebox may recover
    CHECK_ADDRESS = RetryPolicy()  # an outage if the server has answered before, else a typo
    NEW_CREDENTIALS = RetryPolicy(tries=3)
    AWAIT_NEW_CREDENTIALS = RetryPolicy()
    SET_CLOCK = RetryPolicy(tries=3, immediate=math.inf)
    REDIRECT = RetryPolicy(tries=3, immediate=math.inf)


class RequestFailure(Exception):
    """Never reaches the caller: it is retried, or becomes an `error`."""

    status: int | None = None
    code: str | None = None
    errno: int | None = None
    retry_after = 0.0
    window_ends_in = 0.0
    """The seconds until a rate limit's fixed window ends, where the server has said so."""
    brought_bytes = False
    remedy: Callable[[], bool] | None = None
    """What the backend has to do before another try. It says whether one can help."""

    def __init__(
        self, action: RetryAction, description: str, error: type[SafeClientError] = TransferError
    ) -> None:
        super().__init__(description)
        self.action, self.error = action, error


class InvalidResponse(RequestFailure):
    """A reply that the store would not give."""

    def __init__(self, why: str) -> None:
        super().__init__(RetryAction.A_FEW_TRIES, why)


LONGEST_ERROR_BODY = 64 * 1024
# S3's codes, which the other stores' like failures get too.
NO_SUCH_BUCKET, ARCHIVED = "NoSuchBucket", "InvalidObjectState"

_BY_STATUS = {
    **dict.fromkeys([429, 503], RetryAction.SLOW_DOWN),
    **dict.fromkeys([501, 505], RetryAction.NONE),
    401: RetryAction.NEW_CREDENTIALS,
    408: RetryAction.BACK_OFF,
}
_ERRORS: dict[RetryAction | int, type[SafeClientError]] = {
    RetryAction.NEW_CREDENTIALS: CredentialsError,
    RetryAction.AWAIT_NEW_CREDENTIALS: CredentialsError,
    RetryAction.A_FEW_TRIES: IntegrityError,
    401: AccessDeniedError,
    403: AccessDeniedError,
    404: NotFoundError,
    410: NotFoundError,
    412: ObjectChangedError,
}


class StatusFailure(RequestFailure):
    server_time: float | None = None

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str],
        code: str = "",
        message: str = "",
        action: RetryAction | None = None,
        advice: str = "",
    ) -> None:
        """`action` is for a `code` that says more than the status does."""
        otherwise = RetryAction.BACK_OFF if status >= 500 else RetryAction.NONE
        action = action or _BY_STATUS.get(status, otherwise)
        error = _ERRORS.get(action) or _ERRORS.get(status, TransferError)
        description = f"HTTP {status} {code}".strip() + (f" ({message})" if message else "")
        super().__init__(action, description + (f"; {advice}" if advice else ""), error)
        # A server may put anything there, an echo of the request's token included.
        self.status, self.code = status, code if re.fullmatch(r"[\w.]{1,64}", code) else None
        with contextlib.suppress(ValueError, OverflowError):
            date = email.utils.parsedate_to_datetime(headers.get("date", ""))
            self.server_time = date.timestamp()
        with contextlib.suppress(ValueError):
            self.retry_after = int(headers.get("retry-after", "")[:6])


def stalled() -> RequestFailure:
    return RequestFailure(RetryAction.WAIT_LONGER, "the reply stalled")


def from_network_error(error: OSError) -> RequestFailure:
    action, description = RetryAction.BACK_OFF, str(error) or type(error).__name__
    if isinstance(error, ssl.SSLCertVerificationError):
        action = RetryAction.NONE
        description += (
            "; for a private CA, pass verify=, or set AWS_CA_BUNDLE for S3 and REQUESTS_CA_BUNDLE "
            "for all stores"
        )
    elif isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        action, description = RetryAction.CHECK_ADDRESS, f"TLS failed: {description}"
    elif isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
        action = RetryAction.CHECK_ADDRESS
        description = f"the host name does not resolve: {description}"
    elif isinstance(error, TimeoutError):
        action, description = RetryAction.WAIT_LONGER, "the connection timed out"
    elif isinstance(error, ConnectionResetError | BrokenPipeError):
        action = RetryAction.RECONNECT
    failure = RequestFailure(action, description)
    if not isinstance(error, ssl.SSLError | socket.gaierror):
        failure.errno = error.errno  # those two number their errors in their own ways
    return failure
