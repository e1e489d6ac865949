"""What a store has to provide. Resuming, parts, verifying, retries and the cache lie above this.

A backend is shared by threads and forks, and is never pickled. `tests/backends/` holds the
contract that each one has to pass.
"""

import abc
import dataclasses
import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safeclient._errors import SafeClientError
from safeclient._request.checksums import Checksum
from safeclient._request.context import RequestContext
from safeclient._request.response import Body
from safeclient._request.source import UploadSource

DELETES_AT_ONCE = 1000
MOST_PARTS = 10_000
PART_SIZES = 5 * 2**20, 5 * 2**30  # but for the last


@dataclasses.dataclass(frozen=True)
class ObjectInfo:
    __module__ = "safeclient"

    url: str
    size: int
    etag: str  # without its quotes
    modified: datetime.datetime | None


def folder_info(url: str) -> ObjectInfo:
    return ObjectInfo(url, 0, "", None)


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


class WriteOptions(NamedTuple):
    overwrite: bool = True
    content_type: str | None = None
    storage_class: str | None = None
    encryption: str | None = None
    kms_key_id: str | None = None
    tags: dict[str, str] | None = None
    metadata: dict[str, str] | None = None


class Upload(abc.ABC):
    """An object that is sent in parts, and appears only at `commit`. Making one does no I/O."""

    @abc.abstractmethod
    def begin(self) -> None: ...

    @abc.abstractmethod
    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        """Parts count from 1, and are sent from several threads at once."""

    @abc.abstractmethod
    def commit(self) -> None: ...

    @abc.abstractmethod
    def abort(self) -> None:
        """At any stage, once no part is on its way."""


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
    def list(
        self, new_context: Callable[[], "Context"], recursive: bool = True
    ) -> Iterator[ObjectInfo]:
        """Every object whose URL starts with the context's, or else one level with its folders."""

    @abc.abstractmethod
    def put(self, context: "Context", source: UploadSource, options: WriteOptions) -> None:
        """Store a small object whole, or leave what was there."""

    @abc.abstractmethod
    def new_upload(self, new_context: Callable[[], "Context"], options: WriteOptions) -> Upload: ...

    @abc.abstractmethod
    def abort_uploads(self, new_context: Callable[[], "Context"]) -> None:
        """Remove what dead writers of this object have left."""

    @abc.abstractmethod
    def copy(
        self, source: "Context", new_context: Callable[[], "Context"], options: WriteOptions
    ) -> None:
        """One version of the source, whole or not at all."""

    @abc.abstractmethod
    def delete(self, contexts: Sequence["Context"]) -> Iterable[SafeClientError]:
        """Up to `DELETES_AT_ONCE` objects, missing or not. Gives an error for each that stays."""

    def lists_in_order(self, prefix: Any) -> bool:
        return True

    def prepare_for_workers(self, prefix: Any) -> None:  # noqa: B027
        """Do once, with no request, what each forked worker would do again."""


Context = RequestContext[Backend]
