"""S3's requests with current credentials, and what has to be put right when one fails.

`perform` makes any operation but a GET, signed by us or by botocore, with a GET's retry rules.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from safeclient._auth.credentials import Credentials
from safeclient._backends.base import Context
from safeclient._backends.s3 import direct, via_botocore
from safeclient._backends.s3.endpoint import Endpoint, Route, UploadStyle
from safeclient._backends.s3.errors import ErrorResponse
from safeclient._backends.s3.signing import AMAZON
from safeclient._backends.s3.transport import SLOW_OPERATIONS
from safeclient._concurrency.loop import in_thread, one_at_a_time
from safeclient._concurrency.wait import current
from safeclient._errors import IntegrityError, InvalidArgumentError, SafeClientError
from safeclient._http import client
from safeclient._http.context import Retries
from safeclient._http.failures import InvalidResponse, RequestFailure, RetryAction
from safeclient._http.sending import Sender

T = TypeVar("T")
Reply = dict[str, Any]

_NEEDED_IN_THE_REPLY = {
    "create_multipart_upload": "UploadId",
    "head_object": "ETag",
    "upload_part": "ETag",
    "copy_object": "CopyObjectResult",
    "upload_part_copy": "CopyPartResult",
}
_UNCLEAR_WITHOUT_A_BODY = {400, 401, 403, 405, 501}
_FIXED_SOURCES = {"env", "explicit"}  # nothing outside this process can renew these


async def upload_style(endpoint: Endpoint, context: Context) -> UploadStyle:
    """The first call has to make a client."""
    if not endpoint.upload_style:
        make_client = functools.partial(endpoint.client, context.url.bucket)
        await one_at_a_time(endpoint, make_client, context.deadline)
    assert endpoint.upload_style
    return endpoint.upload_style


def headers_of(reply: Reply) -> Mapping[str, str]:
    headers: Mapping[str, str] = reply["ResponseMetadata"]["HTTPHeaders"]
    return headers


async def route_for(endpoint: Endpoint, context: Context) -> Route | None:
    """The first call for a bucket, or after a redirect, may have to make a client."""
    if context.url.version_id:  # only botocore's requests name a version
        return None
    if (bucket := context.url.bucket) in endpoint.routes:
        return endpoint.route(bucket)
    find = functools.partial(endpoint.route, bucket)
    return await one_at_a_time(endpoint, find, context.deadline, lambda: bucket in endpoint.routes)


async def perform(
    endpoint: Endpoint, context: Context, operation: str, **parameters: Any
) -> dict[str, Any]:
    """Names and parameters are botocore's, except that a `Body` is an `UploadSource`."""
    # A page of a listing can be slow to make, so the timeout is split between only two silences.
    retries, sender = Retries(context, context.timeout / 3), Sender(context, operation)
    failed_before = False
    is_slow = operation in SLOW_OPERATIONS  # nothing shows how far the server's work has come
    may_be_direct = (
        direct.can_send(operation, parameters)
        and (await upload_style(endpoint, context)).may_be_direct
    )

    support = endpoint.support(context.url.bucket)
    dialect = support.provider.dialect if "IfNoneMatch" in parameters else AMAZON

    async def send(credentials: Credentials | None, seconds: float) -> Reply:
        route = await route_for(endpoint, context) if may_be_direct else None
        if dialect is not AMAZON:
            route = route or await _route_for_dialect(endpoint, context, operation, parameters)
        if route:
            return await direct.send(
                *(endpoint, context, route, sender, operation, parameters, seconds, credentials),
                dialect,
            )
        call = (endpoint, context, sender, operation, parameters, seconds)
        return await in_thread(functools.partial(via_botocore.send, *call))

    async def attempt(credentials: Credentials | None) -> dict[str, Any]:
        nonlocal failed_before
        seconds = context.timeout if is_slow else retries.stall_timeout
        if failed_before:
            seconds = min(seconds, max(context.deadline.left(), context.timeout / 4))
        try:
            try:
                reply = await send(credentials, seconds)
            except ErrorResponse as refusal:
                support.note_reply(refusal.headers)
                if operation != "head_object" or refusal.status not in _UNCLEAR_WITHOUT_A_BODY:
                    raise
                reply = await _get_for_head(endpoint, context, refusal, seconds, credentials)
            support.note_reply(headers_of(reply))
            _check(operation, parameters, reply)
        except RequestFailure as failure:
            if is_slow and not failed_before:
                context.deadline.renew()
            failed_before = True
            context.lost_a_reply |= failure.status is None or failure.status >= 500
            raise
        return reply

    return await retries.run(lambda: send_authorized(endpoint, context, attempt))


