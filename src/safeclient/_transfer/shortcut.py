"""The usual read in few steps: a small reply that comes soon, on a connection that is open.

It decides nothing else. On a late, large, broken or unexpected reply it leaves the connection in
the context, and `HedgedRequest` goes on with that in place of sending its first copy. So hedges,
retries, redirects and errors are written once, and no request is sent twice.
"""

import time

from safeclient._backends.base import Context, NotModified, RangeRequest, Version
from safeclient._concurrency.wait import SLICE, check_cancelled
from safeclient._http.checksums import matches
from safeclient._http.connection import WHOLE
from safeclient._http.context import Sent
from safeclient._http.failures import RequestFailure
from safeclient._http.pool import pool
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.window import reserve

LARGEST_ON_THE_LOOP = 2**20
LARGEST_JOINED = 2**19  # from its pieces; a larger body is cheaper to receive in place


async def read(context: Context, request: RangeRequest) -> tuple[bytes, Version] | None:
    """None means that the caller makes the same request, and then calls `context.drop_sent`."""
    backend, metrics, connections = context.backend, context.metrics, pool.get()
    if (prepared := backend.prepared_get(context, request)) is None:
        return None
    address, head, headers = prepared
    check_cancelled()
    if (connection := connections.take_idle(address)) is None:
        return None
    context.sent = Sent(connection, head)
    metrics.requested()
    message = connection.message
    try:
        connection.send(head)
        seconds = min(metrics.late_after, context.timeout / 4, SLICE)
        until = connection.sent_at + seconds
        while not message.parts_ended:
            if seconds <= 0 or not await connection.wait(seconds):
                return None
            connection.receive()
            seconds = until - time.monotonic()
        status, found = connection.status, message.headers()
        usual = backend.usual_reply(request, status, found)
        if usual is None or (length := usual[1]) > LARGEST_JOINED:
            return None
        reserve(length)
        while len(message.parts_ended) < WHOLE:
            if not (connection.receive() or await connection.wait(max(seconds, 0))):
                return None
            if (seconds := until - time.monotonic()) < 0 and len(message.parts_ended) < WHOLE:
                return None
    except unless_interrupt(OSError, RequestFailure) as error:
        connection.failure = error.with_traceback(None)
        return None
    data, version = b"".join(message.body), usual[0]
    checksum = version.checksum if version and length == version.size else None
    if len(data) != length or (checksum and not matches(checksum, data)):
        return None
    metrics.answered(connection.answered_at - connection.sent_at, length)
    context.log_request("GET", headers, status, connection.sent_at)
    context.sent = None
    connections.give_back(connection, found)
    if version is None:
        raise NotModified
    if context.on_progress:
        context.on_progress(length)
    return data, version
