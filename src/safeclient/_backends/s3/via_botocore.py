"""Requests that botocore sends, with its failures restated as ours."""

import copy
import functools
import http.client
import io
import itertools
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import botocore.exceptions
import botocore.parsers
import urllib3.exceptions
import urllib3.util.ssl_match_hostname

from safeclient._backends.base import Context
from safeclient._backends.http_ranges import EXPECTED
from safeclient._backends.s3.botocore_timeouts import ReadTimer, timed
from safeclient._backends.s3.endpoint import ACCEPT_ENCODING, Endpoint
from safeclient._backends.s3.errors import (
    LONGEST_OPERATION,
    SLOW_OPERATIONS,
    ErrorResponse,
    error_fields,
)
from safeclient._boto import compat
from safeclient._boto.causes import causes, drop_tracebacks, raise_wrapped_interrupt
from safeclient._errors import (
    CredentialsError,
    InvalidArgumentError,
    SafeClientError,
    from_os_error,
)
from safeclient._os.wait import PROGRESS_BYTES, Deadline, check_cancelled
from safeclient._request.failures import (
    InvalidResponse,
    RequestFailure,
    RetryAction,
    from_network_error,
    stalled,
)
from safeclient._request.response import Headers
from safeclient._request.source import UploadSource

T = TypeVar("T")

_PARAMETERS = {
    "range": "Range",
    "if-match": "IfMatch",
    "if-none-match": "IfNoneMatch",
    "x-amz-checksum-mode": "ChecksumMode",
    "accept-encoding": ACCEPT_ENCODING,
}
# What botocore lets out for a reply with a missing or repeated element, or with an absurd date.
_PARSER_ERRORS = KeyError, TypeError, AttributeError, ArithmeticError, RuntimeError
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    urllib3.exceptions.HTTPError,
)


class BotocoreResponse:
    def __init__(self, context: Context, response: dict[str, Any]) -> None:
        self.status: int = response["ResponseMetadata"]["HTTPStatusCode"]
        self.headers: Mapping[str, str] = response["ResponseMetadata"]["HTTPHeaders"]
        self._context = context
        # Beneath botocore's own checks, which cannot span a resumed read. Its wrapper is kept
        # because dropping it closes the stream.
        self._wrapper = response.get("Body")
        self._body = self._wrapper and compat.RAW_STREAM.get(self._wrapper)

    def read(self, stall: Deadline) -> bytes:
        if not self._body:
            return b""
        timer = ReadTimer(min(stall.left(), self._context.deadline.left()), self._context.deadline)
        read = functools.partial(self._body.read, PROGRESS_BYTES, decode_content=False)
        piece: bytes = _call(self._context, timer, read)
        if timer.ran_out and not piece:
            raise stalled()
        return piece

    def close(self) -> None:
        if self._body:
            if self._body.length_remaining == 0:
                self.read(Deadline(0))  # seeing the end gives the connection back
            self._body.close()
            self._body.release_conn()


def get(
    endpoint: Endpoint, context: Context, headers: Headers, stall_timeout: float
) -> BotocoreResponse:
    parameters = {_PARAMETERS[name]: value for name, value in headers} | {"Key": context.url.key}
    started = time.monotonic()
    response = _request(endpoint, context, "get_object", parameters, stall_timeout, headers)
    context.metrics.answered(time.monotonic() - started)
    return BotocoreResponse(context, response)


def send(
    endpoint: Endpoint,
    context: Context,
    operation: str,
    parameters: dict[str, Any],
    seconds: float,
) -> dict[str, Any]:
    """One attempt at any other operation."""
    if "Body" in parameters:
        parameters = parameters | {"Body": _SourceFile(parameters["Body"])}
    # Only some versions of botocore take it as a number. The CRC covers the size too.
    parameters = {name: value for name, value in parameters.items() if name != "MpuObjectSize"}
    return _request(endpoint, context, operation, parameters, seconds)


class _SourceFile(io.RawIOBase):
    """So that the source is read as it is sent."""

    def __init__(self, source: UploadSource) -> None:
        self._source, self._position = source, 0

    def __len__(self) -> int:
        return self._source.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = b"".join(self._source.part(self._position, len(self) if size < 0 else size).pieces())
        self._position += len(data)
        return data


