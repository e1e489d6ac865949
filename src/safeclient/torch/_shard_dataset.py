"""A map-style dataset of the samples in shards."""

import dataclasses
import functools
import logging
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from torch.utils.data import Dataset

from safeclient import _callers as callers
from safeclient._bad_samples import (
    MAX_ERROR_RATE,
    NO_SUBSTITUTE,
    add_to_message,
    check_rate,
    replaces,
)
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.s3 import S3Fetcher, pickles_keys
from safeclient._interrupts import unless_interrupt
from safeclient._job.counter_table import Shared
from safeclient._job.job_counters import is_first_time
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._job.signed_urls import for_pickle, let_reach_workers
from safeclient._shards.blocks import BlockReader
from safeclient._shards.formats.columns import check_columns
from safeclient._shards.formats.tokens import Tokens
from safeclient._shards.shards import Settings, Shards
from safeclient._shards.source import absolute, patterns_in
from safeclient._util.arguments import check_flag, check_optional, check_path
from safeclient.torch._data.composition import ConcatDataset, NotForwarded
from safeclient.torch._data.plan import refuse_skipped_wrappers
from safeclient.torch._data.replacing import policy_of, read_items

__all__ = ["ShardDataset", "Tokens"]

_log = logging.getLogger("safeclient")
_PICKLE_VERSION = 1
_NONE_IS_GOOD = f"{NO_SUBSTITUTE} in its batch or in those just before"

AnyPath = str | os.PathLike[str]


