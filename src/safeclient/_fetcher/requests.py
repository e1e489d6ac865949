"""What the requests of one fetcher share."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import Backend, Context, Router
from safeclient._errors import SafeClientError, suppress
from safeclient._fetcher.origin import BackendOrigin
from safeclient._os.fork import ProcessLocal
from safeclient._request.context import RequestContext
from safeclient._request.metrics import Metrics
from safeclient._util.arguments import check_seconds


class Requests:
    """A fetcher's backends, timeout and counts: what the adapters and commands may use of it."""

    def __init__(self, router: Router, timeout: float) -> None:
        self.backend_for, self.timeout = router.backend_for, check_seconds("timeout", timeout)
        self.metrics = ProcessLocal(Metrics)

    def parse(self, url: Any, as_prefix: bool = False) -> Any:
        return self.backend_for(url).parse(url, as_prefix)

    def cache_name(self, url: Any) -> str:
        backend = self.backend_for(url)
        return backend.cache_name(backend.parse(url))

    def identity(self, url: str) -> str:
        """A name for the credentials that read `url`. It is no secret, and outlasts keys."""
        context = self.context_for(url)
        return hashlib.sha256(ascii(context.backend.identity(context)).encode()).hexdigest()[:16]

    def context(self, backend: Backend, parsed: Any, timeout: float | None = None) -> Context:
        seconds = self.timeout if timeout is None else check_seconds("timeout", timeout)
        return RequestContext(backend, parsed, self.metrics.get(), seconds)

    def context_for(self, url: str, timeout: float | None = None) -> Context:
        backend = self.backend_for(url)
        return self.context(backend, backend.parse(url), timeout)

    def contexts(self, url: str, as_prefix: bool = False) -> Callable[[], Context]:
        """For a call of many requests, each with a deadline of its own."""
        backend = self.backend_for(url)
        return functools.partial(self.context, backend, backend.parse(url, as_prefix))

    def origin(self, url: str, timeout: float | None = None) -> BackendOrigin:
        return BackendOrigin(self.context_for(url, timeout))

    def prepare_for_workers(self, prefix: str) -> None:
        with suppress(SafeClientError):  # the first read meets it again
            self.backend_for(prefix).prepare_for_workers(self.parse(prefix, as_prefix=True))
