"""What a bulk call comes to, by fsspec's own rules for globs and folders, without doing it."""

import posixpath
import urllib.parse
from collections.abc import Callable
from typing import Any

import fsspec

from safeclient._backends.stores import is_web
from safeclient._errors import AccessDeniedError, InvalidArgumentError, suppress
from safeclient._http.url import parse_http_url

Info = dict[str, Any]


class Plan(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Call `get`, `put` or `copy`, and read `pairs`. What a listing has told is not asked again."""

    cachable = False

    def __init__(self, fs: Any) -> None:
        super().__init__()
        self._fs, self._strip_protocol = fs, fs._strip_protocol  # noqa: SLF001
        self.pairs: list[tuple[str, str]] = []
        self.known: dict[str, Info] = {}

    def is_known_folder(self, path: str) -> bool:
        return path in self.known and self.known[path]["type"] == "directory"

    def find(self, path: str, detail: bool = False, **options: Any) -> Any:
        path = self._strip_protocol(path)
        if path in self.known and not self.is_known_folder(path):
            return {path: self.known[path]} if detail else [path]
        return self._noted(self._fs.find(path, detail=True, **options), detail)

    def glob(self, path: str, detail: bool = False, **options: Any) -> Any:
        return self._noted(self._fs.glob(path, detail=True, **options), detail)

    def exists(self, path: str, **_: Any) -> bool:
        return self._strip_protocol(path) in self.known or bool(self._fs.exists(path))

    def isdir(self, path: str) -> bool:
        known = self.known.get(self._strip_protocol(path))
        with suppress(AccessDeniedError):  # one who may only write can still name a file
            return bool(known["type"] == "directory" if known else self._fs.isdir(path))
        return False

    def add_web(self, sources: Any, destination: Any, is_folder: Callable[[str], bool]) -> bool:
        """Says whether they are web URLs, whose "?" is no wildcard and no part of a name."""
        urls = self._strip_protocol([sources] if isinstance(sources, str) else sources)
        if isinstance(destination, list) or not any(map(is_web, urls)):
            return False
        if not all(map(is_web, urls)):
            raise InvalidArgumentError("give web URLs in a call of their own")
        into = not isinstance(sources, str) or destination.endswith("/") or is_folder(destination)
        for url in urls:
            name = urllib.parse.unquote(parse_http_url(url).path).rpartition("/")[2]
            self.pairs.append((url, posixpath.join(destination, name) if into else destination))
        return True

    def get_file(self, source: str, destination: str, **_: Any) -> None:
        self.pairs.append((source, destination))

    put_file = cp_file = get_file

    def _noted(self, found: dict[str, Info], detail: bool) -> Any:
        self.known |= found
        return found if detail else list(found)
