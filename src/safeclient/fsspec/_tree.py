"""The names that bulk calls work with, and the files and folders under one.

A name is `bucket/key`, a whole URL, or an absolute local path. fsspec's methods take a local file
as a `file://` URL, which is percent-decoded. A path is not. A store can have both an object and a
folder of one name.
"""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fsspec.implementations.local import make_path_posix
from fsspec.utils import stringify_path

from safeclient._backends.base import ObjectInfo
from safeclient._backends.local import file_info
from safeclient._local_files import local_tree
from safeclient._local_files.local_tree import as_local_path

Info = dict[str, Any]


def is_local(name: str) -> bool:
    return name.startswith("/")


def quoted(path: str) -> str:
    """As part of a `file://` URL."""
    return re.sub(r"%(?=[0-9a-fA-F]{2})", "%25", path)


def as_argument(name: str) -> str:
    return f"file://{quoted(name)}" if is_local(name) else name


def local_names(paths: Any, advice: str) -> Any:
    """Of one local path or many, each with its final slash. A store's URL is refused."""
    if isinstance(paths, list | tuple):
        return [local_names(path, advice) for path in paths]
    path = make_path_posix(as_local_path("lpath", stringify_path(paths), advice))
    if os.path.basename(path) in {".", ".."}:
        return os.path.join(os.path.realpath(path), "")
    return path


@dataclasses.dataclass
class Tree:
    files: dict[str, ObjectInfo | None] = dataclasses.field(default_factory=dict)
    """None for a name that was given, and was not looked up."""
    folders: set[str] = dataclasses.field(default_factory=set)
    markers: dict[str, int] = dataclasses.field(default_factory=dict)
    """The folders that have an object "folder/", and its size."""
    specials: set[str] = dataclasses.field(default_factory=set)
    """Local names with no bytes to read: pipes, and links that are broken or not followed."""
    links: set[str] = dataclasses.field(default_factory=set)
    """The local links that were met, on the way to these names too."""

    def names(self) -> set[str]:
        return {*self.files, *self.folders, *self.specials}

    def update(self, other: "Tree") -> None:
        self.files |= other.files
        self.folders |= other.folders
        self.markers |= other.markers
        self.specials |= other.specials
        self.links |= other.links

    def only(self, names: set[str]) -> "Tree":
        files = {name: found for name, found in self.files.items() if name in names}
        markers = {name: size for name, size in self.markers.items() if name in names}
        return Tree(files, self.folders & names, markers, self.specials & names, self.links)

    def is_behind_a_link(self, name: str) -> bool:
        return bool(self.links) and not self.links.isdisjoint(parents_of(name))

    def add_local(self, path: str, is_link: bool, is_folder: bool, follow_links: bool) -> None:
        if is_link:
            self.links.add(path)
        if is_folder:
            self.folders.add(path)
        elif is_link and not (follow_links and os.path.isfile(path)):
            self.specials.add(path)
        elif found := file_info(path):
            self.files[path] = found
        else:
            self.specials.add(path)


def parents_of(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def tree_of_keys(root: str, listing: Iterable[tuple[str, ObjectInfo]], depth: int | None) -> Tree:
    tree, last_folders = Tree(), None
    for name, found in listing:
        *folders, last = name[len(root) + 1 :].split("/")
        if folders != last_folders:
            last_folders, levels = folders, range(len(folders[:depth]) + 1)
            tree.folders.update("/".join([root, *folders[:level]]) for level in levels)
        if depth is not None and len(folders) + bool(last) > depth:
            continue
        if last:
            tree.files[name] = found
        elif found.etag:
            tree.markers[name[:-1]] = found.size
    return tree


def tree_of_local(root: str, depth: int | None, start: str, follow_links: bool) -> Tree:
    tree = Tree()
    if not os.path.isdir(root):
        return tree
    folder, start = os.path.split(os.path.join(root, start))
    levels = depth and depth - folder[len(root) :].count("/")
    if os.path.isdir(folder) and (levels is None or levels > 0):
        for found in local_tree.walk(folder, follow_links, levels, start):
            if found.error:
                raise found.error
            tree.add_local(found.path, found.is_link, found.is_folder, follow_links)
    tree.folders.add(root)
    return tree


def describe_folder(name: str) -> Info:
    """The keys in capitals, here and for a file, are s3fs's."""
    of_s3fs = {"Key": name, "Size": 0, "StorageClass": "DIRECTORY"}
    return {"name": name, "size": 0, "type": "directory", **of_s3fs}


def describe_file(name: str, found: ObjectInfo) -> Info:
    info: Info = {"name": name, "size": found.size, "type": "file", "Key": name, "Size": found.size}
    if found.etag:
        info["ETag"] = f'"{found.etag}"'
    if found.modified:  # in whole seconds, which is all that a single object's headers tell
        info["LastModified"] = moment = found.modified.replace(microsecond=0)
        info["mtime"] = moment.timestamp()
    if found.url.startswith("s3://"):
        info["StorageClass"] = found.storage_class or "STANDARD"
    if found.metadata is not None:  # it is not from a listing
        info["ContentType"], info["VersionId"] = found.content_type, found.version_id
        info["Metadata"] = info["metadata"] = dict(found.metadata)  # boto3's name, and gcsfs's
    elif found.version_id:
        info["VersionId"], info["IsLatest"] = found.version_id, not isinstance(found, OldVersion)
    return info


class OldVersion(ObjectInfo):
    """A listed version that is not its key's current one."""
