"""Fetching one block and decoding it into records, for the cache or for memory."""

import functools
import io

from safeclient._cache.origin import WITHOUT_CREDENTIALS, Allocate, Progress
from safeclient._cache.stamp import Revision
from safeclient._shards import records
from safeclient._shards.file import Location, RemoteFile
from safeclient._shards.formats.base import Buffer
from safeclient._shards.shards import Shards


class BlockOrigin:
    """The cache's `Origin` for one block."""

    reader = WITHOUT_CREDENTIALS

    def __init__(self, shards: Shards, location: Location, number: int) -> None:
        index, self._format = shards.index, shards.format
        shard = index.shard_of(number)
        self.file, self._block = shards.file(shard, location), index.block(number)
        self._details = index.details[index.detail_numbers[shard]]
        self.samples, self.was_loaded = self._block.samples, False
        self._whole_size = index.size_of(number)
        kind = f"block {records.FORM} {self._format.name} {self._format.records_key}"
        self.name = self.file.name_in_cache(f"{kind} {tuple(self._block)}")

    @functools.cached_property
    def size(self) -> int:
        """The block's estimated size in the cache. Working it out may take a request."""
        with self.file.naming_damage():
            share = self._format.share_kept(self.file, self._block)
        return records.size_with_table(self.samples, int(self._whole_size * share))

    def __str__(self) -> str:
        return f"a block of {self.file.url}"

    async def read(self, known: Revision | None, progress: Progress) -> tuple[bytes, Revision]:
        memory = io.BytesIO()

        def write_at(data: Buffer, offset: int) -> None:
            memory.seek(offset)
            memory.write(data)

        self._load(self.file, write_at)
        return memory.getvalue(), Revision()

    async def write(
        self, known: Revision | None, allocate: Allocate, progress: Progress
    ) -> tuple[None, Revision]:
        destination = records.GrowingFile(self.size, allocate, progress)
        destination.end_at(self._load(self.file.reporting_to(progress), destination.write_at))
        return None, Revision()

    def _load(self, file: RemoteFile, write_at: records.Write) -> int:
        self.was_loaded = True
        writer = records.RecordWriter(self.samples, write_at)
        with file.naming_damage():
            self._format.load(file, self._details, self._block, writer)
            return writer.finish()
