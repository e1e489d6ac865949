"""`safeclient rm`: remove an object, or a folder with all that is in it."""

import argparse
import contextlib
import os
from pathlib import Path

from safeclient._backends.base import refuse_to_write
from safeclient._cli.connection import add_connection_arguments, fetcher_from, parse_url
from safeclient._cli.copying import counted
from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.folders.tree import Tree, is_marker
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._util.sizes import format_size
from safeclient._util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="an object, or with -r a folder")
    parser.add_argument("-r", "--recursive", action="store_true", help="all that is in the folder")
    parser.add_argument("--whole-bucket", action="store_true", help="let -r empty a bucket")
    parser.add_argument("--dry-run", action="store_true", help="only print what would be removed")
    add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    fetcher = fetcher_from(arguments)
    parsed = parse_url(requests_of(fetcher), arguments.url, as_prefix=True)
    context, url = requests_of(fetcher).contexts(arguments.url, as_prefix=True)(), str(parsed)
    if context.backend.is_read_only:
        refuse_to_write(context)
    tree = Tree(fetcher, url)
    is_bucket, is_link = tree.is_bucket, tree.is_local and os.path.islink(Path(url))
    if is_link and not os.path.islink(url):
        raise InvalidArgumentError(f"{url} is a link: to remove it, write {Path(url)}")
    is_file = tree.is_local and (is_link or (os.path.exists(url) and not os.path.isdir(url)))
    if arguments.recursive and not is_file:
        # This is what a script's s3://bucket/$RUN comes to when the variable is not set.
        if is_bucket and not arguments.whole_bucket:
            raise InvalidArgumentError(f"{url} is a whole bucket: to empty it, add --whole-bucket")
        if tree.place == "/":
            raise InvalidArgumentError(f"{url} is the whole file system")
        is_only_a_folder = is_bucket or tree.is_local or url.endswith("/")  # a key can be both
        if _remove_folder(tree, arguments.dry_run) and (
            is_only_a_folder or not _may_exist(fetcher, url)
        ):
            return 0
    if is_bucket or url.endswith("/") or not (is_file or _may_exist(fetcher, url)):
        if not arguments.recursive and next(fetcher.list(tree.root, recursive=False), None):
            raise InvalidArgumentError(f"{url} is a folder: to remove all that is in it, add -r")
        raise NotFoundError(f"there is nothing at {url}")
    if arguments.dry_run:
        print(f"delete {printable(url)}")
    else:
        fetcher.delete(url)
        print(f"Removed {printable(url)}")
    return 0


def _may_exist(fetcher: S3Fetcher, url: str) -> bool:
    with contextlib.suppress(AccessDeniedError):  # a role may delete what it cannot read
        return fetcher.exists(url)
    return True


def _remove_folder(tree: Tree, dry_run: bool) -> bool:
    """False if there is none."""
    contents = tree.contents(with_scratch=True)
    for error in contents.unreadable.values():
        raise error
    if not (contents.files or (tree.is_local and os.path.isdir(tree.root))):
        return False
    if dry_run:
        for name in contents.files:
            print(f"delete {printable(tree.url(name))}")
    else:
        tree.delete(contents.files)
        tree.remove_if_empty(["", *contents.folders])
    sizes = [entry.size for name, entry in contents.files.items() if not is_marker(name, entry)]
    action = "Would remove" if dry_run else "Removed"
    print(f"{action} {counted(len(sizes))} ({format_size(sum(sizes))}).")
    return True
