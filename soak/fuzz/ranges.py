"""Replies that say truly which bytes they hold, but hold any range of either of two versions.

They may be cut short. A read has to give the bytes that it asked for, all of one version, or fail.
"""

from soak.fuzz._wire import ROOTS, answered, new_fetcher, reply

IS_TEXT = False
SIZE = 32
_VERSIONS = bytes(range(SIZE)), bytes(range(100, 100 + SIZE))
_fetcher = new_fetcher()


def seeds():
    for store in range(len(ROOTS)):
        yield bytes([store, 0, 0, 0, 0, 0, 255])
        yield bytes([store, 0, 0, 0, 0, 0, 9, 0, 0, 0, 255, 0, 0, 0, 255])
        for framing in range(3):
            yield bytes([store, 4, 8] + [2 + 4 * framing, 4, 7, 255] * 2)


def check(data):
    store, start, length = data[:3].ljust(3, b"\0")
    url, start = ROOTS[store % len(ROOTS)] + "key", start % (SIZE + 2)
    replies = [_reply(*data[at : at + 4]) for at in range(3, min(len(data) - 3, 40), 4)]
    if length:
        found = answered(replies, lambda: _fetcher.get(url, start, start + length))
        expected = [version[start : start + length] for version in _VERSIONS]
    else:
        found, expected = answered(replies, lambda: _fetcher.get(url)), _VERSIONS
    assert found is None or found in expected, found
    return found is not None


def _reply(kind, first, more, cut):
    version, is_ranged, framing = kind & 1, kind & 2, (kind >> 2) % 3
    body = _VERSIONS[version]
    headers = [b'ETag: "%d"' % version, b"x-goog-generation: %d" % version, b"Accept-Ranges: bytes"]
    if is_ranged:
        first %= SIZE
        body = body[first : first + 1 + more]
        headers.append(b"Content-Range: bytes %d-%d/%d" % (first, first + len(body) - 1, SIZE))
    if framing == 0:
        headers.append(b"Content-Length: %d" % len(body))
    elif framing == 1:
        headers.append(b"Transfer-Encoding: chunked")
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    elif not is_ranged:
        cut = None  # nothing could tell
    return reply(206 if is_ranged else 200, body[:cut], *headers)
