"""The sources and destinations that a sync refuses as a whole, before it changes anything."""

import contextlib
import os

from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.folders.tree import Contents, Tree, are_nested, goes_through, is_marker


def check_source(source: Tree, ours: Contents, destination: Tree) -> None:
    if not ours.unreadable and all(is_marker(*each) for each in ours.files.items()):
        # An empty folder is also what a disk that is not mounted looks like.
        raise NotFoundError(f"there are no files under {source.root}: it is missing or empty")
    for link in map(source.url, ours.links) if destination.is_local else ():
        target = os.path.join(os.path.dirname(link), os.readlink(link))
        if are_nested(link, destination.root) or goes_through(target, destination.root):
            raise InvalidArgumentError(f"the link {link} leads to the destination's own files")


def check_destination(destination: Tree, theirs: Contents, would_delete_all: bool) -> None:
    root = destination.root
    if destination.is_bucket:
        if would_delete_all:  # as a script's s3://bucket/$RUN would, with the variable not set
            raise InvalidArgumentError(
                f"{root} is a whole bucket, and all that is in it would be deleted. "
                "If you mean that, first sync once without delete"
            )
    elif not (destination.is_local or theirs.files):
        with contextlib.suppress(NotFoundError, AccessDeniedError):
            if destination.fetcher.stat(root[:-1]).size:  # MinIO would list nothing below it
                raise InvalidArgumentError(f"{root[:-1]} is an object, and not a folder")
