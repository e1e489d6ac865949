"""The answer to a request, as any sender presents it."""

import abc
from collections.abc import Mapping
from typing import Protocol

from safeclient._concurrency.wait import Deadline

Headers = tuple[tuple[str, str], ...]  # of a request, with names in lower case
REDIRECTS = frozenset({301, 302, 303, 307, 308})


class Body(Protocol):
    async def read(self, stall: Deadline) -> bytes:
        """The next piece, never decoded, or b"" at the end.

        Raises `RequestFailure`, also once `stall` or the call's own deadline has passed.
        """

    def close(self) -> None: ...


class ReceivesInPlace(abc.ABC):
    __slots__ = ()

    @abc.abstractmethod
    async def read_into(self, stall: Deadline, room: memoryview, left: int) -> bytes | memoryview:
        """Like `read`, but the piece may be the start of `room`. The body has `left` bytes to go.

        Once a piece has come in `room`, `read` must not be called.
        """


class Response(Body, Protocol):
    status: int
    headers: Mapping[str, str]  # names in lower case


def as_utf8(header: str) -> str:
    """Headers are held as Latin-1, which keeps their bytes. This gives the text that they spell."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header


def as_header(text: str) -> str:
    """The reverse of `as_utf8`."""
    return text.encode().decode("latin-1")
