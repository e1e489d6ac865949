"""A small S3 whose replies a test can spoil. For faults and latency only: it checks no keys.

    url = server.put("key", b"bytes")
    server.then(faults.cut(100), faults.error(503, "SlowDown"))   # one request each, in order
    server.always(faults.delay(0.05))                             # every request

A fault is any function of `(request, reply)` that changes the reply. It runs on the connection's
thread, so it may also block on an event.
"""

import base64
import collections
import contextlib
import dataclasses
import hashlib
import http.server
import itertools
import re
import socket
import struct
import threading
import time
import urllib.parse
from xml.sax.saxutils import escape

import anycrc

_CRCS = {"crc32": "CRC32-ISO-HDLC", "crc32c": "CRC32-ISCSI", "crc64nvme": "CRC64-NVME"}
_MODIFIED = "Wed, 01 Jan 2025 00:00:00 GMT"


def checksum_of(algorithm, data):
    if algorithm in _CRCS:
        value = anycrc.Model(_CRCS[algorithm]).calc(data)
        digest = value.to_bytes(8 if algorithm == "crc64nvme" else 4, "big")
    else:
        digest = hashlib.new(algorithm, data).digest()
    return base64.b64encode(digest).decode()


@dataclasses.dataclass
class Stored:
    data: memoryview
    etag: str
    checksum_headers: dict


@dataclasses.dataclass
class Request:
    method: str
    target: str
    bucket: str
    key: str
    query: dict
    headers: object  # case-insensitive
    connection: int
    body: bytes = b""


@dataclasses.dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    rate: float | None = None  # bytes a second
    send_only: int | None = None  # body bytes to send before `ending`
    ending: str = "keep"  # "keep", "close", "reset" or "hang"
    raw: bytes | None = None  # sent in place of everything else

    def become_error(self, status, code, headers=None, **fields):
        fields = {"Code": code, "Message": f"Scripted {code}"} | fields
        elements = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        self.status, self.body = status, f"<Error>{elements}</Error>".encode()
        self.headers = {"Content-Length": len(self.body)} | (headers or {})
        return self


class ScriptedS3(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, certificates=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls = certificates.server_context() if certificates else None
        self.endpoint = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.requests = []
        self.stopping = threading.Event()
        self.open_connections = set()
        self.connection_numbers = itertools.count()
        self._queued = collections.deque()
        self._standing = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()
        self.drop_connections()

    def put(self, key, data, checksum="crc32", bucket="bucket"):
        headers = {f"x-amz-checksum-{checksum}": checksum_of(checksum, data)} if checksum else {}
        etag = f'"{hashlib.md5(data, usedforsecurity=False).hexdigest()}"'
        self.objects[bucket, key] = Stored(memoryview(data), etag, headers)
        return f"s3://{bucket}/{key}"

    def then(self, *faults):
        """Spoil the next requests, one fault each. None lets a request pass."""
        self._queued.extend(faults)

    def always(self, *faults):
        """Spoil every request from now on. With no faults, stop."""
        self._standing = faults

    def forget(self):
        self._queued.clear()
        self._standing = []
        self.requests.clear()

    def drop_connections(self):
        for connection in list(self.open_connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        pass  # clients hang up in mid-reply on purpose

    def answer(self, request):
        self.requests.append(request)
        if request.method == "PUT":  # its body is kept with the request, and not served
            reply = Reply(200, {"ETag": '"put"', "Content-Length": 0})
        else:
            reply = self._list(request) if "list-type" in request.query else self._read(request)
        faults = list(self._standing)
        with contextlib.suppress(IndexError):
            faults.append(self._queued.popleft())
        for fault in filter(None, faults):
            fault(request, reply)
        return reply

    def _read(self, request):
        stored = self.objects.get((request.bucket, request.key))
        if stored is None:
            return Reply(0, {}).become_error(404, "NoSuchKey")
        if request.headers.get("If-Match", stored.etag) != stored.etag:
            return Reply(0, {}).become_error(412, "PreconditionFailed")
        headers = {"ETag": stored.etag, "Last-Modified": _MODIFIED, "Accept-Ranges": "bytes"}
        if request.headers.get("If-None-Match") == stored.etag:
            return Reply(304, headers)
        size = len(stored.data)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
            if first >= size:
                return Reply(0, {}).become_error(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            headers["Content-Length"] = last + 1 - first
            return Reply(206, headers, stored.data[first : last + 1])
        if request.headers.get("x-amz-checksum-mode") == "ENABLED":
            headers |= stored.checksum_headers
        return Reply(200, headers | {"Content-Length": size}, stored.data)

    def _list(self, request):
        prefix, after = request.query.get("prefix", ""), request.query.get("continuation-token", "")
        keys = sorted(k for b, k in self.objects if b == request.bucket and k.startswith(prefix))
        keys = [key for key in keys if key > after]
        page = keys[: int(request.query.get("max-keys", 1000))]
        xml = "".join(
            f"<Contents><Key>{escape(key)}</Key><LastModified>2025-01-01T00:00:00Z</LastModified>"
            f"<ETag>{stored.etag}</ETag><Size>{len(stored.data)}</Size></Contents>"
            for key in page
            for stored in [self.objects[request.bucket, key]]
        )
        xml += f"<KeyCount>{len(page)}</KeyCount>"
        xml += f"<IsTruncated>{str(page != keys).lower()}</IsTruncated>"
        if page != keys:
            xml += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        body = f"<ListBucketResult>{xml}</ListBucketResult>".encode()
        return Reply(200, {"Content-Length": len(body)}, body)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()
        self.number = next(self.server.connection_numbers)
        self.server.open_connections.add(self.connection)

    def finish(self):
        self.server.open_connections.discard(self.connection)
        super().finish()
        self.connection.close()

    def do_GET(self):
        target = self.requestline.split()[1]  # `self.path` has lost its doubled slashes
        path, _, query = re.sub(r"^http://[^/]*", "", target).partition("?")
        if host := re.match(r"(.+)\.localhost", self.headers["Host"]):
            path = f"/{host[1]}{path}"
        bucket, _, key = urllib.parse.unquote(path[1:]).partition("/")
        query = dict(urllib.parse.parse_qsl(query))
        request = Request(self.command, target, bucket, key, query, self.headers, self.number)
        if self.command == "PUT":
            request.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.answer(request)
        if reply.raw is not None:
            self._send(reply.raw, reply.rate)
        else:
            headers = {"Date": self.date_time_string(), "x-amz-request-id": "1"} | reply.headers
            lines = "".join(f"{k}: {v}\r\n" for k, v in headers.items() if v is not None)
            self._send(f"HTTP/1.1 {reply.status} Scripted\r\n{lines}\r\n".encode("latin-1"))
            if self.command != "HEAD":
                self._send(reply.body[: reply.send_only], reply.rate)
        self._end(reply.ending)

    do_HEAD = do_PUT = do_GET

    def _send(self, data, rate=None):
        if not rate:
            return self.connection.sendall(data)
        piece, start = max(1, int(rate / 100)), time.monotonic()
        for offset in range(0, len(data), piece):
            chunk = data[offset : offset + piece]
            time.sleep(max(0, start + (offset + len(chunk)) / rate - time.monotonic()))
            self.connection.sendall(chunk)

    def _end(self, ending):
        self.close_connection = ending != "keep"
        if ending == "hang":
            self.connection.recv(1)  # returns when the client gives up or the server stops
        elif ending == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
