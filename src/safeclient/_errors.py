"""The error tree, and telling a failure from an exception that a signal handler raised.

Every class can be built from one message and nothing else, so it pickles and a DataLoader can
raise it again in the training process.
"""

import functools
import itertools
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from errno import EACCES, EDQUOT, EEXIST, EFBIG, ENOENT, ENOSPC, EPERM, EROFS, ETIMEDOUT
from types import FrameType
from typing import ParamSpec, TypeVar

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
    """Of a `delete`: each URL that it could not remove, and why."""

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

_HAS_STAR_ARGS = 0x04  # `inspect.CO_VARARGS`, whose module is slow to import
_USUAL_SIGNALS = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_BY_ERRNO: dict[int | None, type[SafeClientError]] = {
    ENOENT: NotFoundError,
    **dict.fromkeys([EACCES, EPERM, EROFS], AccessDeniedError),
    **dict.fromkeys([ENOSPC, EDQUOT, EFBIG], NoSpaceError),
}


def from_os_error(error: OSError, action: str, url: str | None = None) -> Exception:
    """Restate a failure of the local file system as ours, keeping its `errno`."""
    if isinstance(error, SafeClientError) or is_interrupt(error):
        return error
    ours = _BY_ERRNO.get(error.errno, TransferError)(f"{action}: {error.strerror or error}")
    ours.errno, ours.url = error.errno, url
    return ours


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler raised it. A `TimeoutError` from an alarm is no network fault."""
    if not isinstance(error, Exception):
        return True
    if threading.get_ident() != threading.main_thread().ident:
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(itertools.starmap(_handles_signal, itertools.pairwise(frames)))


def _handles_signal(caller: FrameType, called: FrameType) -> bool:
    """A handler's arguments are the signal's number and then the frame that it interrupts."""
    code, names = called.f_code, called.f_locals
    arguments = [names.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _HAS_STAR_ARGS:
        rest = names.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    for number, frame in itertools.pairwise(arguments):
        if frame is caller and (number is None or type(number) in (int, signal.Signals)):
            return True
    # It may have deleted its arguments.
    handlers = map(signal.getsignal, _USUAL_SIGNALS)
    return any(getattr(handler, "__code__", None) is called.f_code for handler in handlers)


def raise_if_interrupt(error: BaseException) -> None:
    """Call it first in an `except` block that would otherwise swallow or restate the error."""
    try:
        if is_interrupt(error):
            raise error
    finally:
        del error  # or this frame, being in its traceback, would keep it alive


class suppress:
    """`contextlib.suppress`, but what a signal handler raised goes through."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_interrupt(error)


def release_frames(error: BaseException) -> None:
    """Drop the buffers and locks of our finished frames, which a kept error would keep."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and all(cause is not each for each in seen):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("safeclient."):
                with suppress(RuntimeError):  # it is still running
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
            if isinstance(error, SafeClientError) or is_interrupt(error):
                release_frames(error)
            raise

    return wrapper
