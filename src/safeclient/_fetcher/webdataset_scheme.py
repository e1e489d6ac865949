"""webdataset's handler for `s3://`, and its way into every process that this one starts.

It is outside `safeclient.torch` so that a child which never imports webdataset imports no torch.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import io
import multiprocessing
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.s3 import S3Fetcher


class Handler:
    """Opens shards. Unpickling one installs it."""

    def __init__(self, get_fetcher: Callable[[], S3Fetcher]) -> None:
        self._get_fetcher = get_fetcher

    def __call__(self, url: str, mode: str = "rb", *_: Any, **__: Any) -> io.BufferedReader:
        if mode != "rb":
            raise InvalidArgumentError(f"cannot write {url!r}: write a file, then use upload_file")
        fetcher = self._get_fetcher()
        return io.BufferedReader(_PinnedFile(fetcher, url)) if fetcher.cache else fetcher.open(url)

    def install(self) -> None:
        # multiprocessing copies this dictionary to each new process, and pickles it for a spawn.
        multiprocessing.current_process()._config["safeclient"] = self  # type: ignore[attr-defined]  # noqa: SLF001
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _AfterImport)]
        if webdataset := sys.modules.get("webdataset"):
            self._register(webdataset)
        else:
            sys.meta_path.insert(0, _AfterImport("webdataset", self._register))

    def _register(self, webdataset: Any) -> None:
        webdataset.gopen_schemes.update(s3=self, s3a=self)
        # For workers that multiprocessing did not start, or started earlier.
        passenger = {"_safeclient": self}
        webdataset.DataPipeline.__getstate__ = lambda pipeline: vars(pipeline) | passenger

    def __reduce__(self) -> Any:
        return self.reduce(pickle.dumps)

    def reduce(self, dumps: Callable[[object], Any] = ForkingPickler.dumps) -> Any:
        if isinstance(self._get_fetcher, _Pickled):
            return _install_pickled, (self._get_fetcher.data,)
        return _install_pickled, (bytes(dumps(self._get_fetcher())),)


ForkingPickler.register(Handler, Handler.reduce)


class _Pickled:
    """Loaded at the first shard, so that a process which reads none cannot fail by it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._fetcher: S3Fetcher | None = None

    def __call__(self) -> S3Fetcher:
        fetcher = self._fetcher = self._fetcher or pickle.loads(self.data)
        return fetcher


def _install_pickled(fetcher: bytes) -> Handler:
    handler = Handler(_Pickled(fetcher))
    handler.install()
    return handler


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _run(self, exec_module: Callable[[Any], None], module: Any) -> None:
        exec_module(module)
        if module.__name__ == self._name:  # an archive's loader serves other modules too
            self._then(module)


class _PinnedFile(io.FileIO):
    def __init__(self, fetcher: S3Fetcher, url: str) -> None:
        self._pin = contextlib.ExitStack()
        super().__init__(self._pin.enter_context(fetcher.local_path(url)))

    def close(self) -> None:
        super().close()
        self._pin.close()
