"""The scripted S3's writes. Where servers differ, it answers as MinIO does."""

import base64
import dataclasses
import functools
import hashlib
import threading
import time
import urllib.parse
import uuid
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from zlib_ng import zlib_ng

from testbed.messages import Reply, Stored, checksum_of

_CRC = "x-amz-checksum-crc32"
_ENCRYPTION = "x-amz-server-side-encryption"


@dataclasses.dataclass
class Unfinished:
    key: str
    headers: object  # of the request that created it
    parts: dict = dataclasses.field(default_factory=dict)  # each one's bytes, ETag and CRC


class _Parts:
    """Joined only as far as it is read, so that a completion costs a benchmark no time."""

    def __init__(self, parts):
        self._parts = parts

    def __len__(self):
        return sum(map(len, self._parts))

    def __bytes__(self):
        return b"".join(self._parts)

    def __getitem__(self, span):
        (start, stop, _), pieces = span.indices(len(self)), []
        for part in self._parts:
            if start < len(part) and stop > 0:
                pieces.append(memoryview(part)[max(start, 0) : stop])
            start, stop = start - len(part), stop - len(part)
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


class Writes:
    def __init__(self, objects):
        self.unfinished = {}
        self.keeps_full_checksums = True
        self.has_md5_etags = False
        self._objects, self._lock = objects, threading.Lock()

    def answer(self, request):
        if "uploadId" in request.query and request.query["uploadId"] not in self.unfinished:
            return Reply.error(404, "NoSuchUpload")
        return getattr(self, f"_{request.operation}")(request)

    def _put(self, request):
        crc, etag = self._digests(request.body)
        if _is_damaged(request, crc) or self._fails_md5(request):
            return Reply.error(400, "BadDigest")
        checksum = {_CRC: _text(crc)} if _CRC in request.headers else {}
        stored = Stored(memoryview(request.body), etag, checksum, headers=_kept(request.headers))
        effect = functools.partial(self._store, request, stored)
        encryption = {k: v for k, v in request.headers.items() if k.lower().startswith(_ENCRYPTION)}
        return Reply(
            200, {"ETag": etag, "Content-Length": 0} | checksum | encryption, effect=effect
        )

    def _fails_md5(self, request):
        """Beside a CRC it is not looked at, which would cost a benchmark's server too much."""
        sent = _CRC not in request.headers and request.headers["Content-MD5"]
        return sent and sent != checksum_of("md5", request.body)

    def _digests(self, body):
        """By default the ETag is no MD5, which would cost a benchmark's server too much."""
        crc = zlib_ng.crc32(body)
        if self.has_md5_etags:
            return crc, f'"{hashlib.md5(body, usedforsecurity=False).hexdigest()}"'
        return crc, f'"{crc:08x}{len(body):024x}"'

    def _copy(self, request):
        if isinstance(source := self._source_of(request), Reply):
            return source
        effect = functools.partial(self._store, request, dataclasses.replace(source))
        return Reply.xml("CopyObjectResult", f"<ETag>{source.etag}</ETag>", effect=effect)

    def _source_of(self, request):
        """The object that is to be copied, or else the refusal."""
        path = urllib.parse.unquote(request.headers["x-amz-copy-source"]).lstrip("/")
        if not (source := self._objects.get(tuple(path.split("/", 1)))):
            return Reply.error(404, "NoSuchKey")
        if request.headers.get("x-amz-copy-source-if-match", source.etag) != source.etag:
            return Reply.error(412, "PreconditionFailed")
        return source

    def _copy_part(self, request):
        if isinstance(source := self._source_of(request), Reply):
            return source
        span = request.headers.get("x-amz-copy-source-range", f"bytes=0-{len(source.data)}")
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        crc, etag = self._digests(body := bytes(source.data[first : last + 1]))
        parts = self.unfinished[request.query["uploadId"]].parts
        part = {int(request.query["partNumber"]): (body, etag, crc)}
        return Reply.xml(
            "CopyPartResult", f"<ETag>{etag}</ETag>", effect=lambda reply: parts.update(part)
        )

    def _create(self, request):
        name, upload = uuid.uuid4().hex, Unfinished(request.key, request.headers)
        kind = self.keeps_full_checksums and request.headers["x-amz-checksum-type"]
        return Reply.xml(
            "InitiateMultipartUploadResult",
            f"<Bucket>{request.bucket}</Bucket><Key>{escape(request.key)}</Key>"
            f"<UploadId>{name}</UploadId>",
            {"x-amz-checksum-type": kind or None},
            lambda reply: self.unfinished.update({name: upload}),
        )

    def _part(self, request):
        if "x-amz-copy-source" in request.headers:
            return self._copy_part(request)
        parts = self.unfinished[request.query["uploadId"]].parts
        crc, etag = self._digests(request.body)
        if _is_damaged(request, crc) or self._fails_md5(request):
            return Reply.error(400, "BadDigest")
        part = {int(request.query["partNumber"]): (request.body, etag, crc)}
        sums = {
            k: v for k, v in request.headers.items() if k.lower().startswith("x-amz-checksum-c")
        }
        headers = {"ETag": etag, "Content-Length": 0} | sums
        return Reply(200, headers, effect=lambda reply: parts.update(part))

    def _complete(self, request):
        upload, bodies, whole = self.unfinished[request.query["uploadId"]], [], 0
        etags = hashlib.md5(usedforsecurity=False)
        for listed in ElementTree.fromstring(request.body):
            body, etag, crc = upload.parts.get(int(listed.findtext("{*}PartNumber")), [None] * 3)
            if body is None or etag.strip('"') != listed.findtext("{*}ETag").strip('"'):
                return Reply.error(400, "InvalidPart")
            bodies.append(body)
            etags.update(bytes.fromhex(etag.strip('"')))
            whole = zlib_ng.crc32_combine(whole, crc, len(body))
        is_full = self.keeps_full_checksums and upload.headers["x-amz-checksum-type"]
        if _is_damaged(request, whole) or (_CRC in request.headers and not is_full):
            return Reply.error(400, "BadDigest")
        etag = f'"{etags.hexdigest()}-{len(bodies)}"'
        checksum = {_CRC: _text(whole)} if is_full else {}
        stored = Stored(_Parts(bodies), etag, checksum, headers=_kept(upload.headers))
        effect = functools.partial(self._store, request, stored)
        return Reply.xml("CompleteMultipartUploadResult", f"<ETag>{etag}</ETag>", effect=effect)

    def _abort(self, request):
        name = request.query["uploadId"]
        return Reply(204, {}, effect=lambda reply: self.unfinished.pop(name, None))

    def _get(self, request):
        """Of an upload, which lists its parts."""
        parts = sorted(self.unfinished[request.query["uploadId"]].parts.items())
        xml = "".join(
            f"<Part><PartNumber>{number}</PartNumber><Size>{len(body)}</Size></Part>"
            for number, (body, _, _) in parts
        )
        return Reply.xml("ListPartsResult", xml)

    def _list(self, request):
        xml = "".join(
            f"<Upload><Key>{escape(upload.key)}</Key><UploadId>{name}</UploadId></Upload>"
            for name, upload in self.unfinished.copy().items()
            if upload.key == request.query["prefix"]
        )
        return Reply.xml("ListMultipartUploadsResult", xml)

    def _delete(self, request):
        def effect(reply):
            for key in keys:
                self._objects.pop((request.bucket, key), None)

        if keys := request.key and [request.key]:
            return Reply(204, {}, effect=effect)
        keys = [each.text for each in ElementTree.fromstring(request.body).iterfind(".//{*}Key")]
        xml = "".join(f"<Deleted><Key>{escape(key)}</Key></Deleted>" for key in keys)
        return Reply.xml("DeleteResult", xml, effect=effect)

    def _store(self, request, stored, reply):
        with self._lock:
            if request.headers["If-None-Match"] and (request.bucket, request.key) in self._objects:
                reply.become_error(412, "PreconditionFailed")
            elif "uploadId" in request.query and not self.unfinished.pop(
                request.query["uploadId"], None
            ):
                reply.become_error(404, "NoSuchUpload")
            else:
                stored.modified = time.time()
                self._objects[request.bucket, request.key] = stored


def _text(crc):
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _is_damaged(request, crc):
    return request.headers.get(_CRC, _text(crc)) != _text(crc)


def _kept(headers):
    names = "x-amz-meta-", "content-type", _ENCRYPTION
    return {k: v for k, v in headers.items() if k.lower().startswith(names)}
