"""A fetcher that takes over some of a library's URL schemes, here and in the job's workers.

An installation is pickled as any other object of the job is, so `_job/pickling.py` decides whether
keys go along, and loading it installs it. multiprocessing pickles it for each process it spawns.
A variable cannot do that work: it must hold no keys, and a fork server's children get the variables
that the server began with.
"""

import abc
import multiprocessing
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from safeclient._job.pickling import JobOnly
from safeclient._patches.after_import import after_import

if TYPE_CHECKING:
    from safeclient._fetcher.s3 import S3Fetcher


class Installation(abc.ABC):
    library: str
    is_from_storage = False

    def __init__(
        self, get_fetcher: Callable[[], "S3Fetcher"], schemes: tuple[str, ...] = ("s3", "s3a")
    ) -> None:
        self.get_fetcher, self.schemes = get_fetcher, schemes

    @abc.abstractmethod
    def register(self, library: Any) -> None: ...

    def install(self) -> None:
        _process_config()[f"safeclient {self.library}"] = self
        after_import(self.library, self.register)

    def __reduce__(self) -> Any:
        get = self.get_fetcher
        fetcher = JobOnly(_AsBytes(get, for_the_job=True), _AsBytes(get, for_the_job=False))
        return _install_pickled, (type(self), fetcher, self.schemes, JobOnly(True, False))

    def __copy__(self) -> "Installation":
        return self

    def __deepcopy__(self, memo: object) -> "Installation":
        return self


class _PickledFetcher:
    """Loaded at the first use, so that a process which reads nothing cannot fail by it."""

    def __init__(self, data: bytes, is_for_the_job: bool = False) -> None:
        self.data, self.is_for_the_job = data, is_for_the_job
        self._fetcher: S3Fetcher | None = None

    def __call__(self) -> "S3Fetcher":
        fetcher = self._fetcher = self._fetcher or pickle.loads(self.data)
        return fetcher


class _AsBytes:
    """Loads as the bytes of a fetcher's pickle."""

    def __init__(self, get_fetcher: Callable[[], "S3Fetcher"], for_the_job: bool) -> None:
        self._get_fetcher, self._for_the_job = get_fetcher, for_the_job

    def __reduce__(self) -> Any:
        get = self._get_fetcher
        if not self._for_the_job:  # made anew, since the bytes that came here may hold keys
            return bytes, (pickle.dumps(get()),)
        if isinstance(get, _PickledFetcher) and get.is_for_the_job:
            return bytes, (get.data,)
        return bytes, (bytes(ForkingPickler.dumps(get())),)


def _process_config() -> dict[str, Any]:
    """multiprocessing copies this dictionary to each new process, and pickles it for a spawn."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]  # noqa: SLF001


def _install_pickled(
    kind: type[Installation], fetcher: bytes, schemes: tuple[str, ...], is_for_the_job: bool = False
) -> Installation:
    """Stored pipelines name this function. Their installation yields to the job's own."""
    installation = kind(_PickledFetcher(fetcher, is_for_the_job), schemes)
    installation.is_from_storage = not is_for_the_job
    current = _process_config().get(f"safeclient {kind.library}")
    if is_for_the_job or current is None or current.is_from_storage:
        installation.install()
    return installation
