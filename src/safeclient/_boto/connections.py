"""botocore's connections: clear of forks and signals, and sharing their trusted certificates."""

import contextlib
import functools
import http.client
import queue
from typing import Any

import urllib3
from botocore.awsrequest import AWSHTTPConnectionPool, AWSHTTPSConnectionPool

from safeclient._boto import compat
from safeclient._concurrency.fork import delay_fork
from safeclient._http.connect import CONNECT_SECONDS, tls_context
from safeclient._http.interim import is_interim, may_be_interim

_MOST_POOLS = 10  # as in urllib3


class _Response(http.client.HTTPResponse):
    def _read_status(self) -> tuple[str, int, str]:
        """http.client skips the headers of a 100 and reads on, but takes a 103 for the reply."""
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if is_interim(status) else status, reason


class _SafeConnection:
    response_class = _Response

    def request(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # Older botocores give an upload the status of an earlier one that was refused unread.
        self.response_class = type(self).response_class
        return super().request(*arguments, **keywords)  # type: ignore[misc]

    def connect(self: Any) -> None:
        # urllib3 would parse the bundle again for each connection: 50 ms and 0.7 MiB.
        if (bundle := getattr(self, "ca_certs", None)) and not self.cert_file and not self.proxy:
            self.ssl_context, self.ca_certs = tls_context((bundle,), "botocore"), None
            # urllib3 1 gives OpenSSL no IP address to check, and compares names itself instead.
            self.ssl_context.check_hostname = not vars(urllib3)["__version__"].startswith("1.")
        with delay_fork(CONNECT_SECONDS):
            super().connect()  # type: ignore[misc]


class _LockFreeQueue:
    """A pool's idle connections. A signal handler would wait for ever for urllib3's mutex."""

    def __init__(self, maxsize: int) -> None:
        self.maxsize, self.queue = maxsize, list[object]()
        self.qsize = self.queue.__len__

    def get(self, block: bool = False, timeout: object = None) -> object:
        with contextlib.suppress(IndexError):
            return self.queue.pop()
        raise queue.Empty  # botocore's pools never block

    def put(self, connection: object, block: bool = False) -> None:
        if len(self.queue) >= self.maxsize:
            raise queue.Full
        self.queue.append(connection)


class _LockFreePools(dict[object, object]):
    """A client's pools, one to a host. The threads that a handler waits for need them too."""

    lock = contextlib.nullcontext()

    def __setitem__(self, host: object, pool: object) -> None:
        self.setdefault(host, pool)
        for oldest in list(self)[:-_MOST_POOLS]:
            self.pop(oldest, None)


def use_safe_connections(client: Any) -> None:
    """Call before the client's first request."""
    for scheme, pool in ("http", AWSHTTPConnectionPool), ("https", AWSHTTPSConnectionPool):
        compat.POOL_CLASSES.get(client)[scheme] = _pool_class(pool)
    compat.POOLS.set(client, _LockFreePools())


@functools.cache
def _pool_class(pool: Any) -> type:
    connection = type("Connection", (_SafeConnection, pool.ConnectionCls), {})
    compat.MEANS_CONTINUE.set(connection, _means_continue)
    return type(pool.__name__, (pool,), {"ConnectionCls": connection, "QueueCls": _LockFreeQueue})


def _means_continue(connection: object, status_line: bytes) -> bool:
    """After an interim reply other than 100, botocore would never send an upload's body."""
    return bool(status_line) and may_be_interim(status_line)
