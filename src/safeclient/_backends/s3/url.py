"""`s3://bucket/key`, where all that follows the bucket is the key, as typed."""

import re
from typing import NamedTuple

from safeclient._backends.keys import check_key
from safeclient._errors import InvalidArgumentError
from safeclient._util.text import without_secrets

VERSION_MARK = "?versionId="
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

    @property
    def version_id(self) -> str:
        return ""


class VersionUrl(str):
    """The URL of one version in a versioned bucket, which is only read.

    The type says so, since a key may have "?versionId=" in it. A plain copy of the text names
    such a key, and so never gives another version's bytes.
    """

    def __str__(self) -> str:
        return self


class _S3Version(S3Url):
    version_id = ""

    def __str__(self) -> str:
        return VersionUrl(f"{super().__str__()}{VERSION_MARK}{self.version_id}")


def is_s3(text: str) -> bool:
    return bool(_SCHEME.match(text))


def parse_url(text: str, as_prefix: bool = False) -> S3Url:
    """A prefix's key may be empty."""
    if not isinstance(text, str):
        raise InvalidArgumentError(f"an S3 URL must be a str, not {type(text).__name__}")
    if type(text) is VersionUrl:
        return _parse_version(text, as_prefix)
    if not (match := _URL.fullmatch(text)):
        problem = "has no valid bucket name" if is_s3(text) else "is not an S3 URL"
        raise InvalidArgumentError(f"{without_secrets(text)!r} {problem}: write s3://bucket/key")
    url = tuple.__new__(S3Url, match.groups(""))  # half the time of a call of the class
    check_key(text, url.key, as_prefix, "s3://bucket/key")
    return url


def _parse_version(text: VersionUrl, as_prefix: bool) -> S3Url:
    plain, _, version_id = text.rpartition(VERSION_MARK)
    if not re.fullmatch(r"[!-~]{1,1024}", version_id):
        raise InvalidArgumentError(f"{text!r} has no valid version ID")
    url = _S3Version(*parse_url(plain, as_prefix))
    url.version_id = version_id
    return url
