"""Files and folders as fsspec sees them, from a store that has only keys.

No listing is cached. An outage or a refusal is always raised.
fsspec's own methods would take it for a missing file.
"""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.core import has_magic

from safeclient._backends.base import ObjectInfo, folder_info
from safeclient._backends.s3 import buckets
from safeclient._backends.s3.operations import perform
from safeclient._backends.s3.url import VERSION_MARK, S3Url, is_s3
from safeclient._backends.s3.versions import as_info, version_pages
from safeclient._backends.stores import is_web, scheme_of, shown
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    releasing_frames,
)
from safeclient._fetcher import jobs
from safeclient._fetcher.base import checked_listing, described_by, list_whole, requests_of
from safeclient._http.failures import ARCHIVED
from safeclient._transfer.bulk import results_of, threaded
from safeclient.fsspec._errors import IsAFolderError, UnsupportedError
from safeclient.fsspec._options import check_batch_size, check_unused
from safeclient.fsspec._paths import Paths
from safeclient.fsspec._tree import (
    Info,
    OldVersion,
    Tree,
    describe_file,
    describe_folder,
    is_local,
    parents_of,
    quoted,
    tree_of_keys,
    tree_of_local,
)

AT_ONCE = 64
_MD5_ETAG = re.compile(r'"([0-9a-fA-F]+)(-[0-9]+)?"')
# Lightning's loggers make a folder, and fail unless another filesystem object then finds it.
made_folders: dict[str, None] = {}


