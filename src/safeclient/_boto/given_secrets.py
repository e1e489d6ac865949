"""Secrets that were passed as arguments, and how an object that lost its own finds them again.

A stored pickle holds a secret's name in place of the secret. The name is a digest of the public
half, a key's ID or a URL without its password, so no guess at the secret can be tested against it.
"""

import contextlib
import hashlib
import os
import re
from collections import OrderedDict
from typing import Any

from safeclient._errors import CredentialsError
from safeclient._job.pickling import include_other_pools

Keys = tuple[str, str, str | None]
"""An ID, a secret key and a session token."""

_MOST_REMEMBERED = 4096
_KEYS, _URL = "keys-", "url-"
_PASSWORD = re.compile(r"^((?:[a-z][a-z0-9+.-]*://)?[^\s/:@]*):(?!//)\S*@", re.IGNORECASE)
_ASK = "To have every pickle hold {}, as Ray and Dask need, pass pickle_keys=True where it is made."

# By name and server, since two servers may know one ID by different secrets.
_remembered: OrderedDict[tuple[str, str | None], Any] = OrderedDict()


def has_password(url: str) -> bool:
    """A proxy's URL may lack its scheme."""
    return bool(_PASSWORD.match(url))


def name_of(secret: Keys | str) -> str:
    if isinstance(secret, str):
        return _URL + _digest(_PASSWORD.sub(r"\1@", secret))
    return _KEYS + _digest(secret[0])


def remember(secret: Keys | str, server: str | None) -> None:
    """Keep it for this process and its forks, also beyond the life of its fetcher or client."""
    include_other_pools()
    name = name_of(secret)
    for key in (name, server), (name, None):
        _remembered.pop(key, None)
        _remembered[key] = secret
    while len(_remembered) > _MOST_REMEMBERED:
        with contextlib.suppress(KeyError):
            _remembered.popitem(last=False)


def at_hand(name: str, server: str | None) -> Any:
    """The secret of that name, if this process was given it or has it in its variables."""
    return _remembered.get((name, server)) or _in_variables(name) or _remembered.get((name, None))


def required(name: str, server: str | None) -> Any:
    if secret := at_hand(name, server):
        return secret
    if name.startswith(_URL):
        raise CredentialsError(
            "This client comes from a pickle, which leaves out the password in its endpoint's or "
            f"proxy's URL. Make a client with the same URL first. {_ASK.format('it')}"
        )
    raise CredentialsError(
        "This fetcher or client comes from a pickle, which leaves out the keys that it was given, "
        "and it will not use others. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to those keys,"
        f" or make a fetcher with them first. {_ASK.format('the keys')}"
    )


def _in_variables(name: str) -> Keys | str | None:
    if name.startswith(_URL):
        urls = filter(has_password, os.environ.values())
        return next((url for url in urls if name_of(url) == name), None)
    variables = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
    key_id, secret_key, token = (os.environ.get(each, "").strip() for each in variables)
    keys = key_id, secret_key, token or None
    return keys if secret_key and name_of(keys) == name else None


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]
