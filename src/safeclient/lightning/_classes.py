"""The checkpoint classes for the package `lightning`."""

from lightning.pytorch import callbacks, strategies

from safeclient.lightning._model_checkpoint import Checkpointing
from safeclient.lightning._strategies import Fsdp, ModelParallel


class ModelCheckpoint(Checkpointing, callbacks.ModelCheckpoint):  # type: ignore[misc]
    """Lightning's `ModelCheckpoint`, with its arguments, for a `dirpath` in any store.

    `ckpt_path="last"` finds the checkpoint that was saved last, also in a run that was moved. It
    removes only its own run's checkpoints, and a failed save raises on every rank.
    """

    __module__ = "safeclient.lightning"


class FSDPStrategy(Fsdp, strategies.FSDPStrategy):  # type: ignore[misc]
    """Lightning's `FSDPStrategy`, with its arguments, for checkpoints in any store.

    With `state_dict_type="sharded"`, each rank stores its own part through `CheckpointWriter`.
    """

    __module__ = "safeclient.lightning"


class ModelParallelStrategy(ModelParallel, strategies.ModelParallelStrategy):  # type: ignore[misc]
    """Lightning's `ModelParallelStrategy`, with its arguments, for checkpoints in any store.

    Each rank stores its own part through `CheckpointWriter`, unless
    `save_distributed_checkpoint=False`.
    """

    __module__ = "safeclient.lightning"
