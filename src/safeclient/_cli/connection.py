"""What the commands that reach a store share: their flags, their fetcher and their URLs."""

import argparse
import os
from collections.abc import Iterable, Iterator
from typing import Any

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import scheme_of
from safeclient._cache.cache import Cache
from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.requests import Requests
from safeclient._util.text import without_secrets
from safeclient._util.variables import DEFAULT_TIMEOUT, TIMEOUT


def add_connection_arguments(
    parser: argparse.ArgumentParser, timeout: float = DEFAULT_TIMEOUT
) -> None:
    group = parser.add_argument_group("connection (by default, as each store's own tools would)")
    group.add_argument("--endpoint-url", metavar="URL", help="an S3 server other than AWS")
    group.add_argument("--profile", help="an AWS profile")
    group.add_argument("--region")
    group.add_argument("--anonymous", action="store_true", help="send no credentials")
    group.add_argument("--requester-pays", action="store_true", help="accept the charges")
    group.add_argument(
        "--timeout",
        type=float,
        default=timeout,
        metavar="SECONDS",
        help="give up after this long without progress (default: "
        + (f"${TIMEOUT}, or " if timeout is DEFAULT_TIMEOUT else "")
        + "%(default)s)",
    )


def fetcher_from(arguments: argparse.Namespace, cache: Cache | None = None) -> Fetcher:
    return Fetcher(
        endpoint_url=arguments.endpoint_url,
        profile=arguments.profile,
        region=arguments.region,
        anonymous=arguments.anonymous,
        requester_pays=arguments.requester_pays,
        timeout=arguments.timeout,
        ignore_signatures=getattr(arguments, "ignore_signatures", False),
        cache=cache,
    )


def parse_url(requests: Requests, text: str, as_prefix: bool = False) -> Any:
    """Where a command takes a URL, a path is more likely one whose scheme was left out."""
    parsed = requests.parse(text, as_prefix)
    if not scheme_of(text):
        raise InvalidArgumentError(
            f"{without_secrets(text)!r} is not a URL: write s3://bucket/key, or another store's "
            "URL, or file:///path"
        )
    return parsed


def files_in(listing: Iterable[ObjectInfo]) -> Iterator[ObjectInfo]:
    """Leaves out the empty objects that consoles make to stand for folders."""
    return (info for info in listing if info.size or not info.url.endswith("/"))


def read_urls(path: str | os.PathLike[str], requests: Requests) -> Iterator[str]:
    """Yield the URLs of a UTF-8 file, lazily. Blank lines and lines that start with # are skipped.

    Spaces around a URL are dropped. A key that ends in one is written in double quotes, which is
    also how a spreadsheet saves a key with a comma.
    """
    empty = True
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                text = line.strip()
                if len(text) > 1 and text[0] == text[-1] == '"':
                    text = text[1:-1].replace('""', '"')
                if not text or text.startswith("#"):
                    continue
                try:
                    parse_url(requests, text)
                except InvalidArgumentError as error:
                    raise InvalidArgumentError(f"{path}, line {number}: {error}") from None
                empty = False
                yield text
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8 text: save it again as UTF-8") from None
    except OSError as error:
        raise from_os_error(error, f"cannot read {path}") from error
    if empty:
        raise InvalidArgumentError(f"{path} holds no URLs")
