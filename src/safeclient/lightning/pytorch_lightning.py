"""The checkpoint classes for `pytorch_lightning`, whose `Trainer` takes none of `lightning`'s."""

from pytorch_lightning import callbacks, strategies

from safeclient.lightning import _model_checkpoint, _strategies


class ModelCheckpoint(_model_checkpoint.Checkpointing, callbacks.ModelCheckpoint):  # type: ignore[misc]
    """As `safeclient.lightning.ModelCheckpoint`."""


class FSDPStrategy(_strategies.Fsdp, strategies.FSDPStrategy):  # type: ignore[misc]
    """As `safeclient.lightning.FSDPStrategy`."""


class ModelParallelStrategy(_strategies.ModelParallel, strategies.ModelParallelStrategy):  # type: ignore[misc]
    """As `safeclient.lightning.ModelParallelStrategy`."""


__all__ = ["FSDPStrategy", "ModelCheckpoint", "ModelParallelStrategy"]
