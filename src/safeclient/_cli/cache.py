"""`safeclient cache info|warm|verify|clear`. All of them work beside a running job."""

import argparse
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from safeclient._backends.stores import is_web, shown
from safeclient._cache import maintenance
from safeclient._cache.cache import Cache, resolve_directory, store_of
from safeclient._cache.layout import Layout
from safeclient._cache.ledger.header import NO_LIMIT
from safeclient._cache.stats import read_stats
from safeclient._cache.store import Store
from safeclient._cache.warm import Warmer
from safeclient._cli.connection import (
    add_connection_arguments,
    fetcher_from,
    files_in,
    parse_url,
    read_urls,
)
from safeclient._cli.copying import print_error, progress_bar
from safeclient._concurrency.thread_pool import MOST_THREADS
from safeclient._errors import (
    CacheError,
    CredentialsError,
    InvalidArgumentError,
    NoProgressError,
    NotFoundError,
)
from safeclient._fetcher.base import list_whole, requests_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._transfer.bulk import run_all, threaded
from safeclient._util.sizes import format_size
from safeclient._util.text import printable
from safeclient._util.variables import CACHE_LIMIT, first_set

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
    warm.add_argument("source", metavar="SOURCE", help="a prefix in any store, or a file of URLs")
    warm.add_argument(
        "--limit",
        metavar="SIZE",
        help=f"like 50gb (default: ${CACHE_LIMIT}, or the folder's limit)",
    )
    warm.add_argument("--concurrency", type=int, default=32, metavar="N", help="(default: 32)")
    warm.add_argument(
        "--ignore-signatures", action="store_true", help="for a job whose Fetcher does the same"
    )
    add_connection_arguments(warm)


def run(arguments: argparse.Namespace) -> int:
    arguments.directory = str(resolve_directory(arguments.directory))
    return int(arguments.action(arguments))


def existing_cache(directory: str) -> Store:
    layout = Layout(directory)
    if os.path.isdir(directory):
        layout.check_format()
    if not os.path.isdir(layout.root):
        raise NotFoundError(f"there is no cache in {directory}")
    return Store(directory, limit=0)


def _progress() -> Progress:
    return progress_bar(
        "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    )


def _objects(count: int) -> str:
    return f"{count:,} object{'s' * (count != 1)}"


def _info(arguments: argparse.Namespace) -> int:
    stats = read_stats(existing_cache(arguments.directory))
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
    store = existing_cache(arguments.directory)
    checked = damaged = 0
    with _progress() as progress:
        task = progress.add_task("Verifying", total=read_stats(store).entries)
        for whole in maintenance.verify(store):
            checked += 1
            damaged += not whole
            progress.advance(task)
    outcome = f"{damaged:,} damaged and dropped" if damaged else "none damaged"
    print(f"Checked {_objects(checked)}: {outcome}.")
    return 1 if damaged else 0


def _clear(arguments: argparse.Namespace) -> int:
    deleted, pinned = maintenance.clear(existing_cache(arguments.directory))
    later = f" {pinned:,} in use will be deleted later, and not served again." if pinned else ""
    print(f"Deleted {_objects(deleted)}.{later}")
    return 0


def _warm(arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.concurrency <= MOST_THREADS:
        raise InvalidArgumentError(f"--concurrency must be from 1 to {MOST_THREADS}")
    source, fetcher = arguments.source, fetcher_from(arguments)
    requests = requests_of(fetcher)
    # Read to its end first, so that a bad line is reported before anything is downloaded.
    listed = None if "://" in source else _distinct(source, requests)
    prefix = "" if listed else str(parse_url(requests, source, as_prefix=True))
    if is_web(source):
        raise InvalidArgumentError(f"{prefix} cannot be listed: put its URLs in a file")
    limit = arguments.limit
    if limit is None and not first_set(os.environ, CACHE_LIMIT):
        limit = _limit_of(arguments.directory)
    store = store_of(Cache(arguments.directory, limit, "lru"))
    warmer = Warmer(store)

    def add(url: str) -> None:
        if not warmer.is_full:
            origin = requests.origin(url, store)
            warmer.add(origin.name, origin, requests.timeout)

    with _progress() as progress:
        bar = progress.add_task("Warming", total=len(listed) if listed else None)
        urls = itertools.takewhile(
            lambda _: not warmer.is_full, listed or _under(prefix, fetcher, store)
        )

        def on_error(error: BaseException) -> None:
            print_error(progress, error)
            progress.advance(bar)

        added, failed = run_all(
            threaded(add),
            urls,
            arguments.concurrency,
            lambda _: progress.advance(bar),
            on_error,
            _WOULD_FAIL_THE_REST,
        )
    if not added + failed:
        raise NotFoundError(f"there are no objects in {shown(source)}")
    count, size = warmer.kept()
    full = " Stopped there, since the cache is full." if warmer.is_full else ""
    failures = f" {failed:,} failed." if failed else ""
    print(f"Cached {_objects(count)}, {format_size(size)}.{full}{failures}")
    return 1 if failed else 0


def _distinct(path: str, requests: Requests) -> list[str]:
    return list({requests.cache_name(url): url for url in read_urls(path, requests)}.values())


def _under(prefix: str, fetcher: S3Fetcher, store: Store) -> Iterable[str]:
    listing = requests_of(fetcher).checking_cache(list_whole(fetcher, prefix), store)
    return (info.url for info in files_in(listing))


def _limit_of(directory: str) -> int:
    try:
        limit = read_stats(existing_cache(directory)).limit
    except NotFoundError:
        limit = 0
    if not limit:
        raise InvalidArgumentError(f"{directory} has no limit yet: give one, like --limit 50gb")
    return limit
