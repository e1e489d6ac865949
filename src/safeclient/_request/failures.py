"""What went wrong with one request, sorted by what can be done about it. No I/O here."""

import contextlib
import email.utils
import enum
import html
import re
import socket
import ssl
from collections.abc import Mapping

from safeclient import _errors

LONGEST_ERROR_BODY = 64 * 1024


class Remedy(enum.Enum):
    NONE = enum.auto()
    BACK_OFF = enum.auto()
    RECONNECT = enum.auto()  # go again at once, in case the connection was only stale
    SLOW_DOWN = enum.auto()  # back off, and stop hedging
    BE_PATIENT = enum.auto()  # go again at once, and wait longer
    A_FEW_TRIES = enum.auto()  # no S3 would say this, but a broken middlebox may recover
    CHECK_ADDRESS = enum.auto()  # an outage if the endpoint has answered before, else a typo
    NEW_KEYS = enum.auto()
    AWAIT_NEW_KEYS = enum.auto()
    SET_CLOCK = enum.auto()
    CHANGE_REGION = enum.auto()


class Setback(Exception):
    """Never reaches the caller: it is retried, or becomes an `error`."""

    def __init__(
        self,
        remedy: Remedy,
        description: str,
        error: type[_errors.SafeClientError] = _errors.TransferError,
    ) -> None:
        super().__init__(description)
        self.remedy, self.error = remedy, error
        self.region: str | None = None
        self.server_time: float | None = None
        self.retry_after = 0.0


def stalled() -> Setback:
    return Setback(Remedy.BE_PATIENT, "the reply stalled")


def not_s3(why: str) -> Setback:
    return Setback(Remedy.A_FEW_TRIES, f"the reply is not one that S3 would give: {why}")


_BY_CODE = {
    code: remedy
    for remedy, codes in {
        Remedy.SLOW_DOWN: "SlowDown SlowDownRead SlowDownWrite Throttling ThrottlingException "
        "RequestLimitExceeded RequestThrottled TooManyRequests BandwidthLimitExceeded "
        "KMS.ThrottlingException ThrottledException RequestThrottledException "
        "TooManyRequestsException LimitExceededException",
        Remedy.BACK_OFF: "RequestTimeout InternalError IncompleteBody OperationAborted "
        "RequestTimeoutException PriorRequestNotComplete",
        Remedy.A_FEW_TRIES: "BadDigest XAmzContentChecksumMismatch XAmzContentSHA256Mismatch",
        Remedy.NEW_KEYS: "InvalidAccessKeyId InvalidToken InvalidTokenId InvalidClientTokenId "
        "InvalidSecurity SignatureDoesNotMatch Unauthorized",
        Remedy.AWAIT_NEW_KEYS: "ExpiredToken ExpiredTokenException TokenRefreshRequired",
        Remedy.SET_CLOCK: "RequestTimeTooSkewed RequestExpired",
        Remedy.CHANGE_REGION: "AuthorizationHeaderMalformed IllegalLocationConstraintException",
    }.items()
    for code in codes.split()
}
_BY_STATUS = {
    **dict.fromkeys([301, 302, 307], Remedy.CHANGE_REGION),
    **dict.fromkeys([429, 503], Remedy.SLOW_DOWN),
    **dict.fromkeys([501, 505], Remedy.NONE),
    401: Remedy.NEW_KEYS,
    408: Remedy.BACK_OFF,
}
_ERRORS: dict[int, type[_errors.SafeClientError]] = {
    401: _errors.AccessDeniedError,
    403: _errors.AccessDeniedError,
    404: _errors.NotFoundError,
    412: _errors.ObjectChangedError,
}


def error_fields(body: bytes) -> dict[str, str]:
    """The few fields we use. The rest can echo the request, and with it the session token."""
    found = re.findall(r"<(Code|Message|Region)>([^<]*)</\1>", body.decode(errors="replace"))
    return {name: html.unescape(value) for name, value in found}


def from_reply(
    status: int, headers: Mapping[str, str], fields: Mapping[str, str], to_a_get: bool = True
) -> Setback:
    code = fields.get("Code") or ""
    code = "" if code.isdigit() else code  # botocore's filler where the server gave none
    otherwise = Remedy.BACK_OFF if status >= 500 else Remedy.NONE
    remedy = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
    error = _ERRORS.get(status, _errors.TransferError)
    description = f"HTTP {status} {code}".strip()
    if code and fields.get("Message"):
        description += f" ({fields['Message']})"
    if remedy in {Remedy.NEW_KEYS, Remedy.AWAIT_NEW_KEYS}:
        error = _errors.CredentialsError
    elif status == 403 and to_a_get and code in {"", "AccessDenied"}:
        description += "; without s3:ListBucket, a missing key gives this too"
    elif status == 404 and not code and "x-amz-request-id" not in headers:
        description += "; the reply does not look like S3's, so check the endpoint"
    setback = Setback(remedy, description, error)
    setback.region = headers.get("x-amz-bucket-region") or fields.get("Region")
    with contextlib.suppress(ValueError):
        setback.server_time = email.utils.parsedate_to_datetime(headers.get("date", "")).timestamp()
    with contextlib.suppress(ValueError):
        setback.retry_after = int(headers.get("retry-after", "")[:6])
    return setback


def from_network_error(error: BaseException) -> Setback:
    cause = innermost_cause(error)
    description = str(cause) or type(cause).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        advice = "for a private CA, set AWS_CA_BUNDLE or pass verify="
        return Setback(Remedy.NONE, f"{description}; {advice}")
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return Setback(Remedy.CHECK_ADDRESS, f"TLS failed: {description}")
    if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
        return Setback(Remedy.CHECK_ADDRESS, f"the host name does not resolve: {description}")
    if isinstance(cause, TimeoutError):
        return Setback(Remedy.BE_PATIENT, "the connection timed out")
    if isinstance(cause, ConnectionResetError | BrokenPipeError):
        return Setback(Remedy.RECONNECT, description)
    return Setback(Remedy.BACK_OFF, description)


def innermost_cause(error: BaseException) -> BaseException:
    """Unwrap the layers of botocore and urllib3, and no more: beyond lie the caller's errors."""
    while type(error).__module__.startswith(("botocore", "urllib3")):
        if (cause := error.__cause__ or error.__context__) is None:
            break
        error = cause
    return error
