"""A large object's parts sent in parallel, through the XML API's multipart upload.

The server checks each part's CRC32C, and its CRC32C of the whole is compared with ours. Unlike
composing, this makes no temporary objects, which a retention policy or a role that cannot delete
would leave behind. What it cannot do goes to a resumable upload, whose bytes travel in order.
"""

import html
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any
from xml.etree import ElementTree

from safeclient._backends import publishing
from safeclient._backends.base import Context, Upload, WriteOptions
from safeclient._backends.entities import unescape
from safeclient._backends.gcs import upload
from safeclient._backends.rest import PARTS_AT_ONCE, Request, RestBackend, pages
from safeclient._concurrency.wait import Deadline, block_on
from safeclient._errors import IntegrityError, NotFoundError, SafeClientError, TransferError
from safeclient._http.checksums import Checksum, Digest
from safeclient._http.client import Reply
from safeclient._http.response import Headers
from safeclient._http.source import UploadSource
from safeclient._http.url import HttpUrl, query_of, quote
from safeclient._local_files.shelf import Shelf

_log = logging.getLogger("safeclient")
_CRC32C = Checksum("crc32c")
# From an emulator, a gateway for the JSON API alone, or a role without the right to send parts.
_NOT_OFFERED = frozenset({400, 403, 404, 405, 412, 501})
_PARTS_FOR_EACH_TIMEOUT = 1000  # Google allows itself "several minutes" to join an upload's parts


def suits(options: WriteOptions) -> bool:
    """It takes no preconditions, and in a cold class each unused part costs months of storage."""
    is_cold = (options.storage_class or "STANDARD").upper() != "STANDARD"
    fit_in_headers = all(value.isascii() and value.strip() for _, value in _headers(options))
    return options.overwrite and not is_cold and fit_in_headers


class MultipartUpload(Upload):
    """Where the server refuses to begin one, it passes every call to a resumable upload."""

    parts_at_once = PARTS_AT_ONCE

    def __init__(
        self,
        gcs: RestBackend,
        endpoint: HttpUrl,
        new_context: Callable[[], Context],
        options: WriteOptions,
    ) -> None:
        self._gcs, self._endpoint, self._new_context = gcs, endpoint, new_context
        self._options, self._url = options, _object_url(endpoint, new_context())
        self._resumable = upload.ResumableUpload(gcs, endpoint, new_context, options)
        self._id = ""
        self._parts: dict[int, tuple[str, Digest]] = {}  # with the server's ETag

    def begin(self) -> None:
        context = self._new_context()

        def note_id(reply: Reply) -> None:
            # Not parsed as XML, since the reply repeats the key, which XML may be unable to hold.
            if found := re.search(rb"<UploadId>([^<]+)</UploadId>", reply.body):
                self._id = unescape(found[1].decode())
            else:
                why = f"HTTP {reply.status} to a multipart upload, so its parts go in order"
                _log.info("%s", context.describe(why))

        request = Request("POST", self._url._replace(query="uploads"), _headers(self._options))
        block_on(self._gcs.call(context, request, note_id, {200, *_NOT_OFFERED}))
        if not self._id:
            self._resumable.begin()

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        if not self._id:
            return self._resumable.send_part(number, offset, source)
        digest = source.digest("crc32c")

        def etag_in(reply: Reply) -> str:
            upload.check_crc(upload.hashes_in(reply.headers).get("crc32c"), digest.value())
            return reply.headers["etag"].strip()

        url = self._url._replace(query=query_of({"partNumber": number, "uploadId": self._id}))
        request = Request("PUT", url, (("x-goog-hash", f"crc32c={digest.value()}"),), source)
        try:
            etag = block_on(self._gcs.call(self._new_context(), request, etag_in))
        except NotFoundError as error:
            raise upload.as_lost_upload(error) from None
        self._parts[number] = etag, digest

    def set_aside(self, shelf: Shelf) -> None:
        if not self._id:
            self._resumable.set_aside(shelf)

    def commit(self) -> None:
        if not self._id:
            return self._resumable.commit()
        context, parts = self._new_context(), sorted(self._parts.items())
        context.timeout *= 1 + len(parts) // _PARTS_FOR_EACH_TIMEOUT
        context.deadline = Deadline(context.timeout)
        whole = Digest(_CRC32C)
        whole.join(digest for _, (_, digest) in parts)
        size, crc = sum(digest.length for _, (_, digest) in parts), whole.value()
        listed = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{html.escape(etag, False)}</ETag></Part>"
            for number, (etag, _) in parts
        )
        request = Request(
            "POST",
            self._url._replace(query=query_of({"uploadId": self._id})),
            (("content-type", "application/xml"),),
            UploadSource.of(
                f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
            ),
        )

        async def complete() -> None:
            if (stored := await self._gcs.call(context, request, _joined_crc)) not in {None, crc}:
                why = f"GCS has stored an object with the CRC32C checksum {stored}, not {crc}"
                raise context.error(IntegrityError, f"{why}: write it again")

        async def is_ours(looking: Context) -> bool:
            found = await upload.look_up(self._gcs, self._endpoint, looking)
            return (str(found.get("size")), found.get("crc32c")) == (str(size), crc)

        try:
            block_on(publishing.publish(context, complete, True, _refusal_in, is_ours))
        except NotFoundError as error:
            if not context.lost_a_reply:
                raise upload.as_lost_upload(error) from None
            why = "a reply was lost, so it is unknown whether this call stored it"
            raise context.error(TransferError, why) from None

    def abort(self) -> None:
        if self._id:
            _abort(self._gcs, self._url, self._new_context().brief(), self._id)
        else:
            self._resumable.abort()


