"""S3's two ways to store an object, each with a CRC of the whole where the server keeps one."""

import contextlib
import functools
import hashlib
import logging
import urllib.parse
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import Context, Upload, WriteOptions
from safeclient._backends.publishing import Refusal, publish, refuse_if_taken, with_write_id
from safeclient._backends.s3.bodies import send_body
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.listing import folder_of
from safeclient._backends.s3.operations import Reply, perform, upload_style
from safeclient._backends.s3.probes import find_out, is_taken
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.spool import Spool
from safeclient._backends.s3.support import Way
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError, NotFoundError, SafeClientError
from safeclient._http.checksums import Crc32
from safeclient._http.source import UploadSource
from safeclient._interrupts import ignoring
from safeclient._util.sizes import format_size

WRITE_ID = "safeclient-write-id"
_PLAIN = WriteOptions()
_AT_CREATE = {
    Feature.CRC_AT_CREATE: ("ChecksumAlgorithm", "CRC32"),
    Feature.WHOLE_CRC: ("ChecksumType", "FULL_OBJECT"),
}
_log = logging.getLogger("safeclient")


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


async def settle_encryption(
    endpoint: Endpoint, context: Context, parameters: dict[str, Any], in_parts: bool = False
) -> None:
    """Raise unless the object will be encrypted as `parameters` ask. It may change them."""
    if not (kind := parameters.get("ServerSideEncryption")):
        return
    if kind == "AES256" and endpoint.support(context.url.bucket).has(Feature.ALWAYS_ENCRYPTS):
        del parameters["ServerSideEncryption"]
        return
    feature = Feature.SSE_S3 if kind == "AES256" else Feature.SSE_KMS
    if "SSEKMSKeyId" in parameters:
        feature = Feature.SSE_KMS_KEY
    is_heeded = await find_out(endpoint, context, feature, parameters)
    if is_heeded and in_parts:
        is_heeded = await find_out(endpoint, context, Feature.SSE_IN_PARTS, parameters) is not False
    if not is_heeded:
        why = (
            f"the server ignores encryption={kind!r}, so nothing was stored. Leave out encryption "
            "and kms_key_id, and set up the bucket's own encryption"
        )
        raise context.error(InvalidArgumentError, why)


async def require_create_only(
    endpoint: Endpoint, context: Context, parameters: dict[str, Any]
) -> None:
    if await find_out(endpoint, context, Feature.CREATE_ONLY_PUT, parameters) is False:
        why = (
            "the server cannot keep an existing object from a write, so overwrite=False is not "
            "safe there, and nothing was stored. With one writer, check exists() and then write"
        )
        raise context.error(InvalidArgumentError, why)


async def can_create_in_parts(
    endpoint: Endpoint, context: Context, parameters: dict[str, Any]
) -> bool:
    """Whether a create-only write may end in a completion, or else must be one PUT.

    Raises if it can be neither, or if the object exists.
    """
    await refuse_if_taken(context, functools.partial(head, endpoint))
    await require_create_only(endpoint, context, parameters)
    return await find_out(endpoint, context, Feature.CREATE_ONLY_PARTS, parameters) is not False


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
    await settle_encryption(endpoint, context, parameters)
    write_id = None if options.overwrite else parameters["Metadata"][WRITE_ID]
    if write_id and not endpoint.support(context.url.bucket).has(Feature.CREATE_ONLY_PUT):
        await refuse_if_taken(context, functools.partial(head, endpoint))
        await require_create_only(endpoint, context, parameters)
    parameters["Body"] = source
    crc = str(source.crc32()) if (await upload_style(endpoint, context)).checksums else ""
    expected = {"ContentLength": source.size, "ChecksumCRC32": crc}
    await _publish(endpoint, context, "put_object", parameters, write_id, expected)


