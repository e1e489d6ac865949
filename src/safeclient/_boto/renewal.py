"""Sends a boto3 client's request once more, where it was refused for keys that have been renewed.

A server that refuses the keys has done nothing, so any operation can be repeated. This works
beneath the client's methods, and so for paginators, waiters, resources and transfers too.
"""

import dataclasses
from typing import Any

from safeclient._auth.credentials import Credentials
from safeclient._auth.shared import CLIENT_TIMEOUT
from safeclient._boto.credentials import SharedCredentials, last_signed_with
from safeclient._concurrency.wait import Deadline
from safeclient._errors import SafeClientError
from safeclient._interrupts import ignoring

_REFUSALS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "UnrecognizedClientException",
    "SignatureDoesNotMatch",
}
_STATE = "safeclient"


@dataclasses.dataclass
class _Request:
    body: Any = None
    start: int | None = 0  # of the body, or None if it cannot be read again
    credentials: Credentials | None = None
    repeated: bool = False


def resend_after_renewal(client: Any, shared: SharedCredentials) -> None:
    def needs_retry(response: Any, operation: Any, request_dict: Any, **_: object) -> int | None:
        request = request_dict["context"].get(_STATE)
        if not response or not request or not request.credentials or request.repeated:
            return None
        with ignoring(SafeClientError):  # the caller gets the server's refusal
            # A body that cannot be sent again still gets the keys renewed, for the next call.
            if (
                _renew(shared, request.credentials, operation, *response)
                and request.start is not None
            ):
                request.repeated = True
                return 0
        return None

    events = client.meta.events
    events.register("before-parameter-build", _note_body)
    events.register("before-sign", _rewind)
    events.register("response-received", _note_credentials)
    events.register("needs-retry", needs_retry)


def _renew(
    shared: SharedCredentials, credentials: Credentials, operation: Any, http: Any, parsed: Any
) -> bool:
    if parsed.get("Error", {}).get("Code") not in _REFUSALS:
        # A HEAD's refusal has no code. Expired tokens give 400, but 403 is also what a missing key
        # can give, and so is worth only a look at a file.
        if operation.http.get("method") != "HEAD" or http.status_code not in {400, 403}:
            return False
        if not credentials.are_from_file and not (http.status_code == 400 and credentials.token):
            return not shared.current(Deadline(CLIENT_TIMEOUT)).same_secret(credentials)
    look = shared.read_again if credentials.are_from_file else shared.replace
    return look(credentials, Deadline(CLIENT_TIMEOUT))


def _note_body(params: Any, model: Any, context: Any, **_: object) -> None:
    request = context[_STATE] = _Request()
    body = params.get(model.input_shape and model.input_shape.serialization.get("payload"))
    if hasattr(body, "read"):
        request.start = None
        with ignoring(AttributeError, OSError, ValueError):
            can_seek = body.seekable() if hasattr(body, "seekable") else hasattr(body, "seek")
            request.body, request.start = body, body.tell() if can_seek else None


def _rewind(request: Any, **_: object) -> None:
    """botocore rewinds a body to 0, wherever it began."""
    last_signed_with.set(None)
    if (state := request.context.get(_STATE)) and state.start:
        state.body.seek(state.start)


def _note_credentials(context: Any, **_: object) -> None:
    if request := context.get(_STATE):
        request.credentials = last_signed_with.get()
