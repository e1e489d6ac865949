"""The error tree.

Every class is built from one message and nothing else, so it pickles and a DataLoader can raise
it again in the training process.
"""

import errno


class SafeClientError(Exception):
    """The root of every error that safeclient raises."""


class InvalidArgumentError(SafeClientError, ValueError):
    """A URL, size or setting that cannot work."""


class NotFoundError(SafeClientError, FileNotFoundError):
    """The object, bucket or local file does not exist."""


class AccessDeniedError(SafeClientError, PermissionError):
    """The server or the file system refused access."""


class CredentialsError(AccessDeniedError):
    """No usable credentials could be found."""


class NoProgressError(SafeClientError, TimeoutError):
    """`timeout` seconds passed without progress, retries included."""


class TransferError(SafeClientError, OSError):
    """A transfer failed in a way that trying again does not mend."""


class IntegrityError(TransferError):
    """The bytes kept failing their checksum."""


class ObjectChangedError(TransferError):
    """The object was replaced while one version of it was being read."""


class NoSpaceError(SafeClientError, OSError):
    """A cache limit or the disk leaves no room."""


class CacheError(SafeClientError, OSError):
    """The cache folder cannot be used."""


class ProbeError(SafeClientError, RuntimeError):
    """The probe cannot watch the job or read a recording."""


_BY_ERRNO: dict[int | None, type[SafeClientError]] = {
    errno.ENOENT: NotFoundError,
    errno.EACCES: AccessDeniedError,
    errno.EPERM: AccessDeniedError,
    errno.EROFS: AccessDeniedError,
    errno.ENOSPC: NoSpaceError,
    errno.EDQUOT: NoSpaceError,
    errno.EFBIG: NoSpaceError,
}


def from_os_error(error: OSError, action: str) -> SafeClientError:
    """Restate a failure of the local file system as ours, keeping its `errno`."""
    if isinstance(error, SafeClientError):
        return error
    ours = _BY_ERRNO.get(error.errno, TransferError)(f"{action}: {error.strerror or error}")
    assert isinstance(ours, OSError)
    ours.errno = error.errno
    return ours
