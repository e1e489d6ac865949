"""A copy that the server makes, of one version of the source, in parts where it is large.

A server may refuse a copy's headers, which are then left out, or its calls: a copy in parts gives
way to one request, and that to `CannotCopy`. A server may also ignore the source's condition, so
the source is looked at again afterwards.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from safeclient._backends.base import MOST_PARTS, CannotCopy, Context, WriteOptions
from safeclient._backends.parts import PartsInFlight
from safeclient._backends.s3 import upload
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import Reply, headers_of, perform, upload_style
from safeclient._backends.s3.probes import shows_encryption
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.support import Way, is_not_implemented, is_refusal
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import block_on
from safeclient._errors import AccessDeniedError, NotFoundError, ObjectChangedError, TransferError
from safeclient._http.source import UploadSource
from safeclient._interrupts import unless_interrupt

_PART_SIZE = 128 * 2**20
_AT_ONCE = 16
_INHERITED = [
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
]
_VERSION_HEADERS = "etag", "last-modified", "x-amz-version-id"
# The features that a kind of copy may go without: its condition and its CRC.
_OPTIONAL = {
    Feature.COPY: (Feature.COPY_CONDITION, Feature.COPY_CRC),
    Feature.PART_COPY: (Feature.PART_COPY_CONDITION, Feature.PART_COPY_CRC),
}


async def copy(
    endpoint: Endpoint, source: Context, new_context: Callable[[], Context], options: WriteOptions
) -> None:
    old, new = source.url.bucket, new_context().url.bucket
    # Between two tenants' buckets of one name, Ceph 16 stores the copy in the source's.
    if old != new and old.rpartition(":")[2] == new.rpartition(":")[2]:
        raise CannotCopy
    await _Copy(endpoint, source, await upload.head(endpoint, source), new_context, options).run()


class _Copy:
    def __init__(
        self,
        endpoint: Endpoint,
        source: Context,
        found: Reply,
        new_context: Callable[[], Context],
        options: WriteOptions,
    ) -> None:
        """`found` describes the version that is to be copied."""
        self._s3, self._source, self._found = endpoint, source, found
        self._new_context, self._size = new_context, found["ContentLength"]
        self._support = endpoint.support(new_context().url.bucket)
        self._inherited = {name: found[name] for name in _INHERITED if found.get(name)}
        metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
        metadata.pop(upload.WRITE_ID, None)
        self._options = options._replace(metadata=metadata | (options.metadata or {}))

    async def run(self) -> None:
        endpoint, options = self._s3, self._options
        # Many servers ignore a condition on a copy's destination, so a create-only one is in parts.
        in_one_request = options.overwrite and self._size <= _PART_SIZE
        if options.tags or not in_one_request:
            tags = await tags_of(endpoint, self._source) | (options.tags or {})
            self._options = options = options._replace(tags=tags)
        if not (self._size or options.overwrite):
            nothing = UploadSource.of(memoryview(b""))
            await upload.put(endpoint, self._new_context(), nothing, options, self._inherited)
            return
        if not in_one_request and await self._may_be_in_parts():
            with contextlib.suppress(CannotCopy):
                return await self._try(Feature.PART_COPY, self._in_parts)
        if not options.overwrite:
            raise CannotCopy
        await self._try(Feature.COPY, self._at_once)

    async def _may_be_in_parts(self) -> bool:
        if self._size > _PART_SIZE and self._support.lacks(Feature.PART_COPY_RANGE):
            return False
        if self._options.overwrite or self._support.has(Feature.CREATE_ONLY_PARTS):
            return True
        context, parameters = self._new_context(), upload.object_parameters(self._options)
        await upload.settle_encryption(self._s3, context, parameters)
        return await upload.can_create_in_parts(self._s3, context, parameters)

    async def _try(self, call: Feature, attempt: Callable[[Way], Awaitable[None]]) -> None:
        support, (condition, crc) = self._support, _OPTIONAL[call]
        if support.lacks(call):
            raise CannotCopy
        ways: list[Way] = [(condition,), ()]
        if (await upload_style(self._s3, self._new_context())).checksums:
            ways = [(condition, crc), (condition,), (crc,), ()]
        try:
            await support.first_accepted(ways, attempt)
        except unless_interrupt(TransferError) as error:
            is_too_large = call is Feature.COPY and self._size > support.provider.largest_put
            if not is_refusal(error) or (support.has(call) and not is_too_large):
                raise
            if is_not_implemented(error):
                support.found.setdefault(call, False)
            raise CannotCopy from None
        support.learn(call, True)

    def _origin(self, with_condition: bool) -> dict[str, Any]:
        url = self._source.url
        version = {"VersionId": url.version_id} if url.version_id else {}
        condition = {"CopySourceIfMatch": self._found["ETag"]} if with_condition else {}
        return {"CopySource": {"Bucket": url.bucket, "Key": url.key} | version} | condition

    async def _at_once(self, way: Way) -> None:
        context = self._new_context()
        parameters = self._inherited | upload.object_parameters(self._options)
        await upload.settle_encryption(self._s3, context, parameters)
        is_encrypted = "ServerSideEncryption" in parameters
        if is_encrypted and self._support.lacks(Feature.SSE_IN_COPIES):
            raise CannotCopy
        parameters |= self._origin(Feature.COPY_CONDITION in way)
        parameters |= {"Key": context.url.key, "MetadataDirective": "REPLACE"}
        if self._options.tags:
            parameters["TaggingDirective"] = "REPLACE"
        if Feature.COPY_CRC in way:
            parameters["ChecksumAlgorithm"] = "CRC32"
        reply = await perform(self._s3, context, "copy_object", **parameters)
        if is_encrypted and not self._support.has(Feature.SSE_IN_COPIES):
            await self._check_encryption(reply, parameters)
        # The bytes are of one version in any case, but the metadata may be an earlier one's.
        has_its_etag = reply["CopyObjectResult"].get("ETag") == self._found["ETag"]
        if not (has_its_etag or context.url == self._source.url):
            with contextlib.suppress(NotFoundError):
                await self._check_source()

    async def _check_encryption(self, reply: Reply, asked: dict[str, Any]) -> None:
        """A copy that the server has left in the clear is replaced by an upload."""
        if not shows_encryption(reply, asked):
            with contextlib.suppress(AccessDeniedError):
                reply = await upload.head(self._s3, self._new_context())
        self._support.learn(Feature.SSE_IN_COPIES, shows_encryption(reply, asked))
        if self._support.lacks(Feature.SSE_IN_COPIES):
            raise CannotCopy

    async def _in_parts(self, way: Way) -> None:
        await in_thread(functools.partial(self._send_parts, way))

    def _send_parts(self, way: Way) -> None:
        size, origin = self._size, self._origin(Feature.PART_COPY_CONDITION in way)
        step, with_crcs = max(_PART_SIZE, -(-size // MOST_PARTS)), Feature.PART_COPY_CRC in way
        target = upload.MultipartUpload(
            self._s3, self._new_context, self._options, self._inherited, with_crcs
        )
        with PartsInFlight(target, _AT_ONCE) as parts:
            for number, start in enumerate(range(0, size, step), 1):
                end = min(start + step, size)
                # S3 refuses a range of a source of 5 MB or less, even one that covers it.
                span = {"CopySourceRange": f"bytes={start}-{end - 1}"} if size > step else {}
                parts.add(functools.partial(target.copy_part, number, end - start, origin | span))
            parts.wait()
            block_on(self._check_source())
            if target.may_have_whole_copies():
                raise CannotCopy

    async def _check_source(self) -> None:
        if self._support.has(Feature.EXACT_COPIES):
            return
        self._source.deadline.renew()
        then, now = (
            headers_of(self._found),
            headers_of(await upload.head(self._s3, self._source)),
        )
        if any(then.get(name) != now.get(name) for name in _VERSION_HEADERS):
            why = "the object was replaced while it was being copied"
            raise self._source.error(ObjectChangedError, why)


async def tags_of(endpoint: Endpoint, source: Context) -> dict[str, str]:
    """Reading them needs a right of its own, and a server that has tags."""
    source.deadline.renew()
    with contextlib.suppress(AccessDeniedError, TransferError):
        reply = await perform(endpoint, source, "get_object_tagging", Key=source.url.key)
        return {tag["Key"]: tag["Value"] for tag in reply.get("TagSet", ())}
    return {}
