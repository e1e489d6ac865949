"""Whether two files of one size have the same bytes, by the cheapest proof that there is.

Times prove nothing: an edit can fall within their second, and an older file can be put back.
Every answer is about the versions that were listed. Where one has changed since, it is no.
"""

import base64
import functools
import os
import re
from typing import NamedTuple

from safeclient._backends.base import Version
from safeclient._backends.file_source import file_etag, restating_errors
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import check_cancelled
from safeclient._fetcher.folders.tree import Entry, Tree
from safeclient._http.checksums import Checksum, Digest, can_compute
from safeclient._transfer import download
from safeclient._transfer.blocks import Blocks
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.range_reader import RangeReader

_SMALL = 256 * 2**10  # its bytes cost little more than asking for its checksum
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
    is_small, md5 = one.entry.size <= _SMALL, _md5_in(other.entry.etag)
    if not is_small and not other.tree.is_local and (stored := await _stored_checksum(other)):
        if one.tree.is_local:
            return await in_thread(functools.partial(_has_checksum, one, stored))
        own = await _stored_checksum(one)
        if own and own.algorithm == stored.algorithm:
            return own == stored
    if md5 and one.tree.is_local:
        has_md5 = functools.partial(_has_checksum, one, md5)
        # A mismatch proves nothing, since an encrypted object's ETag only looks like an MD5.
        if has_md5() if is_small else await in_thread(has_md5):
            return True
    if is_small:
        data = await _bytes_of(one)
        return data is not None and data == await _bytes_of(other)
    return await in_thread(functools.partial(_have_same_bytes, one, other))


def _md5_in(etag: str) -> Checksum | None:
    if len(etag) == 32 and _HASH.fullmatch(etag) and can_compute("md5"):
        return Checksum("md5", base64.b64encode(bytes.fromhex(etag)).decode())
    return None


async def _stored_checksum(file: Listed) -> Checksum | None:
    """From the head of a reply, which is then dropped. On S3 a range does not bring it."""
    end = 1 if file.tree.backend.ranges_bring_checksums else None
    with RangeReader(file.tree.requests.context_for(file.url), 0, end) as reader:
        version = await reader.open()
    return version.checksum if file.is_version(version) else None


def _has_checksum(file: Listed, expected: Checksum) -> bool:
    digest, size = Digest(expected), file.entry.size
    with restating_errors(f"cannot read {file.url!r}", file.url):
        descriptor = os.open(file.url, os.O_RDONLY | os.O_NONBLOCK)  # it may be a pipe by now
        try:
            for offset in range(0, size, _SMALL):
                check_cancelled()
                digest.update(os.pread(descriptor, min(_SMALL, size - offset), offset))
            return not digest.mismatch() and file_etag(os.fstat(descriptor)) == file.entry.etag
        finally:
            os.close(descriptor)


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
