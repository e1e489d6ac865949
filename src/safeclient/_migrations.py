"""What opens the pickles of earlier releases: names that have moved, and old forms of state.

A class passes its loaded state through its function here, and then knows only today's form.
"""

import functools
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from safeclient._errors import NotFoundError

# For each old module, its old names and what they are now.
_MOVED = {
    "_boto.client_proxy": {"_unsigned": "._migrations:_unsigned"},
    "_fetcher.fetcher": {"S3Fetcher": ":S3Fetcher", "download_file": ":download_file"},
    "_fetcher.installation": {"_install_pickled": "._installers.installation:_install_pickled"},
    "_fetcher.webdataset_scheme": {"Handler": "._installers.webdataset_scheme:Handler"},
    "_fetcher.objects": {"ObjectInfo": ":ObjectInfo"},
    "_s3.meter": {"FetcherStats": ":FetcherStats"},
    "_s3.settings": {"Settings": "._backends.s3.settings:Settings"},
    "_sessions.credentials": {"shared_credentials": "._boto.credentials:shared_credentials"},
    "_sessions.lookup": {"Keys": "._auth.credentials:Credentials"},
    "_sessions.registry": {"get_session": ":get_session"},
    "_sessions.stand_in": {
        "client": ":client",
        "_Client": "._boto.client_proxy:_ClientProxy",
        "_Method": "._boto.client_proxy:_MethodProxy",
        "_Product": "._boto.client_proxy:_HelperProxy",
        "_unsigned": "._migrations:_unsigned",
    },
    "streaming._adopt": {"_blank": "._patches.wrapping:blank"},
    "streaming._compat.patch": {"_blank": "._patches.wrapping:blank"},
    "streaming._compat.upstream": {"WebVidDownloader": "._migrations:_nothing"},
    "streaming._files": {"SampleFiles": ".streaming._files.reader:SampleFiles"},
    "streaming._install": {"_download_if_absent": "._migrations:_nothing"},
    "streaming._job": {"Job": "._migrations:_nothing", "Segment": "._migrations:_nothing"},
    "streaming._shards": {"ShardFacts": ".streaming._shards.table:ShardTable"},
    "streaming._stock": {"WebVidDownloader": "._migrations:_nothing"},
    "_shared_list.holders": {"_attach": "._shared_list.pickling:_load"},
}
# Modules that still exist. Each one sets `__getattr__ = old_names(__name__)`.
_STILL_THERE = (
    "_boto.client_proxy",
    "streaming._compat.upstream",
    "streaming._files",
    "streaming._install",
    "streaming._shards",
)
# What the first two forms of a streaming dataset hold, and today's has no use for.
_DROPPED_FROM_DATASETS = (
    *("_locals_shm", "_next_epoch", "_cache_usage", "_resume_shm", "_shared_barrier"),
    *("_shard_states", "_shard_access_times", "_shard_facts", "_node_job", "_missing_counter"),
    *("_shard_table", "_worlds_as_set", "_is_overruled", "_extra_downloader"),
)


def register() -> None:
    """`import` looks in `sys.modules` again once it has imported this package."""
    for path in _MOVED.keys() - _STILL_THERE:
        package, _, _ = path.rpartition(".")
        if package in ("_s3", "_sessions"):
            vars(_module(package))["__path__"] = []
        vars(_module(path))["__getattr__"] = old_names(f"safeclient.{path}")


def old_names(module: str) -> Callable[[str], object]:
    return functools.partial(_find, _MOVED[module.removeprefix("safeclient.")])


def _module(path: str) -> types.ModuleType:
    return sys.modules.setdefault(f"safeclient.{path}", types.ModuleType(f"safeclient.{path}"))


def _find(names: dict[str, str], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"safeclient{names[name]}")


def _nothing(*arguments: object) -> None:
    """Takes the place of what is made anew after loading."""


def _unsigned() -> object:
    return pkgutil.resolve_name("botocore:UNSIGNED")


def fetcher_state(state: dict[str, Any] | tuple[Any, ...]) -> dict[str, Any]:
    """Settings that an old pickle lacks get the defaults of `Settings`."""
    if isinstance(state, tuple):  # version 1
        settings, timeout, cache = state
        keys = settings.keys and settings.keys[:3]
        state = {"settings": vars(settings) | {"keys": keys}, "timeout": timeout, "cache": cache}
    return {"options": None, "pickle_keys": False} | state


