"""Ranged reads over HTTP, for every store that speaks it.

A reply is checked before a byte of it is passed on: that it is the store's, and that it starts
where we asked.

GCS and R2 unzip an object with `Content-Encoding: gzip` unless gzip is accepted, and then know
neither its length nor its ranges. gzip is accepted only after such a reply, since a proxy could
take it as leave to compress any object.
"""

import abc
import re
from collections.abc import Mapping

from safeclient._backends.base import (
    Backend,
    Context,
    NotModified,
    RangeRequest,
    RangeResponse,
    Version,
)
from safeclient._errors import ObjectChangedError
from safeclient._http.checksums import Checksum
from safeclient._http.failures import InvalidResponse
from safeclient._http.response import Headers, Response

EXPECTED = frozenset({200, 206, 304, 416})
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})\s*", re.ASCII)
_SIZE_IN_REFUSAL = re.compile(r"bytes \*/(\d{1,19})", re.ASCII)


class HttpBackend(Backend):
    own_headers: str
    """How the names of the store's own headers start."""

    @abc.abstractmethod
    async def get(self, context: Context, headers: Headers, stall_timeout: float) -> Response:
        """Send one GET. A status that is not `EXPECTED` is raised as a `RequestFailure`."""

    @abc.abstractmethod
    def checksum_in(self, headers: Mapping[str, str]) -> Checksum | None:
        """That of the whole object, in a reply that holds all of it or where ranges bring one."""

    def etag_in(self, headers: Mapping[str, str]) -> str:
        return headers.get("etag", "").strip()

    def usual_reply(
        self, request: RangeRequest, status: int, headers: Mapping[str, str]
    ) -> tuple[Version | None, int] | None:
        etag = self.etag_in(headers)
        if not etag or headers.get("x-goog-stored-content-encoding") == "gzip":
            return None
        if request.unless and is_unwanted(request, status, etag):
            return (None, 0) if status == 304 else None
        text, span = headers.get("content-length", ""), headers.get("content-range")
        if not (len(text) < 20 and text.isascii() and text.isdigit()):
            return None
        size = length = int(text)
        if request.end is None:
            if status != 200 or span is not None:
                return None
        elif status == 206 and (match := _CONTENT_RANGE.fullmatch(span or "")):
            start, end, size = int(match[1]), int(match[2]) + 1, int(match[3])
            if not (request.start == start < end == min(request.end, size) == start + length):
                return None
        else:
            return None
        is_told = length == size or self.ranges_bring_checksums
        checksum = self.checksum_in(headers) if is_told else None
        modified = headers.get("last-modified", "")
        return Version(size, etag, modified, checksum, None, True, headers), length

    async def open_range(
        self, context: Context, request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        if request.start < 0 and not self.has_suffix_ranges:
            request = request._replace(start=0, end=-request.start)
        # A first request without a range is the only kind that brings the checksum.
        ranged = asks_for_range = bool(request.start or request.end is not None or request.version)
        encoding = request.version.encoding if request.version else None
        unsized: Version | None = None  # from a reply that gave no length
        while True:
            response = await self.get(
                context, headers_for(request, ranged, encoding), stall_timeout
            )
            headers, found = response.headers, None
            etag = self.etag_in(headers)
            try:
                if is_unwanted(request, response.status, etag):
                    raise NotModified
                if response.status == 416:
                    check_refusal(context, request, headers, ranged)
                    if request.start > 0 or unsized:
                        etag = unsized.etag if unsized and request.start <= 0 else ""
                        return RangeResponse(Version(0, etag), 0, 0, None)
                    ranged = False  # empty, and only a plain GET tells its ETag
                elif not etag and not any(name.startswith(self.own_headers) for name in headers):
                    raise InvalidResponse(
                        f"it has neither an ETag nor an {self.own_headers} header"
                    )
                elif not (request.version or encoding) and _seems_unzipped(headers, ranged):
                    encoding, unsized, ranged = "gzip", None, asks_for_range
                elif (span := span_in(response, request.start, ranged or bool(unsized))) is None:
                    unsized, ranged = Version(0, etag, "", self.checksum_in(headers)), True
                else:
                    start, end, size = span
                    is_told = end - start == size or self.ranges_bring_checksums
                    checksum = self.checksum_in(headers) if is_told else None
                    if unsized and unsized.etag == etag:
                        checksum = unsized.checksum
                    modified = headers.get("last-modified", "")
                    version = Version(size, etag, modified, checksum, encoding, True, headers)
                    return (found := RangeResponse(version, start, end, response))
            finally:
                if not found:
                    response.close()


def first_headers(request: RangeRequest) -> Headers:
    """Of a request that pins no version, and does not count from the end."""
    if request.end is None and not (request.unless or request.start):
        return ()
    return headers_for(request, bool(request.start or request.end is not None), None)


def headers_for(request: RangeRequest, ranged: bool, encoding: str | None) -> Headers:
    headers: Headers = ()
    if request.version:
        headers = (("if-match", request.version.etag),)
    elif request.unless:
        headers = (("if-none-match", request.unless),)
    if ranged and request.start < 0:
        headers += (("range", f"bytes={request.start}"),)
    elif ranged:
        last = "" if request.end is None else request.end - 1
        headers += (("range", f"bytes={request.start}-{last}"),)
    if encoding:
        headers += (("accept-encoding", encoding),)
    return headers


def is_unwanted(request: RangeRequest, status: int, etag: str) -> bool:
    """Not every server heeds the condition."""
    is_same = status == 304 or (status != 416 and etag == request.unless)
    return is_same and bool(request.unless) and not request.version


def _seems_unzipped(headers: Mapping[str, str], ranged: bool) -> bool:
    if headers.get("content-encoding", "identity") != "identity":
        return False
    if headers.get("x-goog-stored-content-encoding") == "gzip":
        return True
    return ranged and "content-length" not in headers and "content-range" not in headers


def span_in(response: Response, start: int, must_tell: bool) -> tuple[int, int, int] | None:
    """The body's start and end, and the object's size. None if only a range would tell."""
    text = response.headers.get("content-length", "").strip()
    length = int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
    content_range = response.headers.get("content-range", "")
    if response.status == 200 and not content_range:
        if length is None and must_tell:
            raise InvalidResponse("it does not say how long the object is")
        return None if length is None else (0, length, length)
    end = max(start, 0)
    if length == 0 and (start < 0 or content_range == f"bytes {end}-{end - 1}/{end}"):
        return end, end, end  # in place of 416, for a range that starts where the object ends
    if response.status == 304 or not (match := _CONTENT_RANGE.fullmatch(content_range)):
        raise InvalidResponse(f"HTTP {response.status} with the range {content_range!r}")
    first, end, size = int(match[1]), int(match[2]) + 1, int(match[3])
    expected = start if start >= 0 else max(size + start, 0)
    if not expected == first < end <= size or length not in {None, end - first}:
        raise InvalidResponse(f"asked from byte {start}, it has {text} bytes of {match[0]!r}")
    return first, end, size


def check_refusal(
    context: Context, request: RangeRequest, headers: Mapping[str, str], ranged: bool
) -> None:
    """416 says that the object ends at or before the range's start."""
    if request.version:
        why = "the object was replaced by a shorter one while it was being read"
        raise context.error(ObjectChangedError, why)
    stated = _SIZE_IN_REFUSAL.match(headers.get("content-range", ""))
    if not ranged or (stated and int(stated[1]) > request.start >= 0):
        raise InvalidResponse("it refuses a range that it should serve")