class Listing(Paths):
    batch_size: int | None
    _followed_links: set[str]
    """The links to folders that `find` has gone through, though its caller had not named them."""

    @releasing_frames
    def info(self, path: Any, *, version_id: str | None = None, **options: Any) -> Info:
        """An empty object that has a folder's name only marks that folder, as Hadoop's do."""
        check_unused(options)
        return block_on(self._describe(self._at_version(path, version_id)))

    async def _describe(self, path: Any) -> Info:
        if not (name := self._strip_protocol(path)):
            return describe_folder(name)
        url = self._url_of(name)
        if self._is_a_version(name):
            return describe_file(name.rpartition(VERSION_MARK)[0], await self._stat(url))
        if is_web(url):
            return describe_file(name, await jobs.stat(self.fetcher, url))
        if self._is_root(name):
            listing = self._under(name, recursive=False, page_size=1)
            await in_thread(lambda: next(listing, None))  # raises if it is missing
            return describe_folder(name) | {"VersionId": None}
        is_folder = threaded(lambda: self._is_folder(self._names(name)))
        try:
            found = await self._stat(url)
        except NotFoundError as error:
            missing = error.with_traceback(None)
        else:
            # One who may not list can still see a file.
            with contextlib.suppress(AccessDeniedError):
                if not found.size and await is_folder():
                    return describe_folder(name)
            return describe_file(name, found)
        if await is_folder():
            return describe_folder(name)
        raise missing

    async def _stat(self, url: str) -> ObjectInfo:
        """`fetcher.stat`, whose GET an archived object refuses. Such a one gets a HEAD."""
        try:
            return await jobs.stat(self.fetcher, url)
        except AccessDeniedError as error:
            if error.code != ARCHIVED or not is_s3(url):
                raise
        context = self._contexts(url)()
        head = await perform(self._endpoint, context, "head_object", Key=context.url.key)
        headers = head["ResponseMetadata"]["HTTPHeaders"]
        return described_by(context, head["ContentLength"], head["ETag"], headers)

    def ls(
        self,
        path: Any,
        detail: bool = False,
        refresh: bool = False,
        versions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """With `versions`, each version is a file whose name ends in `?versionId=ID`."""
        check_unused(options)
        found = self._entries(self._strip_protocol(self._at_version(path)), versions)
        return found if detail else [info["name"] for info in found]

    def _entries(self, name: str, versions: bool) -> list[Info]:
        if versions:
            return self._versions_of(name, recursive=False)
        if not name:
            return self._buckets()
        found = [
            _describe_entry(*entry)
            for entry in (() if is_web(name) else self._under(name, recursive=False))
        ]
        if self.version_aware:  # its folders come last
            found.sort(key=lambda info: info["name"])
        if not found and (itself := self.info(name))["type"] == "file":
            found = [itself | {"name": name}]  # with the version, which `info` leaves out
        return [info for info in found if info["name"] != name or info["type"] == "file"]

    def _buckets(self) -> list[Info]:
        if self._scheme != "s3":
            raise UnsupportedError("only S3's buckets can be listed: name one")
        if self._endpoint.settings.anonymous:  # who owns none
            return []
        requests = requests_of(self.fetcher)
        context = functools.partial(requests.context, requests.backend_for("s3://"), S3Url("", ""))
        return [
            describe_folder(each["Name"])
            | {"StorageClass": "BUCKET", "CreationDate": each.get("CreationDate")}
            for each in buckets.list_buckets(self._endpoint, context)
        ]

    def _versions_of(self, name: str, recursive: bool, prefix: str = "") -> list[Info]:
        """Of all that is or was in the folder `name`, or else of the object."""
        self._s3_url(name, "versions")
        self._need_versions("versions")
        entries = list(self._listed_versions(f"{name}/", prefix, recursive))
        if not (entries or prefix or self._is_root(name)):
            entries = [each for each in self._listed_versions(name, "", False) if each[0] == name]
            if not entries and not recursive:
                raise NotFoundError(f"there is no version at or under {self._key_url(name)!r}")
        found = [_describe_entry(*entry) for entry in entries if entry[0] != f"{name}/"]
        for info in found:
            is_plain = info.get("VersionId") == "null" and info["IsLatest"]
            if info["type"] == "file" and not is_plain:
                info["name"] += f"{VERSION_MARK}{info['VersionId']}"
        return found

    def _listed_versions(
        self, start: str, prefix: str, recursive: bool
    ) -> Iterator[tuple[str, ObjectInfo]]:
        """Like `_under`, for the paths that begin with `start + prefix`."""
        bucket, key = self._contexts(self._key_url(start))().url
        new_context = self._contexts(self._key_url(start + prefix))
        for page in version_pages(self._endpoint, new_context, recursive):
            for version in page.get("Versions", ()):
                info = as_info(bucket, version)
                path = start + version["Key"][len(key) :]
                yield path, info if version.get("IsLatest") else OldVersion(**vars(info))
            for folder in page.get("CommonPrefixes", ()):
                info = folder_info(str(S3Url(bucket, folder["Prefix"])))
                yield start + folder["Prefix"][len(key) :], info

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        versions: bool = False,
        **options: Any,
    ) -> Any:
        """One flat listing, of the names under `path` that start with `prefix`."""
        check_unused(options)
        check_maxdepth(maxdepth)
        root, prefix = self._strip_protocol(self._at_version(path)), prefix or ""
        if versions:
            if maxdepth or withdirs:
                raise UnsupportedError("versions=True takes no maxdepth or withdirs: use ls")
            files = (i for i in self._versions_of(root, True, prefix) if i["type"] == "file")
            by_name = {info["name"]: info for info in files}
            return by_name if detail else list(by_name)
        name = self._names(root)
        tree = Tree() if is_web(root) else self._tree(name, maxdepth, prefix)
        self._followed_links -= {name, *parents_of(name)}
        self._followed_links |= tree.links & tree.folders

        def spelled(each: str) -> str:
            return root + quoted(each[len(name) :]) if is_local(name) else each

        found = {spelled(each): describe_folder(spelled(each)) for each in tree.folders if withdirs}
        for each, listed in tree.files.items():
            if listed and (listed.size or spelled(each) not in found):
                found[spelled(each)] = describe_file(spelled(each), listed)
        if not tree.folders and not prefix:
            with contextlib.suppress(NotFoundError):
                if (itself := self.info(root))["type"] == "file" or withdirs:
                    found[root] = itself
        if prefix:
            found.pop(root, None)
        names = sorted(found)
        return {each: found[each] for each in names} if detail else names

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        check_unused({key: options[key] for key in options.keys() - {"detail", "withdirs"}})
        text = fsspec.utils.stringify_path(path)
        name = self._strip_protocol(text)
        if has_magic(name) and not is_pattern(name):  # its "?" is no wildcard
            return self.find(name, detail=options.get("detail", False))
        if (start := literal_start(name)) and "%" not in start:
            options["prefix"] = start
        return super().glob(text, maxdepth, **options)

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **options: Any,
    ) -> Any:
        if not callable(on_error) and on_error not in {None, "omit", "raise"}:
            raise InvalidArgumentError("on_error must be 'omit', 'raise' or a function")
        self._locate(path)  # refuses all buckets
        walker = _Walker(self, on_error or _raise_unless_missing)
        return walker.walk(path, maxdepth, topdown, **options)

    def _made(self, name: str) -> str:
        return f"{self.fetcher!r} {self._url_of(name)}/"

    def exists(self, path: Any, version_id: str | None = None, **options: Any) -> bool:
        check_unused(options)
        path = self._at_version(path, version_id)
        return self.isfile(path) or self.isdir(path)

    def lexists(self, path: Any, **options: Any) -> bool:
        return self.exists(path, **options)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> Any:
        check_unused({key: options[key] for key in options.keys() - {"assume_literal"}})
        return super().expand_path(path, recursive, maxdepth, **options)

    def isdir(self, path: Any) -> bool:
        name = self._names(self._strip_protocol(path))
        try:
            return not name or self._is_folder(name)
        except AccessDeniedError:
            if self.isfile(path):  # one who may not list can still see a file
                return False
            raise

    def isfile(self, path: Any) -> bool:
        name = self._names(self._strip_protocol(self._at_version(path)))
        return bool(name and self._object(name))

    def sizes(self, paths: list[Any], batch_size: int | None = None) -> list[int]:
        at_once = self._at_once(batch_size, AT_ONCE)
        if self._overrides(Listing.size, Listing.info):
            return results_of(threaded(self.size), paths, at_once)
        paths = [self._at_version(path) for path in paths]
        return [info["size"] for info in results_of(self._describe, paths, at_once)]

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **options: Any,
    ) -> Any:
        options["detail"] = True
        found = self.find(path, maxdepth, withdirs, **options)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def modified(
        self, path: Any, version_id: str | None = None, refresh: bool = False
    ) -> datetime.datetime:
        info = self.info(self._at_version(path, version_id))
        if not (moment := info.get("LastModified")):
            kind = IsAFolderError if info["type"] == "directory" else InvalidArgumentError
            raise kind(f"the store gives no time for {shown(self._locate(path))!r}")
        return moment  # type: ignore[no-any-return]

    def created(self, path: Any) -> datetime.datetime:
        raise UnsupportedError("a store tells no time of creation: use modified")

    def checksum(self, path: Any, refresh: bool = False) -> int:
        """A number that changes with the contents. As in s3fs it is the ETag, where that is one."""
        info = self.info(path)
        if is_s3(self._locate(path)) and (md5 := _MD5_ETAG.fullmatch(info.get("ETag", ""))):
            return int(md5[1], 16)
        return int(fsspec.utils.tokenize(info), 16)

    def _at_once(self, batch_size: Any, usual: int) -> int:
        return check_batch_size(batch_size) or self.batch_size or usual

    def _overrides(self, *methods: Any) -> bool:
        """Whether a subclass has its own form of one. A bulk call must then call that."""
        return any(getattr(type(self), each.__name__) is not each for each in methods)

    @releasing_frames
    def _object(self, name: str) -> ObjectInfo | None:
        with contextlib.suppress(NotFoundError):
            if is_web(name) or not self._is_root(name):
                return block_on(self._stat(self._url_of(name)))
        return None

    def _is_folder(self, name: str) -> bool:
        if is_web(name):
            return False
        if is_local(name):
            return os.path.isdir(name) or self._made(name) in made_folders
        with contextlib.suppress(NotFoundError):
            has_keys = any(self._under(name, recursive=False, page_size=1))
            return has_keys or self._is_root(name) or self._made(name) in made_folders
        return False

    def _tree(
        self, name: str, depth: int | None, start: str = "", follow_links: bool = True
    ) -> Tree:
        """What lies under the folder `name`, and the folder itself if it is there."""
        if is_local(name):
            return tree_of_local(name, depth, start, follow_links)
        with contextlib.suppress(NotFoundError):
            listing = self._under(name, depth != 1 or "/" in start, start)
            return tree_of_keys(name, listing, depth)
        return Tree()

    def _under(
        self, name: str, recursive: bool, prefix: str = "", page_size: int | None = None
    ) -> Iterator[tuple[str, ObjectInfo]]:
        """Each entry with its path, which is spelled as `name` is. Every listing comes here."""
        if self.version_aware and not page_size and is_s3(self._key_url(name)):
            return self._current_versions(name, recursive, prefix)
        return self._listed(name, recursive, prefix, page_size)

    def _current_versions(
        self, name: str, recursive: bool, prefix: str
    ) -> Iterator[tuple[str, ObjectInfo]]:
        """As in s3fs, a version-aware listing tells each file's version."""
        has_folders = False
        for path, info in self._listed_versions(f"{name}/", prefix, recursive):
            if not info.version_id:
                has_folders = True
            elif not isinstance(info, OldVersion):
                yield path, info
        if has_folders:  # some may hold only deleted objects, and a plain listing leaves those out
            yield from (each for each in self._listed(name, False, prefix) if not each[1].etag)

    def _listed(
        self, name: str, recursive: bool, prefix: str, page_size: int | None = None
    ) -> Iterator[tuple[str, ObjectInfo]]:
        requests, folder = requests_of(self.fetcher), f"{self._url_of(name)}/"
        start = len(str(requests.parse(folder, as_prefix=True)))
        if recursive:
            listing = list_whole(self.fetcher, folder + prefix)
        else:
            new_context = requests.contexts(folder + prefix, as_prefix=True)
            level = new_context().backend.list(new_context, False, page_size)
            listing = checked_listing(self.fetcher, level)
        spelled = quoted if scheme_of(name) == "file" else str
        for info in listing:
            yield f"{name}/{spelled(info.url[start:])}", info


class _Walker(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """fsspec's `walk`, which by itself applies `on_error` to the first folder only."""

    cachable = False

    def __init__(self, fs: Any, on_error: Any) -> None:
        super().__init__()
        self.ls, self._on_error = fs.ls, on_error
        self._strip_protocol = fs._strip_protocol  # noqa: SLF001

    def walk(self, path: Any, maxdepth: int | None, topdown: bool, **options: Any) -> Any:
        return super().walk(path, maxdepth, topdown, self._on_error, **options)


def _describe_entry(path: str, found: ObjectInfo) -> Info:
    return describe_folder(path[:-1]) if path[-1] == "/" else describe_file(path, found)


def is_pattern(name: str) -> bool:
    """A web URL is none, and neither is a version, which belongs to one key."""
    return has_magic(name.rpartition(VERSION_MARK)[2]) and not is_web(name)


def check_maxdepth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise InvalidArgumentError("maxdepth must be at least 1")


def literal_start(pattern: str) -> str:
    """What comes before the first wildcard, in that part of the path."""
    match = re.match(r"[^*?[]*?([^/*?[]*)[*?[]", pattern)
    return match[1] if match else ""


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
