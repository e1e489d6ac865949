"""webdataset's handler for our URLs.

It is outside `safeclient.torch` so that a child which never imports webdataset imports no torch.
"""

import contextlib
import io
from typing import Any

from safeclient._fetcher.installation import Installation
from safeclient._fetcher.s3 import S3Fetcher


class Handler(Installation):
    library = "webdataset"

    def __call__(self, url: str, mode: str = "rb", *_: Any, **__: Any) -> io.BufferedIOBase:
        fetcher = self.get_fetcher()
        if mode != "rb":
            return fetcher.open(url, mode)  # type: ignore[call-overload, no-any-return]
        return io.BufferedReader(_PinnedFile(fetcher, url)) if fetcher.cache else fetcher.open(url)

    def register(self, library: Any) -> None:
        library.gopen_schemes.update(dict.fromkeys(self.schemes, self))
        # For workers that multiprocessing did not start, or started earlier.
        passenger = {"_safeclient": self}
        library.DataPipeline.__getstate__ = lambda pipeline: vars(pipeline) | passenger


class _PinnedFile(io.FileIO):
    def __init__(self, fetcher: S3Fetcher, url: str) -> None:
        self._pin = contextlib.ExitStack()
        super().__init__(self._pin.enter_context(fetcher.local_path(url)))

    def close(self) -> None:
        super().close()
        self._pin.close()
