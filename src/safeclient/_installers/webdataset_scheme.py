"""webdataset's handler for our URLs."""

import contextlib
import io
import mmap
import os
import re
import time
from typing import Any

from zlib_ng import zlib_ng

from safeclient._fetcher.s3 import S3Fetcher
from safeclient._fetcher.snapshot import Snapshot
from safeclient._installers.installation import Installation
from safeclient._job import launch
from safeclient._patches.webdataset import pickle_with_pipelines, tell_workers_their_rank

_WAY_OUT = "call install_webdataset with allow_changes=True."
_SLOTS = 4096
_PROBES = 16
_LAST_NUMBER = re.compile(r"\d+(?=[^\d/]*$)")


class Handler(Installation):
    library = "webdataset"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_reads = _FirstReads()

    def __call__(self, url: str, mode: str = "rb", *_: Any, **__: Any) -> io.BufferedIOBase:
        fetcher = self.get_fetcher()
        if mode != "rb":
            return fetcher.open(url, mode)  # type: ignore[call-overload, no-any-return]
        url = self._held(url)
        return io.BufferedReader(_PinnedFile(fetcher, url)) if fetcher.cache else fetcher.open(url)

    def _held(self, url: str) -> str:
        """A pipeline does not tell us when it is made, and a job may write its shards first."""
        return Snapshot(_WAY_OUT, self._first_reads.of(url)).url(url)

    def register(self, library: Any) -> None:
        library.gopen_schemes.update(dict.fromkeys(self.schemes, self))
        # A pickled pipeline brings its fetcher: to Ray, a checkpoint, or a pool that began earlier.
        pickle_with_pipelines(library, self)
        tell_workers_their_rank(library, _rank_of_parent)


class HandlerAllowingChanges(Handler):
    def _held(self, url: str) -> str:
        return url


def _rank_of_parent() -> tuple[int, int] | None:
    """Without `RANK`, webdataset takes each rank's spawned worker for the only rank's."""
    is_told = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    group = None if is_told or launch.process_group() else launch.group_of_rank()
    return (group.rank, group.size) if group else None


class _FirstReads:
    """When a process and its forks first read from each series of numbered shards.

    Invariant: there is no lock. Two processes that race for a slot write nearly the same time, or
    one series moves to the next slot and counts from a moment later.
    """

    def __init__(self) -> None:
        self._table = memoryview(mmap.mmap(-1, _SLOTS * 16)).cast("d")  # pairs of hash and time

    def of(self, url: str) -> float:
        series = zlib_ng.crc32(_LAST_NUMBER.sub("", url).encode(errors="surrogatepass")) + 1
        now = time.time()
        for probe in range(_PROBES):
            at = (series + probe) % _SLOTS * 2
            if not self._table[at]:
                self._table[at + 1], self._table[at] = now, series
            if self._table[at] == series:
                return float(self._table[at + 1])
        return now  # the table is full


class _PinnedFile(io.FileIO):
    def __init__(self, fetcher: S3Fetcher, url: str) -> None:
        self._pin = contextlib.ExitStack()
        super().__init__(self._pin.enter_context(fetcher.local_path(url)))

    def close(self) -> None:
        super().close()
        self._pin.close()
