"""Any operation but a GET, signed by us or by botocore, under the same retry rules as a GET."""

from typing import Any

from safeclient._auth.credentials import Credentials
from safeclient._backends.base import Context
from safeclient._backends.s3 import direct_upload, via_botocore
from safeclient._backends.s3.authorized import send_authorized
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.transport import SLOW_OPERATIONS
from safeclient._errors import IntegrityError
from safeclient._http.context import Retries
from safeclient._http.failures import InvalidResponse, RequestFailure, RetryAction
from safeclient._http.sending import Sender

_NEEDED_IN_THE_REPLY = {
    "create_multipart_upload": "UploadId",
    "upload_part": "ETag",
    "complete_multipart_upload": "ETag",
    "copy_object": "CopyObjectResult",
    "upload_part_copy": "CopyPartResult",
}


def perform(
    endpoint: Endpoint, context: Context, operation: str, **parameters: Any
) -> dict[str, Any]:
    """Names and parameters are botocore's, except that a `Body` is an `UploadSource`."""
    # A page of a listing can be slow to make, so the timeout is split between only two silences.
    retries, sender = Retries(context, context.timeout / 3), Sender(context, operation)
    bucket, failed_before = context.url.bucket, False
    is_slow = operation in SLOW_OPERATIONS  # nothing shows how far the server's work has come
    may_be_direct = (
        operation in direct_upload.METHODS and endpoint.upload_style(bucket).may_be_direct
    )

    def attempt(credentials: Credentials | None) -> dict[str, Any]:
        nonlocal failed_before
        route = endpoint.route(bucket) if may_be_direct else None
        seconds = context.timeout if is_slow else retries.stall_timeout
        if failed_before:
            seconds = min(seconds, max(context.deadline.left(), context.timeout / 4))
        try:
            if route:
                reply = direct_upload.send(
                    endpoint, context, route, sender, operation, parameters, seconds, credentials
                )
            else:
                reply = via_botocore.send(endpoint, context, sender, operation, parameters, seconds)
            _check(operation, parameters, reply)
        except RequestFailure as failure:
            if is_slow and not failed_before:
                context.deadline.renew()
            failed_before = True
            context.lost_a_reply |= failure.status is None or failure.status >= 500
            raise
        return reply

    return retries.run(lambda: send_authorized(endpoint, context, attempt))


def _check(operation: str, parameters: dict[str, Any], reply: dict[str, Any]) -> None:
    if (needed := _NEEDED_IN_THE_REPLY.get(operation)) and not reply.get(needed):
        raise InvalidResponse(f"it has no {needed}")
    if operation in {"put_object", "delete_object", "delete_objects"} and not reply.get("ETag"):
        metadata = reply["ResponseMetadata"]
        is_own = any(name.startswith("x-amz-") for name in metadata["HTTPHeaders"])
        if not is_own and metadata.get("HTTPStatusCode") != 204 and not reply.get("Deleted"):
            raise InvalidResponse("it has neither an ETag nor an x-amz- header")
    sent, stored = parameters.get("ChecksumCRC32"), reply.get("ChecksumCRC32")
    if "Body" in parameters and sent and stored and sent != stored:
        why = f"the server got bytes with the CRC32 checksum {stored}, not {sent}"
        raise RequestFailure(RetryAction.A_FEW_TRIES, why, IntegrityError)
