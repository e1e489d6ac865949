"""A copy that the server makes, of one version of the source, in parts where it is large."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import MOST_PARTS, Context, WriteOptions
from safeclient._backends.parts import PartsInFlight
from safeclient._backends.s3 import upload
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import perform, upload_style
from safeclient._concurrency.loop import in_thread
from safeclient._errors import AccessDeniedError, TransferError
from safeclient._http.source import UploadSource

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


async def copy(
    endpoint: Endpoint, source: Context, new_context: Callable[[], Context], options: WriteOptions
) -> None:
    found, context = await upload.head(endpoint, source), new_context()
    size, inherited = found["ContentLength"], {k: found[k] for k in _INHERITED if found.get(k)}
    origin: dict[str, Any] = {
        "CopySource": {"Bucket": source.url.bucket, "Key": source.url.key},
        "CopySourceIfMatch": found["ETag"],
    }
    if source.url.version_id:
        origin["CopySource"]["VersionId"] = source.url.version_id
    metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
    metadata.pop(upload.WRITE_ID, None)
    options = options._replace(metadata=metadata | (options.metadata or {}))
    # Some servers ignore a condition on a copy, and none that on a PUT or a completion.
    in_one_request = options.overwrite and size <= _PART_SIZE
    if options.tags or not in_one_request:
        options = options._replace(tags=await tags_of(endpoint, source) | (options.tags or {}))
    if in_one_request:
        parameters = inherited | upload.object_parameters(options) | origin
        if options.tags:
            parameters["TaggingDirective"] = "REPLACE"
        if (await upload_style(endpoint, context)).checksums:
            parameters["ChecksumAlgorithm"] = "CRC32"
        key = context.url.key
        await perform(
            endpoint, context, "copy_object", Key=key, MetadataDirective="REPLACE", **parameters
        )
    elif size:
        new_upload = functools.partial(
            upload.MultipartUpload, endpoint, new_context, options, inherited
        )
        await in_thread(functools.partial(_copy_large, new_upload, size, origin))
    else:
        await upload.put(endpoint, context, UploadSource.of(memoryview(b"")), options, inherited)


def _copy_large(
    new_upload: Callable[..., upload.MultipartUpload], size: int, origin: dict[str, Any]
) -> None:
    try:
        return _copy_in_parts(new_upload(), size, origin)
    except TransferError as error:
        if error.status not in {400, 501}:
            raise
    _copy_in_parts(new_upload(checksums=False), size, origin)  # MinIO computes none for a copy


def _copy_in_parts(target: upload.MultipartUpload, size: int, origin: dict[str, Any]) -> None:
    step = max(_PART_SIZE, -(-size // MOST_PARTS))
    with PartsInFlight(target, _AT_ONCE) as parts:
        for number, start in enumerate(range(0, size, step), 1):
            end = min(start + step, size)
            # S3 refuses a range of a source of 5 MB or less, even one that covers it.
            span = {"CopySourceRange": f"bytes={start}-{end - 1}"} if size > step else {}
            parts.add(functools.partial(target.copy_part, number, end - start, origin | span))


async def tags_of(endpoint: Endpoint, source: Context) -> dict[str, str]:
    """Reading them needs a right of its own, and a server that has tags."""
    source.deadline.renew()
    with contextlib.suppress(AccessDeniedError, TransferError):
        reply = await perform(endpoint, source, "get_object_tagging", Key=source.url.key)
        return {tag["Key"]: tag["Value"] for tag in reply.get("TagSet", ())}
    return {}