class ShardDataset(Dataset[Any]):
    """The samples of MDS, WebDataset tar, Parquet, JSON Lines or token shards, read in place.

    Item `i` is a dict, as the format's own reader gives it, or for `Tokens` an array. Samples are
    downloaded in blocks, through the cache. To shuffle them, use a `Loader`.

    Args:
        source: A prefix or folder, a glob, a brace pattern such as "a-{000..123}.tar", or a list
            of those.
        transform: Turns a sample into the item.
        fetcher: For settings of your own. If it has no cache, the default folder is used, with a
            limit of 16 GB unless it has one.
        format: "mds", "tar", "parquet", "jsonl" or a `Tokens`. By default the names tell it.
        columns: The only keys that a sample has. Of Parquet, only these are downloaded.
        index: What `safeclient index` wrote. Over 2 GiB of tar or JSON Lines need one.
        on_error: With "replace", another sample of the batch takes the place of one that cannot be
            decoded, or whose transform fails. A damaged shard is always an error.
        max_error_rate: The share of samples that may be replaced before the error is raised.
        validate_hash: Checks each MDS shard against this hash in its index, such as "sha1".
        allow_unsafe_types: Decodes MDS's `pkl` columns, which can run any code.
    """

    __module__ = "safeclient.torch"

    def __init__(
        self,
        source: AnyPath | Iterable[AnyPath],
        transform: Callable[[Any], Any] | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        format: Literal["mds", "tar", "parquet", "jsonl"] | Tokens | None = None,
        columns: Sequence[str] | None = None,
        index: AnyPath | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_error_rate: float = MAX_ERROR_RATE,
        validate_hash: str | None = None,
        allow_unsafe_types: bool = False,
    ) -> None:
        self.transform = check_optional("transform", transform, Callable, "a function")
        self.fetcher = check_optional("fetcher", fetcher, S3Fetcher, "a Fetcher") or Fetcher()
        rate = check_rate(max_error_rate)
        self._max_error_rate = rate if replaces(on_error) else None
        self._settings = Settings(
            patterns_in(source),
            format,
            None if columns is None else list(check_columns(columns) or ()),
            None if index is None else absolute(check_path("index", index)),
            validate_hash,
            check_flag("allow_unsafe_types", allow_unsafe_types),
        )
        for url in *self._settings.patterns, self._settings.index:
            let_reach_workers(url)
        self._adopt(Shards(self._settings, self.fetcher))

    def __len__(self) -> int:
        return len(shards_of(self).index)

    def __getitem__(self, index: int) -> Any:
        indices = self._checked([index])
        if self._max_error_rate is None:
            return self._read(indices)[0]
        reader_of(self).bring(indices)  # first, since a shard's failure is never the sample's
        return policy_of(self).attempt(self._read, indices)[0]

    @NotForwarded
    def __getitems__(self, keys: Iterable[Any]) -> list[Any]:
        batch = callers.loaders_batch()
        loader = batch.loader if batch else None
        if not (batch and batch.keys is keys and batch.loader.dataset is self):
            refuse_skipped_wrappers(loader.dataset if loader else None)
        if type(self).__getitem__ is ShardDataset.__getitem__:
            return read_batch(self, self._checked(keys), loader)
        return read_items(self, list(keys), self.__getitem__, loader, _NONE_IS_GOOD)

    def __add__(self, other: Dataset[Any]) -> ConcatDataset:
        return ConcatDataset([self, other])

    def __getstate__(self) -> dict[str, Any]:
        """A stored pickle holds the arguments. Another job finds the shards as they are then."""
        settings = vars(self._settings).copy()
        if not pickles_keys(self.fetcher):
            settings["patterns"] = [for_pickle(each) for each in self._settings.patterns]
            settings["index"] = for_pickle(self._settings.index)
        own = {"_version": _PICKLE_VERSION, "_settings": settings, "_reader": None}
        return vars(self) | own | {"_shards": JobOnly(self._shards, None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_version") > _PICKLE_VERSION:
            raise InvalidArgumentError("this ShardDataset was saved by a newer safeclient")
        settings = Settings(**state["_settings"])
        self._settings = dataclasses.replace(
            settings,
            patterns=[unwrapped(each) for each in settings.patterns],
            index=unwrapped(settings.index),
        )
        self._adopt(unwrapped(state["_shards"]))

    def _adopt(self, shards: Shards | None) -> None:
        self._shards = shards
        self._reader = ProcessLocal(functools.partial(BlockReader, shards)) if shards else None

    def _checked(self, keys: Iterable[Any]) -> list[int]:
        count = len(shards_of(self).index)
        indices = list(map(operator.index, keys))
        for index in indices:
            if not -count <= index < count:
                raise IndexError(f"there is no sample {index}: the dataset has {count}")
        return [index % count for index in indices]

    def _read(self, indices: list[int]) -> list[Any]:
        reader, transform = reader_of(self), self.transform
        items: list[Any] = []
        for decode, record in reader.records(indices):
            try:
                items.append(transform(decode(record)) if transform else decode(record))
            except StopIteration as error:  # which would read as the end of an epoch
                sample = shards_of(self).describe(indices[len(items)])
                raise RuntimeError(f"the transform raised StopIteration (in {sample})") from error
            except unless_interrupt(Exception) as error:
                add_to_message(error, f"in {shards_of(self).describe(indices[len(items)])}")
                raise
        if reader.is_wasteful and is_first_time(Shared.WARNED_OF_SCATTERED_READS):
            _log.warning(
                "A ShardDataset is read at scattered places, and downloads a whole block for each "
                "sample. Use safeclient.torch.Loader(dataset, batch_size, shuffle=True), which "
                "shuffles so that each block is downloaded once."
            )
        return items


def read_batch(dataset: ShardDataset, indices: list[int], loader: Any) -> list[Any]:
    """`loader` stands for one pass, within which a bad sample's substitute is chosen."""
    is_plain = type(dataset).__getitem__ is ShardDataset.__getitem__
    if is_plain and dataset._max_error_rate is None:  # noqa: SLF001
        return dataset._read(indices)  # noqa: SLF001
    reader_of(dataset).bring(indices)
    return read_items(dataset, indices, dataset.__getitem__, loader, _NONE_IS_GOOD)


def shards_of(dataset: ShardDataset) -> Shards:
    """After a stored pickle, the first use finds the shards."""
    if dataset._shards is None:  # noqa: SLF001
        dataset._adopt(Shards(dataset._settings, dataset.fetcher))  # noqa: SLF001
    return dataset._shards  # type: ignore[return-value]  # noqa: SLF001


def reader_of(dataset: ShardDataset) -> BlockReader:
    shards_of(dataset)
    return dataset._reader.get()  # type: ignore[union-attr]  # noqa: SLF001
