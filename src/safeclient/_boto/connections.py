"""botocore's connections, kept clear of forks and sharing their trusted certificates."""

import functools
from typing import Any

from botocore.awsrequest import (
    AWSHTTPConnection,
    AWSHTTPConnectionPool,
    AWSHTTPSConnection,
    AWSHTTPSConnectionPool,
)

from safeclient._http.connect import CONNECT_SECONDS
from safeclient._http.tls import tls_context
from safeclient._os.fork import delay_fork


class _ForgetsEarlyReplies:
    """Older botocores give an upload the status of an earlier one that was refused unread."""

    def request(self: Any, *arguments: Any, **keywords: Any) -> Any:
        self.response_class = self._original_response_cls
        return super().request(*arguments, **keywords)  # type: ignore[misc]


class _Plain(_ForgetsEarlyReplies, AWSHTTPConnection):  # type: ignore[misc]
    def connect(self) -> None:
        with delay_fork(CONNECT_SECONDS):
            super().connect()


class _Secure(_ForgetsEarlyReplies, AWSHTTPSConnection):  # type: ignore[misc]
    ca_certs: str | None

    def connect(self) -> None:
        # urllib3 would parse the bundle again for each connection: 50 ms and 0.7 MiB.
        if (bundle := self.ca_certs) and not self.cert_file and not self.proxy:
            self.ssl_context = tls_context(bundle, "botocore")
            self.ca_certs = None
        with delay_fork(CONNECT_SECONDS):
            super().connect()


def use_safe_connections(client: Any, mixin: type | None = None) -> None:
    """Call before the client's first request. `mixin` is added to the connections' classes."""
    client._endpoint.http_session._pool_classes_by_scheme.update(_pool_classes(mixin))


@functools.cache
def _pool_classes(mixin: type | None) -> dict[str, type]:
    def pool_of(pool: type, connection: type) -> type:
        if mixin:
            connection = type("Connection", (mixin, connection), {})
        return type(pool.__name__, (pool,), {"ConnectionCls": connection})

    return {
        "http": pool_of(AWSHTTPConnectionPool, _Plain),
        "https": pool_of(AWSHTTPSConnectionPool, _Secure),
    }
