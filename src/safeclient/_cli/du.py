"""`safeclient du`: how much lies under a prefix, and in each of its folders."""

import argparse
import collections
import contextlib
import json
import os
from collections.abc import Iterator

from safeclient._cli.connection import add_connection_arguments, fetcher_from, files_in, parse_url
from safeclient._cli.copying import counted
from safeclient._errors import AccessDeniedError, NotFoundError
from safeclient._fetcher.base import list_whole, requests_of
from safeclient._fetcher.folders.tree import Tree
from safeclient._util.sizes import format_size
from safeclient._util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a bucket, a folder or an object")
    parser.add_argument("--json", action="store_true", help="one JSON object to a line")
    add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    fetcher = fetcher_from(arguments)
    parsed = parse_url(requests_of(fetcher), arguments.url, as_prefix=True)
    tree, url = Tree(fetcher, arguments.url), str(parsed)
    sizes, counts = collections.Counter[str](), collections.Counter[str]()
    for name, size in _sizes(tree):
        folder, slash, _ = name.partition("/")
        for each in [tree.root, tree.url(folder + slash)] if slash else [tree.root]:
            sizes[each] += size
            counts[each] += 1
    rows = [*sorted(counts.keys() - {tree.root}), tree.root]
    if not tree.is_bucket:  # which may be empty
        with contextlib.suppress(NotFoundError, *[AccessDeniedError] * bool(counts)):
            if not (url.endswith("/") or (tree.is_local and counts)):  # a key can be both
                rows, sizes[url] = [url, *rows] if counts else [url], fetcher.stat(url).size
                counts[url] = 1
        if not counts:
            raise NotFoundError(f"there are no objects under {url}")
    for each in rows:
        if arguments.json:
            print(json.dumps({"url": each, "size": sizes[each], "files": counts[each]}))
        else:
            print(f"{format_size(sizes[each]):>10} {counted(counts[each]):>16}  {printable(each)}")
    return 0


def _sizes(tree: Tree) -> Iterator[tuple[str, int]]:
    """A bucket's listing is not kept, since it may have any length."""
    if not tree.is_local:
        for info in files_in(list_whole(tree.fetcher, tree.root)):
            yield info.url.removeprefix(tree.root), info.size
    elif os.path.isdir(tree.root):
        contents = tree.contents()
        for error in contents.unreadable.values():
            raise error
        yield from ((name, entry.size) for name, entry in contents.files.items())
