"""A local file that appears whole or not at all.

Invariants:
- The bytes go to a hidden file beside the destination, and only the process that created that file
  ever writes to it. So no failure of locking can mix two downloads.
- Its name follows from the source, the destination and the node's lock scope. The others of that
  node wait for its lock, and are done if they find it renamed to the destination.
- Whoever gets the lock of another's file that still has that name removes it: its writer is dead.
- A waiter whose writer makes no progress, who cannot rely on locks, or whose file was removed from
  under it, writes a file with a random name.
"""

import contextlib
import errno
import fcntl
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._os.fork import Descriptor
from safeclient._os.leftovers import is_named, partial_path, sweep
from safeclient._os.node import lock_excludes, lock_scope
from safeclient._request.context import Deadline

_OPEN = os.O_RDWR | os.O_NOFOLLOW
_CREATE = _OPEN | os.O_CREAT | os.O_EXCL
_MOST_OWN_FILES = 3
_POLL_SECONDS = 0.02


def publish(
    local: str | os.PathLike[str], source: str, timeout: float, fill: Callable[[int], object]
) -> None:
    """Have `fill` write to a descriptor, and give the result the name `local`."""
    path = Path(local)
    try:
        if os.fspath(local).endswith("/") or "\0" in str(path) or path.is_dir():
            raise InvalidArgumentError(f"cannot save {source!r} as {str(local)!r}: not a file name")
        if _is_special(path):
            raise InvalidArgumentError(
                f"cannot save {source!r} as {str(local)!r}: it is not a regular file"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        scope = lock_scope(path.parent)
        sweep(path.parent, scope)
        if _share_download(partial_path(path, source, scope), path, Deadline(timeout), fill):
            return
        for _ in range(_MOST_OWN_FILES):
            own = partial_path(path, uuid.uuid4().hex, scope)
            with Descriptor(own, _CREATE, 0o666) as file:
                _lock(file.fd, Deadline(timeout))  # tells a sweep that it is alive
                if _fill_and_rename(file.fd, own, path, fill):
                    return
        raise OSError("something keeps removing the partial file")
    except OSError as error:
        raise from_os_error(error, f"cannot save {source!r} as {str(path)!r}") from None


def _share_download(
    partial: Path, path: Path, deadline: Deadline, fill: Callable[[int], object]
) -> bool:
    """Write `partial` or wait for its writer, and say whether that gave the destination."""
    while time.monotonic() < deadline.at:
        try:
            file, is_ours = Descriptor(partial, _CREATE, 0o666), True
        except FileExistsError:
            try:
                file, is_ours = Descriptor(partial, _OPEN), False
            except FileNotFoundError:
                continue
            except PermissionError:  # another user's
                return False
        with file:
            is_locked = _lock(file.fd, deadline)
            if is_named(file.fd, partial):
                if is_ours:
                    return _fill_and_rename(file.fd, partial, path, fill)
                if not is_locked or not lock_excludes(partial):
                    return False
                try:
                    partial.unlink(missing_ok=True)
                except PermissionError:
                    return False
            elif is_locked and is_named(file.fd, path):
                return True
    return False


def _is_special(path: Path) -> bool:
    """Such as /dev/null or /dev/stdout, which root's rename would replace for the whole machine."""
    return path.exists() and (
        not path.is_file() or (path.is_symlink() and os.readlink(path).startswith("/proc/"))
    )


def _lock(descriptor: int, deadline: Deadline) -> bool:
    written = 0
    while time.monotonic() < deadline.at:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            before, written = written, os.fstat(descriptor).st_blocks * 512
            deadline.advance(max(written - before, 0))
            time.sleep(_POLL_SECONDS)
        except OSError:  # a file system without locks
            break
    return False


def _fill_and_rename(
    descriptor: int, partial: Path, path: Path, fill: Callable[[int], object]
) -> bool:
    """False if the file was removed meanwhile, as it is when a job is suspended for long."""
    try:
        if not is_named(descriptor, partial):
            return False
        fill(descriptor)
        os.close(os.dup(descriptor))  # NFS reports a failed write only on a close
        if not is_named(descriptor, partial):
            return False
        partial.replace(path)
    except BaseException as error:
        if is_named(descriptor, partial):
            with contextlib.suppress(OSError):
                partial.unlink()
        elif isinstance(error, OSError) and error.errno in {errno.ENOENT, errno.ESTALE}:
            return False
        raise
    return True


def emptied(descriptor: int) -> int:
    # Truncating an empty file too would make ext4 flush it when it is closed.
    if os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, 0)
    return descriptor
