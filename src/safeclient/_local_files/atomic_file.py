"""Local files that appear whole or not at all.

Invariants:
- The bytes go to a hidden partial file, and only the process that created that file ever writes
  to it. So no failure of locking can mix two downloads.
- Its name follows from the source, the destination and the node's lock scope. The others of that
  node wait for its lock, and are done if they find it renamed to the destination.
- Whoever gets the lock of another's file that still has that name removes it: its writer is dead.
- A waiter whose writer makes no progress, who cannot rely on locks, or whose file was removed from
  under it, writes a file with a random name.
- A staging folder belongs to a partial file that is locked before it is made and removed after it.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import PROGRESS_BYTES, Deadline, block_on, current, polls
from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import Descriptor, lock_excludes, try_lock_if_supported
from safeclient._local_files.node import lock_scope
from safeclient._local_files.partial_files import (
    STAGED_FILE,
    STAGING_AREA,
    is_named,
    partial_path,
    remove,
    stage_of,
    sweep,
    sweep_staging,
    unique_partial_path,
)

_OPEN = os.O_RDWR | os.O_NOFOLLOW
_CREATE = _OPEN | os.O_CREAT | os.O_EXCL
_MOST_OWN_FILES = 3

Fill = Callable[[int], Awaitable[object]]


async def publish(
    local: str | os.PathLike[str], source: str | None, timeout: float, fill: Fill, shown: str = ""
) -> None:
    """Have `fill` write to a descriptor, and give the result the name `local`.

    Callers who name the same `source` at the same time share one `fill`.
    """
    path = os.fspath(local)  # pathlib would take longer than a small file's system calls
    folder, name = os.path.split(path)
    folder = folder or "."
    failure = f"cannot save {shown or 'the data'!r} as {str(local)!r}"
    is_nested = current.is_publishing  # in a signal handler, which must not wait for its own thread
    try:
        current.is_publishing = True
        if name in ("", ".") or "\0" in path or stat.S_ISDIR(mode := _mode(path)):
            raise InvalidArgumentError(f"{failure}: not a file name")
        if _is_special(path, mode):
            raise InvalidArgumentError(f"{failure}: it is not a regular file")
        if is_staged(path):  # which is private, and is published by its owner
            with Descriptor(path, _OPEN | os.O_CREAT, 0o666) as file:
                return await _fill(file.fd, fill)
        if not stat.S_ISDIR(_mode(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
        scope = lock_scope(folder)
        sweep(folder, scope)
        shared = source and not is_nested and partial_path(path, source, scope)
        if shared and await _share(shared, path, Deadline(timeout), fill):
            return
        for _ in range(_MOST_OWN_FILES):
            own = str(unique_partial_path(Path(folder), "", scope))
            with Descriptor(own, _CREATE, 0o666) as file:
                await _lock(file.fd, Deadline(timeout))  # tells a sweep that it is alive
                if is_named(file.fd, own) and await _fill_and_rename(file.fd, own, path, fill):
                    return
        raise OSError("something keeps removing the partial file")
    except OSError as error:
        raise from_os_error(error, failure) from error.__cause__
    finally:
        current.is_publishing = is_nested


def publish_bytes(local: str | os.PathLike[str], data: bytes, timeout: float) -> None:
    async def fill(descriptor: int) -> None:
        write_at(descriptor, data, 0)

    block_on(publish(local, None, timeout, fill))


@contextlib.contextmanager
def staging(folder: str, label: str) -> Iterator[str]:
    """A private folder under `folder`, for a file that others write or that must be checked first.

    The caller renames what it wants to keep. The rest goes with the block, or after a kill.
    """
    sweep_staging(folder)
    area = Path(folder, STAGING_AREA)
    try:
        # Others remove the area whenever they find it empty, and a file that is not locked yet.
        for _ in polls(60):
            os.makedirs(folder, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                with contextlib.suppress(FileExistsError):
                    area.mkdir()
                partial = unique_partial_path(area, label, lock_scope(folder))
                file = Descriptor(partial, _CREATE)
                if try_lock_if_supported(file.fd) is not False and is_named(file.fd, partial):
                    break
                file.close()
        else:
            raise OSError("something keeps removing the staging folder")
    except OSError as error:
        raise from_os_error(error, f"Cannot download into {folder}") from error.__cause__
    try:
        stage_of(partial).mkdir()
        yield str(stage_of(partial))
    finally:
        with file:
            remove(partial)


def is_staged(path: str | os.PathLike[str]) -> bool:
    return bool(STAGED_FILE.search(os.fspath(path)))


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    written = os.pwrite(descriptor, data, offset)
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def emptied(descriptor: int) -> int:
    # Truncating an empty file too would make ext4 flush it when it is closed.
    if os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, 0)
    return descriptor


async def _share(partial: str, path: str, deadline: Deadline, fill: Fill) -> bool:
    """Write `partial` or wait for its writer, and say whether that gave the destination."""
    for _ in polls(deadline):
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
            is_locked = await _lock(file.fd, deadline)
            if is_named(file.fd, partial):
                if is_ours:
                    return await _fill_and_rename(file.fd, partial, path, fill)
                if not is_locked or not lock_excludes(partial):
                    return False
                try:
                    Path(partial).unlink(missing_ok=True)
                except PermissionError:
                    return False
            elif is_locked and is_named(file.fd, path):
                return True
    return False


def _mode(path: str, follow_symlinks: bool = True) -> int:
    """0 where there is nothing. `Path.is_dir` would swallow a signal handler's error."""
    with ignoring(OSError):
        return os.stat(path, follow_symlinks=follow_symlinks).st_mode
    return 0


def _is_special(path: str, mode: int) -> bool:
    """Such as /dev/null or /dev/stdout, which root's rename would replace for the whole machine."""
    if not stat.S_ISREG(mode):
        return bool(mode)
    return stat.S_ISLNK(_mode(path, False)) and os.readlink(path).startswith("/proc/")


async def _lock(descriptor: int, deadline: Deadline) -> bool:
    if (is_locked := try_lock_if_supported(descriptor)) is not False:
        return bool(is_locked)
    return await in_thread(lambda: _wait_for_lock(descriptor, deadline))


def _wait_for_lock(descriptor: int, deadline: Deadline) -> bool:
    for _ in polls(deadline, lambda: os.fstat(descriptor).st_blocks * 512 // PROGRESS_BYTES):
        if (is_locked := try_lock_if_supported(descriptor)) is not False:
            return bool(is_locked)
    return False


async def _fill(descriptor: int, fill: Fill) -> None:
    await fill(descriptor)
    os.close(os.dup(descriptor))  # NFS reports a failed write only on a close


async def _fill_and_rename(descriptor: int, partial: str, path: str, fill: Fill) -> bool:
    """False if the file was removed meanwhile, as it is when a job is suspended for long."""
    try:
        await _fill(descriptor, fill)
        if not is_named(descriptor, partial):
            return False
        os.replace(partial, path)
    except BaseException as error:
        if is_named(descriptor, partial):
            with ignoring(OSError):
                os.unlink(partial)
        elif isinstance(error, OSError) and error.errno in {errno.ENOENT, errno.ESTALE}:
            return False
        raise
    return True
