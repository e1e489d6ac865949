"""Keeps a `Loader` and Lightning's `Trainer` in step. A trainer may have these hooks twice."""

from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.lightning import _progress
from safeclient.torch._loader import ranks
from safeclient.torch._loader.loader import Loader


class LoaderHooks:
    _state: dict[str, Any] | None = None
    _step: int | None = None  # of the optimizer at that state, or None before training

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ranks.of_lightning[id(trainer)] = _data_parallel_ranks(trainer)
        if stage == "fit":
            self._state = self._step = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ranks.of_lightning.pop(id(trainer), None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        ranks.of_lightning.pop(id(trainer), None)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._state, self._step = _progress.align_with_state(checkpoint), None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (loader := _training_loader(trainer)) is None:
            return
        _check_ranks(trainer, loader)
        # Lightning loads no state once `estimated_stepping_batches` has made it fetch the loader.
        if self._state and self._step is None:
            loader.load_state_dict(self._state)
        loader.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
        if trainer.fit_loop.restarting:
            _count_batches_anew(trainer, loader)
        self._note_state(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._note_state(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        if trainer.global_step != self._step or not pl_module.automatic_optimization:
            self._note_state(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A checkpoint has no gradients, so the batches since the optimizer's step come again."""
        if _training_loader(trainer) is not None and self._step in (None, trainer.global_step):
            _progress.put_state(checkpoint, self._state)

    def _note_state(self, trainer: Any) -> None:
        if (loader := _training_loader(trainer)) is not None:
            self._state, self._step = loader.state_dict(), trainer.global_step


def _data_parallel_ranks(trainer: Any) -> tuple[int, int]:
    told = trainer.distributed_sampler_kwargs
    return (told["rank"], told["num_replicas"]) if told else (0, 1)


def _check_ranks(trainer: Any, loader: Loader) -> None:
    """Under a strategy without model parallelism, the program may have a mesh of its own."""
    known = _data_parallel_ranks(trainer)
    if known[1] < trainer.world_size:
        ranks.check_against("the strategy", known, (loader.rank, loader.world_size))


def _training_loader(trainer: Any) -> Loader | None:
    found = _flattened(trainer.train_dataloader)
    if not any(isinstance(each, Loader) for each in found):
        return None
    if len(found) > 1:
        raise InvalidArgumentError(
            "Lightning restarts or cuts short all but one of several training loaders. Give one "
            "Loader all the data: Loader([a, b], ...), with weights= or mix='batches' if need be."
        )
    loader: Loader = found[0]
    return loader


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [each for part in loaders for each in _flattened(part)]
    return [loaders]


def _count_batches_anew(trainer: Any, loader: Loader) -> None:
    """Lightning ends the epoch by this count, which was of steps that may have had another size."""
    loop = trainer.fit_loop.epoch_loop
    done = min(len(loader) - loader.steps_left, trainer.num_training_batches - 1)
    counts = loop.batch_progress.current
    counts.ready = counts.started = counts.processed = done
    counts.completed = done - loop.restarted_on_train_batch_end  # it is about to count that batch
    loop.batch_progress.is_last_batch = False
