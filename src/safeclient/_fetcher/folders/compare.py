"""Whether two files of one size have the same bytes, by the cheapest proof that there is.

Times prove nothing: an edit can fall within their second, and an older file can be put back.
Nor does a CRC: files whose records end in their own CRC all have the same one.
Every answer is about the versions that were listed. Where one has changed since, it is no.
"""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safeclient._backends.base import Version
from safeclient._backends.file_source import file_etag, restating_errors
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import check_cancelled
from safeclient._fetcher.folders.tree import Entry, Tree
from safeclient._http.checksums import can_compute
from safeclient._transfer import download
from safeclient._transfer.blocks import Blocks
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.upload import part_size

COMMON_PART_SIZE = 8 * 2**20  # boto3's, and that of Trainer's checkpoints
_SMALL = 256 * 2**10  # so that the I/O loop may read and hash it
_PIECE = 4 * 2**20
# S3's MD5, of the bytes or of the parts' MD5s. Some gateways give every object zeros.
_HASH = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")


class Listed(NamedTuple):
    tree: Tree
    url: str
    entry: Entry

    def is_version(self, version: Version) -> bool:
        return version.etag.strip('"') == self.entry.etag


def have_one_hash(one: Entry, other: Entry) -> bool:
    return one.etag == other.etag and bool(_HASH.fullmatch(one.etag))


async def are_same(one: Listed, other: Listed) -> bool:
    if other.tree.is_local:
        one, other = other, one
    is_small = one.entry.size <= _SMALL
    if one.tree.is_local and _HASH.fullmatch(other.entry.etag) and can_compute("md5"):
        has_etag = functools.partial(_has_etag, one, other.entry.etag)
        # A mismatch proves nothing, since an encrypted object's ETag only looks like an MD5.
        if has_etag() if is_small else await in_thread(has_etag):
            return True
    if is_small:
        data = await _bytes_of(one)
        return data is not None and data == await _bytes_of(other)
    return await in_thread(functools.partial(_have_same_bytes, one, other))


def _has_etag(file: Listed, etag: str) -> bool:
    """Whether a usual upload of the file would have this ETag on S3."""
    size = file.entry.size
    part_sizes = {part_size(size), COMMON_PART_SIZE} if "-" in etag else {size}
    return any(_has_etag_in_parts(file, etag, each) for each in part_sizes)


def _has_etag_in_parts(file: Listed, etag: str, part: int) -> bool:
    size, (expected, _, count) = file.entry.size, etag.partition("-")
    starts = range(0, size, part)
    if len(starts) != int(count or 1):
        return False
    with restating_errors(f"cannot read {file.url!r}", file.url):
        descriptor = os.open(file.url, os.O_RDONLY | os.O_NONBLOCK)  # it may be a pipe by now
        try:
            md5s = [_md5(_pieces(descriptor, at, min(at + starts.step, size))) for at in starts]
            is_listed_version = file_etag(os.fstat(descriptor)) == file.entry.etag
        finally:
            os.close(descriptor)
    return is_listed_version and (_md5(md5s) if count else md5s[0]).hex() == expected


def _pieces(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _SMALL):
        check_cancelled()
        yield os.pread(descriptor, min(_SMALL, end - offset), offset)


def _md5(pieces: Iterable[bytes]) -> bytes:
    md5 = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        md5.update(piece)
    return md5.digest()


async def _bytes_of(file: Listed) -> bytes | None:
    data, version = await download.read(file.tree.requests.context_for(file.url))
    return data if file.is_version(version) else None


def _have_same_bytes(one: Listed, other: Listed) -> bool:
    with _reader(one) as first, _reader(other) as second:
        if not (one.is_version(first.version) and other.is_version(second.version)):
            return False
        pieces = range(0, one.entry.size, _PIECE)
        return all(first.read(_PIECE) == second.read(_PIECE) for _ in pieces)


def _reader(file: Listed) -> ObjectReader:
    return ObjectReader(Blocks(file.tree.requests.contexts(file.url)))
