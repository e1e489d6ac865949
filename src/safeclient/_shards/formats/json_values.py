"""JSON as the standard library reads it, only faster where msgspec is installed."""

import functools
import json
from collections.abc import Callable
from typing import Any

from safeclient._shards.formats.libraries import library

# White space, and the bytes of a byte order mark. No JSON value starts or ends with one of them.
BLANK = b" \t\r\n\f\v\xef\xbb\xbf"


@functools.cache
def json_parser() -> Callable[[bytes], Any]:
    """A function that parses one JSON value, and raises only `ValueError`."""
    try:
        msgspec = library("msgspec", "JSON")
    except ImportError:
        return _parse_slowly
    decode = msgspec.json.Decoder().decode
    refusals = msgspec.DecodeError, ValueError, RecursionError

    def parse(data: bytes) -> Any:
        try:
            return decode(data)
        except refusals:
            pass  # Python also writes NaN, Infinity and halves of surrogate pairs
        return _parse_slowly(data)

    return parse


def _parse_slowly(data: bytes) -> Any:
    try:
        return json.loads(data.lstrip(BLANK).rstrip().decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 at byte {error.start + 1}: {error.reason}") from None
    except RecursionError:
        raise ValueError("JSON that is nested too deeply") from None
