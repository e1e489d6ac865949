"""Listing a prefix page by page, also where the server takes only a folder for one."""

import functools
import heapq
from collections.abc import Callable, Iterator
from typing import Any

from safeclient._backends.base import Context, ObjectInfo, folder_info
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.listed_objects import is_well_formed, objects_in
from safeclient._backends.s3.operations import Reply, perform
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.support import Way, is_refusal
from safeclient._backends.s3.url import S3Url
from safeclient._concurrency.wait import block_on
from safeclient._errors import TransferError
from safeclient._interrupts import unless_interrupt

_ONE_LEVEL = {"Delimiter": "/"}


def folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


class Listing:
    """Of the prefix that `new_context` names."""

    def __init__(self, endpoint: Endpoint, new_context: Callable[[], Context]) -> None:
        self._s3, self._new_context = endpoint, new_context
        self._bucket, self._prefix = new_context().url
        self._support = endpoint.support(self._bucket)

    def entries(self, recursive: bool, page_size: int | None) -> Iterator[ObjectInfo]:
        level: dict[str, Any] = {} if recursive else _ONE_LEVEL
        whole = {"Prefix": self._prefix, **level, **({"MaxKeys": page_size} if page_size else {})}
        folder = folder_of(self._prefix)
        if folder == self._prefix:
            yield from self._entries(whole)
            return

        async def first_page(way: Way) -> tuple[dict[str, Any], Reply]:
            asked = whole if way else {"Prefix": folder, **_ONE_LEVEL}
            return asked, await self._page(asked)

        ways: list[Way] = [(Feature.PARTIAL_PREFIX,), ()]
        asked, page = block_on(self._support.first_accepted(ways, first_page))
        if asked is whole:
            yield from self._entries(asked, page)
            return
        root = str(S3Url(self._bucket, ""))
        for each in self._entries(asked, page):
            key = each.url.removeprefix(root)
            if not key.startswith(self._prefix):
                continue
            if recursive and key.endswith("/"):
                yield from self._entries({"Prefix": key})
            else:
                yield each

    def entries_after(self, url: str) -> Iterator[ObjectInfo] | None:
        """None if the server cannot skip ahead. The first call must name an object that exists."""
        support = self._support
        if folder_of(self._prefix) != self._prefix and support.lacks(Feature.PARTIAL_PREFIX):
            return None
        start = {"StartAfter": url.removeprefix(str(S3Url(self._bucket, "")))}
        if Feature.START_AFTER not in support.found:
            support.found.setdefault(Feature.START_AFTER, self._skips_ahead(url, start))
        if support.lacks(Feature.START_AFTER):
            return None
        return self._entries({"Prefix": self._prefix}, start=start)

    def _skips_ahead(self, url: str, start: dict[str, str]) -> bool:
        try:
            page = block_on(self._page({"Prefix": self._prefix, "MaxKeys": 1, **start}))
        except unless_interrupt(TransferError) as error:
            if is_refusal(error):
                return False
            raise
        return all(each.url > url for each in objects_in(self._bucket, page))

    def _entries(
        self, asked: dict[str, Any], page: Reply | None = None, start: dict[str, str] | None = None
    ) -> Iterator[ObjectInfo]:
        """`page` is the first, if it has been fetched."""
        page = page or block_on(self._page(asked | (start or {})))
        url_of = functools.partial(S3Url, self._bucket)
        start_of_urls = str(url_of(asked["Prefix"]))
        while True:
            objects = objects_in(self._bucket, page)
            names = (str(url_of(each["Prefix"])) for each in page.get("CommonPrefixes", ()))
            for info in heapq.merge(objects, map(folder_info, names), key=lambda info: info.url):
                # A gateway that drops the query lists the whole bucket, which a caller may delete.
                if not info.url.startswith(start_of_urls):
                    why = f"the server has listed {info.url!r}, which is not under the prefix"
                    raise self._new_context().error(TransferError, why)
                yield info
            if not page["IsTruncated"]:
                return
            following = {"ContinuationToken": str(page["NextContinuationToken"])}
            page = block_on(self._page(asked | following))

    async def _page(self, asked: dict[str, Any]) -> Reply:
        context = self._new_context()
        page = await perform(self._s3, context, "list_objects_v2", **asked)
        token = page.get("NextContinuationToken")
        stuck = page.get("IsTruncated") and token in {None, asked.get("ContinuationToken")}
        if stuck or not is_well_formed(page):
            raise context.error(TransferError, "the listing is not one that S3 would give")
        return page
