"""Sending a signed S3 request, whoever signed it. An error reply is raised as `ErrorResponse`."""

from safeclient._backends.base import Context
from safeclient._backends.http_ranges import EXPECTED
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.errors import ErrorResponse, error_fields
from safeclient._concurrency.wait import Deadline
from safeclient._http.client import Reply, read_body, read_error
from safeclient._http.connection import Address
from safeclient._http.hedging import HedgedRequest, HttpResponse
from safeclient._http.response import Headers
from safeclient._http.sending import Sender
from safeclient._http.source import UploadSource

# These answer 200 at once, send spaces for minutes while they work, and may end in an error.
SLOW_OPERATIONS = {"complete_multipart_upload", "copy_object", "upload_part_copy"}
_LONGEST_OPERATION = 15 * 60


async def get(
    endpoint: Endpoint,
    context: Context,
    address: Address,
    head: bytes,
    headers: Headers,
    stall_timeout: float,
) -> HttpResponse:
    """A hedged GET of an object, whose body is left to the caller. `headers` are for the log."""
    response = await HedgedRequest(context, address, head, headers).send(stall_timeout)
    endpoint.has_answered = True
    if response.status in EXPECTED:
        return response
    raise await error_in(response, Deadline(stall_timeout), to_a_get=True)


async def send(
    endpoint: Endpoint,
    sender: Sender,
    address: Address,
    head: bytes,
    body: UploadSource,
    stall_timeout: float,
) -> Reply:
    """Any other operation, which the sender's label names."""
    response = await sender.send(address, head, body, stall_timeout)
    endpoint.has_answered = True
    if not 200 <= response.status < 300:
        raise await error_in(response, sender.stall, to_a_get=False)
    patience = _LONGEST_OPERATION if sender.label in SLOW_OPERATIONS else 0
    return Reply(
        response.status, response.headers, await read_body(response, sender.stall, patience)
    )


async def error_in(response: HttpResponse, deadline: Deadline, to_a_get: bool) -> ErrorResponse:
    """Reads the reply, and closes it."""
    fields = error_fields(await read_error(response, deadline))
    return ErrorResponse(response.status, response.headers, fields, to_a_get)