def cache_state(state: dict[str, Any]) -> dict[str, Any]:
    if "began" in state:
        return state
    store = state["_store"]  # the first form holds the Store itself
    directory, limit, lru, revalidate_after = store if isinstance(store, tuple) else store.arguments
    if revalidate_after is None:  # the default when this was pickled
        revalidate_after = "once"
    return state | {"_store": (directory, limit, lru, revalidate_after), "began": None}


def object_dataset_state(state: dict[str, Any]) -> dict[str, Any]:
    """An `S3Dataset` gets the defaults of the options that are newer than its pickle."""
    return {"_as_paths": False, "_allows_changes": False, "_max_error_rate": None} | state


def file_dataset_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `StreamingFileDataset` that is older than `on_error` raises."""
    return {"_max_error_rate": None} | state


def client_arguments(arguments: Any, from_call: Callable[..., Any]) -> Any:
    """The first forms hold a pickle of the call to `client`, with its secrets inside."""
    return from_call(*pickle.loads(arguments)) if isinstance(arguments, bytes) else arguments


def stream_state(state: dict[str, Any]) -> dict[str, Any]:
    """The first two forms hold a `Downloader` in place of the arguments that chose it."""
    state = dict(state)
    if "_own_downloader" in state:
        state["_own_arguments"] = state.pop("_own_downloader").as_arguments()
    if "_inherited_downloader" in state:
        state["_dataset_arguments"] = state.pop("_inherited_downloader").as_arguments()
    return state


def streaming_dataset_state(
    state: dict[str, Any], fingerprint_of: Callable[..., Any]
) -> dict[str, Any]:
    """The first form holds no position, and the second holds it in a `Coordinator`."""
    if "_saved" in state or "_began" in state:
        return state
    state = {name: value for name, value in state.items() if name not in _DROPPED_FROM_DATASETS}
    if "_coordinator" not in state:
        fingerprint = fingerprint_of(types.SimpleNamespace(**state), True, may_read=False)
        state |= {"_saved": _saved_dataset(fingerprint, None, 2 * 3600.0, (0, b"", 0)), "_live": {}}
    return state


def sample_files_state(state: dict[str, Any]) -> dict[str, Any]:
    if isinstance(state["downloader"], dict):
        return state
    return state | {"downloader": state["downloader"].as_arguments()}


def coordinator_state(state: dict[str, Any] | tuple[Any, ...]) -> dict[str, Any]:
    if isinstance(state, dict):
        return state
    members, ranks = state[0], vars(state[0]["ranks"])
    timeout, progress = members["timeout"], members["_progress"]
    return _saved_dataset(ranks["fingerprint"], ranks["_split"], timeout, progress)


def _saved_dataset(
    fingerprint: Any, split: bool | None, timeout: float, progress: tuple[int, bytes, int]
) -> dict[str, Any]:
    saved = {"version": 3, "split_across_ranks": split, "epoch_timeout": timeout}
    ranks = {"built_in": "", "declared": None, "declared_on_purpose": False}
    position = dict(zip(("next_epoch", "checkpoint", "replaced_samples"), progress, strict=True))
    return saved | ranks | position | {"fingerprint": list(fingerprint)}


def open_file_state(state: dict[str, Any] | int, current_etag: str) -> dict[str, Any]:
    """The first form of a filesystem's open file is its position alone."""
    return {"position": state, "etag": current_etag} if isinstance(state, int) else state


def buffer_of_handle(
    label: str, identity: bytes, pieces: object, find: Callable[[str, bytes], Any]
) -> Any:
    """The first form of a SharedList has a path in place of `pieces`. None for today's form."""
    if not isinstance(pieces, str):
        return None
    return find(label, identity) or LostBuffer(label, identity)


class LostBuffer:
    """Stands for a handle's lost items, so that the checkpoint around it still loads and saves."""

    def __init__(self, label: str, identity: bytes) -> None:
        self.label, self.identity = label, identity

    def raw(self, index: int = 0) -> NoReturn:
        raise NotFoundError(
            "this SharedList's items are gone: an earlier safeclient pickled only a handle to them,"
            " and no process here holds the list. Build the list, or its S3Dataset, again"
        )

    count = property(raw)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([self.label, self.identity, ""],)
