"""What is known of the servers that speak S3's protocol. No other module names one. No I/O here.

A row only saves requests. A server that matches none is just as safe, since `support.py` learns
the same things from its replies.
"""

import enum
import re
import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple

from safeclient._backends.base import PART_SIZES
from safeclient._backends.s3.signing import AMAZON, GOOGLE, Dialect


class Feature(enum.Enum):
    """What one server does and another refuses or ignores. A value is for a report."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and each upload looks up several

    CRC_ON_PUT = "takes a CRC with a PUT"
    CRC_AT_CREATE = "begins an upload in parts with CRCs"
    CRC_ON_PART = "takes a CRC with a part"
    WHOLE_CRC = "keeps a CRC of a whole upload in parts"
    CHECKS_PUT_CRC = "checks a PUT's CRC"
    CHECKS_PART_CRC = "checks a part's CRC"
    MD5 = "takes Content-MD5"
    MD5_BESIDE_CRC = "takes Content-MD5 beside a CRC"
    MD5_ETAGS = "answers an upload with its MD5"
    CREATE_ONLY_PUT = "keeps an object from a create-only PUT"
    CREATE_ONLY_PARTS = "keeps an object from a create-only upload in parts"
    SSE_S3 = "encrypts with its own keys when asked"
    SSE_KMS = "encrypts with KMS when asked"
    SSE_KMS_KEY = "encrypts with the KMS key that it is given"
    SSE_IN_PARTS = "encrypts an upload in parts when asked"
    SSE_IN_COPIES = "encrypts a copy when asked"
    ALWAYS_ENCRYPTS = "encrypts every object unasked"
    UNEQUAL_PARTS = "joins parts of unequal size"
    COPY = "copies an object"
    COPY_CRC = "takes a request for a copy's CRC"
    COPY_CONDITION = "takes a condition on a copy's source"
    PART_COPY = "copies parts"
    PART_COPY_CRC = "copies parts with CRCs"
    PART_COPY_CONDITION = "takes a condition on a copied part's source"
    PART_COPY_RANGE = "heeds a copied part's range"
    EXACT_COPIES = "heeds a copy's condition"
    PARTIAL_PREFIX = "lists a prefix that does not end in a slash"
    START_AFTER = "lists from after a key"
    ORDER = "lists in the order of keys"
    UPLOAD_ID_MARKER = "lists unfinished uploads from after an ID"


class Provider(NamedTuple):
    name: str
    hosts: str = ""  # a regular expression for the end of the endpoint's host name
    buckets: tuple[str, ...] = ()  # how its buckets' names end
    marks: tuple[tuple[str, str], ...] = ()  # a header in its replies, and how the value starts
    has: frozenset[Feature] = frozenset()  # not taken from a mark, which any server can imitate
    lacks: frozenset[Feature] = frozenset()
    dialect: Dialect = AMAZON  # of a create-only PUT
    largest_put: int = PART_SIZES[1]
    has_sessions: bool = False  # whose keys only botocore signs with


def _features(names: str) -> frozenset[Feature]:
    return frozenset(Feature[name] for name in names.split())


_NOT_ON_AWS = _features("MD5_ETAGS ALWAYS_ENCRYPTS")  # it is told of encryption, as policies ask
_NOT_IN_DIRECTORY_BUCKETS = _NOT_ON_AWS | _features(
    "MD5 MD5_BESIDE_CRC PARTIAL_PREFIX START_AFTER ORDER UPLOAD_ID_MARKER"
)
_AWS, _REGION = r"amazonaws\.com(\.cn)?", r"[a-z]{2}(-[a-z]+)+-[0-9]"

UNKNOWN = Provider("unknown")
# The first row that matches counts.
PROVIDERS = (
    Provider(
        "S3 Express",
        buckets=("--x-s3", "--xa-s3"),  # the second is an access point to a directory bucket
        has=frozenset(Feature) - _NOT_IN_DIRECTORY_BUCKETS,
        lacks=_NOT_IN_DIRECTORY_BUCKETS,
        has_sessions=True,
    ),
    Provider(
        "AWS S3",
        # Only S3's own names: a load balancer or an instance under this domain may run any server.
        hosts=rf"s3(-fips|-accelerate|-{_REGION})?(\.dualstack)?(\.{_REGION})?(\.vpce)?\.{_AWS}",
        has=frozenset(Feature) - _NOT_ON_AWS,
        lacks=_NOT_ON_AWS,
    ),
    Provider(
        "Google Cloud Storage",
        hosts=r"storage\.googleapis\.com|storage\.[a-z0-9-]+\.rep\.googleapis\.com",
        marks=(("x-guploader-uploadid", ""), ("x-goog-generation", "")),
        has=_features("CREATE_ONLY_PUT ALWAYS_ENCRYPTS UNEQUAL_PARTS"),
        # It checks Content-MD5. The ETag of an object under a customer's key is no MD5.
        lacks=_features("CRC_ON_PUT CRC_AT_CREATE MD5_ETAGS CREATE_ONLY_PARTS")
        | _features("SSE_KMS SSE_KMS_KEY COPY_CRC PART_COPY"),
        dialect=GOOGLE,
        largest_put=5 * 2**40,
    ),
    Provider(
        "Cloudflare R2",  # with no mark, since any server behind Cloudflare has the same headers
        hosts=r"r2\.cloudflarestorage\.com",
        has=_features("CREATE_ONLY_PUT ALWAYS_ENCRYPTS"),
        lacks=_features("MD5_BESIDE_CRC UNEQUAL_PARTS")
        | _features("SSE_KMS SSE_KMS_KEY COPY_CRC PART_COPY_CONDITION"),
    ),
    # Its releases differ in conditional writes and in the CRCs of copies, so all is learned.
    Provider("MinIO", marks=(("server", "MinIO"),)),
    Provider("SeaweedFS", marks=(("server", "SeaweedFS"),), lacks=_features("ORDER")),
)


def by_address(endpoint_url: str | None, bucket: str) -> Provider:
    host = urllib.parse.urlsplit(endpoint_url or "https://s3.amazonaws.com").hostname or ""
    for row in PROVIDERS:
        is_its_host = row.hosts and re.fullmatch(rf"(.*\.)?({row.hosts})\.?", host)
        if is_its_host or bucket.endswith(row.buckets):
            return row
    return UNKNOWN


def by_reply(headers: Mapping[str, str]) -> Provider:
    for row in PROVIDERS:
        for name, start in row.marks:
            if name in headers and headers[name].startswith(start):
                return row._replace(has=frozenset())
    return UNKNOWN
