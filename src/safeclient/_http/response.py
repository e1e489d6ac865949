"""The answer to a GET, as both paths present it."""

from collections.abc import Mapping
from typing import Protocol

Headers = tuple[tuple[str, str], ...]  # of a request, with names in lower case

# Statuses that the asker has to judge. Any other is raised as a `Setback`.
EXPECTED = frozenset({200, 206, 304, 416})


class Reply(Protocol):
    status: int
    headers: Mapping[str, str]  # names in lower case

    def read(self, deadline: float) -> bytes:
        """The next piece of the body, never decoded, or b"" at its end. Raises `Setback`."""

    def close(self) -> None: ...
