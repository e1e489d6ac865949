"""A request that is sent again if its reply is late.

One coroutine watches all copies of its request, so hedging needs no other thread. The first
copy to bring its headers wins, and the others are closed before any body is passed on.
"""

import functools
import math
import time
from collections.abc import Callable, Mapping

from safeclient._concurrency.wait import SLICE, Deadline, check_cancelled
from safeclient._errors import SafeClientError
from safeclient._http.connection import WHOLE, Address, Connection, wait_for_any
from safeclient._http.context import RequestContext, Server
from safeclient._http.failures import from_network_error, stalled
from safeclient._http.pool import pool
from safeclient._http.response import Headers, ReceivesInPlace
from safeclient._interrupts import unless_interrupt

_MOST_COPIES = 4
_CONNECT_SECONDS_FOR_A_COPY = 1.0  # the earlier copies go unwatched meanwhile


class HttpResponse(ReceivesInPlace):
    __slots__ = ("_connection", "_deadline", "headers", "status")

    def __init__(self, deadline: Deadline, connection: Connection) -> None:
        self._deadline, self._connection = deadline, connection
        self.status = connection.status
        self.headers: Mapping[str, str] = connection.message.headers()

    async def read(self, stall: Deadline) -> bytes:
        connection = self._connection
        message = connection.message
        while not message.body:
            if len(message.parts_ended) == WHOLE:
                return b""
            await self._receive(stall, connection.receive)
        return message.body.popleft()

    async def read_into(self, stall: Deadline, room: memoryview, left: int) -> bytes | memoryview:
        connection, headers = self._connection, self.headers
        is_plain = "content-length" in headers and "transfer-encoding" not in headers
        has_ended = len(connection.message.parts_ended) == WHOLE
        if connection.message.body or has_ended or connection.is_encrypted or not is_plain:
            return await self.read(stall)
        receive = functools.partial(connection.receive_body, room, left)
        while not (count := await self._receive(stall, receive)):
            pass
        return room[:count]

    async def _receive(self, stall: Deadline, receive: Callable[[], int]) -> int:
        """Once, and wait a while if nothing has come."""
        check_cancelled()
        if (left := min(stall.left(), self._deadline.left())) <= 0:
            raise stalled()
        try:
            if not (count := receive()):
                await self._connection.wait(min(left, SLICE))
        except unless_interrupt(OSError) as error:
            raise from_network_error(error) from None
        return count

    def close(self) -> None:
        if self.status < 200:
            self._connection.close()
        else:
            pool.get().give_back(self._connection, self.headers)


def _asked(head: bytes) -> list[bytes]:
    """The lines that say which bytes are wanted. A date or a signature may differ."""
    first, *lines = head.split(b"\r\n")
    return [first, *(line for line in lines if line.startswith((b"range:", b"if-", b"accept-")))]


class HedgedRequest:
    __slots__ = ("_address", "_context", "_copies", "_headers", "_request")

    def __init__(
        self, context: RequestContext[Server], address: Address, request: bytes, headers: Headers
    ) -> None:
        """`headers` are only for the log."""
        self._context, self._address, self._request = context, address, request
        self._headers = headers
        self._copies: list[Connection] = []

    async def send(self, stall_timeout: float) -> HttpResponse:
        """Returns once a reply's headers are in. Raises `RequestFailure`."""
        context = self._context
        try:
            if not self._adopt():
                await self._send(stall_timeout)
            winner = await self._wait(stall_timeout)
            self._copies.remove(winner)
        except SafeClientError:
            raise
        except unless_interrupt(OSError) as error:
            raise from_network_error(error) from None
        finally:
            while self._copies:
                self._drop(self._copies[0], "dropped with no reply")
        response = HttpResponse(context.deadline, winner)
        context.metrics.answered(winner.answered_at - winner.sent_at)
        context.log_request("GET", self._headers, response.status, winner.sent_at)
        return response

    def _adopt(self) -> bool:
        """Go on with the same request, if the shortcut has sent it."""
        context = self._context
        if (sent := context.sent) is None:
            return False
        if sent.connection.address != self._address or _asked(sent.head) != _asked(self._request):
            context.drop_sent()
            return False
        self._copies.append(sent.connection)
        context.sent = None
        return True

    async def _send(self, connect_seconds: float, reuse: bool = True) -> None:
        connections, deadline = pool.get(), self._context.deadline
        if not (connection := connections.take_idle(self._address) if reuse else None):
            connection = await connections.connect(self._address, deadline, connect_seconds)
        self._copies.append(connection)
        self._context.metrics.requested()
        connection.send(self._request)

    def _drop(self, connection: Connection, why: object) -> None:
        self._copies.remove(connection)
        connection.close()
        self._context.log_request("GET", self._headers, why, connection.sent_at)

    async def _listen(self, connection: Connection) -> bool:
        """Receive once, and say whether the headers are in."""
        try:
            connection.receive()
        except unless_interrupt(OSError) as error:
            self._drop(connection, error)
            went_stale_on_the_way = connection.idle_since and not connection.message.head_bytes
            if not self._copies:
                if not went_stale_on_the_way:
                    raise
                self._context.metrics.retried()
                await self._send(self._context.deadline.left() / 2, reuse=False)
            return False
        return bool(connection.message.parts_ended)

    async def _wait(self, stall_timeout: float) -> Connection:
        deadline, metrics = self._context.deadline, self._context.metrics
        first, lateness = self._copies[0], metrics.late_after
        waited = time.monotonic() - first.sent_at
        seconds = max(min(lateness, stall_timeout, SLICE) - waited, 0)
        if first.message.parts_ended:
            return first
        if (first.failure or await first.wait(seconds)) and await self._listen(first):
            return first
        hedge_at, retry_at = first.sent_at + lateness, first.sent_at + stall_timeout
        while (left := deadline.left()) > 0:
            check_cancelled()
            wait = min(min(hedge_at, retry_at) - time.monotonic(), left, SLICE)
            for connection in await wait_for_any(self._copies, wait):
                if await self._listen(connection):
                    return connection
            if (now := time.monotonic()) >= retry_at:
                # A retry that leaves the earlier copies open, in case the server is only slow.
                stall_timeout *= 2
                retry_at, hedge_at = now + stall_timeout, math.inf
                metrics.retried()
                await self._send_copy()
            elif now >= hedge_at:
                lateness *= 2
                hedge_at = now + lateness
                if len(self._copies) < _MOST_COPIES - 1 and metrics.take_hedge():
                    await self._send_copy()
        raise stalled()

    async def _send_copy(self) -> None:
        if len(self._copies) == _MOST_COPIES:
            self._drop(self._copies[1], "dropped with no reply")
        open_before = len(self._copies)
        try:
            await self._send(_CONNECT_SECONDS_FOR_A_COPY)
        except unless_interrupt(OSError) as error:
            for failed in self._copies[open_before:]:
                self._drop(failed, error)
