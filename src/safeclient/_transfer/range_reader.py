"""A range of one version of an object, read in order through as many requests as it takes.

No byte is passed on from a reply that is not of the version first seen.
"""

import functools
from collections.abc import Awaitable, Callable

from safeclient._backends.base import Context, RangeRequest, Version
from safeclient._concurrency.loop import off_loop
from safeclient._concurrency.wait import Deadline, check_cancelled, current
from safeclient._errors import ObjectChangedError
from safeclient._http.context import Retries
from safeclient._http.failures import InvalidResponse, RequestFailure, RetryAction
from safeclient._http.response import Body, ReceivesInPlace

_FIRST_STALL_TIMEOUT = 5.0


class RangeReader:
    """Reads from `start` to `end`, or to the object's end. `end` may be lowered at any time.

    A negative `start` counts from the end, or becomes 0 where the server cannot do that.
    """

    def __init__(
        self,
        context: Context,
        start: int = 0,
        end: int | None = None,
        version: Version | None = None,
        unless: str | None = None,
    ) -> None:
        self.position, self.end = start, end
        self._context, self._version, self._unless = context, version, unless
        self._retries = Retries(context, min(context.timeout / 4, _FIRST_STALL_TIMEOUT))
        self._body: Body | None = None
        self._body_position = self._body_end = self._asked_at = 0

    def __enter__(self) -> "RangeReader":
        return self

    async def open(self) -> Version:
        """Learn the version, and lower `end` to the object's size."""
        version = self._version or await self._retries.run(self._request)
        self.end = version.size if self.end is None else min(self.end, version.size)
        return version

    async def read(self) -> bytes:
        """The next piece, or b"" at the end. Raises `ObjectChangedError` if the version is gone."""
        return await self._next(self._receive)  # type: ignore[return-value]

    async def read_into(self, room: memoryview) -> bytes | memoryview:
        """Like `read`, but the piece may be the start of `room`."""
        return await self._next(functools.partial(self._receive, room))

    async def _next(
        self, receive: Callable[[], Awaitable[bytes | memoryview]]
    ) -> bytes | memoryview:
        context = self._context
        assert self.end is not None, "open() comes first"
        if self.position >= self.end:
            return b""
        piece = await self._retries.run(receive)
        if len(piece) > self.end - self.position:
            piece = piece[: self.end - self.position]
        self.position += (count := len(piece))
        context.deadline.advance(count)
        context.metrics.received(count)
        if context.on_progress:
            context.on_progress(count)
        return piece

    async def read_all(self) -> bytes:
        pieces = [await self._next(self._receive)]
        while self.position < (self.end or 0):
            pieces.append(await self._next(self._receive))
        return b"".join(pieces)

    def close(self, *exception: object) -> None:
        body, self._body = self._body, None
        if body:
            body.close()

    __exit__ = close

    async def _receive(self, room: memoryview | None = None) -> bytes | memoryview:
        try:
            while True:
                if not self._body:
                    await self._request()
                unwanted = self.position - self._body_position  # from a server that ignores ranges
                if room and not unwanted and isinstance(self._body, ReceivesInPlace):
                    left = self._body_end - self._body_position
                    piece = await self._body.read_into(self._stall, room, left)
                else:
                    piece = await self._body.read(self._stall) if self._body else b""
                if not piece:
                    raise RequestFailure(RetryAction.BACK_OFF, "the reply was cut short")
                self._body_position += len(piece)
                if self._body_position == self._body_end:
                    self.close()
                elif self._body_position < self._body_end:
                    self._stall.advance(len(piece))
                else:
                    raise InvalidResponse("its body is longer than its range")
                if unwanted < len(piece):
                    return piece[unwanted:] if unwanted else piece
        except RequestFailure as failure:
            failure.brought_bytes = self.position > self._asked_at
            self.close()
            raise

    async def _request(self) -> Version:
        check_cancelled()
        context, wanted, stall_timeout = self._context, self._version, self._retries.stall_timeout
        if wanted and not wanted.can_be_pinned:
            raise self._changed("the server gives no ETag to resume or split a read by")
        self._asked_at = self.position
        request = RangeRequest(self.position, self.end, wanted, self._unless)
        response = await context.backend.open_range(context, request, stall_timeout)
        found, self._body_position, self._body_end, self._body = response
        self._stall = Deadline(stall_timeout)
        if self.position < 0:
            self.position = self._asked_at = response.start
        if wanted and not found.etag:
            raise InvalidResponse("it has no ETag to check a resumed read by")
        if wanted and found.etag != wanted.etag:
            raise self._changed("the object was replaced while it was being read")
        if wanted and found.size != wanted.size:
            raise InvalidResponse(f"one ETag has two sizes, {wanted.size} and {found.size}")
        self._version = wanted or found
        return self._version

    def _changed(self, why: str) -> Exception:
        return self._context.error(ObjectChangedError, why)


async def current_version(context: Context, unless: str | None = None) -> Version:
    """By a one-byte GET. A HEAD's refusal has no body, so expired keys would look like a denial."""
    if current.lane and context.backend.blocks:
        return await off_loop(current_version(context, unless))
    context.may_be_missing = True
    with RangeReader(context, 0, 1, unless=unless) as reader:
        version = await reader.open()
        await reader.read()  # so that the connection can be used again
    return version
