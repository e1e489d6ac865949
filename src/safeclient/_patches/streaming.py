"""mosaicml-streaming. Stock datasets behave as before, unless `install()` has been called."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import streaming

from safeclient._patches.wrapping import wrap

Constructor = Callable[..., None]

building: contextvars.ContextVar[bool] = contextvars.ContextVar("building", default=False)
"""True while the stock constructor runs for a dataset of ours."""


class _OnlySharedStateIsLeft(Exception):
    """The rest of the stock constructor makes shared memory, and waits for the other ranks."""


@functools.cache
def build_without_other_ranks() -> None:
    """While `building`, the constructor starts no process group and ends before shared memory."""
    module = streaming.base.dataset
    wrap(module, "maybe_init_dist", _start_group)
    wrap(module, "get_shm_prefix", _take_shared_memory)
    wrap(streaming.StreamingDataset, "__init__", _build)


def _start_group(original: Callable[[], bool]) -> bool:
    return not building.get() and original()


def _take_shared_memory(
    original: Callable[..., Any], folders: Any, *more: Any, **named: Any
) -> Any:
    if not building.get():
        return original(folders, *more, **named)
    streaming.base.shared.prefix._check_self(folders)  # refuses two streams in one folder
    raise _OnlySharedStateIsLeft


def _build(original: Constructor, dataset: Any, /, *arguments: Any, **named: Any) -> None:
    with contextlib.suppress(_OnlySharedStateIsLeft):
        original(dataset, *arguments, **named)


@functools.cache
def count_shares_in_loader_state(count_shares: Callable[[Any], int | None]) -> None:
    """`StreamingDataLoader` counts the ranks by `WORLD_SIZE`, which most launchers do not set.

    `count_shares` gets the loader's dataset, and returns None for a stock one.
    """

    def state_dict(original: Callable[[Any], Any], loader: Any) -> Any:
        shares = count_shares(loader.dataset)
        if shares is None:
            return original(loader)
        return loader.dataset.state_dict(loader.num_samples_yielded * shares, False)

    wrap(streaming.StreamingDataLoader, "state_dict", state_dict)


@functools.cache
def take_over_constructors(stream: Constructor, dataset: Constructor, webvid: Constructor) -> None:
    """Each function gets the stock constructor, the new object and the arguments."""
    wrap(streaming.Stream, "__init__", stream)
    wrap(streaming.StreamingDataset, "__init__", dataset)
    wrap(streaming.multimodal.webvid.StreamingOutsideGIWebVid, "__init__", webvid)
    wrap(streaming.multimodal.webvid.StreamingOutsideDTWebVid, "__init__", webvid)
