"""A request that is not hedged: it is sent once, for as long as the server takes bytes.

The server may answer before it has read the body, and then often hangs up. That answer is kept.
"""

import contextlib

from safeclient._concurrency.wait import SLICE, Deadline, check_cancelled
from safeclient._errors import SafeClientError
from safeclient._http.connection import Address, Connection
from safeclient._http.context import RequestContext, Server
from safeclient._http.failures import InvalidResponse, from_network_error, stalled
from safeclient._http.hedging import HttpResponse
from safeclient._http.pool import pool
from safeclient._http.source import PIECE, UploadSource
from safeclient._interrupts import is_os_failure

_LONGEST_CONNECT = 10.0
_TLS_PIECE = 128 * 1024  # so that the encrypted copy stays in the CPU's cache


class _Stall(Deadline):
    """Ends one attempt. It keeps the call's deadline from taking the wait for a suspension."""

    def __init__(self, timeout: float, call_deadline: Deadline) -> None:
        super().__init__(timeout)
        self._call_deadline = call_deadline

    def left(self) -> float:
        self._call_deadline.left()
        return super().left()


class Sender:
    """For all attempts at one request. Only bytes that get further than before are progress."""

    def __init__(self, context: RequestContext[Server], label: str) -> None:
        self._context, self.label = context, label
        self._furthest = 0

    async def send(
        self,
        address: Address,
        head: bytes,
        body: UploadSource,
        stall_timeout: float,
    ) -> HttpResponse:
        """Returns once the reply's headers are in. Raises `RequestFailure`."""
        check_cancelled()
        context, connections, connection = self._context, pool.get(), None
        outcome: object = "dropped with no reply"
        try:
            connection = connections.take_idle(address) or await connections.connect(
                address, context.deadline, min(stall_timeout, _LONGEST_CONNECT)
            )
            context.metrics.requested()
            connection.expect_reply()
            self.stall: Deadline = _Stall(stall_timeout, context.deadline)
            self._sent = self._delivered = 0
            is_sent = await self._send(connection, head, body)
            if is_sent and await connection.wait(min(stall_timeout, SLICE)):
                connection.receive()
            while not connection.message.parts_ended:
                if await connection.wait(self._time_to_wait()):
                    connection.receive()
                else:
                    self._note_progress(connection)
            response = HttpResponse(self.stall, connection)
            if head.startswith(b"HEAD "):
                connection.end_at_head()
            if not is_sent and response.status < 300:
                raise InvalidResponse("it accepts an upload that it has not read")
            outcome = response.status
            return response
        except BaseException as error:
            if connection:
                connection.close()
            if is_os_failure(error) and not isinstance(error, SafeClientError):
                raise from_network_error(error) from None
            raise
        finally:
            if connection:
                context.log_request(self.label, (), outcome, connection.sent_at)

    async def _send(self, connection: Connection, head: bytes, body: UploadSource) -> bool:
        """False if the reply came first."""
        is_secure, end = connection.is_encrypted, body.start + body.size
        step = _TLS_PIECE if is_secure else PIECE
        unsent: list[bytes | memoryview] = [head]
        try:
            for offset in range(body.start, max(end, body.start + 1), step):
                unsent.append(body.read_at(slice(offset, min(offset + step, end))))
                if is_secure:
                    unsent = [connection.encrypted(unsent)]
                while True:
                    self._sent += (count := connection.send_some(unsent))
                    while unsent and count >= len(unsent[0]):
                        count -= len(unsent.pop(0))
                    if not unsent:
                        break
                    unsent[0] = memoryview(unsent[0])[count:]
                    self._note_progress(connection)
                    if await connection.wait_for_room(self._time_to_wait()):
                        connection.receive()
                        if connection.message.parts_ended:
                            connection.spoil()
                            return False
        except (BrokenPipeError, ConnectionResetError):
            connection.spoil()
            with contextlib.suppress(ConnectionError):
                while connection.receive():
                    pass
            if not connection.message.parts_ended:
                raise
            return False
        return True

    def _note_progress(self, connection: Connection) -> None:
        delivered = max(self._sent - connection.unacknowledged(), self._delivered)
        self.stall.advance(delivered - self._delivered)
        self._context.deadline.advance(max(delivered - self._furthest, 0))
        self._delivered, self._furthest = delivered, max(delivered, self._furthest)

    def _time_to_wait(self) -> float:
        check_cancelled()
        if (left := self.stall.left()) <= 0:
            raise stalled()
        return min(left, SLICE)