async def _route_for_dialect(
    endpoint: Endpoint, context: Context, operation: str, parameters: dict[str, Any]
) -> Route:
    """botocore signs in no other dialect, so such a request is ours whatever the settings say."""
    route = await in_thread(functools.partial(endpoint.find_route, context.url.bucket))
    if not (route and direct.can_send(operation, parameters)):
        why = "this server cannot be sent overwrite=False with these options: leave one out"
        raise context.error(InvalidArgumentError, why)
    return route


async def _get_for_head(
    endpoint: Endpoint,
    context: Context,
    refusal: ErrorResponse,
    seconds: float,
    credentials: Credentials | None,
) -> Reply:
    """A HEAD's refusal has no body to tell a wrong region, clock or key from a denial. A GET's has.

    Where only the HEAD is refused, the head of the GET's reply serves in its place.
    """
    try:
        if route := await route_for(endpoint, context):
            response = await direct.get(endpoint, context, route, (), seconds, credentials)
        else:
            response = await via_botocore.get(endpoint, context, (), seconds)
    except ErrorResponse as explained:
        if explained.code or explained.status != refusal.status:
            raise
        if refusal.status == 400:  # as botocore reads it
            refusal.action = RetryAction.REDIRECT
        raise refusal from None
    response.close()
    return direct.described(client.Reply(response.status, response.headers, b""))


def _check(operation: str, parameters: dict[str, Any], reply: dict[str, Any]) -> None:
    if (needed := _NEEDED_IN_THE_REPLY.get(operation)) and not reply.get(needed):
        raise InvalidResponse(f"it has no {needed}")
    if operation == "complete_multipart_upload" and reply.get("ETag") is None:  # it may be empty
        raise InvalidResponse("it has no ETag")
    if operation in {"put_object", "delete_object", "delete_objects"} and not reply.get("ETag"):
        metadata = reply["ResponseMetadata"]
        is_own = any(name.startswith("x-amz-") for name in metadata["HTTPHeaders"])
        if not is_own and metadata.get("HTTPStatusCode") != 204 and not reply.get("Deleted"):
            raise InvalidResponse("it has neither an ETag nor an x-amz- header")
    sent, stored = parameters.get("ChecksumCRC32"), reply.get("ChecksumCRC32")
    if "Body" in parameters and sent and stored and sent != stored:
        why = f"the server got bytes with the CRC32 checksum {stored}, not {sent}"
        raise RequestFailure(RetryAction.A_FEW_TRIES, why, IntegrityError)


def credentials_for(endpoint: Endpoint, context: Context) -> Credentials | None:
    try:
        return endpoint.credentials(context.deadline)
    except SafeClientError as error:
        raise context.error(type(error), error) from None


async def send_authorized(
    endpoint: Endpoint, context: Context, send: Callable[[Credentials | None], Awaitable[T]]
) -> T:
    if context.sent:
        credentials = context.sent_with
    elif current.lane and not endpoint.has_credentials():
        looking_up = functools.partial(credentials_for, endpoint, context)
        credentials = await one_at_a_time(
            context.backend, looking_up, context.deadline, endpoint.has_credentials
        )
    else:
        credentials = credentials_for(endpoint, context)
    context.secrets = (credentials.secret_key, credentials.token) if credentials else ()
    try:
        return await send(credentials)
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
