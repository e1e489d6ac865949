"""The requests that we build and sign ourselves: a GET, and those that write, copy or delete.

The latter take and give what botocore's do. An upload's body is not hashed for the signature: its
CRC or MD5 is a signed header, and `bodies.py` sees to it that the server checks one.
"""

import contextlib
import email.utils
import functools
import re
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from safeclient._auth.credentials import Credentials
from safeclient._backends.base import Context
from safeclient._backends.entities import unescape
from safeclient._backends.s3 import transport
from safeclient._backends.s3.endpoint import Endpoint, Route
from safeclient._backends.s3.errors import ErrorResponse, error_fields
from safeclient._backends.s3.signing import (
    AMAZON,
    BLANK,
    EMPTY_SHA256,
    UNSIGNED_PAYLOAD,
    Dialect,
    Signer,
)
from safeclient._backends.s3.url import S3Url
from safeclient._http.client import Reply
from safeclient._http.failures import InvalidResponse
from safeclient._http.hedging import HttpResponse
from safeclient._http.response import Headers
from safeclient._http.sending import Sender
from safeclient._http.source import UploadSource

_UNSIGNED_HEADERS = {"accept-encoding": "identity", "user-agent": "safeclient"}
_needs_no_quoting = re.compile(r"[\w./~-]+", re.ASCII).fullmatch
_METHODS = {
    "put_object": "PUT",
    "head_object": "HEAD",
    "copy_object": "PUT",
    "delete_object": "DELETE",
    "create_multipart_upload": "POST",
    "upload_part": "PUT",
    "complete_multipart_upload": "POST",
    "abort_multipart_upload": "DELETE",
}
RARE_PARAMETERS = frozenset(
    {
        *("GrantFullControl", "GrantRead", "GrantReadACP", "GrantWriteACP"),
        *("ObjectLockMode", "ObjectLockRetainUntilDate", "ObjectLockLegalHoldStatus"),
        *("BucketKeyEnabled", "SSEKMSEncryptionContext", "WebsiteRedirectLocation"),
    }
)
"""Those of a write that are left to botocore."""
_HEADERS = {
    "ACL": "x-amz-acl",
    "CacheControl": "cache-control",
    "ChecksumAlgorithm": "x-amz-checksum-algorithm",
    "ChecksumMode": "x-amz-checksum-mode",
    "ChecksumType": "x-amz-checksum-type",
    "ContentDisposition": "content-disposition",
    "ContentEncoding": "content-encoding",
    "ContentLanguage": "content-language",
    "ContentMD5": "content-md5",
    "ContentType": "content-type",
    "CopySourceIfMatch": "x-amz-copy-source-if-match",
    "MetadataDirective": "x-amz-metadata-directive",
    "MpuObjectSize": "x-amz-mp-object-size",
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    "StorageClass": "x-amz-storage-class",
    "Tagging": "x-amz-tagging",
    "TaggingDirective": "x-amz-tagging-directive",
}
_METADATA = "x-amz-meta-"
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_SIZE = re.compile(r"[0-9]{1,19}")
_RESULTS = re.compile(r"<(UploadId|ETag|ChecksumCRC32)>([^<]*)</\1>")


@functools.lru_cache(maxsize=32)
def _prepare(
    route: Route,
    headers: Headers,
    pays: bool,
    credentials: Credentials | None,
    second: int,
    payload: str = EMPTY_SHA256,
    dialect: Dialect = AMAZON,
) -> tuple[str, Signer | None]:
    """The header lines and the signer, which all like requests of one second share."""
    sent = dict(headers, host=route.host_header)
    if pays:
        sent["x-amz-request-payer"] = "requester"
    if dialect is not AMAZON:
        sent = {re.sub(f"^{AMAZON.prefix}", dialect.prefix, name): sent[name] for name in sent}
    unsigned = dict(_UNSIGNED_HEADERS)
    if "accept-encoding" in sent:  # Google's front end rewrites it, so it is never signed
        unsigned["accept-encoding"] = sent.pop("accept-encoding")
    signer = credentials and Signer(sent, credentials, route.region, second, payload, dialect)
    sent = (signer.headers if signer else sent) | unsigned
    lines = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
    return route.proxy_lines + lines, signer


def _quoted_path(route: Route, key: str) -> str:
    return route.path_prefix + (key if _needs_no_quoting(key) else urllib.parse.quote(key))


async def get(
    endpoint: Endpoint,
    context: Context,
    route: Route,
    headers: Headers,
    stall_timeout: float,
    credentials: Credentials | None,
) -> HttpResponse:
    head = head_of_get(endpoint, context.url, route, headers, credentials)
    return await transport.get(endpoint, context, route.address, head, headers, stall_timeout)


def head_of_get(
    endpoint: Endpoint, url: S3Url, route: Route, headers: Headers, credentials: Credentials | None
) -> bytes:
    bucket, key = url
    span = ""
    if headers and headers[-1][0] == "range":  # all ranges share one signer
        span, headers = headers[-1][1], (*headers[:-1], ("range", BLANK))
    path = _quoted_path(route, key)
    second = int(time.time() + endpoint.clock_offset)
    lines, signer = _prepare(
        route, headers, endpoint.settings.pays_for(bucket), credentials, second
    )
    if span:
        lines = lines.replace(BLANK, span)
    if signer:
        lines += f"authorization: {signer.authorization(path, 'GET', '', span)}\r\n"
    return f"GET {route.before_path}{path} HTTP/1.1\r\n{lines}\r\n".encode("latin-1")


