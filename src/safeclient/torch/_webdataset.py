"""`s3://` shards for webdataset."""

import contextlib
import functools
import io
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.fetcher import S3Fetcher


def install_webdataset(fetcher: S3Fetcher | None = None) -> None:
    """Make webdataset read `s3://` shards through `fetcher`, here and in DataLoader workers.

    Shards are streamed, or kept in the fetcher's cache if it has one.
    """
    import webdataset  # optional, even where torch is installed

    fetcher = fetcher or S3Fetcher()
    opener = functools.partial(_open_shard, fetcher)
    webdataset.gopen_schemes.update(s3=opener, s3a=opener)
    # A spawned worker has a fresh webdataset, so each pipeline's pickle repeats this call.
    passenger = {"_safeclient": _InstallWhenUnpickled(fetcher)}
    webdataset.DataPipeline.__getstate__ = lambda pipeline: vars(pipeline) | passenger


class _InstallWhenUnpickled:
    def __init__(self, fetcher: S3Fetcher) -> None:
        self._fetcher = fetcher

    def __reduce__(self) -> tuple[object, ...]:
        return install_webdataset, (self._fetcher,)


def _open_shard(
    fetcher: S3Fetcher, url: str, mode: str = "rb", *_: Any, **__: Any
) -> io.BufferedReader:
    if mode != "rb":
        raise InvalidArgumentError(f"cannot write {url!r}: write a file, then use upload_file")
    return io.BufferedReader(_PinnedFile(fetcher, url)) if fetcher.cache else fetcher.open(url)


class _PinnedFile(io.FileIO):
    def __init__(self, fetcher: S3Fetcher, url: str) -> None:
        self._pin = contextlib.ExitStack()
        super().__init__(self._pin.enter_context(fetcher.local_path(url)))

    def close(self) -> None:
        super().close()
        self._pin.close()
