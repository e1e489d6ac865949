"""`safeclient cache info|warm|verify|clear`. All of them work beside a running job."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from safeclient._cache import policy, upkeep
from safeclient._cache.cache import Cache
from safeclient._cache.layout import Layout, charge
from safeclient._cache.stats import read_stats
from safeclient._cache.store import Store
from safeclient._cli.connection import add_connection_arguments, fetcher_from
from safeclient._cli.url_file import read_urls
from safeclient._errors import InvalidArgumentError, NoSpaceError, NotFoundError
from safeclient._fetcher.fetcher import S3Fetcher
from safeclient._s3.url import is_s3
from safeclient._shared_list.shared_list import SharedList
from safeclient._sizes import format_size
from safeclient._text import printable

_MOST_THREADS = 256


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
    arguments.directory = os.path.abspath(os.path.expanduser(arguments.directory))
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
    return Progress(*columns, console=Console(stderr=True), transient=True)


def _objects(count: int) -> str:
    return f"{count:,} object{'s' * (count != 1)}"


def _info(arguments: argparse.Namespace) -> int:
    stats = read_stats(_existing(arguments.directory))
    if arguments.json:
        print(json.dumps(dataclasses.asdict(stats)))
        return 0
    limit = format_size(stats.limit) if stats.limit else "a limit that the next job will set"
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
    listed = None if is_s3(source) else SharedList(read_urls(source))
    cache = Cache(arguments.directory, arguments.limit or _limit_of(arguments.directory))
    fetcher = fetcher_from(arguments, cache)
    urls = _under(source, fetcher) if listed is None else listed
    with _progress() as progress:
        warming = _Warming(fetcher, cache, progress, len(listed) if listed else None)
        finished = warming.run(urls, arguments.concurrency)
    if not warming.count + warming.failed:
        raise NotFoundError(f"there are no objects in {source}")
    full = "" if finished else " Stopped there, since the cache is full."
    failed = f" {warming.failed:,} failed." if warming.failed else ""
    print(f"Cached {_objects(warming.count)}, {format_size(warming.size)}.{full}{failed}")
    return 1 if warming.failed else 0


def _under(prefix: str, fetcher: S3Fetcher) -> Iterable[str]:
    """Leaves out the empty objects that consoles make to stand for folders."""
    return (one.url for one in fetcher.list(prefix) if one.size or not one.url.endswith("/"))


def _limit_of(directory: str) -> int:
    try:
        limit = read_stats(_existing(directory)).limit
    except NotFoundError:
        limit = 0
    if not limit:
        raise InvalidArgumentError(f"{directory} has no limit yet: give one, like --limit 50gb")
    return limit


class _Warming:
    def __init__(
        self, fetcher: S3Fetcher, cache: Cache, progress: Progress, total: int | None
    ) -> None:
        self.count = self.failed = self.size = 0
        self._charged = 0
        self._fetcher, self._cache, self._progress = fetcher, cache, progress
        self._task = progress.add_task("Warming", total=total)

    def run(self, urls: Iterable[str], concurrency: int) -> bool:
        """False if it stopped because more objects would only push these out."""
        pending: set[Future[int]] = set()
        with ThreadPoolExecutor(concurrency) as pool:
            for url in urls:
                while pending and (len(pending) >= concurrency or not self._fits(len(pending) + 1)):
                    done, pending = wait(pending, return_when=FIRST_COMPLETED)
                    self._collect(done)
                if self.count and not self._fits(1):
                    return False
                pending.add(pool.submit(self._fetch, url))
            self._collect(pending)
        return True

    def _fits(self, more: int) -> bool:
        """Whether that many more objects of the mean size would be kept. Unknown at first."""
        if not self.count:
            return False
        capacity = upkeep.capacity(self._cache._store)
        return policy.may_reside(more * self._charged // self.count, capacity, self._charged, 0, 0)

    def _fetch(self, url: str) -> int:
        with self._fetcher.local_path(url) as path:
            return path.stat().st_size

    def _collect(self, done: Iterable[Future[int]]) -> None:
        for future in done:
            try:
                size = future.result()
            except (NotFoundError, NoSpaceError, InvalidArgumentError) as error:
                # These concern one object. Any other error would repeat for all that follow.
                self.failed += 1
                print(f"safeclient: {printable(str(error))}", file=sys.stderr)
            else:
                self.count += 1
                self.size += size
                self._charged += charge(size or 1)
            self._progress.advance(self._task)
