"""Listing the versions in a versioned bucket."""

from collections.abc import Callable, Iterator
from typing import Any

from safeclient._backends.base import Context, ObjectInfo
from safeclient._backends.s3.buckets import pages
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.url import S3Url

_MARKERS = {"KeyMarker": "NextKeyMarker", "VersionIdMarker": "NextVersionIdMarker"}


def version_pages(
    endpoint: Endpoint, new_context: Callable[[], Context], recursive: bool = True
) -> Iterator[dict[str, Any]]:
    """botocore's pages, of the keys that start with the context's. A key's newest comes first."""
    level = {} if recursive else {"Delimiter": "/"}
    prefix = new_context().url.key
    return pages(endpoint, new_context, "list_object_versions", _MARKERS, Prefix=prefix, **level)


def as_info(bucket: str, version: dict[str, Any]) -> ObjectInfo:
    return ObjectInfo(
        str(S3Url(bucket, version["Key"])),
        version["Size"],
        version.get("ETag", "").strip('"'),
        version.get("LastModified"),
        storage_class=version.get("StorageClass"),
        version_id=version.get("VersionId") or "null",
    )
