"""The way in for code that builds streaming's own classes.

Constructors are wrapped, and each object becomes one of ours as it is made. Its class travels in
its pickle, so a spawned worker needs no `install` of its own and cannot fall back.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import safeclient
from safeclient import _migrations
from safeclient._job.signed_urls import let_reach_workers
from safeclient._patches.streaming import Constructor, take_over_constructors
from safeclient._patches.wrapping import adopt
from safeclient._util.arguments import ONCE, RevalidateAfter, check_revalidate_after
from safeclient.streaming._compat import upstream
from safeclient.streaming._dataset import StreamingDataset
from safeclient.streaming._download import Downloader
from safeclient.streaming._stream import Stream, adopt_stream


class _Settings(NamedTuple):
    downloader: Downloader
    revalidate_after: RevalidateAfter


_installed: list[_Settings] = []


def install(
    fetcher: "safeclient.S3Fetcher | None" = None, *, revalidate_after: RevalidateAfter = ONCE
) -> None:
    """Make stock datasets and streams built from now on, subclasses included, behave as ours.

    They download with `fetcher`, or the default one. `revalidate_after` is as for
    `StreamingDataset`. A later call changes both for later objects.
    """
    _installed[:] = [
        _Settings(Downloader.chosen(fetcher, None), check_revalidate_after(revalidate_after))
    ]
    take_over_constructors(_build_stream, _build_dataset, _build_webvid)


def _build_stream(original: Constructor, stream: Any, /, **arguments: Any) -> None:
    if isinstance(stream, Stream):
        original(stream, **arguments)
    else:
        adopt_stream(stream, *_installed[0], split=None)
        Stream.__init__(stream, **arguments)


def _build_dataset(original: Constructor, dataset: Any, /, **arguments: Any) -> None:
    if isinstance(dataset, StreamingDataset):
        original(dataset, **arguments)
    else:
        adopt(dataset, StreamingDataset)
        downloader, revalidate_after = _installed[0]
        arguments = {"revalidate_after": revalidate_after} | arguments
        StreamingDataset.__init__(dataset, fetcher=downloader.fetcher, **arguments)


def _build_webvid(original: Constructor, dataset: Any, /, **arguments: Any) -> None:
    # The constructor would make a downloader for `extra_remote`, or refuse its scheme. It needs
    # none, since our dataset fetches each file before the stock class looks for it.
    original(dataset, **(arguments | {"extra_remote": None}))
    upstream.drop_stock_downloader(dataset)
    dataset.extra_remote = arguments.get("extra_remote")
    let_reach_workers(dataset.extra_remote)


if not TYPE_CHECKING:
    __getattr__ = _migrations.old_names(__name__)