def can_send(operation: str, parameters: dict[str, Any]) -> bool:
    source = parameters.get("CopySource")
    if source and (source["Bucket"].startswith("arn:") or "VersionId" in source):
        return False
    return operation in _METHODS and RARE_PARAMETERS.isdisjoint(parameters)


async def send(
    endpoint: Endpoint,
    context: Context,
    route: Route,
    sender: Sender,
    operation: str,
    parameters: dict[str, Any],
    stall_timeout: float,
    credentials: Credentials | None,
    dialect: Dialect,
) -> dict[str, Any]:
    method, path = _METHODS[operation], _quoted_path(route, parameters["Key"])
    query = "" if operation.endswith("_object") else _query(parameters)
    body, crc = parameters.get("Body") or _xml_body(parameters), parameters.get("ChecksumCRC32", "")
    headers: Headers = (("x-amz-checksum-crc32", BLANK),) if crc else ()
    for name in parameters:
        if name in _HEADERS:
            headers += ((_HEADERS[name], str(parameters[name])),)
    if "IfNoneMatch" in parameters:
        headers += (dialect.create_only,)
    if "Expires" in parameters:
        moment = parameters["Expires"].timestamp()
        headers += (("expires", email.utils.formatdate(moment, usegmt=True)),)
    if "Metadata" in parameters:
        headers += tuple((_METADATA + k, v) for k, v in parameters["Metadata"].items())
    if "CopySource" in parameters:
        source = "{Bucket}/{Key}".format_map(parameters["CopySource"])
        headers += (("x-amz-copy-source", urllib.parse.quote(source)),)
    pays, now = endpoint.settings.pays_for(context.url.bucket), time.time() + endpoint.clock_offset
    lines, signer = _prepare(route, headers, pays, credentials, int(now), UNSIGNED_PAYLOAD, dialect)
    lines = lines.replace(BLANK, crc)
    if signer:
        lines += f"authorization: {signer.authorization(path, method, query, crc)}\r\n"
    target = route.before_path + (f"{path}?{query}" if query else path)
    if method != "HEAD":
        lines += f"content-length: {body.size}\r\n"
    head = f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode("latin-1")
    reply = await transport.send(endpoint, sender, route.address, head, body, stall_timeout)
    return described(reply) if method == "HEAD" else _result(reply)


def _query(parameters: dict[str, Any]) -> str:
    if "UploadId" not in parameters:
        return "uploads="
    number = f"partNumber={parameters['PartNumber']}&" if "PartNumber" in parameters else ""
    return f"{number}uploadId={urllib.parse.quote(parameters['UploadId'], safe='')}"


def _xml_body(parameters: dict[str, Any]) -> UploadSource:
    if "MultipartUpload" not in parameters:
        return UploadSource.of(memoryview(b""))
    root = ElementTree.Element("CompleteMultipartUpload", xmlns=_NAMESPACE)
    for part in parameters["MultipartUpload"]["Parts"]:
        element = ElementTree.SubElement(root, "Part")
        for name, value in part.items():
            ElementTree.SubElement(element, name).text = str(value)
    return UploadSource.of(memoryview(ElementTree.tostring(root)))


def _result(reply: Reply) -> dict[str, Any]:
    headers, body = reply.headers, reply.body
    result: dict[str, Any] = {
        "ETag": headers.get("etag"),
        "ChecksumCRC32": headers.get("x-amz-checksum-crc32"),
        "ChecksumType": headers.get("x-amz-checksum-type"),
        "ResponseMetadata": {"HTTPHeaders": headers, "HTTPStatusCode": reply.status},
    }
    if not body:
        return result
    if b"<Error" in body:
        raise ErrorResponse(500, headers, error_fields(body), to_a_get=False)  # as botocore has it
    for name, value in _RESULTS.findall(body.decode(errors="replace")):
        result[name] = unescape(value)
    if b"</CopyObjectResult>" in body:
        result["CopyObjectResult"] = {"ETag": result["ETag"]}
    if b"</CompleteMultipartUploadResult>" in body:
        result["ETag"] = result["ETag"] or ""
    return result


def metadata_in(headers: Mapping[str, str]) -> dict[str, str]:
    names = (name.removeprefix(_METADATA) for name in headers if name.startswith(_METADATA))
    return {name: headers[_METADATA + name] for name in names}


def described(reply: Reply) -> dict[str, Any]:
    """What the reply to a HEAD says of the object."""
    headers = reply.headers
    if not (size := _SIZE.fullmatch(headers.get("content-length", ""))):
        raise InvalidResponse("it has no Content-Length")
    result: dict[str, Any] = {name: headers.get(header) for name, header in _HEADERS.items()}
    result |= _result(reply)
    result["ContentLength"] = int(size[0])
    result["Metadata"] = metadata_in(headers)
    with contextlib.suppress(ValueError, OverflowError):  # such as "0", for "at once"
        result["Expires"] = email.utils.parsedate_to_datetime(headers.get("expires", ""))
    return result
