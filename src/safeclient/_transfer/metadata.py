"""What is known of objects without reading them."""

import dataclasses
import datetime
import email.utils
from collections.abc import Callable, Iterator

from safeclient._backends.s3.url import S3Url
from safeclient._backends.s3.via_botocore import perform
from safeclient._errors import TransferError
from safeclient._request.context import Call
from safeclient._transfer.range_reader import Stream, Version


@dataclasses.dataclass(frozen=True)
class ObjectInfo:
    url: str
    size: int
    etag: str  # without its quotes
    modified: datetime.datetime | None


def current_version(call: Call) -> Version:
    """By a one-byte GET. A HEAD's refusal has no body, so expired keys would look like a denial."""
    with Stream(call, 0, 1) as stream:
        version = stream.open()
        stream.read()  # so that the connection can be used again
    return version


def stat(call: Call) -> ObjectInfo:
    version = current_version(call)
    try:
        modified = email.utils.parsedate_to_datetime(version.modified)
    except ValueError:
        modified = None
    return ObjectInfo(str(call.url), version.size, version.etag.strip('"'), modified)


def list_objects(new_call: Callable[[], Call]) -> Iterator[ObjectInfo]:
    following: dict[str, str] = {}
    while True:
        call = new_call()
        page = perform(call, "list_objects_v2", Prefix=call.url.key, **following)
        token = page.get("NextContinuationToken")
        stuck = page.get("IsTruncated") and token in {None, following.get("ContinuationToken")}
        if stuck or "IsTruncated" not in page:
            raise call.error(TransferError, "the listing is not one that S3 would give")
        for entry in page.get("Contents", ()):
            url = str(S3Url(call.url.bucket, entry["Key"]))
            etag = entry.get("ETag", "").strip('"')
            yield ObjectInfo(url, entry["Size"], etag, entry.get("LastModified"))
        if not page["IsTruncated"]:
            return
        following = {"ContinuationToken": str(token)}
