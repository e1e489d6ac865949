"""Proxies for a boto3 client, its methods, paginators and waiters.

Each holds only the arguments. Every use goes to the real client of the calling process and thread,
so a proxy can be kept anywhere, forked and pickled.
"""

import copy
import functools
import inspect
import logging
import os
from typing import Any

import botocore.config
from boto3.s3.transfer import TransferConfig

from safeclient import _migrations
from safeclient._boto import given_secrets
from safeclient._boto.client_arguments import KEYS, POSITIONAL, Arguments
from safeclient._boto.credentials import shared_credentials
from safeclient._boto.environment import Changes, Environment, environment_digest
from safeclient._boto.registry import ResolvedConfig, SharedSession, thread_cache
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._util.arguments import check_flag, check_optional, wrong_type
from safeclient._util.lru import LRUCache

_log = logging.getLogger("safeclient")
_TRANSFERS = {"copy", "download_file", "download_fileobj", "upload_file", "upload_fileobj"}
_FACTORIES = {"get_paginator", "get_waiter"}
_resolved: LRUCache[ResolvedConfig] = LRUCache(256)
__getattr__ = _migrations.old_names(__name__)


def client(
    service_name: str,
    *arguments: Any,
    profile: str | None = None,
    pickle_keys: bool = False,
    **keywords: Any,
) -> Any:
    """A proxy for `boto3.client(...)`, with all its arguments and a `profile`.

    The result is safe to share between threads, to keep across a fork and to pickle. Keys and
    passwords among the arguments reach this job's workers, and any other pickle only with
    `pickle_keys=True`. Keys that were looked up are in no pickle.
    """
    if not isinstance(service_name, str):
        raise wrong_type("service_name", 'a name, such as "s3"', service_name)
    given = dict(zip(POSITIONAL, arguments, strict=False), profile=profile) | keywords
    for name in "profile", "region_name", "api_version", "endpoint_url", *KEYS:
        check_optional(name, given.get(name), str, "a str")
    check_optional("config", given.get("config"), botocore.config.Config, "a botocore Config")
    pickle_keys = check_flag("pickle_keys", pickle_keys)
    kept = Arguments.of(service_name, arguments, keywords)
    proxy = _ClientProxy(profile, kept, pickle_keys=pickle_keys)
    proxy.real_object()  # so that bad arguments fail here, as they do in boto3
    configured = proxy.resolved.get("endpoint_url") or ""
    if not given.get("endpoint_url") and given_secrets.has_password(configured):
        # As an argument, its password is kept out of stored pickles.
        return client(service_name, **given | {"endpoint_url": configured}, pickle_keys=pickle_keys)
    has_endpoint = given.get("endpoint_url") or proxy.resolved.get("endpoint_url")
    if service_name == "s3" and os.environ.get("S3_ENDPOINT_URL") and not has_endpoint:
        _warn_of_ignored_endpoint()
    return proxy


client.__module__ = "safeclient"


@functools.cache  # once
def _warn_of_ignored_endpoint() -> None:
    _log.warning(
        'safeclient.client("s3") goes to AWS: like boto3 it ignores S3_ENDPOINT_URL, which '
        "S3Fetcher obeys. Set AWS_ENDPOINT_URL_S3, or pass endpoint_url="
    )


class _Proxy:
    def real_object(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.real_object(), name)
        return _MethodProxy(self, name) if inspect.ismethod(value) else value

    def __dir__(self) -> list[str]:
        return dir(self.real_object())


class _ClientProxy(_Proxy):
    def __init__(
        self,
        profile: str | None,
        arguments: JobOnly[tuple[Any, ...]] | tuple[Any, ...],
        resolved: ResolvedConfig | None = None,
        environment: Environment | Changes | None = None,
        pickle_keys: bool = False,
    ) -> None:
        arguments = _migrations.client_arguments(arguments, Arguments.of)
        self._profile, self._pickle_keys = profile, pickle_keys
        self._arguments = Arguments(*unwrapped(arguments))
        for secret in filter(None, self._arguments.secrets.values()):
            given_secrets.remember(secret, self._arguments.server)
        given = tuple((resolved or {}).items())
        self._environment = Environment.of(environment)
        digests = self._arguments.digest(), environment_digest()
        self._key = profile, self._environment, digests, given
        self.resolved = _resolved.get(self._key, lambda: dict(given))
        self._shared = shared_credentials(profile, self._environment)

    def real_object(self) -> Any:
        return thread_cache().clients.get(self._key, self._build)

    def _build(self) -> Any:
        service_name, keywords = self._arguments.load()
        is_unsigned = getattr(keywords.get("config"), "signature_version", "") is botocore.UNSIGNED
        if not (self._profile or keywords["aws_access_key_id"] or is_unsigned):
            self._environment.check_keys()
        session = SharedSession(self._profile, None, self._shared, self._environment, self.resolved)
        return session.wrap().client(service_name, **keywords)

    def __reduce__(self) -> tuple[object, ...]:
        pickled, secrets, server = self._arguments
        whole = pickled, self._arguments.secrets_at_hand(), server
        withheld = pickled, dict.fromkeys(secrets), server
        arguments = JobOnly(whole, withheld) if secrets and not self._pickle_keys else whole
        resolved = {
            name: value
            for name, value in self.resolved.items()
            if not given_secrets.has_password(value or "")
        }
        kept = self._profile, arguments, resolved, self._environment, self._pickle_keys
        return _ClientProxy, kept

    def __repr__(self) -> str:
        return f"safeclient.client({self._arguments.service_name!r})"


class _MethodProxy:
    def __init__(self, owner: _Proxy, name: str) -> None:
        self._owner, self.__name__ = owner, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(self._owner.real_object(), self.__name__)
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

    def real_object(self) -> Any:
        return getattr(self._owner.real_object(), self._factory)(self._name)


def _without_silent_crt(config: TransferConfig | None) -> TransferConfig:
    """On large instances boto3 picks the CRT client by itself, whose threads a fork loses."""
    config = copy.copy(config) if config else TransferConfig()
    if config.preferred_transfer_client == "auto":
        config.preferred_transfer_client = "classic"
    return config
