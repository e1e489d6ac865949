"""Everything that depends on the insides or the version of mosaicml-streaming.

Outside this package, only `_patches/streaming.py` imports streaming or touches its private names.
"""

import contextlib
import contextvars
import functools
import inspect
import json
import re
import threading
import types
import urllib.parse
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from safeclient import _migrations
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._patches.wrapping import blank


class IncompatibleStreamingError(SafeClientError, ImportError):
    """mosaicml-streaming is absent, or is a version that these adapters cannot drive."""


_ADVICE = "Run: pip install 'mosaicml-streaming>=0.9,<0.14'"

try:
    import streaming
except ModuleNotFoundError as error:
    raise IncompatibleStreamingError(
        f"safeclient.streaming needs mosaicml-streaming ({error}). {_ADVICE}"
    ) from error

from safeclient._patches import streaming as patches  # noqa: E402

# What this module uses, with the leading parameters of each function.
_NEEDED = {
    "base.dataset.get_shm_prefix": "streams_local streams_remote world",
    "base.dataset.generate_work": "batching_method dataset world epoch sample_in_epoch",
    "base.dataset.maybe_init_dist": "",
    "StreamingDataset._get_work": "self epoch sample_in_epoch",
    "StreamingDataset._resume": "self world epoch",
    "StreamingDataset._resume_incr_epoch": "self",
    "StreamingDataset._set_shuffle_block_size": "self world",
    "StreamingDataset.prepare_shard": "self shard_id blocking",
    "Stream._decompress_shard_part": "self zip_info zip_filename raw_filename compression",
    "Stream._download_file": "self from_basename to_basename",
    "Stream._get_temporary_directory": "self",
    "Stream._prepare_shard_part": "self",
    "Stream.prepare_shard": "self shard",
    "base.world.World": "num_nodes ranks_per_node workers_per_rank worker",
    "base.world.World.detect_workers": "self",
    "base.world.World.replicate": "self replication",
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
streams_registry = getattr(_base.stream, "streams_registry", None)  # from 0.11

StockDataset: Any = streaming.StreamingDataset
StockStream: Any = streaming.Stream
WEBVID_CLASSES: list[Any] = [_webvid.StreamingOutsideGIWebVid, _webvid.StreamingOutsideDTWebVid]
get_hash: Callable[[str, bytes], str] = _base.hashing.get_hash
is_hash: Callable[[str], bool] = _base.hashing.is_hash

T = TypeVar("T")
Ids = npt.NDArray[np.int64]
Shard = Any
"""A `streaming.base.format.Reader`."""


def defaults_of(stock_class: Any, names: Iterable[str]) -> dict[str, Any]:
    parameters = inspect.signature(stock_class.__init__).parameters
    return {name: parameters[name].default for name in names}


def showing_arguments_of(base: Any, **defaults: Any) -> Callable[[T], T]:
    """Put the arguments that a constructor passes on to `base` into its signature.

    Config tools drop whatever a signature does not name, and the names depend on the version.
    """

    def decorate(constructor: Any) -> Any:
        signature = inspect.signature(constructor)
        *own, rest = signature.parameters.values()
        passed_on = [
            each.replace(default=defaults.get(name, each.default))
            for name, each in inspect.signature(base.__init__).parameters.items()
            if each.kind is each.KEYWORD_ONLY and name not in signature.parameters
        ]
        constructor.__signature__ = signature.replace(parameters=[*own, *passed_on, rest])
        return constructor

    return decorate


def knows_scheme(remote: str | None) -> bool:
    """Whether the constructor of a stock Stream accepts this remote."""
    with contextlib.suppress(ValueError, ImportError):  # a cloud's SDK may not be installed
        return _CloudDownloader is None or bool(_CloudDownloader.get(remote))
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


class _Adopting:
    @classmethod
    def _blank_subclass_of(cls, theirs: type) -> object:
        """Stored pickles of adopted objects name this method."""
        return blank(theirs, cls)


class StreamBase(_Adopting, StockStream):  # type: ignore[misc]
    """A stock Stream, with its private methods under names of ours.

    Calls go through those methods, so that a subclass which overrides them is still heard.
    """

    _transfer: Callable[..., str]
    _fetch_whole: Callable[..., None]

    @property
    def _downloader(self) -> Any:
        """Ours, for a subclass that downloads through this attribute as the stock class does."""
        return types.SimpleNamespace(download=self._fetch_whole, clean_up=lambda: None)

    @_downloader.setter
    def _downloader(self, stock_downloader: Any) -> None:
        pass

    def _download_file(self, from_basename: str, to_basename: str | None = None) -> str:
        return self._transfer(from_basename, to_basename or from_basename)

    def _request_file(self, *remote_and_local_name: str) -> None:
        self._download_file(*remote_and_local_name)

    def _check_and_unzip(self, shard: Shard, zip_info: Any, zip_path: str, raw_path: str) -> None:
        """Removes `zip_path` afterwards, unless the stream keeps its zips."""
        self._decompress_shard_part(zip_info, zip_path, raw_path, shard.compression)

    def _default_folder(self) -> str:
        return str(self._get_temporary_directory())


def prepares_shards_itself(stream: Any) -> bool:
    return type(stream)._prepare_shard_part is not StockStream._prepare_shard_part


def downloads_files_itself(stream: Any) -> bool:
    return type(stream)._download_file is not StreamBase._download_file


def layout_of_shards(shards: Iterable[Shard]) -> list[object]:
    """What a dataset has taken from its index."""
    fields = "samples", "column_names", "column_encodings", "column_sizes", "columns"
    return [
        [getattr(shard, name, None) for name in fields]
        + [vars(file) for pair in shard.file_pairs for file in pair if file]
        for shard in shards
    ]


def drop_stock_downloader(stream_or_dataset: Any) -> None:
    """It may hold a client, which would not pickle."""
    for name in "_downloader", "_extra_downloader":
        vars(stream_or_dataset).pop(name, None)


class Layout(NamedTuple):
    """Nodes are of one size, and hold consecutive ranks."""

    rank: int = 0
    size: int = 1
    per_node: int = 1
    job: str = ""

    @property
    def node(self) -> int:
        return self.rank // self.per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.per_node


_epoch: contextvars.ContextVar[tuple[int, int, Any]] = contextvars.ContextVar("epoch")


def is_building_ours() -> bool:
    return patches.building.get()


def _call_with(variable: contextvars.ContextVar[Any], value: object, call: Callable[[], T]) -> T:
    """In a copy of the context, so that not even a signal can leave the variable set."""
    context = contextvars.copy_context()
    context.run(variable.set, value)
    return context.run(call)


class _RankWorld:
    """Guards an attribute that holds streaming's idea of the ranks. Reading it is as usual."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, dataset: object, world: Any) -> None:
        if not is_building_ours():
            raise InvalidArgumentError(
                f"{self._name} cannot be set. To number the ranks your own way, set RANK and "
                "WORLD_SIZE before the dataset is built, or pass `replication`."
            )
        # A program that sets only WORLD_SIZE=1 leaves variables that streaming cannot divide by.
        is_possible = world.rank < world.num_ranks
        vars(dataset)[self._name] = world if is_possible else _base.world.World(1, 1, 1, 0)


class DatasetBase(_Adopting, StockDataset):  # type: ignore[misc]
    """A stock dataset that is built with no collective and no shared memory."""

    cache_limit: int
    num_canonical_nodes: int | None
    # What this package asks of the public subclass, whose users are to see no further names.
    _stored_checkpoint: Callable[..., bytes]
    _count_shares: Callable[..., int]
    _is_split: Callable[..., bool]
    _can_seek: Callable[..., bool]
    _seeking: Callable[..., Any]
    _check_loader: Callable[..., None]
    _start_reading: Callable[..., Any]

    _unique_rank_world: Any = _RankWorld()
    _parallel_rank_world: Any = _RankWorld()

    def __init__(self, replication: int | None = None, **arguments: Any) -> None:
        if replication is not None and replication <= 0:
            raise InvalidArgumentError("Replication factor must be positive.")
        patches.build_without_other_ranks()
        _call_with(patches.building, True, functools.partial(self._build_stock, arguments))
        self.replication = replication  # which is applied once the ranks are known

    def _build_stock(self, arguments: dict[str, Any]) -> None:
        super().__init__(**arguments)
        if self._unique_rank_world.is_local_leader:
            for stream, shards in self._shards_by_stream():
                stream.set_up_local(shards, np.zeros(len(shards), np.int64))

    def _shards_by_stream(self) -> Iterable[tuple[Any, list[Shard]]]:
        places = self.streams, self.shard_offset_per_stream, self.shards_per_stream
        for stream, first, count in zip(*places, strict=True):
            yield stream, self.shards[first : first + count]

    @functools.cached_property
    def _is_webvid(self) -> bool:
        return isinstance(self, tuple(WEBVID_CLASSES))

    def _read_index_again(self, stream: Any) -> list[Shard]:
        world, is_unsafe = self._unique_rank_world, self.allow_unsafe_types
        return list(_call_with(patches.building, True, lambda: stream.get_shards(world, is_unsafe)))

    def _layout_in_force(self) -> Layout:
        world = self._unique_rank_world
        return Layout(world.rank, world.num_ranks, world.ranks_per_node)

    def _shares_in_force(self) -> int:
        """How many different shares the ranks have. Replicas have the same one."""
        return int(self._parallel_rank_world.num_ranks)

    def _enforce(self, layout: Layout) -> None:
        world = _base.world.World(layout.size // layout.per_node, layout.per_node, 1, layout.rank)
        if layout.size % (self.replication or 1):
            raise InvalidArgumentError(
                f"World size must be divisible by your replication factor: {layout.size} ranks "
                f"cannot be replicated {self.replication} times."
            )
        shares = world.replicate(self.replication) if self.replication else world.copy()
        self.__dict__.update(_unique_rank_world=world, _parallel_rank_world=shares)
        self.length = -(-self.epoch_size // self._shares_in_force())

    def _detect_workers(self) -> int:
        """Returns how many this rank has, or 1."""
        self._unique_worker_world = self._unique_rank_world.detect_workers()
        self._parallel_worker_world = self._parallel_rank_world.detect_workers()
        return int(self._unique_worker_world.workers_per_rank)

    def _count_readers_on_node(self) -> int:
        return int(self._unique_worker_world.workers_per_node)

    def _own_sample_ids(self, epoch: int, offset: int, share_of: Callable[..., Ids]) -> Ids:
        """Through streaming's methods, so that a subclass which overrides them is still heard.

        `share_of(worker, readers, plan)` picks a worker's row of what `plan()` returns.
        """
        start = epoch, offset, share_of
        padded = _call_with(_epoch, start, lambda: self._get_work(*self._resume_incr_epoch()))
        return np.compress(padded != -1, padded)

    def _resume(self, world: Any, epoch: int) -> tuple[int, int]:
        """As streaming's, which would look for the loaded state in its shared memory."""
        state, offset = json.loads(self._stored_checkpoint() or "{}"), 0
        if state and state["epoch"] >= epoch:
            epoch, offset = state["epoch"], state["sample_in_epoch"]
            self.num_canonical_nodes = state["num_canonical_nodes"]
            self.shuffle_seed = state["shuffle_seed"]
            self.initial_physical_nodes = state.get("initial_physical_nodes")
        elif not self.num_canonical_nodes:
            for_each_node = 64 if self.shuffle_algo in ("py1s", "py2s") else 1
            self.num_canonical_nodes = for_each_node * world.num_nodes
        self._set_shuffle_block_size(world)
        return epoch, offset

    def _with_defaults(self, names: Iterable[str]) -> dict[str, Any]:
        """Settings, with those that streaming fills in when an epoch starts. It changes none."""
        before = {name: getattr(self, name) for name in names}
        try:
            self._resume(self._parallel_rank_world, 2**62)  # later than any checkpoint
            return {name: getattr(self, name) for name in before}
        finally:
            self.__dict__.update(before)

    def _resume_incr_epoch(self) -> tuple[int, int]:
        epoch, offset, _ = _epoch.get()
        self._resume(self._parallel_worker_world, epoch)  # for the settings that it fills in
        return epoch, offset

    def _get_work(self, epoch: int, sample_in_epoch: int) -> Any:
        world = self._parallel_worker_world

        def plan() -> Ids:
            whole = _base.dataset.generate_work(
                self.batching_method, self, world, epoch, sample_in_epoch
            )[world.node]
            return np.reshape(whole, (world.workers_per_node, whole[0, 0].size))

        return _epoch.get()[2](world.worker_of_node, self._count_readers_on_node(), plan)


if not TYPE_CHECKING:
    __getattr__ = _migrations.old_names(__name__)
