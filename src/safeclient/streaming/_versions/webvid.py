"""Keeping current the per-sample files of streaming's WebVid classes, under `install()`.

Those classes read whatever file is in `extra_local`. Stamping a file sets its change time, so that
time tells every worker on the node whether the file has been checked since the dataset was made.
"""

import contextlib
import os
import time

from safeclient._backends.base import Context, Version
from safeclient._concurrency.wait import block_on
from safeclient._fetcher.origin import BackendOrigin
from safeclient._fetcher.snapshot import Snapshot
from safeclient._transfer.range_reader import current_version
from safeclient.streaming._download import whole_or_absent, with_retries
from safeclient.streaming._versions import stamps
from safeclient.streaming._versions.record import bare
from safeclient.streaming._versions.source import Source, save

_WAY_OUT = "call install(revalidate_after=None)."


def refresh_file(source: Source, name: str, began: float) -> None:
    """Afterwards `local` has the file as the remote had it at `began`."""
    path, status = source.path(name), None
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
    if (status and status.st_ctime >= began) or source.is_original(name):
        return
    if not source.tells_versions:
        source.request_file(name, name)
        return

    def accept(context: Context, version: Version, asked_at: float) -> str:
        """Gives the stamp, or raises if the object was written after the dataset was made."""
        held = Snapshot(_WAY_OUT, began).url(str(context.url))
        BackendOrigin(context, held=held).verify(version, asked_at)
        return stamps.version_named(bare(version.etag), context.backend.cache_name(context.url))

    def keep_if_current(context: Context) -> bool:
        asked_at, version = time.time(), block_on(current_version(context))
        wanted = accept(context, version, asked_at)
        is_stamped = status and version.etag and stamps.has_stamp(status, wanted)
        if is_stamped or stamps.matches_etag(path, bare(version.etag)):
            stamps.stamp(path, wanted)
            return True
        return False

    def download(context: Context) -> None:
        def fetch(staged: str) -> None:
            asked_at = time.time()
            stamps.stamp(staged, accept(context, save(context, staged), asked_at))

        whole_or_absent(fetch, path)

    def attempt() -> None:
        if not (status and source.request(keep_if_current, name)):
            source.request(download, name)

    with_retries(attempt, source.download_retry)
