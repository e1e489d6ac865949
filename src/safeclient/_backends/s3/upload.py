"""S3's two ways to store an object, each with a CRC of the whole."""

import contextlib
import functools
import hashlib
import logging
import urllib.parse
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import Context, Upload, WriteOptions
from safeclient._backends.publishing import Refusal, publish, refuse_if_taken, with_write_id
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import perform, upload_style
from safeclient._backends.s3.url import is_directory_bucket
from safeclient._concurrency.wait import block_on
from safeclient._errors import NotFoundError, SafeClientError, TransferError
from safeclient._http.checksums import Crc32
from safeclient._http.source import UploadSource

WRITE_ID = "safeclient-write-id"
_PLAIN = WriteOptions()
_log = logging.getLogger("safeclient")

Reply = dict[str, Any]


def object_parameters(options: WriteOptions) -> dict[str, Any]:
    parameters = {
        "ContentType": options.content_type,
        "StorageClass": options.storage_class,
        "ServerSideEncryption": options.encryption,
        "SSEKMSKeyId": options.kms_key_id,
        "Tagging": options.tags
        and urllib.parse.urlencode(options.tags, quote_via=urllib.parse.quote),
        "Metadata": with_write_id(options, WRITE_ID).metadata,
    }
    for name, value in (options.copied_headers or {}).items():
        parameters[name.title().replace("-", "")] = value
    chosen = {name: value for name, value in parameters.items() if value}
    return chosen | (options.s3_parameters or {})


async def head(endpoint: Endpoint, context: Context, with_checksum: bool = False) -> Reply:
    mode = {"ChecksumMode": "ENABLED"} if with_checksum else {}
    return await perform(endpoint, context, "head_object", Key=context.url.key, **mode)


async def put(
    endpoint: Endpoint,
    context: Context,
    source: UploadSource,
    options: WriteOptions,
    inherited: dict[str, Any] | None = None,
) -> None:
    """`inherited` are the parameters that a copy takes from its source."""
    parameters = {} if options == _PLAIN else object_parameters(options)
    if inherited:
        parameters = inherited | parameters
    parameters["Body"], crc = source, ""
    if (await upload_style(endpoint, context)).checksums:
        parameters["ChecksumCRC32"] = crc = str(source.crc32())
    write_id = None if options.overwrite else parameters["Metadata"][WRITE_ID]
    expected = {"ContentLength": source.size, "ChecksumCRC32": crc}
    await _publish(endpoint, context, "put_object", parameters, write_id, expected)


class MultipartUpload(Upload):
    def __init__(
        self,
        endpoint: Endpoint,
        new_context: Callable[[], Context],
        options: WriteOptions,
        inherited: dict[str, Any] | None = None,
        checksums: bool = True,
    ) -> None:
        """`inherited` are the parameters that a copy takes from its source."""
        self._s3, self._new_context = endpoint, new_context
        self._parameters = (inherited or {}) | object_parameters(options)
        self._write_id = None if options.overwrite else self._parameters["Metadata"][WRITE_ID]
        self._id: str | None = None
        self._parts: dict[int, tuple[str, Crc32 | None, int]] = {}  # ETag, CRC and size
        self._checksums, self._is_full_object = checksums, False

    def begin(self) -> None:
        context = self._new_context()
        if self._write_id:
            block_on(refuse_if_taken(context, functools.partial(head, self._s3)))
        self._checksums &= self._s3.upload_style(context.url.bucket).checksums
        reply = self._create() if self._checksums else self._create_with()
        self._id = reply["UploadId"]
        self._is_full_object = reply.get("ChecksumType") == "FULL_OBJECT"
        if self._checksums and not self._is_full_object:
            _warn_once(context.backend.name)

    def _create(self) -> Reply:
        try:
            return self._create_with(ChecksumAlgorithm="CRC32", ChecksumType="FULL_OBJECT")
        except TransferError as error:
            if error.status not in {400, 501}:
                raise
        return self._create_with(ChecksumAlgorithm="CRC32")

    def _create_with(self, **checksum: str) -> Reply:
        return self._send("create_multipart_upload", **self._parameters, **checksum)

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        crc = source.crc32() if self._checksums else None
        checksum = {"ChecksumCRC32": str(crc)} if crc else {}
        reply = self._send(
            "upload_part", UploadId=self._id, PartNumber=number, Body=source, **checksum
        )
        self._parts[number] = reply["ETag"], crc, source.size

    def copy_part(self, number: int, size: int, source: dict[str, Any]) -> None:
        reply = self._send("upload_part_copy", UploadId=self._id, PartNumber=number, **source)
        result = reply["CopyPartResult"]
        value = self._checksums and result.get("ChecksumCRC32")
        self._parts[number] = result["ETag"], Crc32.parse(value, size) if value else None, size

    def commit(self) -> None:
        numbers = sorted(self._parts)
        etags, crcs, sizes = zip(*map(self._parts.get, numbers), strict=True)
        listed = [
            {"PartNumber": number, "ETag": etag} | ({"ChecksumCRC32": str(crc)} if crc else {})
            for number, etag, crc in zip(numbers, etags, crcs, strict=True)
        ]
        parameters: dict[str, Any] = {"UploadId": self._id, "MultipartUpload": {"Parts": listed}}
        expected: Reply = {"ContentLength": sum(sizes)}
        if self._is_full_object and all(crcs):
            expected["ChecksumCRC32"] = whole = str(functools.reduce(Crc32.followed_by, crcs))
            parameters |= {
                "ChecksumCRC32": whole,
                "ChecksumType": "FULL_OBJECT",
                "MpuObjectSize": sum(sizes),
            }
        else:
            expected["ETag"] = _multipart_etag(etags)
        operation, context = "complete_multipart_upload", self._new_context()
        block_on(_publish(self._s3, context, operation, parameters, self._write_id, expected))
        self._id = None

    def abort(self) -> None:
        if self._id:
            _abort(self._s3, self._new_context().brief(), self._id)

    def _send(self, operation: str, **parameters: Any) -> Reply:
        context = self._new_context()
        return block_on(perform(self._s3, context, operation, Key=context.url.key, **parameters))


