"""Checks the bytes of a whole object against the checksum that S3 stored with it."""

import binascii
import functools
import hashlib
import logging
import types
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import anycrc
from zlib_ng import zlib_ng

_log = logging.getLogger("safeclient")
# What boto3 stores by default, and four times as fast as anycrc's.
_CRC32 = types.SimpleNamespace(calc=zlib_ng.crc32, combine=zlib_ng.crc32_combine)
_CRCS = {
    "crc32": (_CRC32, 4),
    "crc64nvme": (anycrc.Model("CRC64-NVME"), 8),
    "crc32c": (anycrc.Model("CRC32-ISCSI"), 4),
}
_HEADERS = {name: f"x-amz-checksum-{name}" for name in [*_CRCS, "sha256", "sha1", "sha512", "md5"]}


class Checksum(NamedTuple):
    algorithm: str
    value: str  # base64


def full_object_checksum(headers: Mapping[str, str]) -> Checksum | None:
    """None also for a checksum of the parts' checksums, which needs the upload's part sizes."""
    # Under a range, even one that covers the object, S3 leaves the "-N" off such a checksum.
    assumed = None if "content-range" in headers else "FULL_OBJECT"
    if headers.get("x-amz-checksum-type", assumed) == "FULL_OBJECT":
        for algorithm, header in _HEADERS.items():
            if (value := headers.get(header)) and "-" not in value and _can_compute(algorithm):
                return Checksum(algorithm, value.strip())
    return None


@functools.cache
def _can_compute(algorithm: str) -> bool:
    try:
        Digest(Checksum(algorithm, ""))
    except ValueError:  # a FIPS Python may refuse MD5 for any purpose
        _log.warning("this Python refuses %s, so such checksums go unverified", algorithm.upper())
        return False
    return True


class Digest:
    """The running checksum of consecutive bytes."""

    def __init__(self, checksum: Checksum) -> None:
        self._expected = checksum
        self._model, self._width = _CRCS.get(checksum.algorithm, (None, 0))
        self._crc = self._length = 0
        self._hash = None if self._model else hashlib.new(checksum.algorithm, usedforsecurity=False)

    @property
    def can_be_joined(self) -> bool:
        return self._hash is None

    def update(self, data: bytes) -> None:
        if self._hash:
            self._hash.update(data)
        elif self._model:
            self._crc = self._model.calc(data, self._crc)
            self._length += len(data)

    def join(self, following: Iterable["Digest"]) -> None:
        assert self._model
        for other in following:
            self._crc = self._model.combine(self._crc, other._crc, other._length)

    def mismatch(self) -> str | None:
        digest = self._hash.digest() if self._hash else self._crc.to_bytes(self._width, "big")
        algorithm, expected = self._expected
        if (actual := binascii.b2a_base64(digest, newline=False).decode()) == expected:
            return None
        return f"the bytes have the {algorithm.upper()} checksum {actual}, not {expected}"
