"""An S3 object as the cache sees it."""

from collections.abc import Callable

from safeclient._cache.origin import Allocate, Progress
from safeclient._request.context import Call
from safeclient._transfer import download as transfer
from safeclient._transfer.range_reader import NotModified


def cache_name(endpoint_name: str, bucket: str, key: str) -> str:
    """Part of the cache's stored format: changing it makes every existing cache cold."""
    return f"{endpoint_name}\0{bucket}\0{key}"


class S3Origin:
    def __init__(self, call: Call, admit: Callable[[int], None] | None = None) -> None:
        self.name = cache_name(call.endpoint.name_in_cache, *call.url)
        self._call, self._admit = call, admit

    def __str__(self) -> str:
        return str(self._call.url)

    def read(self, known_version: str | None, progress: Progress) -> tuple[bytes, str] | None:
        try:
            call = self._begin(progress)
            data, version = transfer.read(call, unless=known_version, admit=self._admit)
        except NotModified:
            return None
        return data, version.etag

    def write(
        self, known_version: str | None, allocate: Allocate, progress: Progress
    ) -> str | None:
        try:
            return transfer.write(self._begin(progress), allocate, known_version).etag
        except NotModified:
            return None

    def _begin(self, progress: Progress) -> Call:
        call = self._call.branch()
        call.on_progress = progress
        call.deadline.renew()  # the time so far went on waiting for another's download
        return call
