"""The URL that a manifest's key stands for, checked as the fetcher would check it."""

import functools
import re
from collections.abc import Callable
from typing import Any

from safeclient._backends.stores import scheme_of
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher

# A plain key has nothing that any store refuses or that needs tidying, so only its folder can be
# wrong. The folder is checked once: parsing each URL would cost more than the rest of its row.
_LONGEST_PLAIN = 255
_PLAIN = re.compile(
    rf"((?:s3|gs|az)://[\w.-]+/)?\w[\w./=+-]{{0,{_LONGEST_PLAIN - 1}}}(?<!\.)", re.ASCII
)


class Urls:
    def __init__(self, fetcher: S3Fetcher, root: str) -> None:
        self._parse, self._root = requests_of(fetcher).parse, root.removesuffix("/")
        self._root_is_local = scheme_of(root) in ("", "file")
        self._needs_a_root = self._root_is_local and not isinstance(fetcher, Fetcher)
        self._is_sound = functools.lru_cache(functools.partial(_takes_plain_keys, self._parse))
        has_a_host = self._root_is_local or self._root.count("/") > 1
        self._root_is_sound = (
            has_a_host and not self._needs_a_root and self._is_sound(f"{self._root}/")
        )

    def url_of(self, key: Any) -> str:
        if not (isinstance(key, str) and key):
            raise InvalidArgumentError(
                "it has no URL" if not key else f"a {type(key).__name__} is no URL"
            )
        plain = _PLAIN.fullmatch(key)
        if plain and ".." not in key:
            bucket = plain[1]
            if not bucket and self._root_is_sound:
                return f"{self._root}/{key}"
            if bucket and self._is_sound(bucket):
                return key
        url = self._joined(key)
        self._parse(url)
        return url

    def _joined(self, key: str) -> str:
        if (":" in key and scheme_of(key)) or (self._root_is_local and key.startswith("/")):
            return key
        if self._needs_a_root:
            raise InvalidArgumentError(f"{key!r} is no URL: pass the root='s3://...' that it is in")
        key = key if "/" in key else key.replace("\\", "/")  # as Windows writes it
        root, key = self._root, key.removeprefix("./").removeprefix("/")
        while key.startswith("../") and scheme_of(root) and root.count("/") > 2:
            root, key = root.rpartition("/")[0], key.removeprefix("../")
        return f"{root}/{key}"


def _takes_plain_keys(parse: Callable[[str], object], folder: str) -> bool:
    try:
        parse(folder + "x" * _LONGEST_PLAIN)
    except InvalidArgumentError:
        return False
    return True
