"""Any web server, for reading. It may lack ranges, ETags and even lengths.

A URL's query and password are secrets, so the `str` of a parsed URL has neither, and cannot be
parsed again. A reply's body is never quoted in an error, since it may echo the URL.
"""

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from safeclient._backends.base import (
    Backend,
    Context,
    NotModified,
    ObjectInfo,
    RangeRequest,
    RangeResponse,
    Upload,
    Version,
    WriteOptions,
    refuse_to_write,
)
from safeclient._backends.dead_links import DeadLinks, ExpendableUrl
from safeclient._backends.file_source import restating_errors
from safeclient._backends.gcs.upload import hashes_in
from safeclient._backends.http_ranges import (
    EXPECTED,
    check_refusal,
    headers_for,
    is_unwanted,
    span_in,
)
from safeclient._concurrency.loop import off_loop
from safeclient._concurrency.wait import Deadline
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._http.checksums import Checksum, first_usable
from safeclient._http.client import Answer, HttpClient
from safeclient._http.failures import RequestFailure, RetryAction, StatusFailure
from safeclient._http.hedging import HttpResponse
from safeclient._http.response import Headers
from safeclient._http.source import PIECE, UploadSource
from safeclient._http.url import HttpUrl, basic_authorization, parse_http_url
from safeclient._util.lru import LRUCache

# What each kind of signed URL adds to the query, by the name that tells that kind.
_SIGNATURES = {
    "x-amz-signature": "x-amz-algorithm x-amz-credential x-amz-date x-amz-expires "
    "x-amz-signedheaders x-amz-security-token",
    "x-goog-signature": "x-goog-algorithm x-goog-credential x-goog-date x-goog-expires "
    "x-goog-signedheaders",
    "signature": "awsaccesskeyid googleaccessid expires x-amz-security-token policy key-pair-id",
    "sig": "sv ss srt sp se st spr sr si sip sdd ses srh srq skoid sktid skt ske sks skv skdutid "
    "sduoid saoid suoid scid",
}
_SECONDS_TO_TRUST_A_REDIRECT = 60.0
LONGEST_WINDOW = 360  # seconds. The Hub's last for five minutes
_RANGE_OF_A_HUGE_FILE = 64 * 2**20


class WebUrl(NamedTuple):
    place: HttpUrl
    authorization: str
    allowance: int = 0  # of an `ExpendableUrl`

    def __repr__(self) -> str:
        return str(self.place)

    @property
    def credentials(self) -> Headers:
        return (("authorization", self.authorization),) if self.authorization else ()

    @property
    def secrets(self) -> tuple[str, str]:
        return self.place.query, self.authorization.rpartition(" ")[2]


class _Redirect(NamedTuple):
    url: HttpUrl
    first_party: Mapping[str, str]
    etag: str
    seen_at: float


