"""`s3://bucket/key`, where all that follows the bucket is the key, as typed."""

import re
from typing import NamedTuple

from safeclient._backends.keys import check_key
from safeclient._errors import InvalidArgumentError
from safeclient._util.text import without_secrets

_SCHEME = re.compile(r"\s*s3a?://", re.IGNORECASE)
_ACCESS_POINT = r"arn:[\w-]+:[\w-]+:[\w-]*:\d+:(?:outpost[/:][\w-]+[/:])?accesspoint[/:][\w.-]+"
# Ceph's `tenant:bucket`, or `:bucket` for no tenant. Two mistakes look like it and are refused:
# `host:9000/bucket`, and `KEY:secret@bucket` with a slash in the secret, which no error may show.
_TENANTS_BUCKET = r"(?!arn:|[A-Z0-9]{16,}:.*@)\w{0,255}:(?!\d+(?:/|$))[\w.-]{3,255}"
_URL = re.compile(
    rf"\s*(?i:s3a?)://([\w.-]{{1,255}}|{_ACCESS_POINT}|{_TENANTS_BUCKET})(?:/(.*))?",
    re.DOTALL | re.ASCII,
)


class S3Url(NamedTuple):
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))  # the second is an access point to one


def is_s3(text: str) -> bool:
    return bool(_SCHEME.match(text))


def parse_url(text: str, as_prefix: bool = False) -> S3Url:
    """A prefix's key may be empty."""
    if not isinstance(text, str):
        raise InvalidArgumentError(f"an S3 URL must be a str, not {type(text).__name__}")
    if not (match := _URL.fullmatch(text)):
        problem = "has no valid bucket name" if is_s3(text) else "is not an S3 URL"
        raise InvalidArgumentError(f"{without_secrets(text)!r} {problem}: write s3://bucket/key")
    url = tuple.__new__(S3Url, match.groups(""))  # half the time of a call of the class
    check_key(text, url.key, as_prefix, "s3://bucket/key")
    return url
