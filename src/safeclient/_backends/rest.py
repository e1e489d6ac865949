"""What GCS and Azure share: authorized requests with their retries."""

import abc
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from safeclient._auth.credentials import Credentials
from safeclient._auth.tokens import Tokens
from safeclient._backends import publishing
from safeclient._backends.base import Context, PreparedGet, RangeRequest, WriteOptions
from safeclient._backends.http_ranges import EXPECTED, HttpBackend, first_headers
from safeclient._concurrency.loop import one_at_a_time
from safeclient._concurrency.wait import Deadline, current
from safeclient._errors import (
    CredentialsError,
    NoProgressError,
    NotFoundError,
    SafeClientError,
    TransferError,
)
from safeclient._http.client import HttpClient, Reply, read_body, read_error
from safeclient._http.context import Retries
from safeclient._http.failures import (
    NO_SUCH_BUCKET,
    InvalidResponse,
    RequestFailure,
    RetryAction,
    StatusFailure,
)
from safeclient._http.hedging import HttpResponse
from safeclient._http.response import Headers, Response
from safeclient._http.sending import Sender
from safeclient._http.source import UploadSource
from safeclient._http.url import HttpUrl
from safeclient._interrupts import unless_interrupt

T = TypeVar("T")

WRITE_ID = "safeclient_write_id"
PARTS_AT_ONCE = 48  # with fewer, a large upload waits for its connections and not for the CPU
# What comes of taking a reply for JSON or XML of a certain shape, if it is not.
MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(SyntaxError, OverflowError, RecursionError),
)


class Request(NamedTuple):
    method: str
    url: HttpUrl
    headers: Headers = ()
    body: UploadSource = UploadSource.of(b"")


