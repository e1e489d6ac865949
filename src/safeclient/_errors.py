"""The error tree.

Every class can be built from one message and nothing else, so it pickles and a DataLoader can
raise it again in the training process.
"""

import functools
import gc
import inspect
import traceback
from collections.abc import Callable, Mapping
from errno import EACCES, EDQUOT, EEXIST, EFBIG, ENOENT, ENOSPC, EPERM, EROFS, ETIMEDOUT
from types import CoroutineType, FrameType
from typing import ParamSpec, TypeVar

from safeclient._interrupts import ignoring, is_interrupt, is_os_failure

P = ParamSpec("P")
T = TypeVar("T")


class SafeClientError(Exception):
    """The root of every error that safeclient raises. An attribute that does not apply is None."""

    url: str | None = None
    """The object that was being read or written."""
    status: int | None = None
    """The HTTP status of the last reply."""
    code: str | None = None
    """The store's name for the failure, such as "NoSuchKey"."""
    errno: int | None = None
    failures: "Mapping[str, SafeClientError] | None" = None
    """Of a `delete` or a `sync`: each URL that it could not remove or copy, and why."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        if len(arguments) > 1 and isinstance(self, OSError) and isinstance(arguments[0], int):
            self.errno = arguments[0]


class InvalidArgumentError(SafeClientError, ValueError):
    """A URL, size or setting that cannot work."""


class NotFoundError(SafeClientError, FileNotFoundError):
    """The object, bucket or local file does not exist."""

    errno: int | None = ENOENT


class AlreadyExistsError(SafeClientError, FileExistsError):
    """A write with `overwrite=False` found the object there."""

    errno: int | None = EEXIST


class AccessDeniedError(SafeClientError, PermissionError):
    """The server or the file system refused access."""

    errno: int | None = EACCES


class CredentialsError(AccessDeniedError):
    """No usable credentials could be found."""


class NoProgressError(SafeClientError, TimeoutError):
    """`timeout` seconds passed without progress, retries included."""

    errno: int | None = ETIMEDOUT


class TransferError(SafeClientError, OSError):
    """A transfer failed in a way that retrying does not fix."""


class IntegrityError(TransferError):
    """The bytes kept failing their checksum."""


class ObjectChangedError(TransferError):
    """The object was replaced while one version of it was being read."""


class NoSpaceError(SafeClientError, OSError):
    """A cache limit or the disk leaves no room."""

    errno: int | None = ENOSPC


class CacheError(SafeClientError, OSError):
    """The cache folder cannot be used."""


class ProbeError(SafeClientError, RuntimeError):
    """The probe cannot watch the job or read a recording."""


for _public in [each for name, each in globals().items() if name.endswith("Error")]:
    _public.__module__ = "safeclient"

_BY_ERRNO: dict[int | None, type[SafeClientError]] = {
    ENOENT: NotFoundError,
    **dict.fromkeys([EACCES, EPERM, EROFS], AccessDeniedError),
    **dict.fromkeys([ENOSPC, EDQUOT, EFBIG], NoSpaceError),
}


def from_os_error(error: OSError, action: str, url: str | None = None) -> Exception:
    """Restate a failure of the local file system as ours, keeping its `errno`. Not an interrupt."""
    if isinstance(error, SafeClientError) or not is_os_failure(error):
        return error
    ours = _BY_ERRNO.get(error.errno, TransferError)(f"{action}: {error.strerror or error}")
    ours.errno, ours.url = error.errno, url
    return ours


def _our_frames(error: BaseException) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [each for each in frames if each.f_globals.get("__name__", "").startswith("safeclient.")]


def _close_unstarted(interrupt: BaseException) -> None:
    """A coroutine that was being handed to the function that runs it warns when it is dropped."""
    variables = gc.get_referents(*_our_frames(interrupt))
    arguments = (each for group in variables if type(group) is tuple for each in group)
    for each in *variables, *arguments:
        if type(each) is CoroutineType and inspect.getcoroutinestate(each) == inspect.CORO_CREATED:
            each.close()


def release_frames(error: BaseException) -> None:
    """Drop the buffers and locks of our finished frames, which a kept error would keep."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and all(cause is not each for each in seen):
        for frame in _our_frames(cause):
            with ignoring(RuntimeError):  # it is still running
                frame.clear()
                _ = frame.f_locals  # before 3.13, a copy that only reading brings up to date
        seen.append(cause)
        cause = cause.__context__


def releasing_frames(method: Callable[P, T]) -> Callable[P, T]:
    """A caller may keep an error for long, and a notebook does."""

    @functools.wraps(method)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return method(*arguments, **named)
        except BaseException as error:
            if isinstance(error, SafeClientError):
                release_frames(error)
            elif is_interrupt(error):
                _close_unstarted(error)
                release_frames(error)
            raise

    return wrapper
