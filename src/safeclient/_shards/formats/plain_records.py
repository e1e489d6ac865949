"""Records of numbers, text, bytes and containers of them. Unlike a pickle, they run no code."""

import marshal
from typing import Any

# Fixed, since several versions of Python may share a cache.
_VERSION = 4


def encode(sample: Any) -> bytes:
    return marshal.dumps(sample, _VERSION)


def decode(record: bytes) -> Any:
    try:
        return marshal.loads(record)
    except (EOFError, TypeError, ValueError) as error:
        raise ValueError(f"the sample's cached record is damaged: {error}") from None
