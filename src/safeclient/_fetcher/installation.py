"""A fetcher that takes over some of a library's URL schemes, here and in the processes we start."""

import abc
import multiprocessing
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from safeclient._os.after_import import after_import

if TYPE_CHECKING:
    from safeclient._fetcher.s3 import S3Fetcher


class Installation(abc.ABC):
    """Unpickling one installs it."""

    library: str

    def __init__(
        self, get_fetcher: Callable[[], "S3Fetcher"], schemes: tuple[str, ...] = ("s3", "s3a")
    ) -> None:
        self.get_fetcher, self.schemes = get_fetcher, schemes

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, cls.reduce)

    @abc.abstractmethod
    def register(self, library: Any) -> None: ...

    def install(self) -> None:
        # multiprocessing copies this dictionary to each new process, and pickles it for a spawn.
        multiprocessing.current_process()._config[f"safeclient {self.library}"] = self  # type: ignore[attr-defined]  # noqa: SLF001
        after_import(self.library, self.register)

    def __reduce__(self) -> Any:
        return self.reduce(pickle.dumps)

    def reduce(self, dumps: Callable[[object], Any] = ForkingPickler.dumps) -> Any:
        get = self.get_fetcher
        data = get.data if isinstance(get, PickledFetcher) else bytes(dumps(get()))
        return _install_pickled, (type(self), data, self.schemes)


class PickledFetcher:
    """Loaded at the first use, so that a process which reads nothing cannot fail by it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._fetcher: S3Fetcher | None = None

    def __call__(self) -> "S3Fetcher":
        fetcher = self._fetcher = self._fetcher or pickle.loads(self.data)
        return fetcher


def _install_pickled(
    kind: type[Installation], fetcher: bytes, schemes: tuple[str, ...]
) -> Installation:
    installation = kind(PickledFetcher(fetcher), schemes)
    installation.install()
    return installation
