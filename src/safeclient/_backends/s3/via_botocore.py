"""Requests that botocore sends, with its failures restated as ours."""

import contextlib
import http.client
import time
from collections.abc import Iterator, Mapping
from typing import Any

import botocore.exceptions
import botocore.parsers
import urllib3.exceptions
import urllib3.util.ssl_match_hostname

from safeclient._backends.s3.botocore_timeouts import Pace, paced
from safeclient._backends.s3.endpoint import ACCEPT_ENCODING
from safeclient._errors import CredentialsError, InvalidArgumentError, from_os_error
from safeclient._http.response import EXPECTED, Headers
from safeclient._request import failures
from safeclient._request.context import PROGRESS_BYTES, Call
from safeclient._request.failures import Remedy, Setback
from safeclient._request.retry import Retries

_PARAMETERS = {
    "range": "Range",
    "if-match": "IfMatch",
    "if-none-match": "IfNoneMatch",
    "x-amz-checksum-mode": "ChecksumMode",
    "accept-encoding": ACCEPT_ENCODING,
}
_COMPLETE = "complete_multipart_upload"
_LONGEST_COMPLETION = 15 * 60  # AWS can take minutes to join parts, and sends spaces meanwhile
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    urllib3.exceptions.HTTPError,
)


class BotocoreReply:
    def __init__(self, call: Call, response: dict[str, Any]) -> None:
        self.status: int = response["ResponseMetadata"]["HTTPStatusCode"]
        self.headers: Mapping[str, str] = response["ResponseMetadata"]["HTTPHeaders"]
        self._call = call
        # Beneath botocore's own checks, which cannot span a resumed read. Its wrapper is kept
        # because dropping it closes the stream.
        self._wrapper = response.get("Body")
        self._body = self._wrapper and self._wrapper._raw_stream

    def read(self, deadline: float) -> bytes:
        if not self._body:
            return b""
        pace = Pace(deadline - time.monotonic(), self._call.is_cancelled)
        with _as_setbacks(self._call, pace):
            piece: bytes = self._body.read(PROGRESS_BYTES, decode_content=False)
        if pace.ran_out and not piece:
            raise failures.stalled()
        return piece

    def close(self) -> None:
        if self._body:
            if self._body.length_remaining == 0:
                self.read(time.monotonic())  # seeing the end gives the connection back
            self._body.close()
            self._body.release_conn()


def get(call: Call, headers: Headers, patience: float) -> BotocoreReply:
    parameters = {_PARAMETERS[name]: value for name, value in headers}
    started = time.monotonic()
    seconds = min(patience, call.seconds_left())
    response = _request(call, "get_object", parameters | {"Key": call.url.key}, seconds)
    call.meter.answered(time.monotonic() - started)
    return BotocoreReply(call, response)


def perform(call: Call, operation: str, **parameters: Any) -> dict[str, Any]:
    """Any operation on the call's bucket, under the same retry rules as a GET."""
    # A page of a listing can be slow to make, so the timeout is split between only two silences.
    retries, failed_before = Retries(call, call.timeout / 3), False
    is_long = "Body" in parameters or operation == _COMPLETE
    while True:
        keys = call.fetch_keys()
        seconds = call.seconds_left() if is_long else min(retries.patience, call.seconds_left())
        try:
            return _request(call, operation, parameters, max(seconds, 0.01))
        except Setback as setback:
            if "Body" in parameters:
                parameters["Body"].seek(0)
            if is_long and not failed_before:
                call.deadline.renew()  # sending or joining was progress, however long it took
            failed_before = True
            retries.recover(setback, keys)


def _request(
    call: Call, operation: str, parameters: dict[str, Any], seconds: float
) -> dict[str, Any]:
    endpoint, bucket = call.endpoint, call.url.bucket
    parameters = parameters | {"Bucket": bucket}
    if endpoint.settings.pays_for(bucket):
        parameters["RequestPayer"] = "requester"
    method = getattr(endpoint.client(bucket, call.timeout), operation)
    call.meter.requested()
    pace = Pace(seconds, call.is_cancelled)
    if operation == _COMPLETE:
        pace.patient_until = time.monotonic() + _LONGEST_COMPLETION
    try:
        with _as_setbacks(call, pace):
            response: dict[str, Any] = method(**parameters)
    except botocore.exceptions.ClientError as error:
        response, metadata = error.response, error.response["ResponseMetadata"]
        if operation != "get_object" or pace.status not in EXPECTED:
            endpoint.has_answered = True
            fields = failures.error_fields(pace.error_body) or response.get("Error", {})
            if pace.status == 200 and fields.get("Code", "500") == "500":
                raise failures.not_s3("it is not XML") from None
            status, headers = metadata["HTTPStatusCode"], metadata["HTTPHeaders"]
            raise failures.from_reply(status, headers, fields, operation == "get_object") from None
    endpoint.has_answered = True
    return response


@contextlib.contextmanager
def _as_setbacks(call: Call, pace: Pace) -> Iterator[None]:
    try:
        with paced(pace):
            yield
    except _NETWORK_ERRORS as error:
        raise failures.stalled() if pace.ran_out else _network_setback(error) from None
    except (botocore.parsers.ResponseParserError, ValueError) as error:
        raise failures.not_s3(f"botocore cannot read it ({type(error).__name__})") from None
    except botocore.exceptions.ParamValidationError as error:
        raise call.error(InvalidArgumentError, error) from None
    except botocore.exceptions.NoCredentialsError as error:
        raise call.error(CredentialsError, error) from None
    except botocore.exceptions.BotoCoreError as error:
        raise Setback(Remedy.NONE, str(error)) from None
    except OSError as error:
        raise from_os_error(error, call.describe("cannot send")) from None


def _network_setback(error: BaseException) -> Setback:
    cause = failures.innermost_cause(error)
    hung_up = isinstance(cause, ConnectionError | http.client.IncompleteRead)
    if isinstance(cause, http.client.HTTPException) and not hung_up:
        return failures.not_s3(f"it is not HTTP, or its headers pass the limit ({cause!r:.100})")
    if isinstance(cause, urllib3.util.ssl_match_hostname.CertificateError):
        return Setback(Remedy.NONE, f"CERTIFICATE_VERIFY_FAILED, host name mismatch: {cause}")
    return failures.from_network_error(error)
