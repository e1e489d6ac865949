"""A real server behind `ScriptedS3`'s faults, which then meet any store's requests."""

import base64
import http.client
import json
import re
import urllib.parse
import uuid
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from testbed.messages import Reply, checksum_of
from testbed.scripted import ScriptedS3

_FIELDS = {
    "cache-control": "cacheControl",
    "content-disposition": "contentDisposition",
    "content-encoding": "contentEncoding",
    "content-language": "contentLanguage",
    "content-type": "contentType",
    "x-goog-storage-class": "storageClass",
}


class Relay(ScriptedS3):
    def __init__(self, upstream, certificates=None):
        super().__init__(certificates)
        self._upstream = urllib.parse.urlsplit(upstream).netloc

    def reply_to(self, request):
        if request.method in {"GET", "HEAD"}:
            return self.forward(request.method, request.target, request.headers)

        def carry_out(reply):
            found = self.write(request)
            reply.status, reply.body = found.status, found.body
            reply.headers = found.headers | reply.headers

        return Reply(200, {}, effect=carry_out)

    def write(self, request):
        return self.forward(request.method, request.target, request.headers, request.body)

    def forward(self, method, target, headers, body=None):
        connection = http.client.HTTPConnection(self._upstream, timeout=60)
        try:
            connection.request(method, target, body, dict(headers))
            response = connection.getresponse()
            data, found = response.read(), {k.title(): v for k, v in response.getheaders()}
        finally:
            connection.close()
        if found.pop("Transfer-Encoding", None):
            found["Content-Length"] = len(data)
        return Reply(response.status, found | {"x-amz-request-id": None}, data)


class GcsRelay(Relay):
    """Adds what Google's documents say of large uploads, and fake-gcs-server lacks.

    Bytes that are sent again are ignored, a chunk has to be aligned, the checksum is checked, and
    an upload that has ended gives its answer again. A multipart upload takes no preconditions, and
    is forgotten once it has ended. Its parts may be of any size here.
    """

    def __init__(self, upstream, certificates=None):
        super().__init__(upstream, certificates)
        self.sessions = {}
        self.most_kept = None  # of one chunk
        self.uploads = {}  # by their IDs: the request that began each, and its parts
        self.offers_multipart = True

    def reply_to(self, request):
        if request.method != "GET" or "uploads" not in request.query:
            return super().reply_to(request)
        after, prefix = request.query.get("upload-id-marker", ""), request.query["prefix"]
        found = [
            (name, begun.key)
            for name, (begun, _) in sorted(self.uploads.items())
            if begun.bucket == request.bucket and begun.key.startswith(prefix) and name > after
        ]
        xml = "".join(
            f"<Upload><Key>{escape(key)}</Key><UploadId>{name}</UploadId></Upload>"
            for name, key in found[: self.page_size]
        )
        if len(found) > self.page_size:
            xml += f"<NextUploadIdMarker>{found[self.page_size - 1][0]}</NextUploadIdMarker>"
            xml += "<IsTruncated>true</IsTruncated>"
        return _xml("ListMultipartUploadsResult", xml)

    def write(self, request):
        if self.offers_multipart and request.query.keys() & {"uploads", "uploadId"}:
            return self._multipart(request)
        if session := self.sessions.get(request.query.get("upload_id")):
            return self._continue(session, request)
        if request.query.get("uploadType") != "resumable":
            return super().write(request)
        self.sessions[name := uuid.uuid4().hex] = {"begun": request, "data": b"", "end": None}
        location = f"{self.endpoint}{request.target}&upload_id={name}"
        return Reply(200, {"Location": location, "Content-Length": 0})

    def _continue(self, session, request):
        if request.method == "DELETE":
            session["data"], session["end"] = b"", _error(410, "gone")
            return Reply(499, {"Content-Length": 0})
        if session["end"]:
            return session["end"]
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", request.headers["Content-Range"])
        known = len(session["data"]) - int(span[1])
        if known < 0 or (span[2] == "*" and len(request.body) % 2**18):
            return _error(400, "Invalid request")
        session["data"] += bytes(request.body[known:][: self.most_kept])
        if str(len(data := session["data"])) != span[2]:
            return Reply(308, {"Range": f"bytes=0-{len(data) - 1}", "Content-Length": 0})
        if request.headers["X-Goog-Hash"] != f"crc32c={checksum_of('crc32c', data)}":
            return _error(400, "Provided CRC32C doesn't match calculated CRC32C.")
        begun = session["begun"]
        target = begun.target.replace("uploadType=resumable", "uploadType=multipart")
        session["end"] = self._store(target, begun.body, data)
        return session["end"]

    def _multipart(self, request):
        if any(name.lower().startswith(("if-", "x-goog-if-")) for name in request.headers):
            return Reply.error(400, "NotImplemented")
        if request.operation == "create":
            self.uploads[name := uuid.uuid4().hex] = request, {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{name}</UploadId>")
        if (name := request.query["uploadId"]) not in self.uploads:
            return Reply.error(404, "NoSuchUpload")
        if request.operation == "part":
            crc = f"crc32c={checksum_of('crc32c', request.body)}"
            if request.headers.get("X-Goog-Hash", crc) != crc:
                return Reply.error(400, "CrcMismatch")
            etag = f'"{uuid.uuid4().hex}"'
            self.uploads[name][1][request.query["partNumber"]] = etag, bytes(request.body)
            return Reply(200, {"ETag": etag, "X-Goog-Hash": crc, "Content-Length": 0})
        begun, parts = self.uploads.pop(name)
        if request.operation == "abort":
            return Reply(204, {})
        listed = ElementTree.fromstring(request.body)
        named = [(part.findtext("ETag"), *parts[part.findtext("PartNumber")]) for part in listed]
        if any(theirs != ours for theirs, ours, _ in named):
            return Reply.error(400, "InvalidPart")
        data = b"".join(data for *_, data in named)
        target = f"/upload/storage/v1/b/{begun.bucket}/o?uploadType=multipart"
        if self._store(target, json.dumps(_resource(begun)).encode(), data).status == 404:
            return Reply.error(404, "NoSuchBucket")
        headers = {"X-Goog-Hash": f"crc32c={checksum_of('crc32c', data)}"}
        return _xml("CompleteMultipartUploadResult", "", headers)

    def _store(self, target, resource, data):
        boundary = base64.b32encode(uuid.uuid4().bytes[:15])
        start = b"--%s\r\ncontent-type: application/json\r\n\r\n" % boundary
        content_type = json.loads(resource).get("contentType", "application/octet-stream")
        middle = start.replace(b"application/json", content_type.encode())
        body = b"%s%s\r\n%s%s\r\n--%s--" % (start, resource, middle, data, boundary)
        kind = {"Content-Type": f"multipart/related; boundary={boundary.decode()}"}
        return self.forward("POST", target, kind, body)


def _resource(request):
    """What the XML API's headers say of an object, as the JSON API has it."""
    resource = {"name": request.key, "metadata": {}}
    for name, value in request.headers.items():
        if name.lower().startswith("x-goog-meta-"):
            resource["metadata"][name.lower().removeprefix("x-goog-meta-")] = value
        elif name.lower() in _FIELDS:
            resource[_FIELDS[name.lower()]] = value
    return resource


def _xml(root, inner, headers=None):
    body = f'<{root} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{inner}</{root}>'.encode()
    return Reply(200, {"Content-Length": len(body)} | (headers or {}), body)


def _error(status, message):
    body = json.dumps({"error": {"message": message, "errors": [{"reason": "invalid"}]}}).encode()
    return Reply(status, {"Content-Length": len(body)}, body)
