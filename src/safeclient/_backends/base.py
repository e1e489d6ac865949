"""What a store has to provide. Resuming, parts, verifying, retries and the cache lie above this.

A backend is shared by threads and forks, and is never pickled. `tests/backends/` holds the
contract that each one has to pass.
"""

import abc
import dataclasses
import datetime
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from safeclient._errors import AlreadyExistsError, InvalidArgumentError, SafeClientError
from safeclient._http.checksums import Checksum
from safeclient._http.connection import Address
from safeclient._http.context import RequestContext
from safeclient._http.response import Body, Headers
from safeclient._http.source import UploadSource
from safeclient._local_files.shelf import Shelf

COPIED_HEADERS = "cache-control", "content-disposition", "content-encoding", "content-language"
MOST_PARTS = 10_000
PART_SIZES = 5 * 2**20, 5 * 2**30  # but for the last


@dataclasses.dataclass(frozen=True)
class ObjectInfo:
    """An object, as `stat` and `list` describe it."""

    __module__ = "safeclient"

    url: str
    """The full URL. A folder's ends in "/"."""
    size: int
    """In bytes."""
    etag: str
    """The store's name for this version, without quotes."""
    modified: datetime.datetime | None
    """When it was stored, if the store says."""
    # Left out of comparisons, so that `stat` and `list` give equal descriptions.
    content_type: str | None = dataclasses.field(default=None, compare=False)
    """Only `stat` gives it. A local file has none."""
    metadata: Mapping[str, str] | None = dataclasses.field(default=None, compare=False)
    """The writer's own pairs. Only `stat` gives them, and a listing has None."""
    storage_class: str | None = dataclasses.field(default=None, compare=False)
    """In S3, where the server tells it. A reply to `stat` leaves "STANDARD" out."""
    version_id: str | None = dataclasses.field(default=None, compare=False)
    """In a versioned bucket of S3. Only `stat` gives it."""


def folder_info(url: str) -> ObjectInfo:
    return ObjectInfo(url, 0, "", None)


