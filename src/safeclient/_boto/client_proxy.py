"""Proxies for a boto3 client, its methods, paginators and waiters.

Each holds only the arguments. Every use goes to the real client of the calling process and thread,
so a proxy can be kept anywhere, forked and pickled.
"""

import copy
import functools
import hashlib
import inspect
import io
import logging
import os
import pickle
from typing import Any

import botocore
from boto3.s3.transfer import TransferConfig

from safeclient._boto.credentials import shared_credentials
from safeclient._boto.environment import Environment, environment_digest
from safeclient._boto.registry import ResolvedConfig, new_session, thread_client
from safeclient._util.lru import LRUCache

_log = logging.getLogger("safeclient")
_ENDPOINT_ARGUMENT = 4  # where `endpoint_url` stands after the service's name
_TRANSFERS = {"copy", "download_file", "download_fileobj", "upload_file", "upload_fileobj"}
_FACTORIES = {"get_paginator", "get_waiter"}
_resolved: LRUCache[ResolvedConfig] = LRUCache(256)


def client(service_name: str, *arguments: Any, profile: str | None = None, **keywords: Any) -> Any:
    """A proxy for `boto3.client(...)`, with all its arguments and a `profile`.

    The result is safe to share between threads, to keep across a fork and to pickle. A pickle
    holds the arguments, keys among them if you passed any, and nothing that was looked up.
    """
    pickled = io.BytesIO()
    _ArgumentPickler(pickled).dump((service_name, arguments, dict(sorted(keywords.items()))))
    proxy = _ClientProxy(profile, pickled.getvalue())
    proxy._real()  # so that bad arguments fail here, as they do in boto3
    if service_name == "s3" and os.environ.get("S3_ENDPOINT_URL"):
        given = keywords.get("endpoint_url") or any(arguments[_ENDPOINT_ARGUMENT:][:1])
        if not given and not proxy._resolved.get("endpoint_url"):
            _warn_of_ignored_endpoint()
    return proxy


@functools.cache  # once
def _warn_of_ignored_endpoint() -> None:
    _log.warning(
        'safeclient.client("s3") goes to AWS: like boto3 it ignores S3_ENDPOINT_URL, which '
        "S3Fetcher obeys. Set AWS_ENDPOINT_URL_S3, or pass endpoint_url="
    )


def _unsigned() -> Any:
    return botocore.UNSIGNED


class _ArgumentPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return (_unsigned, ()) if value is botocore.UNSIGNED else NotImplemented


class _Proxy:
    def _real(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._real(), name)
        return _MethodProxy(self, name) if inspect.ismethod(value) else value

    def __dir__(self) -> list[str]:
        return dir(self._real())


class _ClientProxy(_Proxy):
    def __init__(
        self,
        profile: str | None,
        pickled: bytes,
        resolved: ResolvedConfig | None = None,
        environment: Environment | None = None,
    ) -> None:
        self._profile, self._pickled = profile, pickled
        given = tuple((resolved or {}).items())
        self._environment = environment or Environment.capture()
        digests = hashlib.sha256(pickled).digest(), environment_digest()
        self._key = profile, self._environment, digests, given
        self._resolved = _resolved.get(self._key, lambda: dict(given))
        self._shared = shared_credentials(profile, self._environment)

    def _real(self) -> Any:
        return thread_client(self._key, self._build)

    def _build(self) -> Any:
        service_name, arguments, keywords = pickle.loads(self._pickled)
        session = new_session(self._profile, None, self._shared, self._resolved, self._environment)
        return session.client(service_name, *arguments, **keywords)

    def __reduce__(self) -> tuple[object, ...]:
        return _ClientProxy, (self._profile, self._pickled, self._resolved, self._environment)

    def __repr__(self) -> str:
        return f"safeclient.client({pickle.loads(self._recipe)[0]!r})"


class _MethodProxy:
    def __init__(self, owner: _Proxy, name: str) -> None:
        self._owner, self.__name__ = owner, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(self._owner._real(), self.__name__)
        if self.__name__ in _TRANSFERS:
            call = inspect.signature(method).bind(*arguments, **keywords)
            call.arguments["Config"] = _without_silent_crt(call.arguments.get("Config"))
            return method(*call.args, **call.kwargs)
        result = method(*arguments, **keywords)
        if self.__name__ in _FACTORIES:
            return _HelperProxy(self._owner, self.__name__, *arguments, *keywords.values())
        return result


class _HelperProxy(_Proxy):
    """A paginator or a waiter."""

    def __init__(self, owner: _Proxy, factory: str, name: str) -> None:
        self._owner, self._factory, self._name = owner, factory, name

    def _real(self) -> Any:
        return getattr(self._owner._real(), self._factory)(self._name)


def _without_silent_crt(config: TransferConfig | None) -> TransferConfig:
    """On large instances boto3 picks the CRT client by itself, whose threads a fork loses."""
    config = copy.copy(config) if config else TransferConfig()
    if config.preferred_transfer_client == "auto":
        config.preferred_transfer_client = "classic"
    return config
