"""A backend's object as the cache sees it."""

from collections.abc import Callable

from safeclient._backends.base import Context, NotModified
from safeclient._cache.origin import Allocate, Progress
from safeclient._transfer import download

Fetch = Callable[[Context, str | None], tuple[bytes, str]]
"""Takes the ETag that is not wanted, and gives the bytes with theirs."""


def _whole_object(context: Context, unless: str | None) -> tuple[bytes, str]:
    data, version = download.read(context, unless)
    return data, version.etag


class BackendOrigin:
    def __init__(self, context: Context, fetch: Fetch = _whole_object) -> None:
        """`fetch` is what `read` does."""
        self.name = context.backend.cache_name(context.url)
        self._context, self._fetch = context, fetch

    def __str__(self) -> str:
        return str(self._context.url)

    def read(self, known_version: str | None, progress: Progress) -> tuple[bytes, str] | None:
        try:
            return self._fetch(self._begin(progress), known_version)
        except NotModified:
            return None

    def write(
        self, known_version: str | None, allocate: Allocate, progress: Progress
    ) -> str | None:
        try:
            return download.write(self._begin(progress), allocate, known_version).etag
        except NotModified:
            return None

    def _begin(self, progress: Progress) -> Context:
        self._context.on_progress = progress
        self._context.deadline.renew()  # the time so far went on waiting for another's download
        return self._context
