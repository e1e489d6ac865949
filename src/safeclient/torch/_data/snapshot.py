"""The versions of a dataset's objects, as its listing gave them."""

import functools

from safeclient._cache.stamp import fingerprint_of
from safeclient._errors import NotFoundError
from safeclient._fetcher.selection import Selection
from safeclient._fetcher.snapshot import Snapshot
from safeclient._shared_list.shared_list import SharedList


class DatasetSnapshot(Snapshot):
    """Which version of each object a dataset began with."""

    def __init__(self) -> None:
        super().__init__("give the dataset allow_changes=True.")
        self._urls: SharedList[str] | None = None
        self._fingerprints: SharedList[int | None] | None = None

    def take_listing(self, selection: Selection, name: str | None) -> SharedList[str]:
        """Gives the URLs, and keeps their versions. With a `name`, one rank of a node lists."""

        @functools.cache
        def rows() -> SharedList[tuple[str, int | None]]:
            found = ((each.url, fingerprint_of(getattr(each, "etag", ""))) for each in selection)
            return SharedList(found, name and f"{name} rows")

        urls = SharedList[str](lambda: (row[0] for row in rows()), name)
        if not urls:
            raise NotFoundError(selection.why_empty())
        self._fingerprints = SharedList(
            lambda: (row[1] for row in rows()), name and f"{name} etags"
        )
        self._urls = urls
        return urls

    def url_at(self, urls: SharedList[str], index: int) -> str:
        return self.url(urls[index], self.fingerprint_at(urls, index))

    def fingerprint_at(self, urls: SharedList[str], index: int) -> int | None:
        """A program may have given the dataset other URLs than those that were listed."""
        if self._fingerprints is None or urls is not self._urls:
            return None
        return self._fingerprints[index]
