"""A small S3 whose replies a test can spoil. For faults and latency only: it checks no keys.

    url = server.put("key", b"bytes")
    server.then(faults.cut(100), faults.error(503, "SlowDown"))   # one request each, in order
    server.always(faults.delay(0.05))                             # every request

A fault is any function of `(request, reply)` that changes the reply. It runs on the connection's
thread, so it may also block on an event. A write is carried out after its faults have run, unless
they made its reply an error. `on_head` meets an upload before its body has been read.

The client's trials on its scratch object go to `probes`, and meet no fault unless `spoils_probes`.
"""

import collections
import contextlib
import datetime
import email.utils
import hashlib
import http.server
import io
import itertools
import re
import socket
import struct
import threading
import time
import urllib.parse
from xml.sax.saxutils import escape

from safeclient._util.buffers import new_buffer
from testbed.loopback import LoopbackServer
from testbed.messages import Reply, Request, Stored, checksum_of
from testbed.scripted_writes import Writes


class ScriptedS3(LoopbackServer):
    def __init__(self, certificates=None):
        super().__init__(_Handler)
        self.tls = certificates.server_context() if certificates else None
        self.endpoint = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.requests, self.probes = [], []
        self.spoils_probes = False
        self.writes = Writes(self.objects)
        self.on_head = None  # a function of the request, which may give a `Reply` at once
        self.upload_rate = None  # bytes a second
        self.page_size = 1000
        self.stopping = threading.Event()
        self.open_connections = set()
        self.connection_numbers = itertools.count()
        self._queued = collections.deque()
        self._standing = []

    def __exit__(self, *exception):
        self.stopping.set()
        super().__exit__(*exception)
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
        self._standing, self.on_head = [], None
        self.requests.clear()

    def drop_connections(self):
        for connection in list(self.open_connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        pass  # clients hang up in mid-reply on purpose

    def reply_to(self, request):
        if request.method not in {"GET", "HEAD"} or {"uploads", "uploadId"} & set(request.query):
            return self.writes.answer(request)
        if "tagging" in request.query:
            return Reply.xml("Tagging", "<TagSet/>")
        return self._list(request) if "list-type" in request.query else self._read(request)

    def may_spoil(self, request):
        return self.spoils_probes or not request.is_a_probe

    def answer(self, request):
        (self.probes if request.is_a_probe else self.requests).append(request)
        reply, faults = self.reply_to(request), []
        if self.may_spoil(request):
            faults = list(self._standing)
            with contextlib.suppress(IndexError):
                faults.append(self._queued.popleft())
        for fault in filter(None, faults):
            fault(request, reply)
        if reply.effect:
            reply.effect(reply)
        return reply

    def _read(self, request):
        stored = self.objects.get((request.bucket, request.key))
        if stored is None:
            return Reply.error(404, "NoSuchKey")
        if request.headers.get("If-Match", stored.etag) != stored.etag:
            return Reply.error(412, "PreconditionFailed")
        headers = {"ETag": stored.etag, "Accept-Ranges": "bytes"} | stored.headers
        headers["Last-Modified"] = email.utils.formatdate(stored.modified, usegmt=True)
        if request.headers.get("If-None-Match") == stored.etag:
            return Reply(304, headers)
        size = len(stored.data)
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", "")):
            first, last = max(size - int(wanted[2] or 0), 0), size - 1
            if wanted[1]:
                first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
            if first >= size:
                return Reply.error(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            headers["Content-Length"] = last + 1 - first
            return Reply(206, headers, stored.data[first : last + 1])
        if request.headers.get("x-amz-checksum-mode") == "ENABLED":
            headers |= stored.checksum_headers
        return Reply(
            200,
            headers | {"Content-Length": size},
            stored.data[:] if request.method == "GET" else b"",
        )

    def _list(self, request):
        prefix = request.query.get("prefix", "")
        after = request.query.get("continuation-token") or request.query.get("start-after", "")
        entries = {}
        for (bucket, key), stored in self.objects.copy().items():
            if bucket == request.bucket and key.startswith(prefix):
                name, slash, _ = key[len(prefix) :].partition("/")
                is_folder = slash and request.query.get("delimiter")
                entries |= {f"{prefix}{name}/": None} if is_folder else {key: stored}
        keys = sorted(key for key in entries if key > after)
        page = keys[: int(request.query.get("max-keys") or self.page_size)]
        xml = "".join(_listed(key, entries[key]) for key in page)
        xml += f"<KeyCount>{len(page)}</KeyCount>"
        xml += f"<IsTruncated>{str(page != keys).lower()}</IsTruncated>"
        if page != keys:
            xml += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        return Reply.xml("ListBucketResult", xml)


def _listed(key, stored):
    if not stored:
        return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
    modified = datetime.datetime.fromtimestamp(stored.modified, datetime.timezone.utc)
    return (
        f"<Contents><Key>{escape(key)}</Key><ETag>{stored.etag}</ETag><Size>{len(stored.data)}</Size>"
        f"<LastModified>{modified:%Y-%m-%dT%H:%M:%S.%f}Z</LastModified></Contents>"
    )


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
        query = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        request = Request(self.command, target, bucket, key, query, self.headers, self.number)
        on_head = self.server.may_spoil(request) and self.server.on_head
        if not (reply := on_head and on_head(request)):
            request.body = self._receive()
            reply = self.server.answer(request)
        if reply.interim:
            self._send(reply.interim)
        if reply.raw is not None:
            self._send(reply.raw, reply.rate)
        else:
            headers = {"Date": self.date_time_string(), "x-amz-request-id": "1"} | reply.headers
            lines = "".join(f"{k}: {v}\r\n" for k, v in headers.items() if v is not None)
            self._send(f"HTTP/1.1 {reply.status} Scripted\r\n{lines}\r\n".encode("latin-1"))
            if self.command != "HEAD":
                self._send(reply.body[: reply.send_only], reply.rate)
        self._end(reply.ending)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _receive(self):
        file = _Throttled(self.rfile, self.server.upload_rate)
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = _unchunked(file, self.headers)
        else:
            size = int(self.headers.get("Content-Length", 0))
            if len(body := file.read(size)) < size:
                raise ConnectionResetError
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            body = _unchunked(io.BytesIO(body), self.headers)
        return body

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


class _Throttled:
    def __init__(self, file, rate):
        self._file, self._rate, self._due = file, rate, time.monotonic()
        self.readline = file.readline

    def read(self, size):
        if not self._rate:
            return self._file.read(size)
        # Page faults in the server would take the CPU from the client that is being timed.
        view, filled = new_buffer(size) if size > 2**21 else memoryview(bytearray(size)), 0
        while count := self._file.readinto(view[filled : filled + int(self._rate / 100)]):
            filled, self._due = filled + count, self._due + count / self._rate
            time.sleep(max(0, self._due - time.monotonic()))
        return b"" if filled < size else view if size > 2**21 else view.obj


def _unchunked(file, headers):
    """Trailers join the headers."""
    chunks = []
    while size := int(file.readline().split(b";")[0], 16):
        chunks.append(file.read(size))
        file.readline()
    while line := file.readline().strip():
        name, _, value = line.decode().partition(":")
        headers[name] = value.strip()
    return b"".join(chunks)
