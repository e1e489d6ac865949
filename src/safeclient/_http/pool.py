"""The process's idle connections, shared by all fetchers.

Invariants:
- A connection is idle here or belongs to one request, and comes back only after a whole reply.
- The newest is used first, so that surplus ones grow old and are closed.
- No I/O happens under the lock, other than closing.
- A forked child closes every connection it inherits, idle or not.
"""

import collections
import threading
import time
import weakref

from safeclient._http.connection import Address, Connection
from safeclient._os.fork import ProcessLocal

MOST_CONNECTIONS = 256
_LONGEST_IDLE = 15.0  # S3 hangs up after about 20 s, and a NAT may forget without telling


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: collections.deque[Connection] = collections.deque()  # oldest first
        self._open: weakref.WeakSet[Connection] = weakref.WeakSet()

    def take_idle(self, address: Address) -> Connection | None:
        while connection := self._take_newest(address):
            young = time.monotonic() < connection.idle_since + _LONGEST_IDLE
            if young and not connection.went_stale():
                return connection
            connection.close()
        return None

    def _take_newest(self, address: Address) -> Connection | None:
        with self._lock:
            for position, connection in enumerate(reversed(self._idle)):
                if connection.address == address:
                    del self._idle[-1 - position]
                    return connection
        return None

    def connect(self, address: Address, timeout: float) -> Connection:
        connection = Connection(address, timeout)
        self._open.add(connection)
        return connection

    def give_back(self, connection: Connection) -> None:
        if not connection.can_be_reused():
            return connection.close()
        connection.message.body.clear()
        now = connection.idle_since = time.monotonic()
        with self._lock:
            idle = self._idle
            idle.append(connection)
            while len(idle) > MOST_CONNECTIONS or idle[0].idle_since + _LONGEST_IDLE < now:
                idle.popleft().close()

    def close_inherited(self) -> None:
        for connection in list(self._open):
            connection.close()


pool = ProcessLocal(_Pool, _Pool.close_inherited)
