"""`safeclient get`: copy an object, a prefix or a file's list of URLs."""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import is_web, scheme_of, shown
from safeclient._cli.connection import (
    add_connection_arguments,
    fetcher_from,
    files_in,
    parse_url,
    read_urls,
)
from safeclient._cli.copying import Copy, LocalDestination, Progress, copy_all
from safeclient._concurrency.loop import in_thread
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    SafeClientError,
)
from safeclient._fetcher.base import list_whole, requests_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._local_files.local_tree import as_local_path, file_name
from safeclient._transfer import download


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="URL", help="an object, a prefix, or a file with one URL to a line"
    )
    parser.add_argument(
        "destination",
        metavar="DEST",
        nargs="?",
        default=".",
        help="a folder; for one object also a file name, or - for standard output (default: .)",
    )
    add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    fetcher = fetcher_from(arguments)
    if arguments.destination == "-":
        return _to_standard_output(fetcher, arguments.source)
    advice = "to copy between stores, use `safeclient get URL - | safeclient put - URL`"
    source, destination = arguments.source, as_local_path("DEST", arguments.destination, advice)
    if not scheme_of(source) and os.path.exists(source):
        copies = _from_a_list(requests_of(fetcher), source, Path(destination))
    else:
        copies = _from_a_url(fetcher, source, destination)
    return copy_all(functools.partial(_download, fetcher, source), copies)


def _to_standard_output(fetcher: S3Fetcher, url: str) -> int:
    parse_url(requests_of(fetcher), url)
    with fetcher.open(url) as file:
        if not file.peek(1) and _is_a_folder(fetcher, url):
            raise InvalidArgumentError(f"{url} is a folder: give a folder to save it in, not -")
        shutil.copyfileobj(file, sys.stdout.buffer)
    return 0


def _is_a_folder(fetcher: S3Fetcher, url: str) -> bool:
    """An object's name can be a folder's too, as Hadoop's empty markers are."""
    if is_web(url):
        return False
    new_context = requests_of(fetcher).contexts(url.removesuffix("/") + "/", as_prefix=True)
    # One who may only read can still get a file.
    with contextlib.suppress(AccessDeniedError, NotFoundError):
        return any(new_context().backend.list(new_context, recursive=False, page_size=1))
    return False


def _check_is_a_folder(target: Path) -> None:
    if target.exists() and not target.is_dir():
        raise InvalidArgumentError(f"cannot copy many objects to {target}: it is not a folder")


def _from_a_url(fetcher: S3Fetcher, source: str, destination: str) -> Iterator[Copy]:
    target, requests = Path(destination), requests_of(fetcher)
    url = str(parse_url(requests, source, as_prefix=True))
    missing: SafeClientError = NotFoundError(f"there are no objects under {url}")
    names_an_object = not url.endswith("/") or is_web(source)
    if names_an_object:
        try:
            size = None if is_web(source) else fetcher.stat(source).size  # the web has no folders
        except NotFoundError as error:
            missing = error
        else:
            if size != 0 or not _is_a_folder(fetcher, source):
                return iter([_one_object(requests, source, destination, size)])
        url = f"{url}/"
    files = files_in(list_whole(fetcher, url))
    try:
        first = next(files, None)
    except (AccessDeniedError, NotFoundError):
        if not names_an_object:
            raise
        first = None
    if first is None:
        raise missing
    _check_is_a_folder(target)
    local = LocalDestination(target, None if scheme_of(url) else url)
    return (
        local.checked(
            _inside(target, file_name(info.url.removeprefix(url)), info.url, info.size, why)
        )
        for info, why in _without_markers(itertools.chain([first], files))
    )


def _one_object(requests: Requests, url: str, destination: str, size: int | None) -> Copy:
    target = Path(destination)
    if target.is_dir() or destination.endswith("/"):
        return _inside(target, _name_of(requests, url).rpartition("/")[2], url, size)
    return _inside(target.parent, target.name, url, size)


def _without_markers(listing: Iterable[ObjectInfo]) -> Iterator[tuple[ObjectInfo, str]]:
    """Each object, and why it cannot be saved. An empty one with a folder's name only marks it."""
    waiting: list[ObjectInfo] = []  # "a" waits while "a.txt" passes, since "a/b" may still come
    for info in listing:
        while waiting and not waiting[-1].url < info.url < f"{waiting[-1].url}/":
            earlier = waiting.pop()
            if not info.url.startswith(f"{earlier.url}/"):
                yield earlier, ""
            elif earlier.size:
                yield earlier, "a folder has the same name. Get this object under another name"
        waiting.append(info)
    for info in waiting:
        yield info, ""


def _from_a_list(requests: Requests, path: str, target: Path) -> Iterator[Copy]:
    _check_is_a_folder(target)
    by_name: dict[str, str] = {}
    for url in read_urls(path, requests):
        name = _name_of(requests, url)
        other = by_name.setdefault(name, url)
        if other != url and requests.cache_name(other) != requests.cache_name(url):
            raise InvalidArgumentError(
                f"{shown(other)} and {shown(url)} would both be saved as {name}"
            )
    local = LocalDestination(target, None)
    return (local.checked(_inside(target, name, url)) for name, url in by_name.items())


def _name_of(requests: Requests, url: str) -> str:
    """The bucket or host, and the key or path."""
    text = str(requests.parse(url))
    name = text.partition("://")[2] or text.lstrip("/")
    return file_name(urllib.parse.unquote(name.removesuffix("?...")) if is_web(url) else name)


def _inside(folder: Path, name: str, url: str, size: int | None = None, why_not: str = "") -> Copy:
    """The copy of `url` to `name` in the folder. A name from a key is not to be trusted."""
    path = folder / name
    if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        why_not = "its key has an empty, '.' or '..' part"
    elif not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        why_not = f"a link leads out of {folder}"
    refusal = InvalidArgumentError(f"skipped {shown(url)}: {why_not}") if why_not else None
    return Copy(url, str(path), size, refusal)


async def _download(fetcher: S3Fetcher, asked_for: str, copy: Copy, on_progress: Progress) -> int:
    url = copy.source
    context = requests_of(fetcher).context_for(url)
    context.on_progress = on_progress
    await download.save(context, copy.destination)
    if url == asked_for and copy.size and await in_thread(lambda: _is_a_folder(fetcher, url)):
        raise InvalidArgumentError(
            f"saved the object {url}, but skipped the folder of that name: get {url}/"
        )
    return os.path.getsize(copy.destination)
