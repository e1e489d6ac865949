"""S3's error replies, sorted by what can be done about them. No I/O here."""

import re
from collections.abc import Mapping

from safeclient._backends.entities import unescape
from safeclient._http.failures import RetryAction, StatusFailure
from safeclient._http.response import REDIRECTS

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
_is_signed = re.compile(r"[?&][\w-]*sig(nature)?=", re.IGNORECASE).search
_TO_ANOTHER_REGION = dict.fromkeys([301, 302, 307], RetryAction.REDIRECT)


def error_fields(body: bytes) -> dict[str, str]:
    """The few fields we use. The rest can echo the request, and with it the session token."""
    found = re.findall(r"<(Code|Message|Region)>([^<]*)</\1>", body.decode(errors="replace"))
    return {name: unescape(value) for name, value in found}


class ErrorResponse(StatusFailure):
    def __init__(
        self, status: int, headers: Mapping[str, str], fields: Mapping[str, str], to_a_get: bool
    ) -> None:
        code, advice = fields.get("Code") or "", ""
        if status == 403 and to_a_get and code in {"", "AccessDenied"}:
            advice = "without s3:ListBucket, a missing key gives this too"
        elif status == 404 and not code and "x-amz-request-id" not in headers:
            advice = "the reply does not look like S3's, so check the endpoint"
        action = _BY_CODE.get(code) or _TO_ANOTHER_REGION.get(status)
        super().__init__(status, headers, code, code and fields.get("Message", ""), action, advice)
        self.headers = headers
        self.region = headers.get("x-amz-bucket-region") or fields.get("Region")
        self.location = None
        """Where a gateway says that the object's bytes are."""
        if status in REDIRECTS and not self.region and code != "TemporaryRedirect":
            location = headers.get("location", "")
            # A login page's redirect is neither S3's nor signed.
            if _is_signed(location) or any(name.startswith("x-amz-") for name in headers):
                self.location = location
