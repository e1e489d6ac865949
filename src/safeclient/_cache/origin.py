"""What the cache needs from whoever fills it."""

from collections.abc import Callable
from typing import Protocol

Progress = Callable[[int], None]
"""Told the size of each piece of the object as it arrives, from any thread."""

Allocate = Callable[[int], int]
"""Reserves room for an object of the given size and returns a descriptor to read and `pwrite`.

Called before any byte is written, from the calling thread, and again if the download starts over.
"""


class Origin(Protocol):
    """One remote object. Both methods return None if its version is still `known_version`.

    Whatever `allocate` or `progress` raises passes through. After a method has returned or raised,
    nothing more is written.
    """

    def read(self, known_version: str | None, progress: Progress) -> tuple[bytes, str] | None:
        """Fetch the verified bytes into memory, and return them with their version."""

    def write(
        self, known_version: str | None, allocate: Allocate, progress: Progress
    ) -> str | None:
        """Fetch the verified bytes into the allocated file, and return their version."""
