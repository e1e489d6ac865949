"""What went wrong with one request, sorted by what can be done about it. No I/O here."""

# ruff: noqa: PIE796
import enum
import math
import socket
import ssl
from collections.abc import Callable

from safeclient._errors import SafeClientError, TransferError, raise_if_interrupt
from safeclient._request.retry import NEVER, RetryPolicy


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


def stalled() -> RequestFailure:
    return RequestFailure(RetryAction.WAIT_LONGER, "the reply stalled")


def from_network_error(error: BaseException) -> RequestFailure:
    raise_if_interrupt(error)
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
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError | socket.gaierror):
        failure.errno = error.errno  # those two number their errors in their own ways
    return failure
