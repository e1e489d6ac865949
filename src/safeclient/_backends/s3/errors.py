"""S3's error replies, sorted by what can be done about them. No I/O here."""

import email.utils
import html
import re
from collections.abc import Mapping

from safeclient import _errors
from safeclient._request.failures import RequestFailure, RetryAction

LONGEST_ERROR_BODY = 64 * 1024
# These answer 200 at once, send spaces for minutes while they work, and may end in an error.
SLOW_OPERATIONS = {"complete_multipart_upload", "copy_object", "upload_part_copy"}
LONGEST_OPERATION = 15 * 60

_BY_CODE = {
    code: action
    for action, codes in {
        RetryAction.SLOW_DOWN: "SlowDown SlowDownRead SlowDownWrite Throttling ThrottlingException "
        "RequestLimitExceeded RequestThrottled TooManyRequests BandwidthLimitExceeded "
        "KMS.ThrottlingException ThrottledException RequestThrottledException "
        "TooManyRequestsException LimitExceededException",
        RetryAction.BACK_OFF: "RequestTimeout InternalError IncompleteBody OperationAborted "
        "RequestTimeoutException PriorRequestNotComplete ConditionalRequestConflict",
        RetryAction.A_FEW_TRIES: "BadDigest XAmzContentChecksumMismatch XAmzContentSHA256Mismatch",
        RetryAction.NEW_CREDENTIALS: "InvalidAccessKeyId InvalidToken InvalidTokenId "
        "InvalidClientTokenId InvalidSecurity SignatureDoesNotMatch Unauthorized",
        RetryAction.AWAIT_NEW_CREDENTIALS: "ExpiredToken ExpiredTokenException "
        "TokenRefreshRequired",
        RetryAction.SET_CLOCK: "RequestTimeTooSkewed RequestExpired",
        RetryAction.REDIRECT: "AuthorizationHeaderMalformed IllegalLocationConstraintException",
    }.items()
    for code in codes.split()
}
_BY_STATUS = {
    **dict.fromkeys([301, 302, 307], RetryAction.REDIRECT),
    **dict.fromkeys([429, 503], RetryAction.SLOW_DOWN),
    **dict.fromkeys([501, 505], RetryAction.NONE),
    401: RetryAction.NEW_CREDENTIALS,
    408: RetryAction.BACK_OFF,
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


class ErrorResponse(RequestFailure):
    server_time: float | None = None

    def __init__(
        self, status: int, headers: Mapping[str, str], fields: Mapping[str, str], to_a_get: bool
    ) -> None:
        code = fields.get("Code") or ""
        code = "" if code.isdigit() else code  # botocore's filler where the server gave none
        otherwise = RetryAction.BACK_OFF if status >= 500 else RetryAction.NONE
        action = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
        error = _ERRORS.get(status, _errors.TransferError)
        description = f"HTTP {status} {code}".strip()
        if code and fields.get("Message"):
            description += f" ({fields['Message']})"
        if action in {RetryAction.NEW_CREDENTIALS, RetryAction.AWAIT_NEW_CREDENTIALS}:
            error = _errors.CredentialsError
        elif action is RetryAction.A_FEW_TRIES:
            error = _errors.IntegrityError
        elif status == 403 and to_a_get and code in {"", "AccessDenied"}:
            description += "; without s3:ListBucket, a missing key gives this too"
        elif status == 404 and not code and "x-amz-request-id" not in headers:
            description += "; the reply does not look like S3's, so check the endpoint"
        super().__init__(action, description, error)
        # A server may put anything there, an echo of the request's token included.
        self.status, self.code = status, code if re.fullmatch(r"[\w.]{1,64}", code) else None
        self.region = headers.get("x-amz-bucket-region") or fields.get("Region")
        with _errors.suppress(ValueError):
            date = email.utils.parsedate_to_datetime(headers.get("date", ""))
            self.server_time = date.timestamp()
        with _errors.suppress(ValueError):
            self.retry_after = int(headers.get("retry-after", "")[:6])
