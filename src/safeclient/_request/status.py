"""An HTTP error reply of any store, sorted by what can be done about it. No I/O here."""

import email.utils
import re
from collections.abc import Mapping

from safeclient import _errors
from safeclient._request.failures import RequestFailure, RetryAction

LONGEST_ERROR_BODY = 64 * 1024
# S3's codes, which the other stores' like failures get too.
NO_SUCH_BUCKET, ARCHIVED = "NoSuchBucket", "InvalidObjectState"

_BY_STATUS = {
    **dict.fromkeys([429, 503], RetryAction.SLOW_DOWN),
    **dict.fromkeys([501, 505], RetryAction.NONE),
    401: RetryAction.NEW_CREDENTIALS,
    408: RetryAction.BACK_OFF,
}
_ERRORS: dict[RetryAction | int, type[_errors.SafeClientError]] = {
    RetryAction.NEW_CREDENTIALS: _errors.CredentialsError,
    RetryAction.AWAIT_NEW_CREDENTIALS: _errors.CredentialsError,
    RetryAction.A_FEW_TRIES: _errors.IntegrityError,
    401: _errors.AccessDeniedError,
    403: _errors.AccessDeniedError,
    404: _errors.NotFoundError,
    410: _errors.NotFoundError,
    412: _errors.ObjectChangedError,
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
        error = _ERRORS.get(action) or _ERRORS.get(status, _errors.TransferError)
        description = f"HTTP {status} {code}".strip() + (f" ({message})" if message else "")
        super().__init__(action, description + (f"; {advice}" if advice else ""), error)
        # A server may put anything there, an echo of the request's token included.
        self.status, self.code = status, code if re.fullmatch(r"[\w.]{1,64}", code) else None
        with _errors.suppress(ValueError, OverflowError):
            date = email.utils.parsedate_to_datetime(headers.get("date", ""))
            self.server_time = date.timestamp()
        with _errors.suppress(ValueError):
            self.retry_after = int(headers.get("retry-after", "")[:6])
