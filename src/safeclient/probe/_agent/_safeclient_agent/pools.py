"""How many of a process's sockets and threads belong to pools.

From outside, a pool that is filling looks like a leak. But a pool uses its connections again, where
a leak abandons them, and it adds threads to one executor, where a leak adds executors.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int, c_uint8, c_uint32, c_uint64, c_void_p
from time import monotonic

from . import c_api

_SOL_SOCKET, _SO_COOKIE = 1, 57  # a number that no other socket has had
_IPPROTO_TCP, _TCP_INFO = 6, 11
_ESTABLISHED = 1
_MAX_DESCRIPTORS = 512
_MIN_INTERVAL = 1.0
_REUSED_AFTER, _ABANDONED_AFTER = 1.0, 10.0  # seconds
_OUR_THREADS = "safeclient"

_getsockopt = c_api.function("getsockopt", c_int, c_int, c_int, c_int, c_void_p, c_void_p)


class _TcpInfo(ctypes.Structure):
    """The start of Linux's `struct tcp_info`."""

    _fields_ = (("state", c_uint8), ("unused", c_uint32 * 12), ("last_data_recv", c_uint32))


class Pools:
    def __init__(self) -> None:
        self._first_seen: dict[int, float] = {}  # by cookie
        self._reused = 0
        self._due = 0.0

    def read(self, table_size: int) -> dict[str, int]:
        """`table_size` is above the process's highest descriptor."""
        if _getsockopt and monotonic() >= self._due:
            self._reused = self._count_reused(min(table_size, _MAX_DESCRIPTORS))
            self._due = monotonic() + _MIN_INTERVAL
        return {"reused_sockets": self._reused, **_pooled_threads()}

    def _count_reused(self, descriptors: int) -> int:
        """The TCP sockets that have received data lately, and well after they were first seen."""
        now, before, reused = monotonic(), self._first_seen, 0
        self._first_seen = {}
        cookie, info = c_uint64(), _TcpInfo()
        for fd in range(descriptors):
            is_open = _option(fd, _IPPROTO_TCP, _TCP_INFO, info) and info.state == _ESTABLISHED
            if is_open and _option(fd, _SOL_SOCKET, _SO_COOKIE, cookie):
                first_seen = self._first_seen[cookie.value] = before.get(cookie.value, now)
                idle = info.last_data_recv / 1000
                reused += idle < _ABANDONED_AFTER and now - idle > first_seen + _REUSED_AFTER
        return reused


def _option(fd: int, level: int, name: int, into: c_uint64 | _TcpInfo) -> bool:
    """False if the descriptor is closed, or is no such socket."""
    size = c_uint32(ctypes.sizeof(into))
    return not _getsockopt(fd, level, name, ctypes.byref(into), ctypes.byref(size))


def _pooled_threads() -> dict[str, int]:
    """Those of `ThreadPoolExecutor`s, and of safeclient's own pool."""
    queue_of_thread = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", None)
    queues = list(getattr(queue_of_thread, "data", {}).values())
    threads = list(getattr(sys.modules.get("threading"), "_active", {}).values())
    ours = sum(thread.name == _OUR_THREADS for thread in threads)
    return {"pooled_threads": len(queues) + ours, "executors": len(set(map(id, queues)))}