class WebBackend(Backend):
    kind, name = "a web server", "the web"
    credentials_source = "those in the URL, if any"
    is_read_only = True
    can_copy = always_has_ranges = ranges_bring_checksums = tells_write_times = False
    redirects_name_a_version = False
    """Whether a redirect leads to bytes that never change."""

    def __init__(
        self, http: HttpClient, namespace: str, ignored: bool | Sequence[str] = False
    ) -> None:
        """`ignored` are the names in a query that do not tell objects apart, or True for ours."""
        self._http, self._namespace, self._ignored = http, namespace, ignored
        self._redirects: LRUCache[list[_Redirect]] = LRUCache(256)
        self._dead_links = DeadLinks()
        # Not empty for a file so large that the Hub's CDN has refused to send it in one reply.
        self._is_huge: LRUCache[list[bool]] = LRUCache(256)

    def parse(self, url: str, as_prefix: bool = False) -> Any:
        allowance = url.allowance if isinstance(url, ExpendableUrl) else 0
        return WebUrl(parse_http_url(url), basic_authorization(url), allowance)

    def cache_name(self, url: Any) -> str:
        origin, path, query = url.place
        if self._ignored:
            pairs = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
            ignored = self._ignored
            if ignored is True:
                kinds = _SIGNATURES.keys() & dict(pairs).keys()
                ignored = [name for kind in kinds for name in (kind, *_SIGNATURES[kind].split())]
            query = "&".join(pair for name, pair in pairs if name not in ignored)
        return f"web\0{self._namespace}\0{url.authorization}\0{origin}{path}?{query}"

    def locate(self, url: Any) -> WebUrl:
        """Where the object is asked for."""
        return url  # type: ignore[no-any-return]

    async def ask(
        self, context: Context, url: WebUrl, headers: Headers, stall_timeout: float
    ) -> Answer:
        """A GET of what `locate` gave, and its redirects."""
        return await self._http.follow(context, url.place, headers, stall_timeout, url.credentials)

    def etag_in(self, answer: Answer) -> str:
        return answer.response.headers.get("etag", "").strip()

    def checksum_in(self, answer: Answer) -> Checksum | None:
        headers = answer.response.headers
        stored = headers.get("x-goog-stored-content-encoding")
        is_as_stored = stored in {None, headers.get("content-encoding", "identity")}
        values: dict[str, str | None] = {**hashes_in(headers)} if is_as_stored else {}
        digests = re.findall(r"sha-(256|512)=:([^:]+):", headers.get("repr-digest", ""))
        values |= {f"sha{bits}": value for bits, value in digests}
        if answer.response.status == 200 and not values.get("md5"):
            # Some servers give it in hex, against the standard.
            values["md5"] = md5 if len(md5 := headers.get("content-md5", "")) == 24 else None
        return first_usable(values)

    def failure_in(self, status: int, headers: Mapping[str, str]) -> StatusFailure:
        failure = StatusFailure(status, headers, action=RetryAction.NONE if status == 401 else None)
        failure.window_ends_in = window_in(status, headers)
        return failure

    async def open_range(
        self, context: Context, request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        try:
            response = await self._open_range(context, request, stall_timeout)
        except RequestFailure as failure:
            if isinstance(context.url, WebUrl) and context.url.allowance:
                failure.window_ends_in = 0  # no batch should wait minutes for one link
                self._dead_links.limit_retries(failure, context, context.url.allowance)
            raise
        self._dead_links.note_answer()
        return response

    async def _open_range(
        self, context: Context, request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        ranged = bool(request.start or request.end is not None or request.version)
        # The version is checked in the reply. Servers differ too much in how they take If-Match.
        asked = request._replace(version=None, unless=None if request.version else request.unless)
        is_huge = ranged and bool(self._is_huge.get(context.url, list))
        while True:
            if is_huge and request.start >= 0:  # the reader asks again for the rest
                end = request.start + _RANGE_OF_A_HUGE_FILE
                asked, ranged = asked._replace(end=min(request.end or end, end)), True
            answer = await self._get(
                context, request, headers_for(asked, ranged, None), stall_timeout
            )
            response, etag, found = answer.response, self.etag_in(answer), None
            try:
                if ranged and request.start < 0 and response.status in {400, 416, 501}:
                    ranged = False  # it is empty, or the server has no suffix ranges
                elif response.status == 400 and not is_huge and _may_be_huge(request, answer):
                    is_huge = True
                    self._is_huge.get(context.url, list)[:] = [True]
                elif response.status not in EXPECTED:
                    raise self.failure_in(response.status, response.headers)
                elif is_unwanted(request, response.status, etag):
                    raise NotModified
                elif response.status == 416:
                    check_refusal(context, request, response.headers, ranged)
                    if request.start:
                        return RangeResponse(Version(0, ""), 0, 0, None)
                    ranged = False
                else:
                    return (
                        found := await self._found(context, request, answer, ranged, stall_timeout)
                    )
            finally:
                if not found or found.body is not response:
                    response.close()

    async def _found(
        self, context: Context, request: RangeRequest, answer: Answer, ranged: bool, stall: float
    ) -> RangeResponse:
        response, headers = answer.response, answer.response.headers
        span = span_in(response, request.start, must_tell=False)
        spool = None if span else await off_loop(_spooled(context, response, Deadline(stall)))
        length = spool.size if spool else 0
        start, end, size = span or (0, length, length)
        offers_ranges = not ranged and "bytes" in headers.get("accept-ranges", "")
        has_ranges = not spool and (offers_ranges or "content-range" in headers)
        etag, modified = self.etag_in(answer), headers.get("last-modified", "")
        version = Version(size, etag, modified, self.checksum_in(answer), None, has_ranges, headers)
        if answer.first_party is not headers and version.can_be_split:
            redirect = _Redirect(answer.url, answer.first_party, etag, time.monotonic())
            known = self._redirects.get(context.url, list)
            if not known or known[0][:3] != redirect[:3]:
                known[:] = [redirect]
        return RangeResponse(version, start, end, spool or response)

    async def _get(
        self, context: Context, request: RangeRequest, headers: Headers, stall_timeout: float
    ) -> Answer:
        """Further ranges go straight to where the first was redirected, until that is refused."""
        located = self.locate(context.url)
        context.secrets = located.secrets
        is_further = request.version or (request.start > 0 and self.redirects_name_a_version)
        for known in self._redirects.get(context.url, list)[:] if is_further else ():
            is_recent = time.monotonic() < known.seen_at + _SECONDS_TO_TRUST_A_REDIRECT
            if known.etag == request.version.etag if request.version else is_recent:
                answer = await self._http.follow(context, known.url, headers, stall_timeout)
                if answer.response.status not in {400, 401, 403, 404, 410}:
                    return answer._replace(first_party=known.first_party)
                answer.response.close()
                self._redirects.get(context.url, list).clear()
        return await self.ask(context, located, headers, stall_timeout)

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        raise new_context().error(InvalidArgumentError, "it cannot be listed: name each URL")

    async def put(self, context: Context, source: UploadSource, options: WriteOptions) -> None:
        refuse_to_write(context)

    def new_upload(self, new_context: Callable[[], Context], options: WriteOptions) -> Upload:
        refuse_to_write(new_context())

    async def delete(self, contexts: Sequence[Context]) -> Sequence[SafeClientError]:
        refuse_to_write(contexts[0])


def window_in(status: int, headers: Mapping[str, str]) -> int:
    """The seconds until the used-up quotas of a `RateLimit` header are new, or 0."""
    if status != 429:
        return 0
    quotas = [
        dict(re.findall(r";\s*([rt])=(\d{1,9})", quota))
        for quota in headers.get("ratelimit", "").split(",")
    ]
    ends = [int(quota["t"]) for quota in quotas if "t" in quota and not int(quota.get("r", 0))]
    return max(*ends, 1) if ends and max(ends) <= LONGEST_WINDOW else 0


def _may_be_huge(request: RangeRequest, answer: Answer) -> bool:
    is_the_hubs = bool(answer.first_party.keys() & {"x-linked-size", "x-linked-etag", "x-xet-hash"})
    is_long = request.end is None or request.end - request.start > _RANGE_OF_A_HUGE_FILE
    return is_the_hubs and is_long and request.start >= 0


class _Spool:
    """A body that has no length, in a temporary file: what lies above needs the size first."""

    def __init__(self) -> None:
        self.size = 0
        self.file = tempfile.SpooledTemporaryFile(8 * PIECE)  # noqa: SIM115

    async def read(self, stall: Deadline) -> bytes:
        return self.file.read(PIECE)

    def close(self) -> None:
        self.file.close()


async def _spooled(context: Context, response: HttpResponse, stall: Deadline) -> _Spool:
    with restating_errors(context.describe("cannot keep it in a temporary file"), str(context.url)):
        spool = _Spool()
        try:
            while piece := await response.read(stall):
                spool.file.write(piece)
                stall.advance(len(piece))
                if spool.size + len(piece) > context.furthest:  # else a retry's old ground
                    context.deadline.advance(len(piece))
                spool.size += len(piece)
                context.furthest = max(context.furthest, spool.size)
                if context.on_progress:
                    context.on_progress(0)
            spool.file.seek(0)
        except BaseException:
            spool.close()
            raise
    return spool
