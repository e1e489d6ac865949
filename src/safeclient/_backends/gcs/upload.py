"""The JSON API's two ways to store an object. The server checks a CRC32C of the whole.

Invariants of a resumable upload:
- It takes its bytes in order, so each part waits for its turn. Parts are begun oldest first, and
  one that fails cancels the rest, so the wait ends with the deadline of the part before.
- The part whose turn it is takes along those that wait behind it, to save their round trips.
- Every request but the last carries a multiple of 256 KiB. What is left over waits in `_tail`,
  which is never empty, so that `commit` has bytes to end the upload with.
- The server ignores bytes that it has already, so a request can be sent again as it was.
"""

import contextlib
import functools
import json
import queue
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from safeclient._backends.base import Context, Upload, WriteOptions
from safeclient._backends.file_source import restating_errors
from safeclient._backends.rest import Request, RestBackend, with_write_id
from safeclient._concurrency.wait import SLICE, block_on, check_cancelled
from safeclient._errors import IntegrityError, InvalidArgumentError, NotFoundError, TransferError
from safeclient._http.checksums import Checksum, Digest
from safeclient._http.client import Reply
from safeclient._http.failures import InvalidResponse, RequestFailure, RetryAction
from safeclient._http.response import as_utf8
from safeclient._http.source import UploadSource, concatenated
from safeclient._http.url import HttpUrl, query_of
from safeclient._interrupts import ignoring
from safeclient._local_files.shelf import Shelf

JSON = (("content-type", "application/json"),)
_UNIT = 256 * 1024
_FULL_REQUEST = 128 * 2**20  # a failure sends all of a request again
_INCOMPLETE, _CANCELLED = 308, 499


def resource(context: Context, options: WriteOptions) -> dict[str, Any]:
    if options.tags:
        raise context.error(InvalidArgumentError, "GCS objects have no tags: use metadata")
    if (options.encryption or "AES256") != "AES256" and not options.kms_key_id:
        raise context.error(InvalidArgumentError, "name a Cloud KMS key as kms_key_id")
    fields = {
        "name": context.url.key,
        "contentType": options.content_type and as_utf8(options.content_type),
        "storageClass": options.storage_class,
        "metadata": options.metadata,
    }
    for name, value in (options.copied_headers or {}).items():
        fields[re.sub("-(.)", lambda letter: letter[1].upper(), name)] = as_utf8(value)
    return {name: value for name, value in fields.items() if value}


def conditions(options: WriteOptions) -> dict[str, object]:
    return {} if options.overwrite else {"ifGenerationMatch": 0}


def stored(reply: Reply, crc: str | None = None) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(reply.body)
    int(found["generation"])
    if crc:
        check_crc(found.get("crc32c"), crc)
    return found


async def look_up(gcs: RestBackend, endpoint: HttpUrl, context: Context) -> dict[str, Any]:
    request = Request("GET", endpoint.below(f"/storage/v1{context.url.path}"))
    return await gcs.call(context, request, stored)


def hashes_in(headers: Mapping[str, str]) -> dict[str, str]:
    pairs = (each.strip().partition("=") for each in headers.get("x-goog-hash", "").split(","))
    return {algorithm: value for algorithm, _, value in pairs}


def check_crc(theirs: str | None, ours: str) -> None:
    if theirs not in (None, ours):
        why = f"the server got bytes with the CRC32C checksum {theirs}, not {ours}"
        raise RequestFailure(RetryAction.A_FEW_TRIES, why, IntegrityError)


def as_lost_upload(refusal: NotFoundError) -> TransferError:
    error = TransferError(f"{refusal}; GCS has dropped the upload, so write the object again")
    error.url, error.status, error.code = refusal.url, refusal.status, refusal.code
    return error


def _upload_url(endpoint: HttpUrl, context: Context, kind: str, options: WriteOptions) -> HttpUrl:
    query = conditions(options) | {"uploadType": kind, "kmsKeyName": options.kms_key_id}
    return endpoint.below(f"/upload/storage/v1/b/{context.url.bucket}/o", query_of(query))


async def put(
    gcs: RestBackend,
    endpoint: HttpUrl,
    context: Context,
    source: UploadSource,
    options: WriteOptions,
) -> None:
    options, crc = with_write_id(options), source.checksum("crc32c")
    described, boundary = resource(context, options) | {"crc32c": crc}, secrets.token_hex(16)
    kind = options.content_type or "application/octet-stream"
    before = (
        f"--{boundary}\r\ncontent-type: application/json\r\n\r\n{json.dumps(described)}\r\n"
        f"--{boundary}\r\ncontent-type: {kind}\r\n\r\n"
    )
    request = Request(
        "POST",
        _upload_url(endpoint, context, "multipart", options),
        (("content-type", f"multipart/related; boundary={boundary}"),),
        source.between(before.encode(), f"\r\n--{boundary}--".encode()),
    )
    check = functools.partial(stored, crc=crc)
    await gcs.publish(context, options, lambda: gcs.call(context, request, check))