def abort_all(endpoint: Endpoint, new_context: Callable[[], Context]) -> None:
    bucket, key = new_context().url
    # A directory bucket takes only a folder for a prefix, and no upload's ID for a marker.
    prefix, markers = key, ["KeyMarker", "UploadIdMarker"]
    if is_directory_bucket(bucket):
        prefix, markers = key[: key.rfind("/") + 1], ["KeyMarker"]
    after: dict[str, str] = {}
    while True:
        asked = {"Prefix": prefix, **after}
        page = block_on(perform(endpoint, new_context(), "list_multipart_uploads", **asked))
        for upload in page.get("Uploads", ()):
            if upload["Key"] == key:
                _abort(endpoint, new_context(), upload["UploadId"])
        following = {name: value for name in markers if (value := page.get(f"Next{name}"))}
        if not page.get("IsTruncated") or following in ({}, after):
            return
        after = following


def _abort(endpoint: Endpoint, context: Context, upload_id: str) -> None:
    upload = {"Key": context.url.key, "UploadId": upload_id}
    with contextlib.suppress(NotFoundError):
        block_on(perform(endpoint, context, "abort_multipart_upload", **upload))


async def _publish(
    endpoint: Endpoint,
    context: Context,
    operation: str,
    parameters: dict[str, Any],
    write_id: str | None,
    expected: Reply,
) -> None:
    """Send the request that makes the object appear. A HEAD of ours would give `expected`."""
    if write_id:
        parameters["IfNoneMatch"] = "*"

    async def send() -> None:
        reply = await perform(endpoint, context, operation, Key=context.url.key, **parameters)
        context.stored_etag = (reply.get("ETag") or "").strip('"')
        context.stored_version_id = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-version-id")

    def refusal_in(error: SafeClientError) -> Refusal | None:
        if error.status == 412 or error.code == "PreconditionFailed":
            return Refusal.TAKEN
        is_in_conflict = "UploadId" in parameters and error.code == "ConditionalRequestConflict"
        return Refusal.DROPPED if is_in_conflict or error.code == "NoSuchUpload" else None

    async def is_ours(looking: Context) -> bool:
        found = await head(endpoint, looking, with_checksum=bool(expected.get("ChecksumCRC32")))
        if write_id:
            return write_id in found.get("Metadata", {}).values()
        return all(found.get(name) == value for name, value in expected.items())

    await publish(context, send, not write_id, refusal_in, is_ours)


def _multipart_etag(etags: tuple[str, ...]) -> str:
    with contextlib.suppress(ValueError):  # they are no MD5s, or this is a FIPS Python
        digests = b"".join(bytes.fromhex(etag.strip('"')) for etag in etags)
        return f'"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(etags)}"'
    return ""


@functools.cache
def _warn_once(server: str) -> None:
    _log.warning(
        "%s keeps no checksum of a whole object that is sent in parts. It can check each part, "
        "but reads of such objects go unverified.",
        server,
    )
