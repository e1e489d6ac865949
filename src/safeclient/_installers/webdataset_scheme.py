"""webdataset's handler for our URLs."""

import contextlib
import functools
import io
import os
from collections.abc import Callable
from typing import Any

from safeclient._fetcher.s3 import S3Fetcher
from safeclient._fetcher.snapshot import Snapshot
from safeclient._installers.first_reads import FirstReads
from safeclient._installers.installation import Installation
from safeclient._job import launch

_WAY_OUT = "call install_webdataset with allow_changes=True."


class Handler(Installation):
    library = "webdataset"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_reads = FirstReads()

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
        passenger = {"_safeclient": self}
        library.DataPipeline.__getstate__ = lambda pipeline: vars(pipeline) | passenger
        if not isinstance(library.utils.pytorch_worker_info, functools.partial):
            stock = library.utils.pytorch_worker_info
            library.utils.pytorch_worker_info = functools.partial(_worker_info, stock)


class HandlerAllowingChanges(Handler):
    def _held(self, url: str) -> str:
        return url


def _worker_info(stock: Callable[..., Any], group: Any = None) -> Any:
    """Without `RANK`, webdataset takes each rank's spawned worker for the only rank's."""
    rank, ranks, *worker = stock(group=group)
    is_told = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if not is_told and not launch.process_group() and (parents := launch.group_of_rank()):
        rank, ranks = parents.rank, parents.size
    return rank, ranks, *worker


class _PinnedFile(io.FileIO):
    def __init__(self, fetcher: S3Fetcher, url: str) -> None:
        self._pin = contextlib.ExitStack()
        super().__init__(self._pin.enter_context(fetcher.local_path(url)))

    def close(self) -> None:
        super().close()
        self._pin.close()
