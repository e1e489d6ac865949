"""What a download function makes of a URL, as a cache wants to see it."""

import contextlib
import os
from collections.abc import Iterator

from safeclient._cache.layout import default_directory
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Allocate, Origin, Progress
from safeclient._cache.stamp import Revision
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import PROGRESS_BYTES, block_on
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import local_files
from safeclient._local_files.atomic_file import staging
from safeclient.streaming._download import Downloader, shown


class HookOrigin:
    """Its versions cannot be told apart, so a check of a cached copy downloads it again.

    Such a function cannot tell a size beforehand, so it writes to the system's temporary folder,
    and the cache's folder gets a copy once there is room for it.
    """

    reader = WITHOUT_CREDENTIALS

    def __init__(self, url: str, downloader: Downloader, timeout: float) -> None:
        self._url, self._downloader, self._timeout = url, downloader, timeout

    def __str__(self) -> str:
        return shown(self._url)

    async def read(self, known: Revision | None, progress: Progress) -> tuple[bytes, Revision]:
        def read() -> tuple[bytes, Revision] | None:
            with self._downloaded(progress) as file:
                return block_on(file.read(None, progress))

        fetched = await in_thread(read)
        assert fetched
        return fetched[0], Revision()

    async def write(
        self, known: Revision | None, allocate: Allocate, progress: Progress
    ) -> tuple[bytes | None, Revision]:
        def write() -> tuple[bytes | None, Revision] | None:
            with self._downloaded(progress) as file:
                return block_on(file.write(None, allocate, progress))

        fetched = await in_thread(write)
        assert fetched
        return fetched[0], Revision()

    @contextlib.contextmanager
    def _downloaded(self, progress: Progress) -> Iterator[Origin]:
        with staging(str(default_directory()), self._url) as stage:
            path = os.path.join(stage, os.path.basename(self._url) or "file")
            self._downloader.fetch(self._url, path, self._timeout, lambda: progress(PROGRESS_BYTES))
            yield requests_of(local_files).origin(path, timeout=self._timeout)
