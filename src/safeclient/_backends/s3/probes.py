"""Finding out what no reply to a user's write could tell before the harm is done.

A server that ignores `If-None-Match` or a request for encryption answers 200 all the same. So the
header is first tried on a scratch object in the write's own folder, where the caller has rights.
That is done once for a bucket and process, and only where the table of providers does not tell.

The scratch object has one name, so a role that may not delete leaves one in a folder. Another
process may delete it in mid-probe, many at once may be throttled on it, and the role may be unable
to replace it. So after any failure there, the trial is repeated under a name of our own.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import PART_SIZES, Context
from safeclient._backends.s3.bodies import send_body
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.listing import Listing, folder_of
from safeclient._backends.s3.operations import Reply, headers_of, perform
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.support import is_not_implemented, is_refusal
from safeclient._backends.s3.url import S3Url
from safeclient._backends.scratch import SCRATCH_NAME, own_scratch_name
from safeclient._concurrency.loop import one_at_a_time
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import CancelScope, block_on
from safeclient._errors import (
    AccessDeniedError,
    CredentialsError,
    NotFoundError,
    SafeClientError,
    TransferError,
)
from safeclient._http.source import UploadSource
from safeclient._interrupts import ignoring, unless_interrupt

_ENCRYPTION = "x-amz-server-side-encryption"
# Those of the write that a bucket's policy may insist on. A lock or a cold class would cost money.
_SHARED_PARAMETERS = "ServerSideEncryption", "SSEKMSKeyId", "ACL", "Tagging"


async def find_out(
    endpoint: Endpoint, context: Context, feature: Feature, parameters: dict[str, Any]
) -> bool | None:
    """Whether the server has the feature, or None if the probe shows neither.

    `context` and `parameters` are those of the write that needs it.
    """
    support = endpoint.support(context.url.bucket)

    def trial(name: str, write: Context) -> bool | None:
        with contextlib.closing(_Scratch(endpoint, write, name, parameters)) as scratch:
            return _PROBES[feature](scratch)

    def probe() -> bool | None:
        if feature in support.found:
            return support.found[feature]
        outcome = None
        with ignoring(SafeClientError):
            outcome = trial(SCRATCH_NAME, context.brief())
        outcome = outcome or trial(own_scratch_name(), context)
        return outcome if outcome is None else support.found.setdefault(feature, outcome)

    if feature in support.found:
        return support.found[feature]
    try:
        outcome = await one_at_a_time(support, probe, context.deadline)
    except unless_interrupt(SafeClientError) as failure:
        cause = str(failure).partition(f" at {context.backend.name}: ")[2] or failure
        why = f"{cause}, in a trial with {SCRATCH_NAME} of whether the server {feature.value}"
        error = context.error(type(failure), why)
        error.status, error.code = failure.status, failure.code
        raise error from None
    context.deadline.renew()
    return outcome


class _Scratch:
    """One scratch object. `close` removes it, as far as the caller may."""

    def __init__(
        self, endpoint: Endpoint, write: Context, name: str, parameters: dict[str, Any]
    ) -> None:
        bucket, key = write.url
        self._s3, self._write = endpoint, write
        self._url = S3Url(bucket, folder_of(key.rstrip("/")) + name)
        self.parameters = {k: parameters[k] for k in _SHARED_PARAMETERS if k in parameters}
        self._may_be_stored = False
        self._upload_id: str | None = None

    def _context(self) -> Context:
        write = self._write
        context = Context(write.backend, self._url, write.metrics, write.timeout)
        context.may_be_missing = True
        return context

    def _send(self, operation: str, **parameters: Any) -> Reply:
        context = self._context()
        return block_on(perform(self._s3, context, operation, Key=self._url.key, **parameters))

    def _send_body(self, operation: str, size: int, **parameters: Any) -> Reply:
        parameters |= {"Key": self._url.key, "Body": UploadSource.of(memoryview(bytes(size)))}
        return block_on(send_body(self._s3, self._context(), operation, parameters, ""))

    def put(self, **condition: str) -> Reply:
        was_stored, self._may_be_stored = self._may_be_stored, True
        try:
            return self._send_body("put_object", 0, **self.parameters, **condition)
        except unless_interrupt(SafeClientError) as error:
            if error.status in {400, 403, 404, 501}:
                self._may_be_stored = was_stored
            raise

    def join_parts(self, sizes: list[int], **condition: str) -> list[Reply]:
        """Gives the replies that begin and end the upload."""
        first = self._send("create_multipart_upload", **self.parameters)
        self._upload_id = first["UploadId"]
        upload, parts = {"UploadId": self._upload_id}, []
        for number, size in enumerate(sizes, 1):
            reply = self._send_body("upload_part", size, PartNumber=number, **upload)
            parts.append({"PartNumber": number, "ETag": reply["ETag"]})
        self._may_be_stored = True
        listed = {"MultipartUpload": {"Parts": parts}}
        last = self._send("complete_multipart_upload", **listed, **upload, **condition)
        self._upload_id = None
        return [first, last]

    def head(self) -> Reply | None:
        """None if the object is not there. It is empty if the caller may not read."""
        try:
            return self._send("head_object")
        except NotFoundError:
            return None
        except AccessDeniedError:
            return {}

    def is_listed(self) -> bool:
        with ignoring(SafeClientError):
            return any(Listing(self._s3, lambda: self._context().brief()).entries(True, 1))
        return False

    def close(self) -> None:
        removing = Task(self._remove, CancelScope(None))  # even if the write has been cancelled
        removing.run()
        removing.result()

    def _remove(self) -> None:
        send = functools.partial(perform, self._s3, Key=self._url.key)
        if self._upload_id:
            with ignoring(SafeClientError):
                brief = self._context().brief()
                block_on(send(brief, "abort_multipart_upload", UploadId=self._upload_id))
        if self._may_be_stored:
            with ignoring(SafeClientError):
                block_on(send(self._context().brief(), "delete_object"))


def is_taken(error: SafeClientError) -> bool:
    return error.status == 412 or error.code == "PreconditionFailed"


def _keeps_from_put(scratch: _Scratch) -> bool | None:
    is_stored = False
    try:
        scratch.put(IfNoneMatch="*")
        is_stored = True
        scratch.put(IfNoneMatch="*")
    except unless_interrupt(TransferError, AccessDeniedError) as error:
        # A role may be allowed to create objects and not to replace them, which serves as well.
        if is_taken(error) or (is_stored and type(error) is AccessDeniedError):
            return True
        if is_not_implemented(error):
            return False
        raise
    return _unless_absent(scratch)


def _keeps_from_parts(scratch: _Scratch) -> bool | None:
    try:
        scratch.put(IfNoneMatch="*")
    except unless_interrupt(TransferError) as error:
        if not is_taken(error):
            raise
    try:
        scratch.join_parts([1], IfNoneMatch="*")
    except unless_interrupt(TransferError, AccessDeniedError, NotFoundError) as error:
        if isinstance(error, CredentialsError):
            raise
        return is_taken(error)  # else the upload goes in one PUT, which is known to be safe
    return _unless_absent(scratch)


def _unless_absent(scratch: _Scratch) -> bool | None:
    """Both writes were taken. That shows an ignored condition only if the server keeps objects."""
    return None if scratch.head() is None and not scratch.is_listed() else False


def shows_encryption(reply: Reply | None, asked: dict[str, Any]) -> bool:
    """A key is named by its ARN in a reply, whatever it was asked for by."""
    headers = headers_of(reply) if reply else {}
    has_key = "SSEKMSKeyId" not in asked or f"{_ENCRYPTION}-aws-kms-key-id" in headers
    return has_key and headers.get(_ENCRYPTION) == asked["ServerSideEncryption"]


def _encrypts(scratch: _Scratch) -> bool:
    asked = scratch.parameters
    return shows_encryption(scratch.put(), asked) or shows_encryption(scratch.head(), asked)


def _encrypts_parts(scratch: _Scratch) -> bool | None:
    if any(shows_encryption(reply, scratch.parameters) for reply in scratch.join_parts([1])):
        return True
    found = scratch.head()
    return shows_encryption(found, scratch.parameters) if found else None


def _joins_unequal_parts(scratch: _Scratch) -> bool | None:
    try:
        scratch.join_parts([PART_SIZES[0], PART_SIZES[0] + 1, 1])
    except unless_interrupt(TransferError, AccessDeniedError, NotFoundError) as error:
        return False if is_refusal(error) else None
    return True


_PROBES: dict[Feature, Callable[[_Scratch], bool | None]] = {
    Feature.CREATE_ONLY_PUT: _keeps_from_put,
    Feature.CREATE_ONLY_PARTS: _keeps_from_parts,
    Feature.SSE_S3: _encrypts,
    Feature.SSE_KMS: _encrypts,
    Feature.SSE_KMS_KEY: _encrypts,
    Feature.SSE_IN_PARTS: _encrypts_parts,
    Feature.UNEQUAL_PARTS: _joins_unequal_parts,
}
