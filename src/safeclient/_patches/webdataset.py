"""webdataset, after `install_webdataset()`."""

import functools
from collections.abc import Callable
from typing import Any

from safeclient._patches.wrapping import wrap


def pickle_with_pipelines(webdataset: Any, passenger: object) -> None:
    """Every pickled pipeline holds `passenger`, in place of an earlier call's."""
    added = {"_safeclient": passenger}
    webdataset.DataPipeline.__getstate__ = lambda pipeline: vars(pipeline) | added


@functools.cache
def tell_workers_their_rank(
    webdataset: Any, hidden_rank: Callable[[], tuple[int, int] | None]
) -> None:
    """`hidden_rank` gives the rank and the number of ranks where webdataset cannot find them."""

    def worker_info(original: Callable[..., Any], group: Any = None) -> Any:
        rank, ranks, *worker = original(group=group)
        return *(hidden_rank() or (rank, ranks)), *worker

    wrap(webdataset.utils, "pytorch_worker_info", worker_info)