class Version(NamedTuple):
    size: int
    etag: str  # opaque, and changes with the bytes
    modified: str = ""  # as in HTTP
    checksum: Checksum | None = None  # of the whole object
    encoding: str | None = None  # to be accepted, for the server to send the stored bytes
    has_ranges: bool = True
    headers: Mapping[str, str] | None = None  # of the reply that told all this

    @property
    def can_be_pinned(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")

    @property
    def can_be_split(self) -> bool:
        return self.has_ranges and self.can_be_pinned


class RangeRequest(NamedTuple):
    start: int = 0  # from the end if negative. The reply may then start at 0 instead
    end: int | None = None
    version: Version | None = None  # the only one that is wanted
    unless: str | None = None  # an ETag that is not wanted


class RangeResponse(NamedTuple):
    """The bytes from `start` to `end`, which may be more or fewer than were asked for."""

    version: Version
    start: int
    end: int
    body: Body | None  # None if the object ends at or before the range's start


PreparedGet = tuple[Address, bytes, Headers]
"""Where it goes, its head, and the headers that say what it asks for."""


class NotModified(Exception):
    """The object still has the ETag given as `unless`."""


class CannotCopy(Exception):
    """The server cannot make this copy as it was asked for."""


class WriteOptions(NamedTuple):
    overwrite: bool = True
    content_type: str | None = None
    storage_class: str | None = None
    encryption: str | None = None
    kms_key_id: str | None = None
    tags: dict[str, str] | None = None
    metadata: dict[str, str] | None = None
    copied_headers: dict[str, str] | None = None  # of `COPIED_HEADERS`, given or a copy's source's
    s3_parameters: dict[str, Any] | None = None  # further ones such as ACL, by botocore's names


class Upload(abc.ABC):
    """An object that is sent in parts, and appears only at `commit`. Making one does no I/O."""

    parts_at_once = 16

    @abc.abstractmethod
    def begin(self) -> None: ...

    @abc.abstractmethod
    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        """Parts count from 1, and are sent from several threads at once."""

    def expect_whole(self, source: UploadSource) -> None:  # noqa: B027
        """Before `begin`: the parts are cut from `source`, which can be read until the commit."""

    def takes_unequal_parts(self, may_ask: bool) -> bool:
        """Whether later parts may be larger. Without `may_ask` it does no I/O, and hopes so."""
        return True

    def set_aside(self, shelf: Shelf) -> None:  # noqa: B027
        """All parts have arrived, and thousands of other uploads may come before the commit."""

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
    credentials_source = "none"
    """For `safeclient doctor`."""
    is_read_only = False
    blocks = False
    """Whether its requests wait for a disk, and so cannot run on the I/O loop."""
    can_copy = True
    """Whether the store copies an object by itself, whole or not at all."""
    deletes_in_a_batch, batches_at_once = 1000, 4
    """How many objects one call of `delete` takes, and how many calls may run at once."""
    always_has_ranges = has_suffix_ranges = True
    ranges_bring_checksums = True
    """Or else only a request for the whole object does."""
    tells_write_times = True
    """Whether `Version.modified` is when the bytes were stored. A web server may say "now"."""

    def backend_for(self, url: Any) -> "Backend":
        return self

    @abc.abstractmethod
    def parse(self, url: str, as_prefix: bool = False) -> Any:
        """The backend's own form of a URL, whose `str` is the URL. Does no I/O."""

    @abc.abstractmethod
    def cache_name(self, url: Any) -> str:
        """Part of the cache's stored format: changing it makes every existing cache cold."""

    def identity(self, context: "Context") -> str:
        """Who asks, since other credentials may see other objects. It may be a secret."""
        return ""

    def prepared_get(self, context: "Context", request: RangeRequest) -> PreparedGet | None:
        """What `open_range` would send first, if that needs no wait and the server has answered."""
        return None

    def usual_reply(
        self, request: RangeRequest, status: int, headers: Mapping[str, str]
    ) -> tuple[Version | None, int] | None:
        """The version and the body's length, if the body is just what was asked for.

        The version is None if it is not wanted. All else is None, and is left to `open_range`.
        """
        return None

    @abc.abstractmethod
    async def open_range(
        self, context: "Context", request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        """Make one attempt. Raises `RequestFailure`, `NotModified` or the caller's error.

        It may run on the I/O loop, and so must not block, as a lookup of credentials does.
        """

    @abc.abstractmethod
    def list(
        self,
        new_context: Callable[[], "Context"],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        """Every object whose URL starts with the context's, or else one level with its folders.

        `page_size` is a hint, from a caller that wants only the first entries.
        """

    @abc.abstractmethod
    async def put(self, context: "Context", source: UploadSource, options: WriteOptions) -> None:
        """Store a small object whole, or leave what was there."""

    @abc.abstractmethod
    def new_upload(self, new_context: Callable[[], "Context"], options: WriteOptions) -> Upload: ...

    async def check_create_only(self, context: "Context", options: WriteOptions) -> None:  # noqa: B027
        """Raise what a `put` with `overwrite=False` would where the store cannot heed that."""

    def abort_uploads(self, new_context: Callable[[], "Context"]) -> None:  # noqa: B027
        """Remove what dead writers of this object have left, unless the store does."""

    async def copy(
        self, source: "Context", new_context: Callable[[], "Context"], options: WriteOptions
    ) -> None:
        """One version of the source, whole or not at all. Only where it `can_copy`.

        Raises `CannotCopy` to have the bytes sent through this process instead.
        """
        raise NotImplementedError

    async def describe(self, context: "Context") -> ObjectInfo | None:
        """For `stat`, where the reply to a GET does not tell the metadata."""
        return None

    def metadata_in(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The writer's own: what `stat` gives, and a copy through the client keeps."""
        return {}

    def tags_of(self, context: "Context", headers: Mapping[str, str]) -> dict[str, str]:
        """For a copy through the client. `headers` are those of a GET of the object."""
        return {}

    def remove_folder(self, prefix: Any) -> None:  # noqa: B027
        """If it is empty, and the store has folders of their own."""

    @abc.abstractmethod
    async def delete(self, contexts: Sequence["Context"]) -> Sequence[SafeClientError]:
        """One batch of objects, missing or not. Gives an error for each that stays."""

    def list_after(
        self, new_context: Callable[[], "Context"], url: str
    ) -> Iterator[ObjectInfo] | None:
        """The rest of a recursive `list`, from or after `url`. None if it cannot skip ahead."""
        return None

    def lists_in_order(self, prefix: Any) -> bool:
        """Some servers are known by their replies, so ask once a listing has begun."""
        return True

    def prepare_for_workers(self, prefix: Any) -> None:  # noqa: B027
        """Do once, with no request, what each forked worker would do again."""


class Router(Protocol):
    def backend_for(self, url: Any) -> Backend:
        """The one whose `parse` takes the URL, or says what is wrong with it."""


Context = RequestContext[Backend]


def refuse_to_write(context: Context) -> NoReturn:
    raise context.error(InvalidArgumentError, f"{context.backend.kind} is only read from")


def already_exists(context: Context, refusal: SafeClientError | None = None) -> SafeClientError:
    error = context.error(AlreadyExistsError, "it exists already, and overwrite is False")
    if refusal:
        error.status, error.code = refusal.status, refusal.code
    return error
