"""A real server behind `ScriptedS3`'s faults, which then meet any store's requests."""

import base64
import http.client
import json
import re
import urllib.parse
import uuid

from testbed.messages import Reply, checksum_of
from testbed.scripted import ScriptedS3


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
    """Adds what Google's documents say of resumable uploads, and fake-gcs-server lacks.

    Bytes that are sent again are ignored, a chunk has to be aligned, the checksum is checked, and
    an upload that has ended gives its answer again.
    """

    def __init__(self, upstream, certificates=None):
        super().__init__(upstream, certificates)
        self.sessions = {}
        self.most_kept = None  # of one chunk

    def write(self, request):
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
        boundary, begun = base64.b32encode(uuid.uuid4().bytes[:15]), session["begun"]
        start = b"--%s\r\ncontent-type: application/json\r\n\r\n" % boundary
        body = b"%s%s\r\n%s%s\r\n--%s--" % (start, begun.body, start, data, boundary)
        target = begun.target.replace("uploadType=resumable", "uploadType=multipart")
        kind = {"Content-Type": f"multipart/related; boundary={boundary.decode()}"}
        session["end"] = self.forward("POST", target, kind, body)
        return session["end"]


def _error(status, message):
    body = json.dumps({"error": {"message": message, "errors": [{"reason": "invalid"}]}}).encode()
    return Reply(status, {"Content-Length": len(body)}, body)
