"""`safeclient index`: count the samples of shards, and store how they are cut into blocks."""

import argparse

import rich.progress

from safeclient._backends.stores import shown
from safeclient._cli.connection import add_connection_arguments, fetcher_from
from safeclient._cli.copying import progress_bar
from safeclient._errors import AlreadyExistsError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.any_store import Fetcher
from safeclient._shards.formats.tokens import Tokens
from safeclient._shards.index import ShardIndex
from safeclient._shards.shards import Settings, Shards
from safeclient._shards.source import patterns_in
from safeclient._util.text import printable

_LARGEST_INDEX = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="+", metavar="SOURCE", help="a prefix, a folder, or a pattern in quotes"
    )
    parser.add_argument("--out", required=True, metavar="URL", help="where to store the index")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format", choices=["mds", "tar", "parquet", "jsonl"], help="by default the names tell it"
    )
    formats.add_argument(
        "--tokens", nargs=2, metavar=("DTYPE", "LENGTH"), help="for token files, as in Tokens"
    )
    parser.add_argument("--stride", type=int, help="for token files, as in Tokens")
    add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    fetcher = fetcher_from(arguments)
    settings = Settings(patterns_in(arguments.source), _format(arguments))
    _check_destination(fetcher, arguments.out)
    columns = rich.progress.BarColumn(), rich.progress.DownloadColumn(binary_units=True)
    with progress_bar(*columns, rich.progress.TimeRemainingColumn()) as progress:
        bar = progress.add_task("", total=None)
        shards = Shards(
            settings, fetcher, lambda size, total: progress.update(bar, advance=size, total=total)
        )
    index = shards.index
    fetcher.put(arguments.out, index.pack())
    where = printable(shown(arguments.out))
    print(f"{len(index):,} samples in {len(index.names):,} {index.format} shards: wrote {where}")
    return 0


def _format(arguments: argparse.Namespace) -> Tokens | str | None:
    if not arguments.tokens:
        if arguments.stride:
            raise InvalidArgumentError("--stride needs --tokens")
        return str(arguments.format) if arguments.format else None
    dtype, length = arguments.tokens
    if not length.isdecimal():
        raise InvalidArgumentError("write --tokens like this: --tokens uint16 2049")
    return Tokens(dtype, int(length), stride=arguments.stride)


def _check_destination(fetcher: Fetcher, url: str) -> None:
    """Before the long scan. An older index is replaced, but no other file."""
    try:
        size = fetcher.stat(url).size
    except NotFoundError:
        return
    try:
        ShardIndex.unpack(fetcher.get(url) if size < _LARGEST_INDEX else b"", url)
    except InvalidArgumentError:
        raise AlreadyExistsError(
            f"{shown(url)} exists and is not an index: remove it, or choose another --out"
        ) from None
