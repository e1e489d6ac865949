"""A path as fsspec's callers spell it, and the URL or the version that it stands for."""

from collections.abc import Callable, Iterable
from typing import Any

import fsspec

from safeclient._backends.base import Context
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import perform
from safeclient._backends.s3.url import VERSION_MARK, VersionUrl, is_s3, parse_url
from safeclient._backends.stores import WEB_SCHEMES, is_web, scheme_of, shown
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher, endpoint_of
from safeclient._local_files.local_tree import as_local_path
from safeclient.fsspec._errors import UnsupportedError
from safeclient.fsspec._tree import is_local


class Paths(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """A path is `bucket/key` in the class's own store, or a whole URL of another.

    With `version_aware`, a path in S3 may end in `?versionId=ID`. Without, that is part of a key.
    """

    protocol: tuple[str, ...]
    fetcher: S3Fetcher
    version_aware: bool
    _scheme = "s3"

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

    @classmethod
    def _get_kwargs_from_urls(cls, path: Any) -> dict[str, Any]:
        name = cls._strip_protocol(path)
        names_a_version = VERSION_MARK in name and (scheme_of(name) or cls._scheme) in {"s3", "s3a"}
        return {"version_aware": True} if names_a_version else {}

    def unstrip_protocol(self, name: str) -> str:
        is_whole = scheme_of(name) in self.protocol
        return name if is_whole else f"{self.protocol[0]}://{name}"

    def split_path(self, path: Any) -> tuple[str, str, str | None]:
        """The bucket, the key and the version."""
        if not (name := self._names(path)):
            return "", "", None
        if not is_s3(url := self._url_of(name)):
            bucket, _, key = url.partition("://")[2].partition("/")
            return bucket, key, None
        parsed: Any = parse_url(url, as_prefix=True)
        return parsed.bucket, parsed.key, parsed.version_id or None

    def _locate(self, path: Any) -> str:
        return self._url_of(self._strip_protocol(path))

    def _url_of(self, name: str) -> str:
        url = self._key_url(name)
        return VersionUrl(url) if self._is_a_version(url) else url

    def _key_url(self, name: str) -> str:
        """For a name that is known to be a key's, whatever it ends in."""
        if not name:
            raise InvalidArgumentError("name a bucket: only ls('') goes through all of them")
        return name if is_local(name) or scheme_of(name) else f"{self._scheme}://{name}"

    def _is_a_version(self, name: str) -> bool:
        return self.version_aware and VERSION_MARK in name and is_s3(self._key_url(name))

    def _names(self, paths: Any) -> Any:
        """Of one path or many, as `_tree.py` has them, each with its final slash."""
        if isinstance(paths, list | tuple):
            return [self._names(path) for path in paths]
        text = fsspec.utils.stringify_path(paths)
        name = self._strip_protocol(text)
        if scheme_of(name) == "file":
            name = as_local_path("a file:// URL's path", name, "write file:///path")
        return f"{name}/" if name and text.endswith("/") and not is_web(name) else name

    def _is_root(self, name: str) -> bool:
        url = self._url_of(name)
        return is_web(url) or str(requests_of(self.fetcher).parse(url, True)).endswith("/")

    def _at_version(self, path: Any, version_id: Any = None) -> Any:
        """The path, with `version_id` in it. It may ask the store."""
        if version_id is None or version_id == "":
            if not (self.version_aware or isinstance(path, list | tuple)):
                self._refuse_a_stray_version(path)
            return path
        if isinstance(path, list | tuple):
            raise InvalidArgumentError("version_id is for one file: end each path in ?versionId=ID")
        name = self._strip_protocol(path)
        self._s3_url(name, "version_id")
        self._need_versions("version_id")
        if not isinstance(version_id, str):
            raise InvalidArgumentError(f"version_id must be a str: {version_id!r}")
        if VERSION_MARK not in name:
            return f"{name}{VERSION_MARK}{version_id}"
        if not name.endswith(f"{VERSION_MARK}{version_id}"):
            raise InvalidArgumentError(f"version_id={version_id!r} contradicts the path {name!r}")
        return name

    def _refuse_a_stray_version(self, path: Any) -> None:
        """s3fs would give the newest version in its place."""
        if VERSION_MARK not in str(path):
            return
        url = self._locate(path)
        if is_s3(url) and not self.fetcher.exists(url):
            self._need_versions(f"there is no key {url!r}, and ?versionId=")

    def _need_versions(self, user: str) -> None:
        if not self.version_aware:
            raise InvalidArgumentError(f"{user} needs a filesystem made with version_aware=True")

    def _refuse_to_change_versions(self, names: list[str]) -> None:
        for name in filter(self._is_a_version, names):
            raise InvalidArgumentError(
                f"{name!r} is a version, which is only read: leave ?versionId= out. To delete it "
                "for good, use safeclient.client('s3').delete_object(Bucket=, Key=, VersionId=)"
            )

    def _refuse_keys_like_versions(self, listed: Iterable[str]) -> None:
        for name in filter(self._is_a_version, listed):
            raise InvalidArgumentError(
                f"the key {name!r} would be taken for a version of another key: use a filesystem "
                "without version_aware for its folder"
            )

    def _s3_url(self, path: Any, user: str) -> str:
        if not is_s3(url := self._locate(path)):
            raise UnsupportedError(
                f"{user} is only for S3: use the store's own SDK for {shown(url)!r}"
            )
        return url

    @property
    def _endpoint(self) -> Endpoint:
        return endpoint_of(self.fetcher)

    def _contexts(self, url: str) -> Callable[[], Context]:
        return requests_of(self.fetcher).contexts(url, as_prefix=True)

    def _ask_s3(self, url: str, operation: str, **parameters: Any) -> dict[str, Any]:
        """One of botocore's operations, on the URL's bucket and with its key if it has one."""
        context = self._contexts(url)()
        if context.url.key:
            parameters["Key"] = context.url.key
        return block_on(perform(self._endpoint, context, operation, **parameters))