class ResumableUpload(Upload):
    def __init__(
        self,
        gcs: RestBackend,
        endpoint: HttpUrl,
        new_context: Callable[[], Context],
        options: WriteOptions,
    ) -> None:
        self._gcs, self._endpoint, self._new_context = gcs, endpoint, new_context
        self._options = with_write_id(options)
        self._resource = resource(new_context(), self._options)
        self._session: HttpUrl | None = None
        self._digest = Digest(Checksum("crc32c"))
        self._sent, self._tail = 0, b""
        self._shelved_tail: Callable[[], bytes] = bytes
        self._unsent: dict[int, UploadSource] = {}
        self._turns: dict[int, queue.SimpleQueue[None]] = {}
        self._turn(1).put(None)

    def begin(self) -> None:
        context, body = self._new_context(), UploadSource.of(json.dumps(self._resource).encode())
        url = _upload_url(self._endpoint, context, "resumable", self._options)

        def note_session(reply: Reply) -> None:
            # Our own origin, so that no reply can send the token elsewhere.
            self._session = url.follow(reply.headers["location"])._replace(origin=url.origin)

        send = functools.partial(
            self._gcs.call, context, Request("POST", url, JSON, body), note_session
        )
        block_on(self._gcs.publish(context, self._options, send))

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        self._unsent[number] = source
        while True:
            check_cancelled()
            with contextlib.suppress(queue.Empty):
                self._turn(number).get(timeout=SLICE)
                break
        if number in self._unsent:
            self._send_from(number)
        del self._turns[number]
        self._turn(number + 1).put(None)

    def _send_from(self, number: int) -> None:
        parts: list[UploadSource] = []
        while number + len(parts) in self._unsent and sum(p.size for p in parts) < _FULL_REQUEST:
            parts.append(self._unsent.pop(number + len(parts)))
        for piece in concatenated(parts).pieces():
            self._digest.update(piece)
        pending = concatenated([UploadSource.of(self._tail), *parts])
        aligned = max(pending.size - 1, 0) // _UNIT * _UNIT
        block_on(self._send(self._new_context(), pending.part(0, aligned)))
        self._tail = b"".join(pending.part(aligned, _UNIT).pieces())

    def set_aside(self, shelf: Shelf) -> None:
        with ignoring(OSError):  # without a temporary file, the tail stays in memory
            self._shelved_tail, self._tail = shelf.keep_bytes(self._tail), b""

    def commit(self) -> None:
        context = self._new_context()
        with restating_errors(context.describe("cannot read its last bytes"), str(context.url)):
            tail = UploadSource.of(self._tail or self._shelved_tail())
        send = functools.partial(self._send, context, tail, self._digest.value())
        block_on(self._gcs.publish(context, self._options, send))
        self._session = None

    def abort(self) -> None:
        self._unsent.clear()
        if self._session:
            statuses = {200, 204, 404, 405, 410, _CANCELLED}
            request = Request("DELETE", self._session)
            block_on(self._gcs.call(self._new_context().brief(), request, bool, statuses))

    def _turn(self, number: int) -> "queue.SimpleQueue[None]":
        return self._turns.setdefault(number, queue.SimpleQueue())

    async def _send(
        self, context: Context, chunk: UploadSource, whole_crc: str | None = None
    ) -> None:
        """The server may keep only the start of a chunk, and says so."""
        assert self._session
        context.secrets += (self._session.query,)  # whoever has it can write
        first, end = self._sent, self._sent + chunk.size

        def received(reply: Reply) -> int:
            if reply.status != _INCOMPLETE:
                if not whole_crc:
                    raise InvalidResponse("it ends an upload that has more to come")
                stored(reply, whole_crc)
                return end
            match = re.fullmatch(r"bytes=0-(\d+)", reply.headers.get("range", ""))
            count = int(match[1]) + 1 if match else 0
            if not self._sent < count <= end - bool(whole_crc):
                why = f"the server has {count:,} bytes of the upload, after {end:,} were sent"
                raise RequestFailure(RetryAction.BACK_OFF, why)
            return count

        while self._sent < end:
            span = f"bytes {self._sent}-{end - 1}/{end if whole_crc else '*'}"
            crc = (("x-goog-hash", f"crc32c={whole_crc}"),) if whole_crc else ()
            rest = chunk.part(self._sent - first, chunk.size)
            request = Request("PUT", self._session, (("content-range", span), *crc), rest)
            try:
                self._sent = await self._gcs.call(
                    context, request, received, {200, 201, _INCOMPLETE}
                )
            except NotFoundError as error:
                raise as_lost_upload(error) from None
            context.deadline.renew()
