"""Refuses a URL where Lightning's own strategy would take it for a local folder such as `s3:`."""

import re
from typing import Any

from safeclient._errors import InvalidArgumentError

PACKAGES = "lightning", "pytorch_lightning"
_LOCAL_ONLY = "FSDPStrategy", "ModelParallelStrategy"
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # also as `Path` leaves it


def package_of(thing: Any) -> str | None:
    """Which of Lightning's two packages the object's class comes from."""
    names = (each.__module__.partition(".")[0] for each in type(thing).__mro__)
    return next((name for name in names if name in PACKAGES), None)


def our_module_for(trainer: Any) -> str:
    is_usual = package_of(trainer) == "lightning"
    return "safeclient.lightning" if is_usual else "safeclient.lightning.pytorch_lightning"


def saving_class(strategy: Any) -> str | None:
    """The class of Lightning's whose `save_checkpoint` this is. None for a program's own."""
    save = type(strategy).save_checkpoint
    is_stock = save.__module__.partition(".")[0] in PACKAGES
    return str(save.__qualname__).partition(".")[0] if is_stock else None


def has_stock_io(strategy: Any) -> bool:
    kind = type(strategy.checkpoint_io)
    is_lightnings = kind.__name__ == "TorchCheckpointIO" and kind.__module__.startswith(PACKAGES)
    return is_lightnings or kind is _CheckedIO


def refuse_a_url(trainer: Any, path: Any) -> None:
    name = saving_class(trainer.strategy)
    if name in _LOCAL_ONLY and (url := _URL.match(str(path))):
        raise InvalidArgumentError(
            f"Lightning's {name} would save into a local folder named {url[0][:-1]!r}. Write `from "
            f"{our_module_for(trainer)} import {name}`, and pass `strategy={name}(...)`."
        )


class _CheckedIO:
    """Lightning's plugin for single files, which sees where a full state dict is to go."""

    def __init__(self, trainer: Any, stock: Any) -> None:
        self._trainer, self._save = trainer, stock.save_checkpoint
        self.load_checkpoint, self.teardown = stock.load_checkpoint, stock.teardown
        self.remove_checkpoint = stock.remove_checkpoint

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, **options: Any) -> None:
        refuse_a_url(self._trainer, path)
        self._save(checkpoint, path, **options)


class StrategyCheck:
    """A callback's hooks. Lightning shows none the path of a sharded `trainer.save_checkpoint`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        is_unchecked = not isinstance(strategy.checkpoint_io, _CheckedIO)
        if saving_class(strategy) in _LOCAL_ONLY and has_stock_io(strategy) and is_unchecked:
            strategy.checkpoint_io = _CheckedIO(trainer, strategy.checkpoint_io)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """By now each checkpoint callback has settled on its folder."""
        for callback in trainer.checkpoint_callbacks:
            refuse_a_url(trainer, getattr(callback, "dirpath", ""))
