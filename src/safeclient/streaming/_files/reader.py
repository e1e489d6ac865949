"""The files that samples point to: where each is, and reading it through the cache."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safeclient
from safeclient._cache.cache import store_of
from safeclient._cache.layout import charge
from safeclient._cache.origin import Origin
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    InvalidArgumentError,
    NoProgressError,
    NoSpaceError,
    NotFoundError,
    releasing_frames,
)
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.s3 import local_files
from safeclient._fetcher.snapshot import Snapshot, held_in
from safeclient._job.job_counters import waiting
from safeclient._job.pickling import unwrapped
from safeclient._look_ahead.window import Window, fetch_in_order
from safeclient._migrations import sample_files_state
from safeclient.streaming._download import (
    Downloader,
    as_streaming_reads,
    scheme_of,
    shown,
    with_retries,
    without_file_scheme,
)
from safeclient.streaming._files.origin import HookOrigin
from safeclient.streaming._shards.table import PINNING_BYTE, ShardTable

_READS_AT_ONCE = 16
_SECONDS_TO_HOLD_AND_WAIT = 1.0
_WAY_OUT = "give the dataset revalidate_after=SECONDS."


@dataclass
class SampleFiles:
    remote: str
    columns: Mapping[str, str]
    cache: "safeclient.Cache"
    downloader: Downloader
    download_retry: int
    timeout: float
    full_urls: bool = False

    def __post_init__(self) -> None:
        if self.downloader.hook is None:
            self.remote = as_streaming_reads(without_file_scheme(self.remote))
        self._s3 = None
        if self.full_urls and self.downloader == Downloader():
            self.downloader = Downloader(safeclient.Fetcher())
        if (
            self.full_urls
            and not self.downloader.uses_a_fetcher_for("https://")
            and not self.downloader.hook
        ):
            raise InvalidArgumentError("full_urls needs a safeclient.Fetcher, and not an S3Fetcher")
        if self.downloader.uses_a_fetcher_for(self.remote):
            self._s3 = self.downloader.fetcher or safeclient.S3Fetcher()
            requests_of(self._s3).prepare_for_workers(self.remote)
        # An estimate for pacing, so a lost update does no harm.
        self.typical_size = 0.0

    def __getstate__(self) -> Any:
        """Plain data, in which the downloader is the arguments that chose it."""
        state = vars(self) | {"downloader": self.downloader.as_arguments()}
        return self.downloader.withholding_secret(state, "remote")

    def __setstate__(self, state: dict[str, Any]) -> None:
        downloader = Downloader.named_in(sample_files_state(state)["downloader"])
        vars(self).update(state, remote=unwrapped(state["remote"]), downloader=downloader)

    def urls_of(self, sample: Mapping[str, Any]) -> list[str]:
        values = [self._value(sample, column) for column in self.columns]
        return [self._url(path) for value in values for path in _as_list(value)]

    @releasing_frames
    @waiting
    def fill(self, sample: dict[str, Any], pins: ExitStack | None, table: ShardTable) -> None:
        """Add the content columns: bytes, or paths that stay valid until `pins` is closed."""
        values = {target: self._value(sample, column) for column, target in self.columns.items()}
        urls = self.urls_of(sample)
        contents = iter(self._read_all(urls) if pins is None else self._pin_all(urls, pins, table))
        for target, value in values.items():
            several = isinstance(value, list | tuple)
            sample[target] = [next(contents) for _ in value] if several else next(contents)

    def name_of(self, url: str) -> str:
        """A file's name in the cache."""
        requests = self._requests_for(url)
        return requests.cache_name(url) if requests else url

    async def locate(self, url: str) -> tuple[str, Origin]:
        """A file's name in the cache, and where it comes from."""
        if not (requests := self._requests_for(url)):
            return url, HookOrigin(url, self.downloader, self.timeout)
        store = store_of(self.cache)
        held = held_in(Snapshot(_WAY_OUT, store.began).url(url), store)
        origin = await requests.origin_of(requests.context_for(url, self.timeout), store, held)
        return origin.name, origin

    def _requests_for(self, url: str) -> Requests | None:
        """None if a download function fetches it."""
        fetcher = self._s3
        if self.full_urls:
            fetcher = self.downloader.fetcher if self.downloader.uses_a_fetcher_for(url) else None
        if not fetcher and (self.downloader.hook is not None or scheme_of(url)):
            return None
        return requests_of(fetcher or local_files)

    def _read_all(self, urls: list[str]) -> list[bytes]:
        """Concurrently, because under random access nothing has been prefetched."""
        if len(urls) == 1:
            return [self._read(urls[0])]
        window = Window(self._read, _READS_AT_ONCE)
        return [task.result() for task in fetch_in_order(window, urls, len(urls))]

    def _read(self, url: str) -> bytes:
        name, origin = block_on(self.locate(url))
        store = store_of(self.cache)
        if (content := store.peek(name, origin.reader)) is None:
            content = with_retries(
                lambda: block_on(store.get(name, origin, self.timeout)), self.download_retry
            )
        self._note_size(len(content))
        return content

    def _pin_all(self, urls: list[str], pins: ExitStack, table: ShardTable) -> list[Path]:
        """Readers that held some files and waited for more room could all wait for each other.

        So one that finds no room lets go, and only one at a time on the node holds and waits.
        """
        with ExitStack() as held:
            paths = [self._pin(url, held, self.timeout) for url in urls[:1]]
            with suppress(NoSpaceError, NoProgressError):
                paths += [self._pin(url, held, _SECONDS_TO_HOLD_AND_WAIT) for url in urls[1:]]
                pins.push(held.pop_all())
                return paths
        with table.state.lock(PINNING_BYTE):
            return [self._pin(url, pins, self.timeout) for url in urls]

    def _pin(self, url: str, pins: ExitStack, timeout: float) -> Path:
        name, origin = block_on(self.locate(url))
        store = store_of(self.cache)
        path = with_retries(
            lambda: pins.enter_context(store.pin(name, origin, timeout)), self.download_retry
        )
        self._note_size(path.stat().st_size)
        return path

    def _note_size(self, size: int) -> None:
        self.typical_size += (charge(size) - self.typical_size) / (16 if self.typical_size else 1)

    def _value(self, sample: Mapping[str, Any], column: str) -> Any:
        if column not in sample:
            raise InvalidArgumentError(
                f"The samples have no column {column!r}, only {sorted(sample)}. "
                "Name the path columns in file_columns."
            )
        return sample[column]

    def _url(self, path: Any) -> str:
        if path in (None, ""):
            raise NotFoundError(
                f"A sample's path is empty{self.remote and f', under {shown(self.remote)}'}"
            )
        if not isinstance(path, str):
            raise InvalidArgumentError(f"A path column must hold text or a list, not {type(path)}")
        if self.full_urls and scheme_of(path.strip()) not in ("", "file"):
            return path.lstrip()
        if not self.remote:
            raise InvalidArgumentError(
                f"With full_urls and no extra_remote, a path must be a store's URL: {shown(path)!r}"
            )
        climbs = scheme_of(self.remote) in ("", "file") and ".." in path.split("/")
        if climbs or path.startswith("/") or scheme_of(path):
            raise InvalidArgumentError(
                f"A sample's path must be relative to extra_remote and stay inside it: "
                f"{shown(path)!r}. For URLs of a store, pass full_urls=True."
            )
        return os.path.join(self.remote, path)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
