"""A local file that appears whole or not at all.

Invariants:
- The bytes go to a hidden file beside the destination, whose name follows from the source and the
  destination. So a later download takes over what a killed one left, and nothing piles up.
- Whoever holds that file's lock, while it still has that name, is its only writer. Others wait,
  and are done if they find it renamed to the destination.
- A waiter whose writer makes no progress, or who cannot lock at all, writes a file of its own.
"""

import contextlib
import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._fork import Descriptor
from safeclient._s3.call import Deadline

_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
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
        name = hashlib.blake2b(ascii((source, path.name)).encode(), digest_size=12).hexdigest()
        shared, deadline = path.with_name(f".{name}.part"), Deadline(timeout)
        while True:
            with Descriptor(shared, _FLAGS, 0o666) as file:
                if not _lock(file.fd, deadline):
                    break
                if _is_named(file.fd, shared):
                    return _fill_and_rename(file.fd, shared, path, fill)
                if _is_named(file.fd, path):
                    return None
        own = path.with_name(f".{uuid.uuid4().hex}.part")
        with Descriptor(own, _FLAGS | os.O_EXCL, 0o666) as file:
            _fill_and_rename(file.fd, own, path, fill)
    except OSError as error:
        raise from_os_error(error, f"cannot save {source!r} as {str(path)!r}") from None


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
        except OSError:  # a file system without locks, where nobody uses the shared name
            with contextlib.suppress(OSError):
                os.unlink(os.readlink(f"/proc/self/fd/{descriptor}"))
            break
    return False


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _fill_and_rename(
    descriptor: int, partial: Path, path: Path, fill: Callable[[int], object]
) -> None:
    try:
        fill(descriptor)
        os.close(os.dup(descriptor))  # NFS reports a failed write only on a close
        partial.replace(path)
    except BaseException:
        if _is_named(descriptor, partial):
            partial.unlink()
        raise


def emptied(descriptor: int) -> int:
    # Truncating an empty file too would make ext4 flush it when it is closed.
    if os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, 0)
    return descriptor
