"""One request with current credentials, and what S3 needs to be put right if it fails."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from safeclient._auth.credentials import Credentials
from safeclient._backends.base import Context
from safeclient._backends.s3 import via_botocore
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.errors import ErrorResponse
from safeclient._errors import SafeClientError
from safeclient._http.failures import RequestFailure, RetryAction
from safeclient._http.sending import Sender

T = TypeVar("T")

_FIXED_SOURCES = {"env", "explicit"}  # nothing outside this process can renew these


def credentials_for(endpoint: Endpoint, context: Context) -> Credentials | None:
    try:
        return endpoint.credentials(context.deadline)
    except SafeClientError as error:
        raise context.error(type(error), error) from None


def send_authorized(
    endpoint: Endpoint, context: Context, send: Callable[[Credentials | None], T]
) -> T:
    credentials = credentials_for(endpoint, context)
    context.secrets = (credentials.secret_key, credentials.token) if credentials else ()
    try:
        return send(credentials)
    except RequestFailure as failure:
        failure.remedy = _remedy(endpoint, context, credentials, failure)
        raise


def _remedy(
    endpoint: Endpoint, context: Context, credentials: Credentials | None, failure: RequestFailure
) -> Callable[[], bool] | None:
    if failure.action is RetryAction.CHECK_ADDRESS:
        return lambda: endpoint.has_answered
    if not isinstance(failure, ErrorResponse):
        return None
    replace = functools.partial(_replace_credentials, endpoint, context, credentials)
    region, server_time = failure.region, failure.server_time
    remedies: dict[RetryAction, Callable[[], bool]] = {
        RetryAction.REDIRECT: lambda: endpoint.move(
            context.url.bucket, region or _ask_for_region(endpoint, context)
        ),
        RetryAction.SET_CLOCK: lambda: _set_clock(endpoint, server_time),
        RetryAction.NEW_CREDENTIALS: replace,
        RetryAction.AWAIT_NEW_CREDENTIALS: lambda: (
            replace() or (credentials is not None and credentials.source not in _FIXED_SOURCES)
        ),
    }
    return remedies.get(failure.action)


def _ask_for_region(endpoint: Endpoint, context: Context) -> str | None:
    sender, seconds = Sender(context, "head_bucket"), context.timeout / 4
    try:
        reply = via_botocore.send(endpoint, context, sender, "head_bucket", {}, seconds)
    except ErrorResponse as refusal:
        return refusal.region
    except RequestFailure:
        return None
    return reply.get("BucketRegion")


def _set_clock(endpoint: Endpoint, server_time: float | None) -> bool:
    if server_time is not None:
        endpoint.clock_offset = server_time - time.time()
    return server_time is not None


def _replace_credentials(
    endpoint: Endpoint, context: Context, credentials: Credentials | None
) -> bool:
    if credentials is None or endpoint.settings.keys:
        return False
    try:
        return endpoint.shared_credentials.replace(credentials, context.deadline)
    except SafeClientError as error:
        raise context.error(type(error), f"the keys were refused, and then: {error}") from None
