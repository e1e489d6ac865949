"""Environment variables: those that have several names, and the defaults that ours set."""

import contextlib
import math
import os
from collections.abc import Mapping

from safeclient._errors import InvalidArgumentError

CACHE_DIR, CACHE_LIMIT = "SAFECLIENT_CACHE_DIR", "SAFECLIENT_CACHE_LIMIT"
TIMEOUT = "SAFECLIENT_TIMEOUT"


class _Default(int):
    """A number in a signature, which can be told from the same number given by the caller."""


DEFAULT_TIMEOUT = _Default(60)


def first_set(variables: Mapping[str, str], *names: str) -> str:
    """Without the spaces around it, or "" if all are unset or blank."""
    return next(filter(None, (variables.get(name, "").strip() for name in names)), "")


def timeout_in_force(timeout: float) -> float:
    """The variable takes the place of the default, and never of the caller's choice."""
    if not (isinstance(timeout, _Default) and (text := first_set(os.environ, TIMEOUT))):
        return int(timeout) if isinstance(timeout, _Default) else timeout
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text.lower().removesuffix("s"))) < math.inf:
            return seconds
    raise InvalidArgumentError(f"{TIMEOUT} must be a positive number of seconds: {text!r}")
