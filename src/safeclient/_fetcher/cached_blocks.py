"""An open file's blocks, kept in the cache like any object.

A piece of a block is kept under a name of its own, and is also found within its block.
A block's name holds its object's version, so it is never stale. The first block, which tells the
version, is checked with the server like any object. These names and the record of a first block
are part of the cache's stored format.
"""

import itertools
import json
from typing import Any

from safeclient._backends.base import Context, Version
from safeclient._cache.store import Store
from safeclient._concurrency.wait import block_on
from safeclient._errors import releasing_frames
from safeclient._fetcher.origin import BackendOrigin, Fetch
from safeclient._fetcher.requests import Requests, first_block_name
from safeclient._http.checksums import Checksum
from safeclient._transfer import download
from safeclient._transfer.blocks import HEAD_SIZE, MOST_IN_PIECES, PIECE_SIZE, Block, Blocks


class CachedBlocks(Blocks):
    are_fixed = True

    def __init__(self, requests: Requests, url: str, store: Store) -> None:
        super().__init__(requests.contexts(url))
        context = self.new_context()
        self._name = context.backend.cache_name(context.url)
        self._reader = requests.reader(context.backend, context.url, store)
        self._immutable, self._revalidated = store.for_immutable_names(), store

    def first(self) -> Block:
        async def fetch(context: Context, unless: str | None) -> tuple[bytes, Version]:
            block = self.first_unless(context, unless)
            return _packed(block), block.version

        return _unpacked(self._get(self._revalidated, first_block_name(self._name), fetch))

    def head(self, version: Version) -> Block:
        async def fetch(context: Context, unless: str | None) -> tuple[bytes, Version]:
            block = Blocks.head(self, version)
            return _packed(block), block.version

        # Without a strong ETag, the name is the same for every version of that size.
        store = self._immutable if version.can_be_pinned else self._revalidated
        return _unpacked(self._get(store, self._name_of(version, "head"), fetch))

    def peek(self, version: Version, position: int, count: int) -> Block | None:
        block = _around(position, HEAD_SIZE, version)
        if count <= MOST_IN_PIECES:
            block = range(position, min(position + count, block.stop))
        if data := self._peek_in_block(version, block):
            return Block(version, block.start, data)
        piece = _around(position, PIECE_SIZE, version)
        data = self._immutable.peek(self._name_of_span(version, piece))
        return Block(version, piece.start, data) if data else None

    def has(self, version: Version, span: range) -> bool:
        return self._immutable.has(self._name_of_span(version, span))

    def fetch(self, version: Version, span: range) -> bytes:
        async def fetch(context: Context, unless: str | None) -> tuple[bytes, Version]:
            return await download.read_once(context, span.start, span.stop, version)

        if _is_a_piece(span, version) and (data := self._peek_in_block(version, span)):
            return data
        return self._get(self._immutable, self._name_of_span(version, span), fetch)

    def forget(self, version: Version, is_damaged: bool) -> None:
        """A replaced version's pieces are left to eviction: there may be millions to look for."""
        self._immutable.forget(first_block_name(self._name))
        pieces = map(_piece_at, range(0, version.size, PIECE_SIZE) if is_damaged else ())
        for part in itertools.chain(["head"], range(0, version.size, HEAD_SIZE), pieces):
            if self._immutable.has(name := self._name_of(version, part)):
                self._immutable.forget(name)

    def _peek_in_block(self, version: Version, span: range) -> bytes | None:
        offset = span.start % HEAD_SIZE
        name = self._name_of(version, span.start - offset)
        found = self._immutable.peek_slices(name, [(offset, offset + len(span))])
        return found[0] if found else None

    def _name_of_span(self, version: Version, span: range) -> str:
        part = _piece_at(span.start) if _is_a_piece(span, version) else span.start
        return self._name_of(version, part)

    def _name_of(self, version: Version, part: object) -> str:
        return f"\0block\0{part}\0{version.size}\0{version.etag}\0{self._name}"

    @releasing_frames
    def _get(self, store: Store, name: str, fetch: Fetch) -> bytes:
        if data := store.peek(name, self._reader):
            return data
        context = self.new_context()
        origin = BackendOrigin(context, self._reader, fetch=fetch)
        return block_on(store.get(name, origin, context.timeout, already_missed=True))


def _around(position: int, size: int, version: Version) -> range:
    start = position - position % size
    return range(start, min(start + size, version.size))


def _is_a_piece(span: range, version: Version) -> bool:
    return span != _around(span.start, HEAD_SIZE, version)


def _piece_at(start: int) -> str:
    return f"piece {start}"


def _packed(block: Block) -> bytes:
    facts = [block.version._replace(headers=None), block.start, block.knows_checksum]
    return json.dumps(facts).encode() + b"\n" + block.data


def _unpacked(record: bytes) -> Block:
    line, _, data = record.partition(b"\n")
    fields: Any
    fields, start, knows_checksum = json.loads(line)
    version = Version(*fields)
    checksum = version.checksum and Checksum(*version.checksum)
    return Block(version._replace(checksum=checksum), start, data, knows_checksum)