def _request(
    endpoint: Endpoint,
    context: Context,
    operation: str,
    parameters: dict[str, Any],
    seconds: float,
    logged: Headers = (),
) -> dict[str, Any]:
    bucket, is_get = context.url.bucket, operation == "get_object"
    parameters = parameters | {"Bucket": bucket}
    if endpoint.settings.pays_for(bucket):
        parameters["RequestPayer"] = "requester"
    method = getattr(endpoint.client(bucket, context.timeout), operation)
    context.metrics.requested()
    sent_at = time.monotonic()
    timer = ReadTimer(max(min(seconds, context.deadline.left()), 0.01), context.deadline)
    timer.is_upload = "Body" in parameters
    if operation in SLOW_OPERATIONS:
        timer.patient_until = sent_at + LONGEST_OPERATION
    try:
        response: dict[str, Any] = _call(context, timer, lambda: method(**parameters))
    except botocore.exceptions.ClientError as error:
        response, metadata = error.response, error.response["ResponseMetadata"]
        if not is_get or timer.status not in EXPECTED:
            endpoint.has_answered = True
            fields = error_fields(timer.error_body) or response.get("Error", {})
            if timer.status == 200 and fields.get("Code", "500") == "500":
                raise InvalidResponse("it is not XML") from None
            status, headers = metadata["HTTPStatusCode"], metadata["HTTPHeaders"]
            raise ErrorResponse(status, headers, fields, is_get) from None
    finally:
        context.log_request(
            "GET" if is_get else operation, logged, timer.status or "no reply", sent_at
        )
    endpoint.has_answered = True
    return response


def _call(context: Context, timer: ReadTimer, action: Callable[[], T]) -> T:
    callers = sys.exc_info()[1]
    try:
        return timed(timer, action)
    except botocore.exceptions.ClientError:
        raise
    except Exception as error:
        raise_wrapped_interrupt(error, callers)
        is_foreign = _is_wrapper(error) or isinstance(error, OSError | ValueError)
        is_foreign = is_foreign or (timer.status > 0 and isinstance(error, _PARSER_ERRORS))
        if isinstance(error, SafeClientError) or not is_foreign:
            raise
        drop_tracebacks(error, callers)
        check_cancelled()
        raise _restated(context, timer, list(causes(error, callers))) from None


def _is_wrapper(error: BaseException) -> bool:
    return type(error).__module__.startswith(("botocore", "urllib3"))


def _restated(context: Context, timer: ReadTimer, chain: list[BaseException]) -> BaseException:
    error, cause = chain[0], next(itertools.filterfalse(_is_wrapper, chain), chain[-1])
    if isinstance(cause, SafeClientError):
        return copy.copy(cause)  # it is in the new error's context, which must not be a cycle
    if isinstance(error, _NETWORK_ERRORS):
        if timer.ran_out:
            return stalled()
        if timer.deadline is None:
            context.deadline.count_gap()  # connecting and sending block for longer than a slice
        return _network_failure(cause)
    if isinstance(error, (botocore.parsers.ResponseParserError, ValueError, *_PARSER_ERRORS)):
        return InvalidResponse(f"botocore cannot read it ({type(error).__name__})")
    if isinstance(error, botocore.exceptions.ParamValidationError):
        return context.error(InvalidArgumentError, error)
    if isinstance(error, botocore.exceptions.NoCredentialsError):
        return context.error(CredentialsError, error)
    if isinstance(error, botocore.exceptions.BotoCoreError):
        return RequestFailure(RetryAction.NONE, str(error))
    if isinstance(error, OSError):
        return from_os_error(error, context.describe("cannot send"), str(context.url))
    return error


def _network_failure(cause: BaseException) -> RequestFailure:
    hung_up = isinstance(cause, ConnectionError | http.client.IncompleteRead)
    if isinstance(cause, http.client.HTTPException) and not hung_up:
        return InvalidResponse(f"it is not HTTP, or its headers pass the limit ({cause!r:.100})")
    if isinstance(cause, urllib3.util.ssl_match_hostname.CertificateError):
        mismatch = f"CERTIFICATE_VERIFY_FAILED, host name mismatch: {cause}"
        return RequestFailure(RetryAction.NONE, mismatch)
    return from_network_error(cause)
