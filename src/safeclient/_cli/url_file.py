"""URLs as a command is given them: as an argument, or in a file with one to a line."""

import os
from collections.abc import Iterator
from typing import Any

from safeclient._backends.stores import scheme_of
from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._fetcher.requests import Requests
from safeclient._util.text import without_secrets


def parse_url(requests: Requests, text: str, as_prefix: bool = False) -> Any:
    """Where a command takes a URL, a path is more likely one whose scheme was left out."""
    parsed = requests.parse(text, as_prefix)
    if not scheme_of(text):
        raise InvalidArgumentError(
            f"{without_secrets(text)!r} is not a URL: write s3://bucket/key, or another store's "
            "URL, or file:///path"
        )
    return parsed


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
