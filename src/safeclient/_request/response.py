"""The answer to a request, as any sender presents it."""

from collections.abc import Mapping
from typing import Protocol

from safeclient._os.wait import Deadline

Headers = tuple[tuple[str, str], ...]  # of a request, with names in lower case
REDIRECTS = frozenset({301, 302, 303, 307, 308})


class Body(Protocol):
    def read(self, stall: Deadline) -> bytes:
        """The next piece, never decoded, or b"" at the end.

        Raises `RequestFailure`, also once `stall` or the call's own deadline has passed.
        """

    def close(self) -> None: ...


class Response(Body, Protocol):
    status: int
    headers: Mapping[str, str]  # names in lower case
