"""GCS's and Azure's large uploads on the slow link, at so little CPU that the client sets the pace.

The emulators keep every byte, and take them more slowly than a client sends. This server keeps only
each piece's length and CRC32C, and joins those as a commit says. `GET /stored/KEY` gives the
result, and `GET /cpu` the seconds that the server has computed for.
"""

import base64
import collections
import functools
import http.server
import json
import re
import time
import urllib.parse
from typing import NamedTuple

import anycrc

from testbed.loopback import LoopbackServer
from testbed.slow_link import BYTES_PER_SECOND, FIRST_BYTE_SECONDS, in_own_process

_CRC32C, _CRC64 = anycrc.Model("CRC32-ISCSI"), anycrc.Model("CRC64-NVME")
_PIECE = 2**20
_S3_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'


class Content(NamedTuple):
    size: int = 0
    crc: int = 0

    def extended(self, data):
        return Content(self.size + len(data), _CRC32C.calc(data, self.crc))

    def followed_by(self, other):
        return Content(self.size + other.size, _CRC32C.combine(self.crc, other.crc, other.size))

    @property
    def crc32c(self):
        return base64.b64encode(self.crc.to_bytes(4, "big")).decode()


def upload_sink():
    """Yields the endpoint, for both stores. An object is known by the last segment of its name."""
    return in_own_process(_serve)


def _serve(pipe):
    server = LoopbackServer(_Handler)
    server.stored, server.pieces = {}, collections.defaultdict(dict)
    pipe.send(f"http://127.0.0.1:{server.server_port}")
    server.serve_forever()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def setup(self):
        super().setup()
        self._buffer = memoryview(bytearray(_PIECE))

    def do_GET(self):
        key = self.path.rpartition("/")[2]
        if self.path == "/cpu":
            self._reply(200, json.dumps(time.process_time()))
        elif self.path.startswith("/stored/"):
            self._reply(200, json.dumps(self.server.stored.pop(key, None)))
        else:
            self._reply(404)

    def do_PUT(self):
        path, _, query = self.path.partition("?")
        self._query = query = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        self._key = query.get("upload_id") or path.rpartition("/")[2]
        if "partNumber" in query:
            self._part()
        elif "upload_id" in query:
            self._chunk()
        elif "blockid" in query:
            self._block()
        elif "uploads" in query:
            root, upload_id = "InitiateMultipartUploadResult", f"<UploadId>{self._key}</UploadId>"
            self._text()
            self._reply(200, f"<{root} {_S3_NAMESPACE}>{upload_id}</{root}>")
        elif "uploadType" in query:
            session = f"http://{self.headers['Host']}{path}?upload_id="
            self._reply(200, headers={"Location": session + json.loads(self._text())["name"]})
        elif "uploadId" in query:
            whole = self._commit(re.findall(r"<PartNumber>(\d+)<", self._text()))
            headers = {"x-goog-hash": f"crc32c={whole.crc32c}"}
            self._reply(200, f"<CompleteMultipartUploadResult {_S3_NAMESPACE}/>", headers)
        else:
            self._commit(re.findall(r"<Latest>([^<]+)<", self._text()))
            self._reply(201)

    do_POST = do_PUT

    def _part(self):
        content, _ = self._receive(self._query["partNumber"])
        self._reply(200, headers={"ETag": '"1"', "x-goog-hash": f"crc32c={content.crc32c}"})

    def _chunk(self):
        pieces = self.server.pieces[self._key]
        self._receive(len(pieces))
        size = sum(piece.size for piece in pieces.values())
        if not self.headers["Content-Range"].endswith(f"/{size}"):
            return self._reply(308, headers={"Range": f"bytes=0-{size - 1}"})
        whole = self._commit(list(pieces))
        found = {"name": self._key, "generation": "1", "size": str(size), "crc32c": whole.crc32c}
        self._reply(200, json.dumps(found))

    def _block(self):
        _, crc64 = self._receive(self._query["blockid"])
        echo = base64.b64encode(crc64.to_bytes(8, "little")).decode()
        self._reply(201, headers={"x-ms-content-crc64": echo})

    def _commit(self, names):
        pieces = map(self.server.pieces.pop(self._key).__getitem__, names)
        self.server.stored[self._key] = whole = functools.reduce(Content.followed_by, pieces)
        return whole

    def _text(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()

    def _receive(self, name):
        """Gives the piece, and its CRC64 if it is one of Azure's blocks."""
        size, started = int(self.headers["Content-Length"]), time.monotonic()
        content, crc64 = Content(), 0
        while content.size < size:
            room = self._buffer[: size - content.size]
            if self.rfile.readinto(room) < len(room):
                raise ConnectionResetError
            content = content.extended(room)
            if "blockid" in self._query:
                crc64 = _CRC64.calc(room, crc64)
            time.sleep(max(started + content.size / BYTES_PER_SECOND - time.monotonic(), 0))
        self.server.pieces[self._key][name] = content
        return content, crc64

    def _reply(self, status, body="", headers=None):
        time.sleep(FIRST_BYTE_SECONDS)
        headers = {"Content-Length": len(body), "x-ms-request-id": 1} | (headers or {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {status} Modelled\r\n{lines}\r\n{body}".encode())
