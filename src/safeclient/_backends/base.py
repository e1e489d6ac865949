"""What a store has to provide. Resuming, parts, verifying, retries and the cache lie above this.

A backend is shared by threads and forks, and is never pickled. `tests/backends/` holds the
contract that each one has to pass.
"""

import abc
import dataclasses
import datetime
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safeclient._request.checksums import Checksum
from safeclient._request.context import RequestContext
from safeclient._request.response import Body


@dataclasses.dataclass(frozen=True)
class ObjectInfo:
    __module__ = "safeclient"

    url: str
    size: int
    etag: str  # without its quotes
    modified: datetime.datetime | None


class Version(NamedTuple):
    size: int
    etag: str  # opaque, and changes with the bytes
    modified: str = ""  # as in HTTP
    checksum: Checksum | None = None  # of the whole object
    encoding: str | None = None  # to be accepted, for the server to send the stored bytes

    @property
    def can_be_pinned(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")


class RangeRequest(NamedTuple):
    start: int = 0
    end: int | None = None
    version: Version | None = None  # the only one that is wanted
    unless: str | None = None  # an ETag that is not wanted


class RangeResponse(NamedTuple):
    """The bytes from `start` to `end`, which may be more or fewer than were asked for."""

    version: Version
    start: int
    end: int
    body: Body | None  # None if the object ends at or before the range's start


class NotModified(Exception):
    """The object still has the ETag given as `unless`."""


class UploadSource(NamedTuple):
    size: int
    read_at: Callable[[int, int], bytes | memoryview]  # (count, offset), from any thread


class Backend(abc.ABC):
    kind: str
    """What messages call this kind of store."""
    name: str
    """What messages call this server."""

    @abc.abstractmethod
    def parse(self, url: str, as_prefix: bool = False) -> Any:
        """The backend's own form of a URL, whose `str` is the URL. Does no I/O."""

    @abc.abstractmethod
    def cache_name(self, url: Any) -> str:
        """Part of the cache's stored format: changing it makes every existing cache cold."""

    @abc.abstractmethod
    def open_range(
        self, context: "Context", request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        """Make one attempt. Raises `RequestFailure`, `NotModified` or the caller's error."""

    @abc.abstractmethod
    def list(self, new_context: Callable[[], "Context"]) -> Iterator[ObjectInfo]:
        """Every object whose URL starts with the context's."""

    @abc.abstractmethod
    def upload(self, new_context: Callable[[], "Context"], source: UploadSource) -> None:
        """Store the object whole, or leave what was there."""

    def lists_in_order(self, prefix: Any) -> bool:
        return True

    def prepare_for_workers(self, prefix: Any) -> None:  # noqa: B027
        """Do once, with no request, what each forked worker would do again."""


Context = RequestContext[Backend]
