"""Everything that depends on the insides or the version of mosaicml-streaming.

No other module imports streaming or touches its private names.
"""

import contextvars
import functools
import inspect
import re
import threading
import time
import types
import urllib.parse
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from safeclient._errors import SafeClientError
from safeclient._fork import ProcessLocal
from safeclient._s3.url import without_secrets
from safeclient.streaming._job import Description, Job, Segment
from safeclient.streaming._meeting import Meeting


class IncompatibleStreamingError(SafeClientError, ImportError):
    """mosaicml-streaming is absent, or is a version that these adapters cannot drive."""


_ADVICE = "Run: pip install 'mosaicml-streaming>=0.9,<0.14'"

try:
    import streaming
except ModuleNotFoundError as error:
    raise IncompatibleStreamingError(
        f"safeclient.streaming needs mosaicml-streaming ({error}). {_ADVICE}"
    ) from error

# What this module uses, with the leading parameters of each function.
_NEEDED = {
    "base.dataset.get_shm_prefix": "streams_local streams_remote world",
    "base.dataset.SharedMemory": "name create size auto_cleanup",
    "base.shared.array.SharedMemory": "name create size auto_cleanup",
    "base.dataset.SharedBarrier.__call__": "self num_procs",
    "base.dataset._ShardState.PREPARING": "",
    "StreamingDataset._evict_shard": "self shard_id",
    "StreamingDataset._get_work": "self epoch sample_in_epoch",
    "StreamingDataset._resume_incr_epoch": "self",
    "StreamingDataset.prepare_shard": "self shard_id blocking",
    "Stream._decompress_shard_part": "self zip_info zip_filename raw_filename compression",
    "Stream._download_file": "self from_basename to_basename",
    "Stream._get_temporary_directory": "self",
    "Stream._prepare_shard_part": "self",
    "Stream.prepare_shard": "self shard",
    "base.world.World.detect_workers": "self",
}


def check_version(package: Any) -> None:
    """Refuse a version that is too old, or whose insides have moved."""
    version = getattr(package, "__version__", "0")
    refusal = f"safeclient cannot work with mosaicml-streaming {version}"
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < [0, 9]:
        raise IncompatibleStreamingError(f"{refusal}: it is older than 0.9. {_ADVICE}")
    for path, parameters in _NEEDED.items():
        found = functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), package)
        wanted = parameters.split()
        present = list(inspect.signature(found).parameters) if callable(found) else []
        if found is None or present[: len(wanted)] != wanted:
            raise IncompatibleStreamingError(f"{refusal}: its {path} has changed. {_ADVICE}")


check_version(streaming)

_base = streaming.base
_webvid = streaming.multimodal.webvid
_CloudDownloader = getattr(_base.storage, "CloudDownloader", None)  # from 0.10
_registry = getattr(_base.stream, "streams_registry", None)  # from 0.11

StockDataset: Any = streaming.StreamingDataset
StockStream: Any = streaming.Stream
WEBVID_CLASSES: list[Any] = [_webvid.StreamingOutsideGIWebVid, _webvid.StreamingOutsideDTWebVid]
REMOTE, PREPARING, LOCAL = (
    int(_base.dataset._ShardState[name]) for name in ("REMOTE", "PREPARING", "LOCAL")
)
barrier: Callable[[], None] = _base.distributed.barrier
local_rank: Callable[[], int] = _base.distributed.get_local_rank
get_hash: Callable[[str, bytes], str] = _base.hashing.get_hash

Shard = Any
"""A `streaming.base.format.Reader`."""


def defaults_of(stock_class: Any, names: Iterable[str]) -> dict[str, Any]:
    parameters = inspect.signature(stock_class.__init__).parameters
    return {name: parameters[name].default for name in names}


def register_stream(name: str, stream_class: type) -> None:
    if _registry is not None:
        _registry.register(name, func=stream_class)


def registered_stream(name: str) -> Any:
    """The constructor under this `stream_name`, or None."""
    return _registry.get(name) if _registry is not None and name in _registry else None


def knows_scheme(remote: str | None) -> bool:
    """Whether the constructor of a stock Stream accepts this remote."""
    try:
        return _CloudDownloader is None or bool(_CloudDownloader.get(remote))
    except (ValueError, ImportError):  # the latter for a cloud whose SDK is not installed
        return False


# Not thread-locals: a forked child would finalise those of its parent's other threads.
_downloaders: ProcessLocal[dict[tuple[int, type, str], Any]] = ProcessLocal(dict)


def download_with_streaming(remote: str, local: str, timeout: float) -> None:
    """Use streaming's own downloader, one to a process, thread and server."""
    if _CloudDownloader is None:
        _base.storage.download_file(remote, local, timeout)
        return
    fresh = _CloudDownloader.get(remote)  # which connects on first use
    # The sftp one stays with the first server and user that it sees.
    key = threading.get_ident(), type(fresh), urllib.parse.urlsplit(remote).netloc
    downloader = _downloaders.get().setdefault(key, fresh)
    try:
        downloader.download(remote, local, timeout)
    except Exception:
        downloader.clean_up()
        raise


