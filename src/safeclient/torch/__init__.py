"""Cloud storage in plain PyTorch: datasets, a loader and distributed checkpoints."""

from typing import TYPE_CHECKING

from safeclient._concurrency.lazy_import import lazy_names as _lazy_names
from safeclient.torch._data.batch_sampler import PrefetchBatchSampler
from safeclient.torch._data.composition import ConcatDataset
from safeclient.torch._dataset import ObjectDataset, S3Dataset
from safeclient.torch._webdataset import install_webdataset

# torch's checkpoint package takes a second to import, which no DataLoader worker should pay.
_MODULES = {
    "CheckpointReader": "_checkpoint.reader",
    "CheckpointWriter": "_checkpoint.writer",
    "Loader": "_loader.loader",
    "ShardDataset": "_shard_dataset",
    "Tokens": "_shard_dataset",
    "latest_checkpoint": "_checkpoint.catalog",
    "prune_checkpoints": "_checkpoint.catalog",
}

if TYPE_CHECKING:
    from safeclient.torch._checkpoint.catalog import latest_checkpoint, prune_checkpoints
    from safeclient.torch._checkpoint.reader import CheckpointReader
    from safeclient.torch._checkpoint.writer import CheckpointWriter
    from safeclient.torch._loader.loader import Loader
    from safeclient.torch._shard_dataset import ShardDataset, Tokens
else:
    __getattr__ = _lazy_names(globals(), _MODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "CheckpointReader",
    "CheckpointWriter",
    "ConcatDataset",
    "Loader",
    "ObjectDataset",
    "PrefetchBatchSampler",
    "S3Dataset",
    "ShardDataset",
    "Tokens",
    "install_webdataset",
    "latest_checkpoint",
    "prune_checkpoints",
]
