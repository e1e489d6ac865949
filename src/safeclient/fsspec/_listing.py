"""Files and folders as fsspec sees them, from a store that has only keys.

No listing is cached. An outage or a refusal is always raised.
fsspec's own methods would take it for a missing file.
"""

import contextlib
import datetime
import os
import re
from collections.abc import Iterator
from typing import Any

import fsspec

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import WEB_SCHEMES, is_web, scheme_of, shown
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    releasing_frames,
)
from safeclient._fetcher import jobs
from safeclient._fetcher.base import checked_listing, list_whole, requests_of
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._local_files.local_tree import as_local_path
from safeclient._transfer.bulk import results_of, threaded
from safeclient.fsspec._options import check_unused
from safeclient.fsspec._tree import (
    Info,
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
_MOST_MADE_FOLDERS = 10_000
# Lightning's loggers make a folder, and fail unless another filesystem object then finds it.
_made_folders: dict[str, None] = {}


class Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """A path is `bucket/key` in the class's own store, or a whole URL of another."""

    protocol: tuple[str, ...]
    fetcher: S3Fetcher
    _scheme = "s3"
    _followed_links: set[str]
    """The links to folders that `find` has gone through, though its caller had not named them."""

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list | tuple):
            return [cls._strip_protocol(each) for each in path]
        text = fsspec.utils.stringify_path(path)
        while (scheme := scheme_of(text)) not in WEB_SCHEMES:
            if scheme not in cls.protocol:
                return text.strip("/")
            text = text.partition("://")[2]
        return text

    def unstrip_protocol(self, name: str) -> str:
        is_whole = scheme_of(name) in self.protocol
        return name if is_whole else f"{self.protocol[0]}://{name}"

    def _url(self, path: Any) -> str:
        return self._url_of(self._strip_protocol(path))

    def _url_of(self, name: str) -> str:
        if not name:
            raise InvalidArgumentError("name a bucket: they cannot be listed or matched by a glob")
        return name if is_local(name) or scheme_of(name) else f"{self._scheme}://{name}"

    def _names(self, paths: Any) -> Any:
        """Of one path or many, as `_tree.py` has them, each with its final slash."""
        if isinstance(paths, list | tuple):
            return [self._names(path) for path in paths]
        text = fsspec.utils.stringify_path(paths)
        name = self._strip_protocol(text)
        if scheme_of(name) == "file":
            name = as_local_path("a file:// URL's path", name, "write file:///path")
        return f"{name}/" if name and text.endswith("/") and not is_web(name) else name

    @releasing_frames
    def info(self, path: Any, **options: Any) -> Info:
        """An empty object that has a folder's name only marks that folder, as Hadoop's do."""
        check_unused(options)
        return block_on(self._info(path))

    async def _info(self, path: Any) -> Info:
        url = self._url_of(name := self._strip_protocol(path))
        if is_web(url):
            return describe_file(name, await jobs.stat(self.fetcher, url))
        if self._is_root(name):
            listing = self._under(name, recursive=False, page_size=1)
            await in_thread(lambda: next(listing, None))  # raises if it is missing
            return describe_folder(name)
        is_folder = threaded(lambda: self._is_folder(self._names(name)))
        try:
            found = await jobs.stat(self.fetcher, url)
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

    def ls(self, path: Any, detail: bool = False, **options: Any) -> list[Any]:
        check_unused(options)
        name = self._strip_protocol(path)
        found = [
            describe_folder(key[:-1]) if key[-1] == "/" else describe_file(key, each)
            for key, each in (() if is_web(name) else self._under(name, recursive=False))
        ]
        if not found and (itself := self.info(name))["type"] == "file":
            found = [itself]
        found = [info for info in found if info["name"] != name or info["type"] == "file"]
        return found if detail else [info["name"] for info in found]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        **options: Any,
    ) -> Any:
        """One flat listing, of the names under `path` that start with `prefix`."""
        check_unused(options)
        check_maxdepth(maxdepth)
        root, prefix = self._strip_protocol(path), prefix or ""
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
        if is_web(name := self._strip_protocol(text)):  # its "?" is no wildcard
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
        walker = _Walker(self, on_error or _raise_unless_missing)
        return walker.walk(path, maxdepth, topdown, **options)

    def makedirs(self, path: Any, exist_ok: bool | None = None) -> None:
        """Stores nothing. The folder is there for this process until it is removed."""
        if exist_ok is False and self.exists(path):
            raise AlreadyExistsError(f"{shown(self._url(path))!r} exists already")
        self.mkdir(name := self._strip_protocol(path))
        while name and not self._is_root(name):
            _made_folders[self._made(self._names(name))] = None
            name = name.rpartition("/")[0]
            if name == "file://":
                break
        if len(_made_folders) > _MOST_MADE_FOLDERS:
            for oldest in list(_made_folders)[:-_MOST_MADE_FOLDERS]:
                _made_folders.pop(oldest, None)

    mkdirs = makedirs

    def mkdir(self, path: Any, create_parents: bool = True, **options: Any) -> None:
        """Does nothing, as in s3fs, but refuses a bucket that is missing."""
        check_unused(options)
        if (name := self._strip_protocol(path)) and self._is_root(name) and not self.exists(name):
            raise NotFoundError(f"there is no bucket {name!r}, and safeclient makes none")

    def _forget_folder(self, name: str) -> None:
        start = self._made(name)
        for made in [each for each in list(_made_folders) if each.startswith(start)]:
            _made_folders.pop(made, None)

    def _made(self, name: str) -> str:
        return f"{self.fetcher!r} {self._url_of(name)}/"

    def _is_root(self, name: str) -> bool:
        url = self._url_of(name)
        return is_web(url) or str(requests_of(self.fetcher).parse(url, True)).endswith("/")

    def exists(self, path: Any, **options: Any) -> bool:
        check_unused(options)
        return self.isfile(path) or self.isdir(path)

    def isdir(self, path: Any) -> bool:
        name = self._names(self._strip_protocol(path))
        try:
            return not name or self._is_folder(name)
        except AccessDeniedError:
            if self.isfile(path):  # one who may not list can still see a file
                return False
            raise

    def isfile(self, path: Any) -> bool:
        name = self._names(self._strip_protocol(path))
        return bool(name and self._object(name))

    def sizes(self, paths: list[Any]) -> list[int]:
        if self._overrides(Listing.size, Listing.info):
            return results_of(threaded(self.size), paths, AT_ONCE)
        return [info["size"] for info in results_of(self._info, paths, AT_ONCE)]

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

    def modified(self, path: Any) -> datetime.datetime:
        if not (moment := self.info(path).get("LastModified")):
            raise InvalidArgumentError(f"the store gives no time for {shown(self._url(path))!r}")
        return moment  # type: ignore[no-any-return]

    def _overrides(self, *methods: Any) -> bool:
        """Whether a subclass has its own form of one. A bulk call must then call that."""
        return any(getattr(type(self), each.__name__) is not each for each in methods)

    def _object(self, name: str) -> ObjectInfo | None:
        with contextlib.suppress(NotFoundError):
            if is_web(name) or not self._is_root(name):
                return self.fetcher.stat(self._url_of(name))
        return None

    def _is_folder(self, name: str) -> bool:
        if is_web(name):
            return False
        if is_local(name):
            return os.path.isdir(name) or self._made(name) in _made_folders
        with contextlib.suppress(NotFoundError):
            has_keys = any(self._under(name, recursive=False, page_size=1))
            return has_keys or self._is_root(name) or self._made(name) in _made_folders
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
