"""A span of one version of an object, read in order through as many requests as it takes.

Every reply is checked before a byte of it is passed on: that it is S3's, that it is the version
first seen, and that it starts where we asked.

GCS and R2 unzip an object with `Content-Encoding: gzip` unless gzip is accepted, and then know
neither its length nor its ranges. gzip is accepted only after such a reply, since a proxy could
take it as leave to compress any object.
"""

import re
from typing import NamedTuple

from safeclient._backends.s3 import direct, via_botocore
from safeclient._boto.credential_chain import Keys
from safeclient._errors import ObjectChangedError
from safeclient._http.response import Headers, Reply
from safeclient._request.checksums import Checksum, full_object_checksum
from safeclient._request.context import Call, Deadline
from safeclient._request.failures import Remedy, Setback, not_s3
from safeclient._request.retry import Retries, first_patience

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})\s*", re.ASCII)
_SIZE_IN_REFUSAL = re.compile(r"bytes \*/(\d{1,19})", re.ASCII)


class Version(NamedTuple):
    size: int
    etag: str
    modified: str = ""
    checksum: Checksum | None = None
    needs_gzip: bool = False  # to be accepted, for the server to send the stored bytes

    @property
    def can_be_pinned(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")


class NotModified(Exception):
    """The object still has the ETag given as `unless`."""


class Stream:
    """Reads from `start` to `end`, or to the object's end. `end` may be lowered at any time."""

    def __init__(
        self,
        call: Call,
        start: int = 0,
        end: int | None = None,
        version: Version | None = None,
        unless: str | None = None,
    ) -> None:
        self.position, self.end = start, end
        self._call, self._version, self._unless = call, version, unless
        # A first request without a range is the only kind that brings the checksum.
        self._ranged = bool(start or end is not None or version)
        self._accepts_gzip = bool(version and version.needs_gzip)
        self._patience = first_patience(call.timeout)
        self._retries: Retries | None = None  # since the last byte
        self._keys: Keys | None = None
        self._reply: Reply | None = None
        self._reply_position = self._reply_end = self._asked_at = 0
        self._unsized: tuple[str, Checksum | None] | None = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self._drop_reply()

    def open(self) -> Version:
        """Learn the version, and lower `end` to the object's size."""
        while self._version is None:
            try:
                self._request()
            except Setback as setback:
                self._recover(setback)
        size = self._version.size
        self.end = size if self.end is None else min(self.end, size)
        return self._version

    def read(self) -> bytes:
        """The next piece, or b"" at the end. Raises `ObjectChangedError` if the version is gone."""
        call = self._call
        assert self.end is not None, "open() comes first"
        while self.position < self.end:
            try:
                piece = self._read_from(self._reply or self._request())
            except Setback as setback:
                self._recover(setback)
                continue
            if len(piece) > self.end - self.position:
                piece = piece[: self.end - self.position]
            if count := len(piece):
                self.position += count
                self._retries = None
                call.deadline.advance(count)
                call.meter.received(count)
                if call.on_progress:
                    call.on_progress(count)
                return piece
        return b""

    def read_all(self) -> bytes:
        first = self.read()
        return first if self.position == self.end else b"".join([first, *iter(self.read, b"")])

    def _read_from(self, reply: Reply | None) -> bytes:
        if reply is None:
            return b""
        piece = reply.read(min(self._stall.at, self._call.deadline.at))
        if not piece:
            raise Setback(Remedy.BACK_OFF, "the reply was cut short")
        unwanted = self.position - self._reply_position  # from a server that ignores ranges
        self._reply_position += len(piece)
        if self._reply_position == self._reply_end:
            self._drop_reply()
        elif self._reply_position < self._reply_end:
            self._stall.advance(len(piece))
        else:
            raise not_s3("its body is longer than its range")
        return piece[unwanted:] if unwanted else piece

    def _recover(self, setback: Setback) -> None:
        self._drop_reply()
        retries = self._retries = self._retries or Retries(self._call, self._patience)
        retries.recover(setback, self._keys, brought_bytes=self.position > self._asked_at)
        self._patience = retries.patience

    def _drop_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.close()

    def _request(self) -> Reply | None:
        call, patience = self._call, self._patience
        call.check_cancelled()
        self._asked_at = self.position
        headers = self._headers()
        route = call.endpoint.route(call.url.bucket)
        keys = self._keys = call.fetch_keys()
        if route:
            self._reply = direct.get(call, route, headers, keys, patience)
        else:
            self._reply = via_botocore.get(call, headers, patience)
        self._check(self._reply)
        self._stall = Deadline(patience)
        return self._reply

    def _headers(self) -> Headers:
        headers: Headers = ()
        if self._call.endpoint.settings.checksums:
            headers = (("x-amz-checksum-mode", "ENABLED"),)
        if self._version:
            if not self._version.can_be_pinned:
                raise self._changed("the server gives no ETag to resume or split a read by")
            headers = (("if-match", self._version.etag),)
        elif self._unless:
            headers += (("if-none-match", self._unless),)
        if self._ranged or self._version:
            last = "" if self.end is None else self.end - 1
            headers += (("range", f"bytes={self.position}-{last}"),)
        if self._accepts_gzip:
            headers += (("accept-encoding", "gzip"),)
        return headers

    def _check(self, reply: Reply) -> None:
        headers = reply.headers
        if reply.status == 304 and self._unless and not self._version:
            raise NotModified
        if reply.status == 416:
            return self._check_refusal(reply)
        etag = headers.get("etag", "").strip()
        if not etag and not any(name.startswith("x-amz-") for name in headers):
            raise not_s3("it has neither an ETag nor an x-amz- header")
        if not self._version and not self._accepts_gzip and self._seems_unzipped(reply):
            self._accepts_gzip, self._unsized = True, None
            self._ranged = bool(self.position or self.end is not None)
            return self._drop_reply()
        if (span := self._span(reply)) is None:
            self._unsized, self._ranged = (etag, self._checksum(reply)), True
            return self._drop_reply()
        self._reply_position, self._reply_end, size = span
        if self._version is None:
            whole = self._reply_end - self._reply_position == size
            checksum = self._checksum(reply) if whole else None
            if self._unsized and self._unsized[0] == etag:
                checksum = self._unsized[1]
            modified = headers.get("last-modified", "")
            self._version = Version(size, etag, modified, checksum, self._accepts_gzip)
        elif not etag:
            raise not_s3("it has no ETag to check a resumed read by")
        elif etag != self._version.etag:
            raise self._changed("the object was replaced while it was being read")
        elif size != self._version.size:
            raise not_s3(f"one ETag has two sizes, {self._version.size} and {size}")

    def _checksum(self, reply: Reply) -> Checksum | None:
        wanted = self._call.endpoint.settings.checksums
        return full_object_checksum(reply.headers) if wanted else None

    def _seems_unzipped(self, reply: Reply) -> bool:
        headers = reply.headers
        if "content-encoding" in headers and headers["content-encoding"] != "identity":
            return False
        if headers.get("x-goog-stored-content-encoding") == "gzip":
            return True
        return self._ranged and "content-length" not in headers and "content-range" not in headers

    def _span(self, reply: Reply) -> tuple[int, int, int] | None:
        """The body's start and end, and the object's size. None if only a range would tell."""
        text = reply.headers.get("content-length", "").strip()
        length = int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
        content_range = reply.headers.get("content-range", "")
        if reply.status == 200 and not content_range:
            if length is None and (self._unsized or self._ranged or self._version):
                raise not_s3("it does not say how long the object is")
            return None if length is None else (0, length, length)
        if reply.status == 304 or not (match := _CONTENT_RANGE.fullmatch(content_range)):
            raise not_s3(f"HTTP {reply.status} with the range {content_range!r}")
        first, end, size = int(match[1]), int(match[2]) + 1, int(match[3])
        if not self.position == first < end <= size or length not in {None, end - first}:
            raise not_s3(f"asked from byte {self.position}, it has {text} bytes of {match[0]!r}")
        return first, end, size

    def _check_refusal(self, reply: Reply) -> None:
        """416 says that the object ends at or before our position."""
        stated = _SIZE_IN_REFUSAL.match(reply.headers.get("content-range", ""))
        self._drop_reply()
        if self._version:
            raise self._changed("the object was replaced by a shorter one while it was being read")
        if not self._ranged or (stated and int(stated[1]) > self.position):
            raise not_s3("it refuses a range that it should serve")
        if self.position:
            self._version = Version(0, "")
        elif self._unsized:
            self._version = Version(0, self._unsized[0])
        else:
            self._ranged = False  # empty, and only a plain GET tells its ETag

    def _changed(self, why: str) -> Exception:
        return self._call.error(ObjectChangedError, why)