def abort_all(gcs: RestBackend, endpoint: HttpUrl, new_context: Callable[[], Context]) -> None:
    """Every unfinished multipart upload of one object. GCS bills their parts until then."""
    bucket, key = (context := new_context()).url

    def fetch(markers: Mapping[str, object] | None) -> Any:
        query = query_of({"prefix": key, **(markers or {})})
        request = Request("GET", endpoint.below(f"/{bucket}", f"uploads&{query}"))
        return block_on(gcs.call(new_context(), request, _uploads_in, {200, 400, 404, 405, 501}))

    for found, upload_id in pages(fetch, context):
        if found == key:
            _abort(gcs, _object_url(endpoint, context), new_context(), upload_id)


def _abort(gcs: RestBackend, url: HttpUrl, context: Context, upload_id: str) -> None:
    request = Request("DELETE", url._replace(query=query_of({"uploadId": upload_id})))
    block_on(gcs.call(context, request, bool, {200, 204, 404}))


def _object_url(endpoint: HttpUrl, context: Context) -> HttpUrl:
    return endpoint.below(f"/{context.url.bucket}/{quote(context.url.key)}")


def _headers(options: WriteOptions) -> Headers:
    optional = {
        "content-type": options.content_type or "application/octet-stream",
        "x-goog-storage-class": (options.storage_class or "").upper(),
        "x-goog-encryption-kms-key-name": options.kms_key_id,
        **(options.copied_headers or {}),
    }
    metadata = ((f"x-goog-meta-{name}", value) for name, value in (options.metadata or {}).items())
    return (*((name, value) for name, value in optional.items() if value), *metadata)


def _refusal_in(error: SafeClientError) -> publishing.Refusal | None:
    return publishing.Refusal.DROPPED if error.code == "NoSuchUpload" else None


def _joined_crc(reply: Reply) -> str | None:
    if b"<CompleteMultipartUploadResult" not in reply.body:
        raise ValueError
    return upload.hashes_in(reply.headers).get("crc32c")


def _uploads_in(reply: Reply) -> tuple[list[tuple[str, str]], dict[str, str] | None]:
    """A server that has no such uploads refuses the request, or lists its objects instead."""
    if b"<ListMultipartUploadsResult" not in reply.body:
        return [], None
    page = ElementTree.fromstring(reply.body)
    uploads = page.iterfind("{*}Upload")
    found = [(each.findtext("{*}Key", ""), each.findtext("{*}UploadId", "")) for each in uploads]
    markers = {
        "key-marker": page.findtext("{*}NextKeyMarker", ""),
        "upload-id-marker": page.findtext("{*}NextUploadIdMarker", ""),
    }
    return found, markers if page.findtext("{*}IsTruncated") == "true" else None
