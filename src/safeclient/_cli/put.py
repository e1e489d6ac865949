"""`safeclient put`: copy a file, a folder or standard input."""

import argparse
import functools
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from safeclient._backends.base import WriteOptions, refuse_to_write
from safeclient._backends.file_source import file_source
from safeclient._backends.stores import scheme_of
from safeclient._cache.cache import open_keeping_limit, resolve_directory
from safeclient._cli.cache import existing_cache
from safeclient._cli.connection import add_connection_arguments, fetcher_from, parse_url
from safeclient._cli.copying import Copy, LocalDestination, Progress, copy_all
from safeclient._errors import InvalidArgumentError, NotFoundError
from safeclient._fetcher.base import requests_of, writes_of
from safeclient._fetcher.writes import ObjectOptions, Writes
from safeclient._interrupts import ignoring
from safeclient._local_files import local_tree
from safeclient._transfer.upload import refuse_a_folder
from safeclient._transfer.writer import ObjectWriter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a file, a folder, or - for standard input"
    )
    parser.add_argument(
        "url", metavar="URL", help="the object, or a prefix: one for a file has to end in /"
    )
    parser.add_argument("--no-overwrite", action="store_true", help="fail where an object exists")
    parser.add_argument("--cache-dir", metavar="DIR", help="a cache to drop the old copies from")
    group = parser.add_argument_group("for each object")
    group.add_argument("--content-type", metavar="TYPE")
    group.add_argument("--storage-class", metavar="CLASS", help="such as STANDARD_IA")
    group.add_argument("--encryption", metavar="KIND", help="AES256, aws:kms or aws:kms:dsse")
    group.add_argument("--kms-key-id", metavar="KEY")
    for flag, name in {"--tag": "tags", "--metadata": "metadata"}.items():
        group.add_argument(
            flag, dest=name, type=_pair, action="append", default=[], metavar="NAME=VALUE"
        )
    add_connection_arguments(parser)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def run(arguments: argparse.Namespace) -> int:
    if scheme_of(arguments.source):
        raise InvalidArgumentError("put takes the local file or folder first, and then the URL")
    cache = None
    if arguments.cache_dir:
        existing_cache(str(resolve_directory(arguments.cache_dir)))
        cache = open_keeping_limit(arguments.cache_dir)
    fetcher, overwrite = fetcher_from(arguments, cache), not arguments.no_overwrite
    given = {name: getattr(arguments, name) for name in ObjectOptions.__annotations__}
    given |= {"tags": dict(arguments.tags), "metadata": dict(arguments.metadata)}
    writes = writes_of(fetcher)
    options = writes.options(given, overwrite)
    url = str(parse_url(requests_of(fetcher), arguments.url, as_prefix=True))
    context = requests_of(fetcher).contexts(url, as_prefix=True)()
    if context.backend.is_read_only:
        refuse_to_write(context)
    if arguments.source == "-":
        refuse_a_folder(context)
        with writes.open(url, options, None, ObjectWriter) as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        return 0
    return copy_all(functools.partial(_upload, writes, options), _plan(arguments.source, url))


def _plan(source: str, url: str) -> Iterable[Copy]:
    if not os.path.isdir(source):
        return [
            _file(source, url + local_tree.key_of(Path(source).name) if url.endswith("/") else url)
        ]
    copies = _walk(source, url.removesuffix("/") + "/")
    if not scheme_of(url):
        copies = map(LocalDestination(url, source).checked, copies)
    first = next(copies, None)
    if first is None:
        raise NotFoundError(f"there are no files under {source}")
    return itertools.chain([first], copies)


def _walk(folder: str, prefix: str) -> Iterator[Copy]:
    start = len(os.path.join(folder, ""))
    for found in local_tree.walk(folder, follow_links=True):
        if found.error:
            yield Copy(found.path, prefix, refusal=found.error)
        elif not found.is_folder:
            yield _file(found.path, prefix + local_tree.key_of(found.path[start:]))


def _file(path: str, url: str) -> Copy:
    with ignoring(OSError):
        return Copy(path, url, os.path.getsize(path))
    return Copy(path, url)


async def _upload(writes: Writes, options: WriteOptions, copy: Copy, on_progress: Progress) -> int:
    with file_source(copy.source) as source:
        await writes.upload(copy.destination, source, options, on_progress)
    return source.size
