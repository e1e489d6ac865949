"""Hands Lightning the URL of the last checkpoint.

Lightning asks fsspec whether that URL exists, and when it was written. For `s3://` fsspec may have
no filesystem, or one with other keys and another endpoint, and a "no" starts the run afresh. So
until Lightning has asked, the URL leads fsspec to a filesystem that repeats what our listing said.
"""

import datetime
from typing import Any

import fsspec

_PROTOCOL = "safeclient-listed"


class ListedUrl(str):
    written_at: float | None = None  # until Lightning has asked

    def __str__(self) -> str:
        return super().__str__() if self.written_at is None else f"{_PROTOCOL}://"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (super().__str__(),)


class _Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
    def exists(self, path: ListedUrl) -> bool:
        return True

    def modified(self, path: ListedUrl) -> datetime.datetime:
        time, path.written_at = path.written_at, None
        return datetime.datetime.fromtimestamp(time or 0, datetime.timezone.utc)


def as_listed(url: str, written_at: float) -> str:
    fsspec.register_implementation(_PROTOCOL, _Listing, clobber=True)
    listed = ListedUrl(url)
    listed.written_at = written_at
    return listed
