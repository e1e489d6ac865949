"""Any bytes as the replies to a read or a write. The first two choose the store and the call."""

import base64
import functools
import zlib

from soak.fuzz._wire import NEXT, ROOTS, answered, new_fetcher, reply

_fetcher = functools.cache(new_fetcher)
_CALLS = [
    lambda url: _fetcher().get(url),
    lambda url: _fetcher().stat(url),
    lambda url: _fetcher().get(url, 2, 5),
    lambda url: _fetcher().put(url, b"content") or True,
]
_CRC = base64.b64encode(zlib.crc32(b"content").to_bytes(4, "big"))
_MD5 = b"mgNkuembtIDdJeHwKEyFVQ=="
_DATE = b"Wed, 21 Oct 2015 07:28:00 GMT"
_COMMON = [b'ETag: "1"', b"Last-Modified: " + _DATE, b"Date: " + _DATE]
_OWN = [
    [b"x-amz-request-id: 1", b"x-amz-checksum-crc32: " + _CRC],
    [b"x-goog-generation: 1", b"x-goog-hash: md5=" + _MD5],
    [b"x-ms-request-id: 1", b"x-ms-meta-safeclient_crc32: 7:" + _CRC],
    [b"Accept-Ranges: bytes", b"Repr-Digest: sha-1=:a:"],
    [b'X-Linked-ETag: "1"', b"X-Linked-Size: 7"],
]
_XML = b"<Error><Code>SlowDown</Code><Message>&#33;&#34;</Message><Region>a</Region></Error>"
_JSON = b'{"error": {"message": "a", "errors": [{"reason": "rateLimitExceeded"}]}}'
_GCS_OBJECT = (
    b'{"kind":"storage#object","name":"key","size":"7","generation":"1","contentType":"text/plain",'
    b'"updated":"2015-10-21T07:28:00.123Z","metadata":{"a":"b"}}'
)


def seeds():
    for store, own in enumerate(_OWN):
        headers = _COMMON + own
        whole = reply(200, b"content", b"Content-Length: 7", *headers)
        ranged = b"Content-Range: bytes 2-4/7", b"Transfer-Encoding: chunked"
        part = reply(206, b"3\r\nnte\r\n0\r\n\r\n", *ranged, *headers)
        waits = b"Retry-After: 1", b"RateLimit: a;t=1", b"Date: " + _DATE
        busy = reply(503, _JSON if store == 1 else _XML, *waits)
        described = reply(200, _GCS_OBJECT) if store == 1 else whole
        inputs = [
            (0, whole),
            (0, busy, whole),
            (1, described, described),
            (2, *[whole] * (store == 4), part),
        ]
        if store == 0:
            skewed = reply(403, _XML.replace(b"SlowDown", b"RequestTimeTooSkewed"), *_COMMON)
            moved = reply(301, b"", b"x-amz-bucket-region: eu-west-1")
            inputs += [(0, skewed, whole), (0, moved, whole)]
        if store == 2:
            skewed = reply(403, b"", b"x-ms-error-code: AuthenticationFailed", *_COMMON)
            inputs += [(0, skewed, whole)]
        if store in {0, 2}:
            inputs += [(3, busy, reply(200, b"", b"Content-Length: 0", *headers))]
        if store >= 3:
            inputs += [(0, reply(302, b"", b"Location: http://127.0.0.1:1/b?sig=1"), whole)]
        for call, *replies in inputs:
            yield bytes([store, call]) + NEXT.join(replies)


def check(data):
    store, call = data[:2].ljust(2, b"\0")
    url, call = ROOTS[store % len(ROOTS)] + "key", _CALLS[call % len(_CALLS)]
    try:
        return answered(data[2:].split(NEXT), lambda: call(url)) is not None
    except Exception:
        _fetcher.cache_clear()  # it may have kept a clock or a region that spoils later inputs
        raise
