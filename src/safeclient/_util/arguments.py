"""Checks of the public functions' arguments. Each returns the value, or names the argument."""

import math
import numbers
import os
import re
from typing import Any, Final, Literal, TypeVar

from safeclient._errors import InvalidArgumentError

T = TypeVar("T")

# A `Path` leaves a URL with one slash.
_URL_START = re.compile(
    r"\s*([a-z][a-z0-9+.-]*://|(s3a?|gc?s|az|azure|abfss?|https?|hf|file):/)", re.I
)

ONCE: Final = "once"
RevalidateAfter = float | Literal["once"] | None


def wrong_type(name: str, wanted: str, value: object) -> InvalidArgumentError:
    """Shows no value, since a misplaced argument may be a secret."""
    return InvalidArgumentError(f"{name} must be {wanted}, not {type(value).__name__}")


def _is_unset(value: object) -> bool:
    """As from `training and augment`, or from an empty variable."""
    return value is None or value is False or (isinstance(value, str) and not value)


def check_optional(name: str, value: T, kind: Any, wanted: str) -> T:
    if isinstance(value, kind) or _is_unset(value):
        return value
    raise wrong_type(name, wanted, value)


def check_flag(name: str, value: Any) -> bool:
    is_number = isinstance(value, numbers.Integral) or getattr(value, "shape", None) == ()
    if _is_unset(value) or (is_number and value in (True, False)):
        return bool(value)
    raise wrong_type(name, "True or False", value)


def check_seconds(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    raise InvalidArgumentError(f"{name} must be a positive number of seconds: {value!r}")


def check_revalidate_after(value: Any) -> RevalidateAfter:
    if value is None:
        return None
    if isinstance(value, str) and value == ONCE:
        return ONCE
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
        return float(value)
    raise InvalidArgumentError(
        f"revalidate_after must be 'once', None or seconds from 0 up, not {value!r}"
    )


def check_path(name: str, value: Any) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    raise wrong_type(name, "a path", value)


def check_local_path(name: str, value: Any, instead: str) -> str:
    """A URL would name a local folder such as `s3:`. `instead` is the call that takes one."""
    path = check_path(name, value)
    if _URL_START.match(path):
        raise InvalidArgumentError(f"{name} must be a local path, not a URL: {instead}")
    return path


def check_bytes(taker: str, data: Any) -> memoryview:
    """A flat view, which the caller releases. Only data that has gaps is copied."""
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{taker} takes bytes, not {type(data).__name__}") from None
    with view:
        return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
