"""Files and folders as fsspec sees them, from a store that has only keys.

An outage or a refusal is always raised. fsspec's own methods would take it for a missing file.
"""

import datetime
import re
from collections.abc import Iterator
from typing import Any

import fsspec

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import is_web, scheme_of, shown
from safeclient._errors import InvalidArgumentError, NotFoundError, raise_if_interrupt, suppress
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._os.window import fetch_all
from safeclient.fsspec._plan import Info

AT_ONCE = 64
_MOST_MADE_FOLDERS = 10_000
# Lightning's loggers make a folder, and fail unless another filesystem object then finds it.
_made_folders: dict[str, None] = {}


class Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """A path is `bucket/key` in the class's own store, or a whole URL of another."""

    protocol: tuple[str, ...]
    fetcher: S3Fetcher
    _scheme = "s3"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list | tuple):
            return [cls._strip_protocol(each) for each in path]
        text = fsspec.utils.stringify_path(path)
        while scheme_of(text) in cls.protocol and not is_web(text):
            text = text.partition("://")[2]
        return text if is_web(text) else text.strip("/")

    def unstrip_protocol(self, name: str) -> str:
        is_whole = scheme_of(name) in self.protocol
        return name if is_whole else f"{self.protocol[0]}://{name}"

    def _url(self, path: Any) -> str:
        if not (name := self._strip_protocol(path)):
            raise InvalidArgumentError("name a bucket: they cannot be listed or matched by a glob")
        return name if scheme_of(name) else f"{self._scheme}://{name}"

    def info(self, path: Any, **_: Any) -> Info:
        name, url = self._strip_protocol(path), self._url(path)
        if is_web(url):
            return _file(name, self.fetcher.stat(url))
        if not (is_root := self._is_root(name)):
            try:
                return _file(name, self.fetcher.stat(url))
            except NotFoundError as error:
                raise_if_interrupt(error)
                missing = error.with_traceback(None)
        if next(self._under(name, recursive=False, page_size=1), None) or is_root:
            return _folder(name)
        if self._made(name) in _made_folders:
            return _folder(name)
        raise missing

    def ls(self, path: Any, detail: bool = False, **_: Any) -> list[Any]:
        name = self._strip_protocol(path)
        listed = [] if is_web(name) else list(self._under(name, recursive=False))
        found = [_folder(key[:-1]) if key[-1] == "/" else _file(key, each) for key, each in listed]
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
        **_: Any,
    ) -> Any:
        """One flat listing, of the names under `path` that start with `prefix`."""
        if maxdepth is not None and maxdepth < 1:
            raise InvalidArgumentError("maxdepth must be at least 1")
        root, found, is_empty = self._strip_protocol(path), dict[str, Info](), True
        with suppress(NotFoundError):
            for key, listed in () if is_web(root) else self._under(root, maxdepth != 1, prefix):
                *folders, last = key[len(root) + 1 :].split("/")
                is_empty = False
                for depth in range(len(folders[:maxdepth]) + 1 if withdirs else 0):
                    if (name := "/".join([root, *folders[:depth]])) not in found:
                        found[name] = _folder(name)
                if maxdepth is None or len(folders) + bool(last) <= maxdepth:
                    if last:
                        found[key] = _file(key, listed)
                    elif withdirs and listed.etag:
                        found[key[:-1]]["has_marker"] = True
        if is_empty and not prefix:
            with suppress(NotFoundError):
                if (itself := self.info(root))["type"] == "file" or withdirs:
                    found[root] = itself
        names = sorted(found)
        return {name: found[name] for name in names} if detail else names

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        text = fsspec.utils.stringify_path(path)
        if is_web(name := self._strip_protocol(text)):  # its "?" is no wildcard
            return self.find(name, detail=options.get("detail", False))
        if literal := re.match(r"[^*?[]*?([^/*?[]*)[*?[]", name):
            options["prefix"] = literal[1]
        return super().glob(text, maxdepth, **options)

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **options: Any,
    ) -> Any:
        return super().walk(path, maxdepth, topdown, on_error or _raise_unless_missing, **options)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """Stores nothing. The folder is there for this process until it is removed."""
        self.mkdir(name := self._strip_protocol(path))
        while name and not self._is_root(name):
            _made_folders[self._made(name)] = None
            name = name.rpartition("/")[0]
        if len(_made_folders) > _MOST_MADE_FOLDERS:
            for oldest in list(_made_folders)[:-_MOST_MADE_FOLDERS]:
                _made_folders.pop(oldest, None)

    def mkdir(self, path: Any, create_parents: bool = True, **_: Any) -> None:
        """Does nothing, as in s3fs, but refuses a bucket that is missing."""
        if (name := self._strip_protocol(path)) and self._is_root(name) and not self.exists(name):
            raise NotFoundError(f"there is no bucket {name!r}, and safeclient makes none")

    def _forget_folder(self, name: str) -> None:
        start = self._made(name)
        for made in [each for each in list(_made_folders) if each.startswith(start)]:
            _made_folders.pop(made, None)

    def _made(self, name: str) -> str:
        return f"{self.fetcher!r} {self._url(name)}/"

    def _is_root(self, name: str) -> bool:
        url = self._url(name)
        return is_web(url) or str(requests_of(self.fetcher).parse(url, True)).endswith("/")

    def split_path(self, path: Any) -> tuple[str, str, None]:
        """s3fs's bucket, key and version."""
        bucket, _, key = self._strip_protocol(path).partition("/")
        return bucket, key, None

    def exists(self, path: Any, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: Any) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: Any) -> bool:
        return self._type(path) == "file"

    def sizes(self, paths: list[Any]) -> list[int]:
        return fetch_all(self.size, paths, AT_ONCE)

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **_: Any,
    ) -> Any:
        found = self.find(path, maxdepth, withdirs, detail=True)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def modified(self, path: Any) -> datetime.datetime:
        if not (moment := self.info(path).get("LastModified")):
            raise InvalidArgumentError(f"the store gives no time for {shown(self._url(path))!r}")
        return moment  # type: ignore[no-any-return]

    def _type(self, path: Any) -> str | None:
        with suppress(NotFoundError):
            return str(self.info(path)["type"]) if self._strip_protocol(path) else "directory"
        return None

    def _under(
        self, name: str, recursive: bool, prefix: str = "", page_size: int | None = None
    ) -> Iterator[tuple[str, ObjectInfo]]:
        """Each entry with its path, which is spelled as `name` is."""
        requests, folder = requests_of(self.fetcher), f"{self._url(name)}/"
        start = len(str(requests.parse(folder, as_prefix=True)))
        new_context = requests.contexts(folder + prefix, as_prefix=True)
        listed = new_context().backend.list(new_context, recursive, page_size)
        return ((f"{name}/{info.url[start:]}", info) for info in listed)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _folder(name: str) -> Info:
    return {"name": name, "size": 0, "type": "directory"}


def _file(name: str, found: ObjectInfo) -> Info:
    info: Info = {"name": name, "size": found.size, "type": "file"}
    if found.etag:
        info["ETag"] = f'"{found.etag}"'
    if found.modified:  # in whole seconds, which is all that a single object's headers tell
        info["LastModified"] = moment = found.modified.replace(microsecond=0)
        info["mtime"] = moment.timestamp()
    return info
