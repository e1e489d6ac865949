"""An upload's requests, signed and sent by ourselves. They take and give what botocore's do.

The body is not hashed for the signature. Its CRC is a signed header, which the server checks.
"""

import html
import re
import time
import urllib.parse
from typing import Any
from xml.etree import ElementTree

from safeclient._backends.base import Context, UploadSource
from safeclient._backends.s3.direct import UNSIGNED_HEADERS, error_in, quoted_path
from safeclient._backends.s3.endpoint import Endpoint, Route
from safeclient._backends.s3.errors import (
    LONGEST_ERROR_BODY,
    LONGEST_OPERATION,
    ErrorResponse,
    error_fields,
)
from safeclient._backends.s3.signing import UNSIGNED_PAYLOAD, Signer
from safeclient._boto.credential_chain import Credentials
from safeclient._http.hedging import HttpResponse
from safeclient._http.sending import Sender
from safeclient._os.wait import Deadline
from safeclient._request.failures import InvalidResponse

METHODS = {
    "put_object": "PUT",
    "create_multipart_upload": "POST",
    "upload_part": "PUT",
    "complete_multipart_upload": "POST",
    "abort_multipart_upload": "DELETE",
}
_HEADERS = {
    "CacheControl": "cache-control",
    "ChecksumAlgorithm": "x-amz-checksum-algorithm",
    "ChecksumCRC32": "x-amz-checksum-crc32",
    "ChecksumType": "x-amz-checksum-type",
    "ContentDisposition": "content-disposition",
    "ContentEncoding": "content-encoding",
    "ContentLanguage": "content-language",
    "ContentType": "content-type",
    "IfNoneMatch": "if-none-match",
    "MpuObjectSize": "x-amz-mp-object-size",
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    "StorageClass": "x-amz-storage-class",
    "Tagging": "x-amz-tagging",
}
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_RESULTS = re.compile(r"<(UploadId|ETag|ChecksumCRC32)>([^<]*)</\1>")


def send(
    endpoint: Endpoint,
    context: Context,
    route: Route,
    sender: Sender,
    operation: str,
    parameters: dict[str, Any],
    stall_timeout: float,
    credentials: Credentials | None,
) -> dict[str, Any]:
    method, path = METHODS[operation], quoted_path(route, parameters["Key"])
    query, body = _query(operation, parameters), _body(parameters)
    headers = {_HEADERS[name]: str(value) for name, value in parameters.items() if name in _HEADERS}
    for name, value in parameters.get("Metadata", {}).items():
        headers[f"x-amz-meta-{name}"] = value
    headers["host"] = route.host_header
    if endpoint.settings.pays_for(context.url.bucket):
        headers["x-amz-request-payer"] = "requester"
    if credentials:
        second = int(time.time() + endpoint.clock_offset)
        signer = Signer(headers, credentials, route.region, second, UNSIGNED_PAYLOAD)
        headers = signer.headers | {"authorization": signer.authorization(path, method, query)}
    lines = "".join(
        [f"{name}: {value}\r\n" for name, value in (headers | UNSIGNED_HEADERS).items()]
    )
    target = f"{path}?{query}" if query else path
    head = f"{method} {target} HTTP/1.1\r\n{lines}content-length: {body.size}\r\n\r\n".encode()
    response = sender.send(route.address, head, body.pieces(), body.size, stall_timeout)
    endpoint.has_answered = True
    if not 200 <= response.status < 300:
        raise error_in(response, Deadline(stall_timeout), to_a_get=False)
    try:
        return _result(response, _read(response, stall_timeout))
    finally:
        response.close()


def _query(operation: str, parameters: dict[str, Any]) -> str:
    if "UploadId" not in parameters:
        return "uploads=" if operation == "create_multipart_upload" else ""
    number = f"partNumber={parameters['PartNumber']}&" if "PartNumber" in parameters else ""
    return f"{number}uploadId={urllib.parse.quote(parameters['UploadId'], safe='')}"


def _body(parameters: dict[str, Any]) -> UploadSource:
    source: UploadSource | None = parameters.get("Body")
    if source:
        return source
    if "MultipartUpload" not in parameters:
        return UploadSource.of(memoryview(b""))
    root = ElementTree.Element("CompleteMultipartUpload", xmlns=_NAMESPACE)
    for part in parameters["MultipartUpload"]["Parts"]:
        element = ElementTree.SubElement(root, "Part")
        for name, value in part.items():
            ElementTree.SubElement(element, name).text = str(value)
    return UploadSource.of(memoryview(ElementTree.tostring(root)))


def _read(response: HttpResponse, stall_timeout: float) -> bytes:
    body, stall = b"", Deadline(stall_timeout)
    patient_until = time.monotonic() + LONGEST_OPERATION
    while piece := response.read(stall):
        if len(body := body + piece) > LONGEST_ERROR_BODY:
            raise InvalidResponse("it is too long for the answer to an upload")
        if time.monotonic() < patient_until:
            stall.renew()
    return body


def _result(response: HttpResponse, body: bytes) -> dict[str, Any]:
    headers = response.headers
    result: dict[str, Any] = {
        "ETag": headers.get("etag"),
        "ChecksumCRC32": headers.get("x-amz-checksum-crc32"),
        "ChecksumType": headers.get("x-amz-checksum-type"),
        "ResponseMetadata": {"HTTPHeaders": headers},
    }
    if b"<Error" in body:
        raise ErrorResponse(500, headers, error_fields(body), to_a_get=False)  # as botocore has it
    for name, value in _RESULTS.findall(body.decode(errors="replace")):
        result[name] = html.unescape(value)
    return result
