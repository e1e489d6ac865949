"""What a `Loader` needs to know of each dataset that it is given."""

import functools
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from safeclient._backends.stores import scheme_of, shown
from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.base import Integers
from safeclient._shards.order import Order, shuffle_blocks, shuffle_samples
from safeclient._util.arguments import wrong_type
from safeclient.torch._data.routes import inside
from safeclient.torch._dataset import S3Dataset, listed_version
from safeclient.torch._shard_dataset import ShardDataset, shards_of

_COMPARED_URLS = 4096


class Fingerprint(NamedTuple):
    """`identity` and `contents` are equal for copies of the data."""

    identity: str  # a hash of what the order depends on
    contents: str = ""  # a hash of some of the data's bytes
    place: str = ""
    versions: str = ""  # a hash of the ETags, which can be compared only at the same place


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Source:
    """A dataset, or the part of it that some `Subset`s leave."""

    def __init__(self, given: Any, is_shuffled: bool) -> None:
        self.dataset, self._subset = _unwrapped(given)
        is_list_of_samples = self._subset is not None and isinstance(self.dataset, list | tuple)
        if not is_list_of_samples:
            _check(self.dataset)
        self.shards = shards_of(self.dataset) if isinstance(self.dataset, ShardDataset) else None
        self.count = len(self.dataset if self._subset is None else self._subset)
        if is_shuffled and self._subset is not None:
            self._subset = np.sort(self._subset)  # so that each block's samples lie together

    def order(self, seed: int | None, share: float) -> Order:
        if seed is None or not self.count:
            return Order(self.count)
        if self.shards is None:
            return shuffle_samples(self.count, seed)
        bounds, size = self.shards.index.bounds, int(self.shards.index.record_sizes.sum())
        if self._subset is not None:
            in_use = np.unique(self._subset.searchsorted(bounds))
            bounds, size = in_use, size * (len(in_use) - 1) // (len(bounds) - 1)
        return shuffle_blocks(bounds, size, share, seed)

    def keys(self, indices: Integers) -> Integers:
        """Turns the order's indices, which count within the subset, into the dataset's keys."""
        return indices if self._subset is None else self._subset[indices]

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        chosen = b"" if self._subset is None else self._subset.astype("<i8").tobytes()
        extent = len(self.dataset), hashlib.sha256(chosen).hexdigest()
        if self.shards:
            shards = self.shards
            identity = digest_of(extent, shards.index.digest())
            return Fingerprint(identity, shards.contents, shards.place, shards.versions)
        objects = [_objects(each) for each in inside(self.dataset) if isinstance(each, S3Dataset)]
        names, versions = [each[0] for each in objects], [each[1] for each in objects]
        return Fingerprint(digest_of(extent, names), "", "anywhere", digest_of(versions))


def refuse_list_of_arrays(data: Any) -> None:
    """To a DataLoader each array is a sample, and to a Loader it would be a source of samples."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if is_list and all(isinstance(each, torch.Tensor | np.ndarray) for each in data):
        raise InvalidArgumentError(
            "data is a list of arrays. If each is a sample, pass Subset(data, range(len(data))). "
            "If each is a source of samples, add weights=[len(each) for each in data]."
        )


def _objects(dataset: S3Dataset) -> tuple[list[str], list[object]]:
    """For a sample of the objects: their names, and their listed ETags or else their URLs."""
    count = len(dataset.urls)
    names: list[str] = []
    versions: list[object] = []
    for index in range(0, count, count // _COMPARED_URLS + 1):
        url = shown(dataset.urls[index])
        names.append(url.rpartition("/")[2])
        if scheme_of(url) not in ("", "file"):  # a local file's path and time tell nothing
            versions.append(listed_version(dataset, index) or url)
    return names, versions


def _unwrapped(dataset: Any) -> tuple[Any, Integers | None]:
    chosen: Integers | None = None
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        indices, count = np.asarray(dataset.indices), len(dataset.dataset)
        is_valid = indices.ndim == 1 and (not len(indices) or indices.dtype.kind in "iu")
        if not is_valid or (len(indices) and not -count <= indices.min() <= indices.max() < count):
            raise InvalidArgumentError(f"a Subset needs a flat list of integers below {count}")
        indices = indices.astype(np.int64) % max(count, 1)
        dataset, chosen = dataset.dataset, indices if chosen is None else indices[chosen]
    return dataset, chosen


def _check(dataset: Any) -> None:
    is_indexed = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
    if not is_indexed or isinstance(dataset, IterableDataset | str | bytes | dict | list | tuple):
        raise wrong_type("data", "a map-style dataset, or a flat list of them", dataset)
    name = type(dataset).__name__
    if isinstance(dataset, ShardDataset):
        if len(dataset) != len(shards_of(dataset).index):
            raise InvalidArgumentError(
                f"{name} has a length of its own, so there is no telling which blocks its keys "
                "need. To read some of the samples, give the Loader Subset(dataset, indices)."
            )
    elif any(isinstance(each, ShardDataset) for each in inside(dataset)):
        raise InvalidArgumentError(
            f"{name} hides the blocks of the ShardDataset inside it, so each sample would download "
            "a whole block. Give the Loader the ShardDataset itself, with transform=, a Subset of "
            "it, or a list such as Loader([a, b], ...)."
        )
