"""Telling which version a file in `local` is: by its stamp, or else by its bytes.

A stamp is a hash of the version, kept as the nanoseconds of the file's modification time. It is
set before the file gets its name, so no kill can part the two. It needs no lock, so nodes may share
a folder, and it is gone once another program writes the file. Where the file system keeps coarser
times, the hash is the whole time, which then lies before 2004.

Stamps are stored data: a change here makes every shard in every `local` unknown.
"""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from safeclient._interrupts import ignoring
from safeclient.streaming._compat.upstream import get_hash, is_hash

_SECOND = 10**9
_YEAR_1980, _COARSE_STAMPS = 315_532_800, 360_000_000  # FAT has no earlier and no odd seconds
_MD5_ETAG = re.compile(r"([0-9a-f]{32})(-[0-9]+)?")
_PART = 8 * 2**20  # of boto3 and the AWS CLI, and so of streaming's writers


def stamp(path: str, version: str) -> bool:
    """False if the file is another user's or a link, or if its file system keeps no times."""
    now = time.time_ns()
    fine, coarse = _stamps(version)
    with ignoring(OSError):
        if os.path.islink(path) or os.stat(path).st_nlink > 1:
            return False
        for modified in (now // _SECOND - 1) * _SECOND + fine, coarse:
            os.utime(path, ns=(now, modified))
            if os.stat(path).st_mtime_ns == modified:
                return True
    return False


def has_stamp(status: os.stat_result, version: str) -> bool:
    fine, coarse = _stamps(version)
    return status.st_mtime_ns % _SECOND == fine or status.st_mtime_ns == coarse


def _stamps(version: str) -> tuple[int, int]:
    number = int.from_bytes(hashlib.sha256(ascii(version).encode()).digest()[:8], "big")
    return 1 + number % (_SECOND - 1), (_YEAR_1980 + 2 * (number % _COARSE_STAMPS)) * _SECOND


def version_named(etag: str, place: str) -> str:
    """An ETag that is a hash names the same bytes in any place. A counter or a time does not."""
    return f"etag {etag} {'' if _MD5_ETAG.fullmatch(etag) else place}"


def matches_etag(path: str, etag: str) -> bool:
    """True proves that the file has the object's bytes. False proves nothing."""
    match = _MD5_ETAG.fullmatch(etag)
    if not match:
        return False
    md5 = functools.partial(hashlib.md5, usedforsecurity=False)
    with contextlib.suppress(ValueError), open(path, "rb") as file:  # a FIPS Python may refuse MD5
        whole = md5()
        for part in iter(functools.partial(file.read, _PART), b""):
            whole.update(md5(part).digest() if match[2] else part)
        return whole.hexdigest() == match[1]
    return False


def fastest_hash(hashes: Mapping[str, str]) -> str:
    """Empty if there is none that streaming can compute here."""
    known = filter(is_hash, hashes)
    return min(known, key=lambda name: (not name.startswith("xxh"), name), default="")


def matches_hashes(path: str, hashes: Mapping[str, str]) -> bool:
    """Whether `index.json` has a hash of the file, and the file has that hash."""
    name = fastest_hash(hashes)
    return bool(name) and get_hash(name, Path(path).read_bytes()) == hashes[name]
