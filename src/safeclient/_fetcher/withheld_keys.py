"""A fetcher's keys in its pickle, and the endpoint of a fetcher that was loaded without them."""

import dataclasses
from typing import Any

from safeclient._auth.credentials import Credentials
from safeclient._backends.s3.endpoint import Endpoint, shared_endpoint
from safeclient._backends.s3.settings import Settings
from safeclient._boto import given_secrets
from safeclient._boto.environment import Environment, environment_digest
from safeclient._concurrency.wait import Deadline
from safeclient._job.pickling import JobOnly, unwrapped

_WITHHELD = "a pickle that left them out"


def name_of(keys: Credentials) -> str:
    return keys.access_key if keys.source == _WITHHELD else given_secrets.name_of(keys[:3])


def packed(settings: Settings, is_asked_for: bool) -> Any:
    """A pickle's field for the keys. It loads as the keys, or as their name."""
    if not (keys := settings.keys):
        return None
    name = name_of(keys)
    found: tuple[str | None, ...] | str = tuple(keys[:3])
    if keys.source == _WITHHELD:
        found = given_secrets.at_hand(name, settings.endpoint_url) or name
    return found if is_asked_for else JobOnly(found, name)


def unpacked(field: Any, server: str | None) -> Credentials | None:
    found = unwrapped(field)
    if not isinstance(found, str):
        return Credentials(*found) if found else None
    if keys := given_secrets.at_hand(found, server):
        return Credentials(*keys)
    # Not None, which would mean this machine's credentials, to the cache as well as to a request.
    return Credentials(found, "", source=_WITHHELD)


def endpoint_for(settings: Settings) -> Endpoint:
    if settings.keys and settings.keys.source == _WITHHELD:
        return _EndpointWithoutKeys(settings)
    if settings.keys:
        given_secrets.remember(settings.keys[:3], settings.endpoint_url)
    elif Environment.of(settings.environment).has_lost_keys:
        return _EndpointWithoutKeys(settings)
    return shared_endpoint(settings, environment_digest())


class _EndpointWithoutKeys(Endpoint):
    """Looks for its keys again at each request, and raises until they are at hand."""

    def credentials(self, deadline: Deadline) -> Credentials | None:
        self._find_keys()
        return super().credentials(deadline)

    def client(self, *arguments: Any, **named: Any) -> Any:
        self._find_keys()
        return super().client(*arguments, **named)

    def _find_keys(self) -> None:
        settings = self.settings
        if settings.keys and settings.keys.source == _WITHHELD:
            keys = given_secrets.required(settings.keys.access_key, settings.endpoint_url)
            self.settings = dataclasses.replace(settings, keys=Credentials(*keys))
        elif not (settings.keys or settings.profile or settings.anonymous):
            self._environment.check_keys()
