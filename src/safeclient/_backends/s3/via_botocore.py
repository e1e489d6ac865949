"""Requests that botocore builds and signs. `transport` sends them, as it does all others."""

import functools
import io
import os
import sys
from collections.abc import Mapping
from typing import Any

import botocore.exceptions
import botocore.parsers
from botocore.awsrequest import AWSResponse

from safeclient._backends.base import Context
from safeclient._backends.s3 import transport
from safeclient._backends.s3.endpoint import Endpoint, outbox
from safeclient._backends.s3.errors import ErrorResponse
from safeclient._boto.causes import drop_tracebacks, raise_wrapped_interrupt
from safeclient._concurrency.loop import one_at_a_time
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    CredentialsError,
    InvalidArgumentError,
    SafeClientError,
    TransferError,
    from_os_error,
)
from safeclient._http.connection import Address
from safeclient._http.failures import InvalidResponse, RequestFailure, RetryAction
from safeclient._http.hedging import HttpResponse
from safeclient._http.response import Headers, as_utf8
from safeclient._http.sending import Sender
from safeclient._http.source import UploadSource
from safeclient._http.url import parse_http_url

_PARAMETERS = {
    "range": "Range",
    "if-match": "IfMatch",
    "if-none-match": "IfNoneMatch",
    "x-amz-checksum-mode": "ChecksumMode",
}
# A copy takes these from its source's reply, and botocore encodes them as UTF-8.
_TEXTS = {"CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType"}
_IGNORES_VERSIONS = "the server ignores version IDs, and has answered with another version"
# What botocore lets out for a reply with a missing or repeated element, or with an absurd date.
_PARSER_ERRORS = (
    *(botocore.parsers.ResponseParserError, ValueError, KeyError, TypeError),
    *(AttributeError, ArithmeticError, RuntimeError),
)


class _SignedGet(BaseException):
    """Carries a signed GET out of botocore, which catches every `Exception` and reads bodies."""


async def get(
    endpoint: Endpoint, context: Context, headers: Headers, stall_timeout: float
) -> HttpResponse:
    sign = functools.partial(_signed_get, endpoint, context, headers, stall_timeout)
    address, head = await one_at_a_time(endpoint, sign, context.deadline)
    response = await transport.get(endpoint, context, address, head, headers, stall_timeout)
    if response.status in {200, 206} and _is_another_version(context, response.headers):
        response.close()
        raise context.error(TransferError, _IGNORES_VERSIONS)
    return response


def _is_another_version(context: Context, headers: Mapping[str, str]) -> bool:
    """A server that has no versions may ignore the one that is asked for."""
    wanted = context.url.version_id
    return bool(wanted) and headers.get("x-amz-version-id", "null") != wanted


def _signed_get(
    endpoint: Endpoint, context: Context, headers: Headers, stall_timeout: float
) -> tuple[Address, bytes]:
    parameters = {_PARAMETERS[name]: value for name, value in headers if name in _PARAMETERS}
    # Google's front end rewrites Accept-Encoding, so it is never signed.
    unsigned = tuple(header for header in headers if header[0] == "accept-encoding")
    sender = Sender(context, "create_session")  # which a directory bucket's GET may need first
    try:
        parameters["Key"] = context.url.key
        send(endpoint, context, sender, "get_object", parameters, stall_timeout)
    except _SignedGet as signed:
        address, head = _head_of(endpoint, signed.args[0], unsigned)
    return address, head


def send(
    endpoint: Endpoint,
    context: Context,
    sender: Sender,
    operation: str,
    parameters: dict[str, Any],
    stall_timeout: float,
) -> dict[str, Any]:
    """One attempt at an operation, with botocore's failures restated as ours."""
    bucket = context.url.bucket
    client = endpoint.client(bucket)
    model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
    implied = {
        "Bucket": bucket,
        "VersionId": context.url.version_id,
        "RequestPayer": endpoint.settings.pays_for(bucket) and "requester",
    }
    taken = model.input_shape.members
    parameters = parameters | {k: v for k, v in implied.items() if v and k in taken}
    for name in _TEXTS & parameters.keys():
        parameters[name] = as_utf8(parameters[name])
    if "Body" in parameters:
        parameters["Body"] = _SourceFile(parameters["Body"])
    # Only some versions of botocore take the size as a number. The CRC covers the size too.
    parameters.pop("MpuObjectSize", None)
    method = getattr(client, operation)
    callers = sys.exc_info()[1]
    outer = outbox.send  # a signal handler may make a call in the middle of another
    try:
        outbox.send = functools.partial(_send_signed, endpoint, sender, stall_timeout)
        reply: dict[str, Any] = method(**parameters)
        if operation == "head_object":
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            if _is_another_version(context, headers):
                raise context.error(TransferError, _IGNORES_VERSIONS)
        return reply
    except Exception as error:
        raise_wrapped_interrupt(error, callers)
        drop_tracebacks(error, callers)
        raise _restated(context, error) from None
    finally:
        outbox.send = outer


def _send_signed(
    endpoint: Endpoint, sender: Sender, stall_timeout: float, request: Any, operation_name: str
) -> Any:
    if operation_name == "GetObject":
        raise _SignedGet(request)
    if isinstance(request.body, _SourceFile):
        body = request.body.source
    else:
        body = UploadSource.of(request.body or b"")
    address, head = _head_of(endpoint, request)
    reply = block_on(transport.send(endpoint, sender, address, head, body, stall_timeout))
    return AWSResponse(request.url, reply.status, reply.headers, _Received(reply.body))


def _head_of(endpoint: Endpoint, request: Any, headers: Headers = ()) -> tuple[Address, bytes]:
    for name, value in request.headers.items():
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        # `Sender` sees an early refusal without "expect". `head` writes "host", as awscrt does.
        if name.lower() not in {"expect", "host"}:
            headers += ((name.lower(), text),)
    url = parse_http_url(request.url)
    host = endpoint.http.host(url.origin)
    return host.address, host.head(request.method, url, headers)


def _restated(context: Context, error: Exception) -> Exception:
    if isinstance(error, SafeClientError):
        return error
    if isinstance(error, botocore.exceptions.ClientError):  # a 200 that botocore found fault with
        fields = error.response.get("Error", {})
        if (fields.get("Code") or "500") == "500":
            return InvalidResponse("it is not XML")
        headers = error.response["ResponseMetadata"]["HTTPHeaders"]
        return ErrorResponse(500, headers, fields, to_a_get=False)
    if isinstance(error, botocore.exceptions.ParamValidationError):
        return context.error(InvalidArgumentError, error)
    if isinstance(error, botocore.exceptions.NoCredentialsError):
        return context.error(CredentialsError, error)
    if isinstance(error, _PARSER_ERRORS):
        return InvalidResponse(f"botocore cannot read it ({type(error).__name__})")
    if isinstance(error, botocore.exceptions.BotoCoreError):
        return RequestFailure(RetryAction.NONE, str(error))
    if isinstance(error, OSError):
        return from_os_error(error, context.describe("cannot send"), str(context.url))
    return error


class _Received:
    """A reply's body, in the form that botocore reads."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    def stream(self) -> list[bytes]:
        return [self._body]


class _SourceFile(io.RawIOBase):
    """An upload's body, for botocore to measure and hash."""

    def __init__(self, source: UploadSource) -> None:
        self.source, self._position = source, 0

    def __len__(self) -> int:
        return self.source.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = b"".join(self.source.part(self._position, len(self) if size < 0 else size).pieces())
        self._position += len(data)
        return data
