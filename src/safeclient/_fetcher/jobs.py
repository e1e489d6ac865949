"""A fetcher's methods as jobs of a batch.

On the I/O loop, the method's own coroutine runs. A subclass's method may block, so it gets a
thread. Outside the loop, each of these is a plain call of the public method.
"""

# ruff: noqa: SLF001

from typing import Any

from safeclient._backends.base import ObjectInfo
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import current
from safeclient._fetcher.base import BaseFetcher, overrides, writes_of
from safeclient._transfer.ranges import Slice


async def get(fetcher: BaseFetcher, url: str) -> bytes:
    if _stays_on_loop(fetcher, "get"):
        return await fetcher._reads.fetch(url)
    return await in_thread(lambda: fetcher.get(url))


async def get_ranges(fetcher: BaseFetcher, url: str, slices: list[Slice]) -> list[bytes]:
    if _stays_on_loop(fetcher, "get_ranges"):
        return await fetcher._reads.fetch_slices(url, slices)
    return await in_thread(lambda: fetcher.get_ranges(url, slices))


async def stat(fetcher: BaseFetcher, url: str) -> ObjectInfo:
    if _stays_on_loop(fetcher, "stat"):
        return await fetcher._stat(url)
    return await in_thread(lambda: fetcher.stat(url))


async def exists(fetcher: BaseFetcher, url: str) -> bool:
    if _stays_on_loop(fetcher, "exists"):
        return await fetcher._exists(url)
    return await in_thread(lambda: fetcher.exists(url))


async def put(
    fetcher: BaseFetcher, url: str, data: Any, overwrite: bool, options: dict[str, Any]
) -> None:
    if _stays_on_loop(fetcher, "put"):
        writes = writes_of(fetcher)
        return await writes.put(url, data, writes.options(options, overwrite))
    await in_thread(lambda: fetcher.put(url, data, overwrite=overwrite, **options))


async def copy(fetcher: BaseFetcher, source: str, url: str, options: dict[str, Any]) -> None:
    if _stays_on_loop(fetcher, "copy"):
        writes = writes_of(fetcher)
        return await writes.copy(source, url, writes.options(options))
    await in_thread(lambda: fetcher.copy(source, url, **options))


def _stays_on_loop(fetcher: BaseFetcher, name: str) -> bool:
    return current.lane is not None and not overrides(fetcher, name)
