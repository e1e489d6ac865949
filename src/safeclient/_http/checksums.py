"""The checksum that an upload stores, and the check of a whole object against a stored one."""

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
ALGORITHMS = (*_CRCS, "sha256", "sha1", "sha512", "md5")  # the fastest first


class Crc32(NamedTuple):
    """What our uploads carry: that of a whole follows from those of its parts."""

    value: int = 0
    length: int = 0

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Crc32":
        return cls(zlib_ng.crc32(data), len(data))

    @classmethod
    def parse(cls, text: str, length: int) -> "Crc32":
        return cls(int.from_bytes(binascii.a2b_base64(text), "big"), length)

    def extended(self, data: bytes | memoryview) -> "Crc32":
        return Crc32(zlib_ng.crc32(data, self.value), self.length + len(data))

    def followed_by(self, other: "Crc32") -> "Crc32":
        return Crc32(_CRC32.combine(self.value, *other), self.length + other.length)

    def __str__(self) -> str:
        return binascii.b2a_base64(self.value.to_bytes(4, "big"), newline=False).decode()


class Checksum(NamedTuple):
    algorithm: str
    value: str = ""  # base64


def matches(checksum: Checksum, data: bytes) -> bool:
    if checksum.algorithm == "crc32":  # the usual case, at a fraction of a `Digest`'s cost
        crc = zlib_ng.crc32(data).to_bytes(4, "big")
        if checksum.value.encode() == binascii.b2a_base64(crc, newline=False):
            return True
    digest = Digest(checksum)
    digest.update(data)
    return not digest.mismatch()


def first_usable(values: Mapping[str, str | None]) -> Checksum | None:
    """Of the base64 values that a reply gives for each algorithm, the fastest to check."""
    for algorithm in ALGORITHMS:
        if (value := values.get(algorithm)) and can_compute(algorithm):
            return Checksum(algorithm, value.strip())
    return None


@functools.cache
def can_compute(algorithm: str) -> bool:
    try:
        Digest(Checksum(algorithm))
    except ValueError:  # a FIPS Python may refuse MD5 for any purpose
        _log.warning("this Python refuses %s, so such checksums go unverified", algorithm.upper())
        return False
    return True


class Digest:
    """The running checksum of consecutive bytes."""

    def __init__(self, checksum: Checksum) -> None:
        self._expected = checksum
        self._model, self._width = _CRCS.get(checksum.algorithm, (None, 0))
        self.crc = self.length = 0
        self._hash = None if self._model else hashlib.new(checksum.algorithm, usedforsecurity=False)

    @property
    def can_be_joined(self) -> bool:
        return self._hash is None

    def update(self, data: bytes | memoryview) -> None:
        if self._hash:
            self._hash.update(data)
        elif self._model:
            self.crc = self._model.calc(data, self.crc)
            self.length += len(data)

    def join(self, following: Iterable["Digest"]) -> None:
        for other in following:
            assert self._model
            self.crc = self._model.combine(self.crc, other.crc, other.length)

    def value(self) -> str:
        digest = self._hash.digest() if self._hash else self.crc.to_bytes(self._width, "big")
        return binascii.b2a_base64(digest, newline=False).decode()

    def mismatch(self) -> str | None:
        algorithm, expected = self._expected
        if (actual := self.value()) == expected:
            return None
        return f"the bytes have the {algorithm.upper()} checksum {actual}, not {expected}"
