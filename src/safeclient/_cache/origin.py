"""What the cache needs from whoever fills it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from safeclient._cache.stamp import Revision

Progress = Callable[[int], None]
"""Told the size of each piece of the object as it arrives, from any thread."""

Allocate = Callable[[int], int]
"""Reserves room for an object of the given size and returns a descriptor to read and `pwrite`.

Called before any byte is written, and again if the download starts over. It blocks, so it is never
called on the I/O loop.
"""


class Reader(NamedTuple):
    """Who asks for an object, and which versions of it will do."""

    identity: bytes  # four bytes that stand for the credentials
    began: float = 0.0  # of a dataset, which wants the version that was current then
    listed: int | None = None  # the fingerprint that the dataset's listing gave

    def began_with(self, revision: Revision) -> bool:
        """Whether its dataset began with this version, as far as that can be told at no cost."""
        if self.listed is None:
            return revision.written <= self.began
        return self.listed == revision.fingerprint


WITHOUT_CREDENTIALS = Reader(b"none")


class Origin(Protocol):
    """One remote object. `read` and `write` return None if its version is still `known`.

    Whatever `allocate` or `progress` raises passes through. After a method has returned or raised,
    nothing more is written. A method may run on the I/O loop, so it does not block.
    """

    reader: Reader

    async def read(
        self, known: Revision | None, progress: Progress
    ) -> tuple[bytes, Revision] | None:
        """Fetch the verified bytes into memory, and return them with their version."""

    async def write(
        self, known: Revision | None, allocate: Allocate, progress: Progress
    ) -> tuple[bytes | None, Revision] | None:
        """Like `read`, but a large object goes into the allocated file, and its bytes are None."""
