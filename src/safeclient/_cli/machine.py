"""`doctor`'s checks of this machine. Each tries what a job will do, on a file of its own."""

import errno
import fcntl
import mmap
import os
import resource
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from safeclient._cache import layout
from safeclient._concurrency.thread_pool import Task
from safeclient._errors import CacheError
from safeclient._job.launch import in_user_namespace
from safeclient._local_files.file_locks import (
    is_byte_locked,
    lock_excludes,
    try_lock,
    try_lock_byte,
)
from safeclient._shared_list.shared_list import SharedList
from safeclient._util.sizes import format_size

OK, WARNING, FAILED = "ok", "warning", "FAILED"

_SHM = "/dev/shm"
_ROOMY = 1 << 30
_FEWEST_FILES = 512  # one fetcher may keep 256 connections
_ENOUGH_FILES = 4096
_MORE_SHM = (
    "DataLoader workers pass batches through it, and streaming datasets keep their state there."
    " Give the container more: --shm-size in Docker, or an emptyDir in memory in Kubernetes."
)
_OTHER_FOLDER = "Put the cache in a folder of your own on a local disk."
_NO_BYTE_LOCKS = (
    "the kernel refuses F_OFD_SETLK, which the cache needs. Use Linux 3.15 or later, or under"
    " gVisor a newer release."
)


class Finding(NamedTuple):
    level: str
    text: str


def check(cache: Path | None, timeout: float) -> Iterator[tuple[str, Finding]]:
    """`cache` need not exist, and None is the default cache."""
    checks: list[tuple[str, Callable[[], Finding], str]] = [
        ("Kernel", _kernel, "SharedList and S3Dataset need a kernel that allows memfd_create."),
        ("/proc", _proc, "Mount /proc: the probe needs it, and so do ranks to share a SharedList."),
        ("Open files", _open_files, "Check `ulimit -n`."),
        (_SHM, _shm, _MORE_SHM),
        ("Cache", lambda: _cache(cache or layout.default_directory()), _OTHER_FOLDER),
        ("Locks", lambda: _locks(cache or layout.default_directory()), _OTHER_FOLDER),
    ]
    for label, function, advice in checks:
        yield label, _attempt(function, advice, timeout)


def _attempt(function: Callable[[], Finding], advice: str, timeout: float) -> Finding:
    """On a thread, since a call on a network file system can hang for good."""
    task = Task(function).start()
    if not task.wait(timeout):
        return Finding(FAILED, f"no answer in {timeout:g} s. {advice}")
    return Finding(FAILED, f"{task.error}. {advice}") if task.error else task.result()


def _kernel() -> Finding:
    system = os.uname()
    name = f"{system.sysname} {system.release}"
    if list(SharedList(["text", 1])) != ["text", 1]:
        raise OSError(f"{name} returns other bytes from shared memory than were written")
    return Finding(OK, f"{name} seals and maps shared memory")


def _proc() -> Finding:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("it shows another PID namespace")
    limits = []
    if "Pss_Anon" not in _text_of("/proc/self/smaps_rollup"):
        limits.append("The probe needs Linux 5.3 or later to see copy-on-read.")
    if not _text_of("/proc/meminfo"):
        limits.append("It shows only processes, so the probe knows of no limit but a cgroup's.")
    if in_user_namespace():
        limits.append(
            "This is a user namespace: ranks share a named SharedList only inside one, so start"
            " all of a node's ranks in one container."
        )
    if limits:
        return Finding(WARNING, " ".join(["it is restricted.", *limits]))
    return Finding(OK, "it has all that the probe reads")


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _open_files() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"a process may have {soft:,}"
    if soft >= _ENOUGH_FILES:
        return Finding(OK, text)
    advice = f"Run `ulimit -n {_ENOUGH_FILES}` before the job"
    if hard < _ENOUGH_FILES:
        advice += f", once the hard limit of {hard:,} is raised (Docker's --ulimit, or limits.conf)"
    level = FAILED if soft < _FEWEST_FILES else WARNING
    return Finding(level, f"{text}, and connections and workers' tensors each take one. {advice}.")


def _shm() -> Finding:
    _try_mapping(Path(_SHM))
    free, size = _space(Path(_SHM))
    if not size:
        return Finding(OK, "it has no limit")
    text = f"{format_size(free)} free of {format_size(size)}"
    if free >= _ROOMY:
        return Finding(OK, text)
    leftovers = " Or remove what ended jobs have left there." if size >= _ROOMY else ""
    return Finding(WARNING, f"only {text}. {_MORE_SHM}{leftovers}")


def _cache(directory: Path) -> Finding:
    folder = _nearest_existing(directory)
    _try_mapping(folder)
    if folder == directory:
        places = layout.Layout(str(directory))
        places.check_format()
        if os.path.lexists(places.root) and os.lstat(places.root).st_uid != os.geteuid():
            raise CacheError(f"{places.root} belongs to another user")
    kind, (free, size) = layout.file_system_of(str(folder)), _space(folder)
    text = f"{directory} is on {kind or 'an unknown file system'}"
    if layout.IN_MEMORY.fullmatch(kind):
        return Finding(WARNING, f"{text}, so whatever it holds takes memory. Use a local disk.")
    if layout.ON_NETWORK.fullmatch(kind):
        return Finding(WARNING, f"{text}, and no other node may share it. Use a local disk.")
    text += f" with {format_size(free)} free"
    if size and free < _ROOMY:
        return Finding(WARNING, f"{text}. Make room, or use a larger disk.")
    return Finding(OK, text)


def _locks(directory: Path) -> Finding:
    folder = _nearest_existing(directory)
    with tempfile.NamedTemporaryFile(dir=folder) as file, open(file.name, "r+b") as other:
        if not (try_lock(file.fileno()) and lock_excludes(file.name)):
            raise OSError(f"flock in {folder} keeps nobody out")
        fcntl.flock(file, fcntl.LOCK_UN)  # on NFS it would cover the byte
        try:
            held = try_lock_byte(file.fileno(), 0) and is_byte_locked(other.fileno(), 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return Finding(FAILED, _NO_BYTE_LOCKS)
        if not held:
            raise OSError(f"a byte lock in {folder} keeps nobody out")
    return Finding(OK, f"flock and byte locks work in {folder}, within this node")


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _try_mapping(folder: Path) -> None:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(mmap.PAGESIZE))  # so that a full disk is an error, not SIGBUS
            with mmap.mmap(file.fileno(), 0) as memory:
                memory[0] = 1
    except OSError as error:
        raise OSError(f"cannot write and map a file in {folder}: {error.strerror}") from None


def _space(folder: Path) -> tuple[int, int]:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize
