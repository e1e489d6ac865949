"""`safeclient ls`: the objects and folders under a prefix."""

import argparse
import functools
import json

from safeclient._backends.base import ObjectInfo
from safeclient._cli.connection import add_connection_arguments, fetcher_from, parse_url
from safeclient._errors import NotFoundError
from safeclient._fetcher.base import list_whole, requests_of
from safeclient._util.sizes import format_size
from safeclient._util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a bucket, a folder, or the start of keys")
    parser.add_argument("-r", "--recursive", action="store_true", help="the objects at all levels")
    parser.add_argument("--json", action="store_true", help="one JSON object to a line")
    add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    fetcher = fetcher_from(arguments)
    url = parse_url(requests_of(fetcher), arguments.url, as_prefix=True)
    show = _as_json if arguments.json else _as_text
    list_prefix = functools.partial(fetcher.list, recursive=False)
    if arguments.recursive:
        list_prefix = functools.partial(list_whole, fetcher)
    for prefix in dict.fromkeys([str(url).removesuffix("/") + "/", str(url)]):
        info = None
        for info in list_prefix(prefix):
            print(show(info))
        if info or getattr(url, "key", None) == "":  # an empty bucket is no error
            return 0
    raise NotFoundError(f"there are no objects under {url}")


def _as_text(info: ObjectInfo) -> str:
    if not info.modified and info.url.endswith("/"):
        return f"{'folder':>30}  {printable(info.url)}"
    time = f"{info.modified.astimezone():%Y-%m-%d %H:%M:%S}" if info.modified else ""
    return f"{time:19} {format_size(info.size):>10}  {printable(info.url)}"


def _as_json(info: ObjectInfo) -> str:
    modified = info.modified and info.modified.isoformat()
    return json.dumps({"url": info.url, "size": info.size, "etag": info.etag, "modified": modified})
