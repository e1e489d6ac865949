"""Hidden folders in which files are downloaded and checked before they get their names.

Invariant: `NAME.lock` is locked before the folder `NAME` is made, and removed after it. So whatever
lies beside a lock that nobody holds was left by a dead process, whichever downloader wrote it.
That holds only within the lock's scope, which is in the name: other nodes may share the folder.
"""

import contextlib
import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator

from safeclient._errors import from_os_error
from safeclient._os import node
from safeclient._os.fork import Descriptor
from safeclient.streaming._locks import lock_if_abandoned, try_lock

_AREA = ".safeclient-staging"


def _stem(folder: str, label: str) -> str:
    return os.path.join(folder, _AREA, hashlib.sha256(os.fsencode(label)).hexdigest()[:16])


@contextlib.contextmanager
def staging(folder: str, label: str) -> Iterator[str]:
    """Make an empty folder under `folder`, and remove it with its contents afterwards."""
    sweep(folder)
    lock = None
    while not lock:
        try:
            # Others remove the area whenever they find it empty.
            os.makedirs(folder, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                stage = f"{_stem(folder, label)}{secrets.token_hex(8)}-{node.lock_scope(folder)}"
                with contextlib.suppress(FileExistsError):
                    os.mkdir(os.path.dirname(stage))
                lock = try_lock(f"{stage}.lock", create=True)
        except OSError as error:
            raise from_os_error(error, f"Cannot download into {folder}") from error
    try:
        os.mkdir(stage)
        yield stage
    finally:
        _remove(stage, lock)


def is_staged(relative_path: str) -> bool:
    return relative_path.startswith(f"{_AREA}/")


def sweep(folder: str) -> None:
    """Remove what dead processes were staging under `folder`."""
    for path in glob.glob(os.path.join(glob.escape(folder), _AREA, "*.lock")):
        stage = path.removesuffix(".lock")
        with contextlib.suppress(OSError):
            ours = stage.endswith(node.lock_scope(folder))
            if not ours and not node.is_stale(max(last_write(stage) / 1e9, os.stat(path).st_mtime)):
                continue
            if lock := lock_if_abandoned(path):
                _remove(stage, lock)


def _remove(stage: str, lock: Descriptor) -> None:
    shutil.rmtree(stage, ignore_errors=True)
    with lock, contextlib.suppress(FileNotFoundError):
        os.unlink(f"{stage}.lock")
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(stage))


def last_write(folder: str) -> int:
    """When anything under `folder` last changed, in nanoseconds; 0 if it is gone."""
    latest = 0
    for parent, _, names in os.walk(folder):
        for name in [".", *names]:
            with contextlib.suppress(OSError):
                latest = max(latest, os.stat(os.path.join(parent, name)).st_ctime_ns)
    return latest


def last_write_for(folder: str, label: str) -> int:
    """`last_write` of what any process is staging under this label."""
    return max(map(last_write, glob.glob(f"{glob.escape(_stem(folder, label))}*")), default=0)
