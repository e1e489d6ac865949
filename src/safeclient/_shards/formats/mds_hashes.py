"""The hashes that MDSWriter can note for a shard: those of hashlib and of xxhash."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.libraries import library

_XXHASH = frozenset({"xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128"})
_HASHLIB = frozenset(hashlib.algorithms_guaranteed) - {"shake_128", "shake_256"}


def check_algorithm(algorithm: object) -> str | None:
    if algorithm is None or (isinstance(algorithm, str) and algorithm in _HASHLIB | _XXHASH):
        return algorithm
    known = ", ".join(sorted(_HASHLIB | _XXHASH))
    raise InvalidArgumentError(f"validate_hash must be None or one of {known}, not {algorithm!r}")


def digest_in(hashes: dict[str, str], algorithm: str) -> str:
    if algorithm not in hashes:
        noted = ", ".join(sorted(hashes)) or "none"
        raise InvalidArgumentError(
            f"validate_hash is {algorithm!r}, but the hashes that index.json has are: {noted}"
        )
    return hashes[algorithm]


def verified(pieces: Iterable[bytes], algorithm: str, digest: str) -> Iterator[bytes]:
    """The same pieces, and an error after the last if their hash is another."""
    state = _new(algorithm)
    for piece in pieces:
        state.update(piece)
        yield piece
    if state.hexdigest() != digest:
        raise Damaged(f"its {algorithm} hash is {state.hexdigest()}, but its index says {digest}")


def _new(algorithm: str) -> Any:
    if algorithm in _XXHASH:
        return getattr(library("xxhash", f"the hash {algorithm}"), algorithm)()
    return hashlib.new(algorithm, usedforsecurity=False)
