"""Which session and clients belong to the calling process and thread.

Invariants:
- A session or client is used by one live thread of one process.
- The registry holds them, not the thread-local: a child finalises other threads' locals before
  any fork hook runs, and dropping a client takes a lock that one of those threads may have held.
- The clients of a thread that has ended pass to the next new thread, so short-lived threads
  leave nothing for the garbage collector.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import boto3
import botocore.configprovider
import botocore.exceptions

from safeclient._boto import compat
from safeclient._boto.credentials import SharedCredentials, shared_credentials
from safeclient._boto.environment import Environment, environment_digest
from safeclient._boto.renewal import resend_after_renewal
from safeclient._boto.session import LightSession
from safeclient._concurrency.fork import ProcessLocal
from safeclient._util.arguments import check_optional
from safeclient._util.lru import LRUCache

_KEPT_PER_THREAD = 64
_SPARE_THREADS = 16

# The region and endpoint that the first session found configured, for later ones to use too.
ResolvedConfig = dict[str, str | None]


class SharedSession(LightSession):
    """Signs with `shared`. With `resend`, a request is repeated once credentials are renewed."""

    def __init__(
        self,
        profile: str | None,
        region: str | None,
        shared: SharedCredentials,
        environment: Environment | None = None,
        resolved: ResolvedConfig | None = None,
        resend: bool = True,
    ) -> None:
        super().__init__(profile, region, environment)
        self._shared, self._resolved, self._resend = shared, resolved, resend
        self._creating_client = False
        self._keep_first(self.get_component("config_store"), "region")
        compat.CREDENTIALS.set(self, shared)

    def choose_endpoint(self, client_name: str, config_store: Any) -> None:
        super().choose_endpoint(client_name, config_store)
        self._keep_first(config_store, "endpoint_url")

    def _keep_first(self, store: Any, name: str) -> None:
        if self._resolved is not None:
            value = self._resolved.setdefault(name, store.get_config_variable(name))
            store.set_config_provider(name, botocore.configprovider.ConstantProvider(value))

    def create_client(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            self._creating_client = True
            client = super().create_client(*arguments, **keywords)
        finally:
            self._creating_client = False
        if compat.SIGNS_WITH.get(client) is self._shared:
            shared, region = self._shared, client.meta.region_name
            client.meta.events.register("before-sign", lambda **_: shared.note_region(region))
            if self._resend:
                resend_after_renewal(client, shared)
        return client

    def get_credentials(self) -> Any:
        """A client looks its keys up when it first signs. Anyone else is told now, as by boto3."""
        credentials = super().get_credentials()
        if credentials is self._shared and not self._creating_client:
            self._shared.note_region(self.get_config_variable("region"))
            try:
                self._shared.get_frozen_credentials()
            except botocore.exceptions.NoCredentialsError:
                return None
        return credentials


class _Registry:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.local = threading.local()
        self.in_use: set[LRUCache[Any]] = set()
        self.spare: collections.deque[LRUCache[Any]] = collections.deque(maxlen=_SPARE_THREADS)


class _ThreadCache:
    """Lives in a thread-local, and so is dropped when its thread ends."""

    registry: _Registry | None = None  # until it is whole

    def __init__(self, registry: _Registry) -> None:
        self.sessions: LRUCache[boto3.Session] = LRUCache(_KEPT_PER_THREAD)
        self.clients: LRUCache[Any] = LRUCache(_KEPT_PER_THREAD)
        with contextlib.suppress(IndexError):
            self.clients = registry.spare.pop()
        self.registry = registry
        registry.in_use |= {self.sessions, self.clients}

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self.registry and self.registry.pid == getpid():
            self.registry.in_use -= {self.sessions, self.clients}
            self.registry.spare.append(self.clients)


_registry = ProcessLocal(_Registry)


def thread_cache() -> _ThreadCache:
    registry = _registry.get()
    if not hasattr(registry.local, "cache"):
        registry.local.cache = _ThreadCache(registry)
    cache: _ThreadCache = registry.local.cache
    return cache


def get_session(profile: str | None = None, region: str | None = None) -> boto3.Session:
    """The `boto3.Session` of this process and thread.

    Call it where the session is used, and keep neither it nor its clients across a fork. All
    sessions share their service models and credentials. Changing an `AWS_*` variable gives a new
    session.
    """
    check_optional("profile", profile, str, "a name")
    check_optional("region", region, str, "a name")
    return thread_cache().sessions.get(
        (profile, region, environment_digest()),
        lambda: SharedSession(profile, region, shared_credentials(profile)).wrap(),
    )


get_session.__module__ = "safeclient"
