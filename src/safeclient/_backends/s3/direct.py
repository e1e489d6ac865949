"""A GET that we sign and send ourselves, and send again if it is late.

The calling thread watches all copies of its request, so hedging needs no other thread. The first
copy to bring its headers wins, and the others are closed before any body is passed on.
"""

import functools
import math
import re
import time
import urllib.parse
from collections.abc import Mapping

from safeclient._backends.s3.endpoint import Route
from safeclient._backends.s3.signing import Signer
from safeclient._boto.credential_chain import Keys
from safeclient._errors import SafeClientError
from safeclient._http.connection import Connection, wait_for_any
from safeclient._http.pool import pool
from safeclient._http.response import EXPECTED, Headers
from safeclient._request import failures
from safeclient._request.context import CANCEL_CHECK_SECONDS, Call
from safeclient._request.failures import Setback

_UNSIGNED_HEADERS = {"accept-encoding": "identity", "user-agent": "safeclient"}
_needs_no_quoting = re.compile(r"[\w./~-]+", re.ASCII).fullmatch
_MOST_COPIES = 4
_CONNECT_SECONDS_FOR_A_COPY = 1.0  # the earlier copies go unwatched meanwhile


class DirectReply:
    __slots__ = ("_call", "_connection", "headers", "status")

    def __init__(self, call: Call, connection: Connection) -> None:
        self._call, self._connection = call, connection
        self.status = connection.status
        self.headers: Mapping[str, str] = connection.message.headers or {}

    def read(self, deadline: float) -> bytes:
        connection = self._connection
        message = connection.message
        while not message.body:
            if message.complete:
                return b""
            self._call.check_cancelled()
            if (left := deadline - time.monotonic()) <= 0:
                raise failures.stalled()
            try:
                if not connection.receive():
                    wait_for_any([connection], min(left, CANCEL_CHECK_SECONDS))
            except OSError as error:
                raise failures.from_network_error(error) from None
        return message.body.popleft()

    def close(self) -> None:
        pool.get().give_back(self._connection)


@functools.lru_cache(maxsize=32)
def _prepare(
    route: Route, headers: Headers, pays: bool, keys: Keys | None, second: int
) -> tuple[str, Signer | None]:
    """The header lines and the signer, which all plain GETs of one second share."""
    sent = dict(headers, host=route.host_header)
    if pays:
        sent["x-amz-request-payer"] = "requester"
    unsigned = dict(_UNSIGNED_HEADERS)
    if "accept-encoding" in sent:  # Google's front end rewrites it, so it is never signed
        unsigned["accept-encoding"] = sent.pop("accept-encoding")
    signer = Signer(sent, keys, route.region, second) if keys else None
    sent = (signer.headers if signer else sent) | unsigned
    return "".join(f"{name}: {value}\r\n" for name, value in sent.items()), signer


def get(
    call: Call, route: Route, headers: Headers, keys: Keys | None, patience: float
) -> DirectReply:
    endpoint, (bucket, key) = call.endpoint, call.url
    path = route.path_prefix + (key if _needs_no_quoting(key) else urllib.parse.quote(key))
    second = int(time.time() + endpoint.clock_offset)
    lines, signer = _prepare(route, headers, endpoint.settings.pays_for(bucket), keys, second)
    if signer:
        lines += f"authorization: {signer.authorization(path)}\r\n"
    race = _Race(call, route, f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode())
    reply = DirectReply(call, race.run(patience))
    endpoint.has_answered = True
    if reply.status in EXPECTED:
        return reply
    try:
        body = _error_body(reply, min(time.monotonic() + patience, call.deadline.at))
    finally:
        reply.close()
    raise failures.from_reply(reply.status, reply.headers, failures.error_fields(body))


def _error_body(reply: DirectReply, deadline: float) -> bytes:
    body = b""
    try:
        while len(body) < failures.LONGEST_ERROR_BODY and (piece := reply.read(deadline)):
            body += piece
    except Setback:
        if not body and reply.status in {400, 403} and "content-length" in reply.headers:
            raise  # only the body tells expired keys from a refusal
    return body[: failures.LONGEST_ERROR_BODY]


class _Race:
    __slots__ = ("_call", "_copies", "_request", "_route")

    def __init__(self, call: Call, route: Route, request: bytes) -> None:
        self._call, self._route, self._request = call, route, request
        self._copies: list[Connection] = []

    def run(self, patience: float) -> Connection:
        """The connection on which a reply's headers came first."""
        try:
            first = self._send(min(patience, max(self._call.seconds_left(), 0.01)))
            winner = first if self._listen(first) else self._wait(patience)
            self._copies.remove(winner)
        except SafeClientError:
            raise
        except OSError as error:
            raise failures.from_network_error(error) from None
        finally:
            for loser in self._copies:
                loser.close()
        self._call.meter.answered(time.monotonic() - winner.sent_at)
        return winner

    def _send(self, connect_seconds: float, reuse: bool = True) -> Connection:
        connections, address = pool.get(), self._route.address
        idle = connections.take_idle(address) if reuse else None
        connection = idle or connections.connect(address, connect_seconds)
        self._copies.append(connection)
        self._call.meter.requested()
        connection.send(self._request)
        return connection

    def _listen(self, connection: Connection) -> bool:
        """Receive once, and say whether the headers are in."""
        try:
            connection.receive()
        except OSError:
            self._copies.remove(connection)
            connection.close()
            went_stale_on_the_way = connection.idle_since and not connection.message.head_bytes
            if not self._copies:
                if not went_stale_on_the_way:
                    raise
                self._call.meter.retried()
                self._send(max(self._call.seconds_left() / 2, 0.01), reuse=False)
            return False
        return connection.message.headers is not None

    def _wait(self, patience: float) -> Connection:
        call, meter = self._call, self._call.meter
        started = self._copies[0].sent_at
        lateness = meter.late_after
        hedge_at, retry_at = started + lateness, started + patience
        while (now := time.monotonic()) < call.deadline.at:
            call.check_cancelled()
            if now >= retry_at:
                # A retry that leaves the earlier copies open, in case the server is only slow.
                patience *= 2
                retry_at, hedge_at = now + patience, math.inf
                meter.retried()
                self._send_copy()
            elif now >= hedge_at:
                lateness *= 2
                hedge_at = now + lateness
                if len(self._copies) < _MOST_COPIES - 1 and meter.take_hedge():
                    self._send_copy()
            wake = min(hedge_at, retry_at, call.deadline.at, now + CANCEL_CHECK_SECONDS)
            for connection in wait_for_any(self._copies, wake - now):
                if self._listen(connection):
                    return connection
        raise failures.stalled()

    def _send_copy(self) -> None:
        if len(self._copies) == _MOST_COPIES:
            self._copies.pop(1).close()
        open_before = len(self._copies)
        try:
            self._send(_CONNECT_SECONDS_FOR_A_COPY)
        except OSError:
            for failed in self._copies[open_before:]:
                self._copies.remove(failed)
                failed.close()
