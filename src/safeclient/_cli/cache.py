"""`safeclient cache info|warm|verify|clear`. All of them work beside a running job."""

import argparse
import dataclasses
import json
import os
import sys
import weakref
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from safeclient._backends.s3.url import S3Url, parse_prefix, parse_url
from safeclient._cache import upkeep
from safeclient._cache.cache import Cache, resolve_directory
from safeclient._cache.header import NO_LIMIT
from safeclient._cache.layout import Layout
from safeclient._cache.stats import read_stats
from safeclient._cache.store import Store
from safeclient._cache.warming import FullError, Warming
from safeclient._cli.connection import add_connection_arguments, fetcher_from
from safeclient._cli.url_file import read_urls
from safeclient._errors import (
    CacheError,
    CredentialsError,
    InvalidArgumentError,
    NoProgressError,
    NotFoundError,
    SafeClientError,
)
from safeclient._fetcher.fetcher import S3Fetcher
from safeclient._fetcher.origin import S3Origin
from safeclient._request.context import Call
from safeclient._util.sizes import format_size
from safeclient._util.text import printable

_MOST_THREADS = 256
_WOULD_FAIL_THE_REST = (CacheError, CredentialsError, NoProgressError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    parsers = {}
    for name, action, summary in [
        ("info", _info, "show what the cache holds, and its hits and misses"),
        ("warm", _warm, "download objects into the cache until it is full"),
        ("verify", _verify, "check every file against its checksum, and drop those that fail"),
        ("clear", _clear, "delete every cached object"),
    ]:
        parsers[name] = actions.add_parser(name, help=summary, description=summary)
        parsers[name].add_argument("directory", metavar="DIR")
        parsers[name].set_defaults(action=action)
    parsers["info"].add_argument("--json", action="store_true", help="print cache.stats() as JSON")
    warm = parsers["warm"]
    warm.add_argument("source", metavar="SOURCE", help="an s3:// prefix, or a file of URLs")
    warm.add_argument("--limit", metavar="SIZE", help="like 50gb (default: the folder's limit)")
    warm.add_argument("--concurrency", type=int, default=32, metavar="N", help="(default: 32)")
    add_connection_arguments(warm)


def run(arguments: argparse.Namespace) -> int:
    arguments.directory = str(resolve_directory(arguments.directory))
    return int(arguments.action(arguments))


def _existing(directory: str) -> Store:
    layout = Layout(directory)
    if os.path.isdir(directory):
        layout.check_format()
    if not os.path.isdir(layout.root):
        raise NotFoundError(f"there is no cache in {directory}")
    return Store(directory, limit=0)


def _progress() -> Progress:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _objects(count: int) -> str:
    return f"{count:,} object{'s' * (count != 1)}"


def _info(arguments: argparse.Namespace) -> int:
    stats = read_stats(_existing(arguments.directory))
    if arguments.json:
        print(json.dumps(dataclasses.asdict(stats)))
        return 0
    unset = {0: "a limit that the next job will set", NO_LIMIT: "no limit"}
    limit = unset.get(stats.limit) or format_size(stats.limit)
    for label, value in {
        "folder": printable(arguments.directory),
        "size": f"{format_size(stats.bytes)} of {limit}",
        "objects": f"{stats.entries:,}",
        "hits": f"{stats.hits:,} ({stats.hit_rate:.1%})",
        "misses": f"{stats.misses:,} ({stats.uncached:,} served uncached)",
        "evictions": f"{stats.evictions:,}",
        "prefetches": f"{stats.prefetches:,} ({stats.prefetches_evicted:,} evicted unread)",
    }.items():
        print(f"{label:<12}{value}")
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    store = _existing(arguments.directory)
    checked = damaged = 0
    with _progress() as progress:
        task = progress.add_task("Verifying", total=read_stats(store).entries)
        for whole in upkeep.verify(store):
            checked += 1
            damaged += not whole
            progress.advance(task)
    outcome = f"{damaged:,} damaged and dropped" if damaged else "none damaged"
    print(f"Checked {_objects(checked)}: {outcome}.")
    return 1 if damaged else 0


def _clear(arguments: argparse.Namespace) -> int:
    deleted, pinned = upkeep.clear(_existing(arguments.directory))
    later = f" {pinned:,} in use will be deleted later, and not served again." if pinned else ""
    print(f"Deleted {_objects(deleted)}.{later}")
    return 0


def _warm(arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.concurrency <= _MOST_THREADS:
        raise InvalidArgumentError(f"--concurrency must be from 1 to {_MOST_THREADS}")
    source = arguments.source
    # Read to its end first, so that a bad line is reported before anything is downloaded.
    listed = None if "://" in source else dict.fromkeys(map(parse_url, read_urls(source)))
    prefix = "" if listed else str(parse_prefix(source))
    limit = _limit_of(arguments.directory) if arguments.limit is None else arguments.limit
    fetcher = fetcher_from(arguments)
    warming = Warming(Cache(arguments.directory, limit, "lru")._store)
    with _progress() as progress:
        downloads = _Downloads(fetcher, warming, progress, len(listed) if listed else None)
        downloads.run(listed or _under(prefix, fetcher), arguments.concurrency)
    if not downloads.started:
        raise NotFoundError(f"there are no objects in {source}")
    count, size = warming.kept()
    full = " Stopped there, since the cache is full." if downloads.full else ""
    failed = f" {downloads.failed:,} failed." if downloads.failed else ""
    print(f"Cached {_objects(count)}, {format_size(size)}.{full}{failed}")
    return 1 if downloads.failed else 0


def _under(prefix: str, fetcher: S3Fetcher) -> Iterable[S3Url]:
    """Leaves out the empty objects that consoles make to stand for folders."""
    files = (one for one in fetcher.list(prefix) if one.size or not one.url.endswith("/"))
    return (parse_url(one.url) for one in files)


def _limit_of(directory: str) -> int:
    try:
        limit = read_stats(_existing(directory)).limit
    except NotFoundError:
        limit = 0
    if not limit:
        raise InvalidArgumentError(f"{directory} has no limit yet: give one, like --limit 50gb")
    return limit


class _Downloads:
    """One object's failure is reported and the rest go on, unless they would all meet it too."""

    def __init__(
        self, fetcher: S3Fetcher, warming: Warming, progress: Progress, total: int | None
    ) -> None:
        self.started = self.failed = 0
        self.full = False
        self._fetcher, self._warming, self._progress = fetcher, warming, progress
        self._task = progress.add_task("Warming", total=total)
        self._pending: set[Future[None]] = set()

    def run(self, urls: Iterable[S3Url], concurrency: int) -> None:
        calls: weakref.WeakSet[Call] = weakref.WeakSet()
        with ThreadPoolExecutor(concurrency) as pool:
            try:
                for url in urls:
                    self._wait_for_fewer_than(concurrency)
                    if self.full:
                        break
                    calls.add(call := self._fetcher._call(url))
                    origin = S3Origin(call)
                    future = pool.submit(self._warming.add, origin.name, origin, call.timeout)
                    self._pending.add(future)
                    self.started += 1
                self._wait_for_fewer_than(1)
            finally:
                for call in calls:
                    call.cancelled = True

    def _wait_for_fewer_than(self, count: int) -> None:
        while len(self._pending) >= count:
            for future in wait(self._pending, return_when=FIRST_COMPLETED).done:
                self._pending.remove(future)
                try:
                    future.result()
                except FullError:
                    self.full = True
                except _WOULD_FAIL_THE_REST:
                    raise
                except SafeClientError as error:
                    self.failed += 1
                    print(f"safeclient: {printable(str(error))}", file=sys.stderr)
                self._progress.advance(self._task)
