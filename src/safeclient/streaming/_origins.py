"""Per-sample files that do not come from S3 through our fetcher, as a cache wants to see them."""

import os
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from safeclient._cache.layout import default_directory
from safeclient._cache.origin import Allocate, Progress
from safeclient._errors import TransferError, from_os_error
from safeclient.streaming._download import Downloader, scheme_of, shown
from safeclient.streaming._staging import staging

T = TypeVar("T")

_PIECE = 2**20


class FileOrigin:
    """A local file, or what a download function makes of a URL. It has no versions.

    Such a function cannot tell a size beforehand, so it writes to the system's temporary folder,
    and the cache's folder gets a copy once there is room for it.
    """

    def __init__(self, url: str, downloader: Downloader, timeout: float) -> None:
        self._url, self._downloader, self._timeout = url, downloader, timeout
        self._path = None
        if downloader.hook is None and not scheme_of(url):
            self._path = os.path.abspath(url)
        self.name = self._path or url

    def __str__(self) -> str:
        return shown(self._url)

    def read(self, known_version: str | None, progress: Progress) -> tuple[bytes, str]:
        return self._with_file(lambda file: file.read(), progress), ""

    def write(self, known_version: str | None, allocate: Allocate, progress: Progress) -> str:
        self._with_file(lambda file: self._copy(file, allocate, progress), progress)
        return ""

    def _with_file(self, use: Callable[[BinaryIO], T], progress: Progress) -> T:
        if self._path:
            with self._open(self._path) as file:
                return use(file)
        with staging(str(default_directory()), self._url) as stage:
            staged = os.path.join(stage, os.path.basename(self._url) or "file")
            self._downloader.fetch(self._url, staged, self._timeout, lambda: progress(_PIECE))
            with self._open(staged) as file:
                return use(file)

    def _open(self, path: str) -> BinaryIO:
        try:
            return open(path, "rb")
        except OSError as error:
            raise from_os_error(error, f"Cannot read {self}") from error

    def _copy(self, file: BinaryIO, allocate: Allocate, progress: Progress) -> None:
        size, done = os.fstat(file.fileno()).st_size, 0
        target = allocate(size)
        while done < size:
            piece = os.pread(file.fileno(), min(_PIECE, size - done), done)
            if not piece:
                raise TransferError(f"{self} shrank while it was being read")
            written = os.pwrite(target, piece, done)
            done += written
            progress(written)
