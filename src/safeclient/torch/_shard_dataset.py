"""A map-style dataset of the samples in shards."""

import dataclasses
import functools
import logging
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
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
from safeclient._shards.blocks import BlockReader, OpenBlock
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
        indices, reader = self._checked([index]), reader_of(self)
        [block] = self._bring(reader, indices)
        return self._item(reader, block, int(indices[0]))

    @NotForwarded
    def __getitems__(self, keys: Iterable[Any]) -> list[Any]:
        batch, given = callers.loaders_batch(), list(keys)
        loader = batch.loader if batch else None
        reader = reader_of(self)
        if reader.epoch is None and not (batch and batch.keys is keys and loader.dataset is self):  # type: ignore[union-attr]
            refuse_skipped_wrappers(loader.dataset if loader else None)
        if type(self).__getitem__ is not ShardDataset.__getitem__:
            self._bring_for_subclass(reader, given)
        elif self._max_error_rate is None:
            indices = self._checked(given)
            pairs = zip(self._bring(reader, indices), indices.tolist(), strict=True)
            return [self._read(reader, block, index) for block, index in pairs]
        else:
            self._bring(reader, self._checked(given))
        return read_items(self, given, self.__getitem__, loader, _NONE_IS_GOOD)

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

    def _checked(self, keys: list[Any]) -> Any:
        count = len(shards_of(self).index)
        indices = [operator.index(key) for key in keys]
        for index in (min(indices), max(indices)) if indices else ():
            if not -count <= index < count:
                raise IndexError(f"there is no sample {index}: the dataset has {count}")
        return np.array(indices, np.int64) % count

    def _bring(self, reader: BlockReader, indices: Any) -> list[OpenBlock]:
        blocks = reader.bring(indices)
        if reader.is_wasteful and is_first_time(Shared.WARNED_OF_SCATTERED_READS):
            _log.warning(
                "A ShardDataset is read at scattered places, and downloads a whole block for each "
                "sample. Use safeclient.torch.Loader(dataset, batch_size, shuffle=True), which "
                "shuffles so that each block is downloaded once."
            )
        return blocks

    def _bring_for_subclass(self, reader: BlockReader, keys: list[Any]) -> None:
        """Only a Loader's keys are known to be indices."""
        if reader.epoch is not None:
            self._bring(reader, self._checked(keys))

    def _item(self, reader: BlockReader, block: OpenBlock, index: int) -> Any:
        if self._max_error_rate is None:
            return self._read(reader, block, index)
        return policy_of(self).attempt(self._read, reader, block, index)

    def _read(self, reader: BlockReader, block: OpenBlock, index: int) -> Any:
        record = reader.record(block, index)
        try:
            sample = block.decode(record)
            return self.transform(sample) if self.transform else sample
        except unless_interrupt(Exception) as error:
            add_to_message(error, f"in {shards_of(self).describe(index)}")
            raise


def shards_of(dataset: ShardDataset) -> Shards:
    """After a stored pickle, the first use finds the shards."""
    if dataset._shards is None:  # noqa: SLF001
        dataset._adopt(Shards(dataset._settings, dataset.fetcher))  # noqa: SLF001
    return dataset._shards  # type: ignore[return-value]  # noqa: SLF001


def reader_of(dataset: ShardDataset) -> BlockReader:
    shards_of(dataset)
    return dataset._reader.get()  # type: ignore[union-attr]  # noqa: SLF001