class RestBackend(HttpBackend):
    deletes_in_a_batch, batches_at_once = 1, 64

    def __init__(self, http: HttpClient, tokens: Tokens | None) -> None:
        self._http, self._tokens = http, tokens
        if tokens:
            self.credentials_source = f"tokens from {tokens.library}"

    def identity(self, context: Context) -> str:
        return self._tokens.identity if self._tokens else ""

    def _has_token(self) -> bool:
        return self._tokens is None or self._tokens.are_at_hand()

    @abc.abstractmethod
    def authorized(self, context: Context, request: Request, token: Credentials | None) -> Request:
        """The request as it is sent."""

    @abc.abstractmethod
    def failure_in(self, reply: Reply) -> StatusFailure: ...

    @abc.abstractmethod
    def refusal_in(self, error: SafeClientError) -> publishing.Refusal | None:
        """What the failure of a create-only write says of the object."""

    @abc.abstractmethod
    async def stored_metadata(self, context: Context) -> Mapping[str, str]: ...

    @abc.abstractmethod
    async def delete_one(self, context: Context) -> None: ...

    @abc.abstractmethod
    def get_request(self, context: Context, headers: Headers) -> Request:
        """The GET of an object's bytes, with these standard headers in the store's own form."""

    def prepared_get(self, context: Context, request: RangeRequest) -> PreparedGet | None:
        if not self._has_token():
            return None
        unsigned = self.get_request(context, first_headers(request))
        token = context.sent_with = self._token(context)
        _, url, headers, _ = self.authorized(context, unsigned, token)
        host = self._http.host(url.origin)
        if not host.has_answered:
            return None
        return host.address, host.head("GET", url, headers), unsigned.headers

    async def get(self, context: Context, headers: Headers, stall_timeout: float) -> Response:
        token = context.sent_with if context.sent else await self._awaited_token(context)
        request = self.authorized(context, self.get_request(context, headers), token)
        response = await self._http.get(context, request.url, request.headers, stall_timeout)
        if response.status in EXPECTED:
            return response
        raise await self._refusal(context, response, Deadline(stall_timeout), token)

    async def call(
        self,
        context: Context,
        request: Request,
        understand: Callable[[Reply], T],
        statuses: Collection[int] = range(200, 300),
    ) -> T:
        """Any other request, with its retries. `understand` may raise for a foreign reply."""
        # A page of a listing can be slow to make, so the timeout is split between few silences.
        retries, sender = Retries(context, context.timeout / 3), Sender(context, request.method)

        async def attempt() -> T:
            token = await self._awaited_token(context)
            try:
                sent = self.authorized(context, request, token)
                response = await self._http.send(sender, *sent, retries.stall_timeout)
                if response.status not in statuses:
                    raise await self._refusal(context, response, sender.stall, token)
                body = await read_body(response, sender.stall)
                return _understood(understand, Reply(response.status, response.headers, body))
            except RequestFailure as failure:
                context.lost_a_reply |= failure.status is None or failure.status >= 500
                raise

        return await retries.run(attempt)

    async def publish(
        self, context: Context, options: WriteOptions, send: Callable[[], Awaitable[object]]
    ) -> None:
        """Run the requests that make the object appear. `options` come from `with_write_id`."""

        async def is_ours(looking: Context) -> bool:
            stored = await self.stored_metadata(looking)
            return stored.get(WRITE_ID) == (options.metadata or {})[WRITE_ID]

        if options.overwrite:
            await send()  # these stores accept its repeat
        else:
            await publishing.publish(context, send, False, self.refusal_in, is_ours)

    async def refuse_if_taken(self, context: Context, options: WriteOptions) -> None:
        if not options.overwrite:
            await publishing.refuse_if_taken(context, self.stored_metadata)

    async def delete(self, contexts: Sequence[Context]) -> Sequence[SafeClientError]:
        [context] = contexts
        try:
            await self.delete_one(context)
        except unless_interrupt(SafeClientError) as error:
            if isinstance(error, CredentialsError | NoProgressError):  # the rest would fail alike
                raise
            if not isinstance(error, NotFoundError) or error.code == NO_SUCH_BUCKET:
                return [error.with_traceback(None)]
        return []

    async def _awaited_token(self, context: Context) -> Credentials | None:
        if current.lane and not self._has_token():
            looking_up = functools.partial(self._token, context)
            return await one_at_a_time(self, looking_up, context.deadline, self._has_token)
        return self._token(context)

    def _token(self, context: Context) -> Credentials | None:
        if not self._tokens:
            return None
        try:
            token = self._tokens.current(context.deadline)
        except SafeClientError as error:
            raise context.error(type(error), error) from None
        if token.token not in context.secrets:
            context.secrets += (token.token,)
        return token

    async def _refusal(
        self, context: Context, response: HttpResponse, stall: Deadline, token: Credentials | None
    ) -> StatusFailure:
        failure = self.failure_in(
            Reply(response.status, response.headers, await read_error(response, stall))
        )
        if failure.action is RetryAction.NEW_CREDENTIALS:
            failure.remedy = lambda: self._replace(context, token)
        return failure

    def _replace(self, context: Context, token: Credentials | None) -> bool:
        try:
            return bool(token and self._tokens and self._tokens.replace(token, context.deadline))
        except SafeClientError as error:
            raise context.error(type(error), f"the token was refused, and then: {error}") from None


def with_write_id(options: WriteOptions) -> WriteOptions:
    return publishing.with_write_id(options, WRITE_ID)


def _understood(understand: Callable[[Reply], T], reply: Reply) -> T:
    try:
        return understand(reply)
    except MALFORMED:
        raise InvalidResponse(
            f"HTTP {reply.status} with a body or headers of another kind"
        ) from None


def listed_size(value: Any) -> int:
    if (size := int(value)) < 0:
        raise ValueError
    return size


def pages(fetch: Callable[[Any], tuple[list[T], Any]], context: Context) -> Iterable[T]:
    """`fetch` takes a page's token, at first None, and gives its entries and the next token."""
    token = None
    while True:
        entries, following = fetch(token)
        yield from entries
        if not following:
            return
        if following == token:
            raise context.error(TransferError, "the listing gives the same page again")
        token = following
