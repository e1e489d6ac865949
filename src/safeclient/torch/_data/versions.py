"""Which version of each object a dataset began with."""

import functools

from safeclient._cache.stamp import fingerprint_of
from safeclient._errors import NotFoundError
from safeclient._fetcher.snapshot import Snapshot
from safeclient._shared_list.shared_list import SharedList
from safeclient.torch._data.listing import Selection

_Row = tuple[str, int | None]


class DatasetSnapshot(Snapshot):
    def __init__(self) -> None:
        super().__init__("give the dataset allow_changes=True.")
        self._urls: SharedList[str] | None = None
        self._fingerprints: SharedList[int | None] | None = None

    def take_listing(self, selection: Selection, name: str | None) -> SharedList[str]:
        """Gives the URLs, and keeps their versions. With a `name`, one rank of a node lists."""

        @functools.cache
        def rows() -> SharedList[_Row]:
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
        """A program may have given the dataset other URLs than those that were listed."""
        if self._fingerprints is None or urls is not self._urls:
            return self.url(urls[index])
        return self.url(urls[index], self._fingerprints[index])