class MultipartUpload(Upload):
    """Where a completion would ignore `overwrite=False`, the parts leave as one PUT instead."""

    def __init__(
        self,
        endpoint: Endpoint,
        new_context: Callable[[], Context],
        options: WriteOptions,
        inherited: dict[str, Any] | None = None,
        checksums: bool = True,
    ) -> None:
        """`inherited` are the parameters that a copy takes from its source."""
        self._s3, self._new_context, self._options = endpoint, new_context, options
        self._support = endpoint.support(new_context().url.bucket)
        self._parameters = (inherited or {}) | object_parameters(options)
        self._write_id = None if options.overwrite else self._parameters["Metadata"][WRITE_ID]
        self._id: str | None = None
        self._parts: dict[int, tuple[str, Crc32 | None, int]] = {}  # ETag, CRC and size
        self._checksums, self._is_full_object = checksums, False
        self._is_one_put = False
        self._whole: UploadSource | None = None
        self._spool: Spool | None = None  # for one PUT, if the whole is not at hand

    def expect_whole(self, source: UploadSource) -> None:
        self._whole = source

    def takes_unequal_parts(self, may_ask: bool) -> bool:
        if may_ask and not self._is_one_put:
            context = self._new_context()
            block_on(find_out(self._s3, context, Feature.UNEQUAL_PARTS, self._parameters))
        return not self._support.lacks(Feature.UNEQUAL_PARTS)

    def begin(self) -> None:
        context = self._new_context()
        block_on(settle_encryption(self._s3, context, self._parameters, in_parts=True))
        if self._write_id:
            in_parts = block_on(can_create_in_parts(self._s3, context, self._parameters))
            self._is_one_put = not in_parts
        if self._is_one_put:
            self._spool = None if self._whole else Spool(str(context.url))
            return
        ways: list[Way] = [()]
        if self._checksums and block_on(upload_style(self._s3, context)).checksums:
            ways = [(Feature.CRC_AT_CREATE, Feature.WHOLE_CRC), (Feature.CRC_AT_CREATE,), ()]
        block_on(self._support.first_accepted(ways, self._create))
        if len(ways) > 1 and not self._is_full_object:
            _warn_once(context.backend.name)

    async def _create(self, way: Way) -> None:
        checksum = dict(_AT_CREATE[feature] for feature in way)
        reply = self._send("create_multipart_upload", **self._parameters, **checksum)
        self._id, self._checksums = reply["UploadId"], bool(way)
        self._is_full_object = reply.get("ChecksumType") == "FULL_OBJECT"
        if Feature.WHOLE_CRC in way:
            self._support.found.setdefault(Feature.WHOLE_CRC, self._is_full_object)

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        context = self._new_context()
        if self._is_one_put:
            self._check_fits(context, self._whole.size if self._whole else offset + source.size)
            if self._spool:
                self._spool.write(offset, source)
            return
        crc = source.crc32() if self._checksums else None
        part = {"Key": context.url.key, "UploadId": self._id, "PartNumber": number, "Body": source}
        reply = block_on(send_body(self._s3, context, "upload_part", part, str(crc or "")))
        is_kept = self._is_full_object or reply.get("ChecksumCRC32")
        self._parts[number] = reply["ETag"], crc if is_kept else None, source.size

    def _check_fits(self, context: Context, size: int) -> None:
        if size > (most := self._support.provider.largest_put):
            why = (
                "the server heeds overwrite=False only in one request, which holds at most "
                f"{format_size(most)}. With one writer, check exists() and then write"
            )
            raise context.error(InvalidArgumentError, why)

    def copy_part(self, number: int, size: int, source: dict[str, Any]) -> None:
        reply = self._send("upload_part_copy", UploadId=self._id, PartNumber=number, **source)
        result = reply["CopyPartResult"]
        value = self._checksums and result.get("ChecksumCRC32")
        self._parts[number] = result["ETag"], Crc32.parse(value, size) if value else None, size

    def may_have_whole_copies(self) -> bool:
        """Whether each copied part may be the whole source, as when the server ignores ranges."""
        if len(self._parts) < 2 or self._support.has(Feature.PART_COPY_RANGE):
            return False
        with ignoring(SafeClientError):  # listing parts takes a right of its own
            context = self._new_context().brief()
            asked = {"Key": context.url.key, "UploadId": self._id, "MaxParts": 1}
            listed = block_on(perform(self._s3, context, "list_parts", **asked)).get("Parts")
            if listed and (size := listed[0].get("Size")):
                whole = sum(asked_for for _, _, asked_for in self._parts.values())
                self._support.learn(Feature.PART_COPY_RANGE, size < whole)
                return self._support.lacks(Feature.PART_COPY_RANGE)
        # Encrypted parts differ in their ETags even if their bytes are alike.
        return len({str(crc or etag) for etag, crc, _ in self._parts.values()}) == 1

    def commit(self) -> None:
        if self._is_one_put:
            source = self._spool.whole() if self._spool else self._whole
            assert source
            block_on(put(self._s3, self._new_context(), source, self._options))
            self.abort()
            return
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
        if self._spool:
            self._spool.close()
        if self._id:
            _abort(self._s3, self._new_context().brief(), self._id)

    def _send(self, operation: str, **parameters: Any) -> Reply:
        context = self._new_context()
        return block_on(perform(self._s3, context, operation, Key=context.url.key, **parameters))


def abort_all(endpoint: Endpoint, new_context: Callable[[], Context]) -> None:
    bucket, key = new_context().url
    support = endpoint.support(bucket)
    prefix = folder_of(key) if support.lacks(Feature.PARTIAL_PREFIX) else key
    markers = ["KeyMarker"] + (
        [] if support.lacks(Feature.UPLOAD_ID_MARKER) else ["UploadIdMarker"]
    )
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
    parameters["Key"] = context.url.key
    if write_id:
        parameters["IfNoneMatch"] = "*"

    async def send() -> None:
        if "Body" in parameters:
            crc = expected["ChecksumCRC32"]
            reply = await send_body(endpoint, context, operation, parameters, crc)
        else:
            reply = await perform(endpoint, context, operation, **parameters)
        context.stored_etag = (reply.get("ETag") or "").strip('"')
        context.stored_version_id = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-version-id")

    def refusal_in(error: SafeClientError) -> Refusal | None:
        if is_taken(error):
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
