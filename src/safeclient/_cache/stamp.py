"""What a record knows of its object's version, and whose credentials have seen that version.

The layout of the 44 bytes is in docs/internals/cache.md. A record whose first byte is below
`_MARK` holds only an ETag, as text, and counts as seen by nobody.
"""

import re
import struct
from typing import NamedTuple

from zlib_ng import zlib_ng

SIZE = 44
NOBODY = bytes(4)

_HEAD = struct.Struct("<B5s4s4s")
_MARK, _CONFIRMED = 0xF8, 4  # no UTF-8 text starts with the mark
_TEXT, _HEX, _FINGERPRINT = range(3)
_TICKS_A_SECOND = 256
_HEX_ETAG = re.compile(r'"([0-9a-f]{32}|[0-9a-f]{40})(-[0-9]{1,5})?"')


class Revision(NamedTuple):
    """One version of an object."""

    etag: str = ""  # "" if the server gave none, or if it was too long to keep
    fingerprint: int | None = None  # None if versions cannot be told apart
    written: float = 0.0  # by this node's clock, it was stored no earlier than this
    crc32: int | None = None  # of a download that was checked against it; no stamp keeps it

    @classmethod
    def of(cls, etag: str, written: float = 0.0) -> "Revision":
        return cls(etag, fingerprint_of(etag), written)


class Stamp(NamedTuple):
    revision: Revision
    seen_by: tuple[bytes, bytes] = (NOBODY, NOBODY)  # the last two identities, newest first
    was_confirmed: bool = False  # the record's time is that of a check, and not of the download

    def pack(self) -> bytes:
        kind, body = _packed(self.revision)
        ticks = min(max(int(self.revision.written * _TICKS_A_SECOND), 0), 2**40 - 1)
        first = _MARK | kind | (_CONFIRMED if self.was_confirmed else 0)
        return _HEAD.pack(first, ticks.to_bytes(5, "little"), *self.seen_by) + body


def fingerprint_of(etag: str) -> int | None:
    """Equal for a listing's form of an ETag and a reply's."""
    bare = etag.removeprefix("W/").strip('"')
    return zlib_ng.crc32(bare.encode(errors="surrogatepass")) if bare else None


def is_seen_by(raw: bytes, identity: bytes) -> bool:
    """For a hit, which has no time to unpack the rest."""
    return raw[0] >= _MARK and identity in (raw[6:10], raw[10:14])


def unpack(raw: bytes) -> Stamp:
    if not raw or raw[0] < _MARK:
        return Stamp(Revision.of(_text(raw)))
    first, ticks, newest, previous = _HEAD.unpack_from(raw)
    kind, body = first & 3, raw[_HEAD.size :]
    written = int.from_bytes(ticks, "little") / _TICKS_A_SECOND
    if kind == _FINGERPRINT:
        revision = Revision("", int.from_bytes(body[:4], "little"), written)
    elif kind == _HEX:
        end = 1 + body[0]
        revision = Revision.of(f'"{body[1:end].hex()}{_text(body[end:])}"', written)
    else:
        revision = Revision.of(_text(body), written)
    return Stamp(revision, (newest, previous), bool(first & _CONFIRMED))


def _packed(revision: Revision) -> tuple[int, bytes]:
    if revision.fingerprint is None:
        return _TEXT, b""
    if match := _HEX_ETAG.fullmatch(revision.etag):
        digest = bytes.fromhex(match[1])
        return _HEX, bytes([len(digest)]) + digest + (match[2] or "").encode()
    text = revision.etag.encode(errors="surrogatepass")
    if 0 < len(text) <= SIZE - _HEAD.size:
        return _TEXT, text
    return _FINGERPRINT, revision.fingerprint.to_bytes(4, "little")


def _text(raw: bytes) -> str:
    return raw.rstrip(b"\0").decode(errors="surrogatepass")