class WebVidDownloader:
    """Takes the place of the downloader of a stock WebVid dataset, in every process it reaches."""

    def __init__(self, download: Callable[[str, str, float], None]) -> None:
        self.download = download
        if _CloudDownloader is None:
            _webvid.download_file = download

    def attach_to(self, dataset: Any) -> None:
        dataset._extra_downloader = self

    def __reduce__(self) -> tuple[object, ...]:
        return WebVidDownloader, (self.download,)


class StreamBase(StockStream):  # type: ignore[misc]
    """A stock Stream, with its private methods under names of ours.

    Calls go through those methods, so that a subclass which overrides them is still heard.
    """

    def _transfer(self, name: str, local_name: str) -> str:
        raise NotImplementedError

    def _fetch_whole(self, remote: str, local: str, timeout: float | None = None) -> None:
        raise NotImplementedError

    @property
    def _downloader(self) -> Any:
        """Ours, for a subclass that downloads through this attribute as the stock class does."""
        return types.SimpleNamespace(download=self._fetch_whole, clean_up=lambda: None)

    @_downloader.setter
    def _downloader(self, stock_downloader: Any) -> None:
        pass

    def _download_file(self, from_basename: str, to_basename: str | None = None) -> str:
        return self._transfer(from_basename, to_basename or from_basename)

    def _request_file(self, name: str, local_name: str) -> None:
        self._download_file(name, local_name)

    def _check_and_unzip(self, shard: Shard, zip_info: Any, zip_path: str, raw_path: str) -> None:
        """Removes `zip_path` afterwards, unless the stream keeps its zips."""
        self._decompress_shard_part(zip_info, zip_path, raw_path, shard.compression)

    def _prepares_in_its_own_way(self) -> bool:
        return type(self)._prepare_shard_part is not StockStream._prepare_shard_part

    def _drop_stock_downloader(self) -> None:
        self.__dict__.pop("_downloader", None)  # it may hold a client, which would not pickle

    def _default_folder(self) -> str:
        return str(self._get_temporary_directory())


_under_construction: contextvars.ContextVar[Any] = contextvars.ContextVar("dataset", default=None)


class DatasetBase(StockDataset):  # type: ignore[misc]
    """A stock dataset whose shared memory belongs to a `Job`."""

    _node_job: Job
    _shared_barrier: Any
    cache_limit: int

    def __init__(self, **arguments: Any) -> None:
        token = _under_construction.set(self)
        try:
            super().__init__(**arguments)
        finally:
            _under_construction.reset(token)

    def _count_readers_on_node(self) -> int:
        return int(self._unique_worker_world.workers_per_node)

    def _begin_epoch(self) -> npt.NDArray[np.int64]:
        """Meet the node's other workers, and return this one's sample ids in order."""
        self._unique_worker_world = world = self._unique_rank_world.detect_workers()
        self._parallel_worker_world = self._parallel_rank_world.detect_workers()
        seating = world.worker_of_node, world.workers_per_node, world.workers_per_rank
        with Meeting(self._node_job, *seating) as meeting:
            stock_barrier, self._shared_barrier = self._shared_barrier, meeting
            try:
                padded: npt.NDArray[np.int64] = self._get_work(*self._resume_incr_epoch())
            finally:
                self._shared_barrier = stock_barrier
        return np.compress(padded != -1, padded)

    def _view_shard_states(self) -> npt.NDArray[np.uint8]:
        return np.asarray(self._shard_states.numpy())

    def _view_shard_times(self) -> npt.NDArray[np.uint64]:
        """When each shard was last read, by `time.time_ns`."""
        return np.asarray(self._shard_access_times.numpy())

    def _mark_shard_read(self, shard_id: int) -> None:
        self._shard_access_times[shard_id] = time.time_ns()

    def _evict_under_lock(self, shard_id: int) -> None:
        self._evict_shard(shard_id)


# streaming offers no way to choose its shared memory, so these two stand in for its own. They
# change nothing for a dataset that is not ours.
_stock_prefix = _base.dataset.get_shm_prefix
_StockMemory = _base.dataset.SharedMemory


def _prefix(streams_local: Any, streams_remote: Any, world: Any, *more: Any, **named: Any) -> Any:
    dataset = _under_construction.get()
    if dataset is None:
        return _stock_prefix(streams_local, streams_remote, world, *more, **named)
    _base.shared.prefix._check_self(streams_local)
    remotes = [remote and without_secrets(remote) for remote in streams_remote]
    folders = dict(zip(streams_local, remotes, strict=True))
    description = Description(folders, evicts=bool(dataset.cache_limit))
    dataset._node_job = Job.gather(description, world.is_local_leader, barrier)
    return dataset._node_job.number, None


def _memory(
    name: str | None = None, create: bool | None = None, size: int = 0, auto_cleanup: bool = True
) -> Any:
    if path := Segment.path_for(name or ""):
        return Segment(path, create, int(size))
    return _StockMemory(name, create, size, auto_cleanup)


_base.dataset.get_shm_prefix = _prefix
_base.dataset.SharedMemory = _base.shared.array.SharedMemory = _memory
