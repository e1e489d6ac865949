"""The names of partial files and staging folders, and the removal of those that the dead left."""

import glob
import hashlib
import math
import os
import re
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from safeclient._concurrency.fork import ProcessLocal
from safeclient._interrupts import ignoring, is_os_failure
from safeclient._local_files.file_locks import Descriptor, lock_excludes, try_lock_if_supported
from safeclient._local_files.node import is_stale, lock_scope

STAGING_AREA = ".safeclient-staging"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{24}\.([0-9a-f]{12})\.part")
STAGED_FILE = re.compile(
    rf"(^|/){re.escape(STAGING_AREA)}/\.[0-9a-f]{{24}}\.[0-9a-f]{{12}}\.d/[^/]+$"
)
# A folder can hold a million samples, so listing it gets a fixed share of the time.
_LONGEST_SWEEP = 0.1
_SHARE_OF_TIME = 0.01


def partial_path(path: str, source: str, scope: str) -> str:
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}.{_digest(source, name)[:24]}.{scope}.part"


def unique_partial_path(folder: Path, label: str, scope: str) -> Path:
    return folder / f".{_digest(label)[:12]}{secrets.token_hex(6)}.{scope}.part"


def stage_of(partial: Path) -> Path:
    return partial.with_suffix(".d")


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def is_named(descriptor: int, path: str | Path) -> bool:
    with ignoring(OSError):  # on NFS, a file that another node removed gives ESTALE
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    return False


def last_write(folder: str | Path) -> float:
    """When anything under `folder` last changed; 0 if it is gone."""
    latest = 0.0
    for parent, _, names in os.walk(folder):
        for name in [".", *names]:
            with ignoring(OSError):
                latest = max(latest, os.stat(os.path.join(parent, name)).st_ctime)
    return latest


def last_staged_write(folder: str, label: str) -> float:
    """`last_write` of what any process is staging under this label."""
    stages = os.path.join(glob.escape(folder), STAGING_AREA, f".{_digest(label)[:12]}*.d")
    return max(map(last_write, glob.glob(stages)), default=0.0)


def remove_tree(folder: str | Path) -> None:
    """As much as can be. `ignore_errors` would also swallow what a signal handler raises."""

    def raise_interrupt(call: object, path: object, failure: Any) -> None:
        if not is_os_failure(failure[1]):
            raise  # rmtree calls this from its `except` block

    shutil.rmtree(folder, onerror=raise_interrupt)


def remove(partial: Path) -> None:
    """With its staging folder, and the area if that is then empty."""
    remove_tree(stage_of(partial))
    with ignoring(OSError):
        partial.unlink()
        if partial.parent.name == STAGING_AREA:
            partial.parent.rmdir()


class _Pause:
    """Threads share it without a lock: a lost update costs one more sweep."""

    until = 0.0


_pause = ProcessLocal(_Pause)


def sweep(folder: str | Path, scope: str) -> None:
    """Remove the abandoned partial files in `folder`, unless sweeps have used up their time."""
    pause, started = _pause.get(), time.monotonic()
    if started < pause.until:
        return
    # Up to one sweep's worth of unused time is saved up, so small folders are swept every time.
    saved_since = max(pause.until, started - _LONGEST_SWEEP / _SHARE_OF_TIME)
    pause.until = started + _LONGEST_SWEEP
    _sweep(Path(folder), scope, started + _LONGEST_SWEEP)
    pause.until = saved_since + (time.monotonic() - started) / _SHARE_OF_TIME


def sweep_staging(folder: str) -> None:
    """Remove what dead processes were staging under `folder`."""
    with ignoring(OSError):
        if (area := Path(folder, STAGING_AREA)).exists():
            _sweep(area, lock_scope(folder), math.inf)


def _sweep(folder: Path, scope: str, until: float) -> None:
    found = []
    with ignoring(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if match := PARTIAL_NAME.fullmatch(entry.name):
                found.append((folder / entry.name, match[1] == scope))
            if time.monotonic() > until:
                break
    for path, in_scope in found:
        with ignoring(OSError):
            _remove_if_abandoned(path, in_scope)


def _remove_if_abandoned(path: Path, in_scope: bool) -> None:
    def has_stood_still() -> bool:
        return is_stale(max(path.lstat().st_mtime, last_write(stage_of(path))))

    if in_scope or has_stood_still():
        with Descriptor(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK) as file:
            if (is_locked := try_lock_if_supported(file.fd)) is not False:
                is_dead = is_locked and in_scope and lock_excludes(path)
                if (is_dead or has_stood_still()) and is_named(file.fd, path):
                    remove(path)
