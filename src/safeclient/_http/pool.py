"""The process's idle connections, shared by all fetchers.

Invariants:
- A connection is idle here or belongs to one request, and comes back only after a whole reply.
- There is no lock: whoever removes a connection from `_idle` owns it.
- The newest is used first, so that surplus ones grow old. A pool thread closes those, except that
  a lone connection waits for the next request: a plain `get` starts no thread.
- A forked child closes every connection it inherits, idle or not.
"""

import socket
import time
import weakref
from collections.abc import Mapping

from safeclient._concurrency import thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import Deadline
from safeclient._http.connection import Address, Connection

_MOST_CONNECTIONS = 256
_LONGEST_IDLE = 15.0  # S3 hangs up after about 20 s, and a NAT may forget without telling


class _Pool:
    def __init__(self) -> None:
        self._idle: dict[Connection, bool] = {}  # oldest first
        # Not a WeakSet, whose callback would swallow a signal handler's exception.
        self._open: set[weakref.ref[Connection]] = set()
        self._reaping_until = 0.0

    def take_idle(self, address: Address) -> Connection | None:
        for connection in reversed(self._idle.copy()):
            if connection.address == address and self._idle.pop(connection, False):
                is_young = time.monotonic() < connection.idle_since + _LONGEST_IDLE
                # An idle connection has nothing to say, unless it is a goodbye.
                if is_young and not connection.has_input():
                    return connection
                connection.close()
        return None

    async def connect(self, address: Address, deadline: Deadline, seconds: float) -> Connection:
        connection = Connection(address)
        self._open.add(weakref.ref(connection, self._open.discard))
        try:
            await connection.open(deadline.allot(seconds))
        except socket.gaierror:
            deadline.count_gap()  # the resolver keeps to no timeout of ours
            raise
        return connection

    def give_back(self, connection: Connection, headers: Mapping[str, str]) -> None:
        """`headers` are those of its reply."""
        is_last = "connection" in headers and headers["connection"].lower() == "close"
        if is_last or not connection.can_be_reused():
            return connection.close()
        if len(self._idle) >= _MOST_CONNECTIONS:  # the oldest may lead where nobody reads any more
            for oldest in list(self._idle)[:1]:
                if self._idle.pop(oldest, False):
                    oldest.close()
        connection.message.body.clear()
        now = connection.idle_since = time.monotonic()
        self._idle[connection] = True
        if now > self._reaping_until and len(self._idle) > 1:
            self._reaping_until = now + _LONGEST_IDLE
            thread_pool.start(self._reap, urgent=True)

    def close_inherited(self) -> None:
        for connection in filter(None, [reference() for reference in self._open.copy()]):
            connection.close()

    def _reap(self) -> None:
        while self._idle:
            self._reaping_until = time.monotonic() + _LONGEST_IDLE
            time.sleep(_LONGEST_IDLE / 8)
            for connection in self._idle.copy():
                is_old = time.monotonic() > connection.idle_since + _LONGEST_IDLE
                if is_old and self._idle.pop(connection, False):
                    connection.close()
        self._reaping_until = 0.0


pool = ProcessLocal(_Pool, _Pool.close_inherited)
