"""The callback that puts a `Loader`'s state in each checkpoint's trainer_state.json."""

import os
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from safeclient._errors import InvalidArgumentError
from safeclient.transformers._batches import Batches


class SafeclientLoaderState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Checkpoints name this class. `Trainer` may make a new one from `state()` on a resume."""

    def __init__(self) -> None:
        self.loader_state: dict[str, Any] | None = None
        self._has_gradients = False

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"loader_state": self.loader_state}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if isinstance(batches := named["train_dataloader"], Batches):
            self.loader_state = batches.loader.state_dict()
            state.stateful_callbacks[type(self).__name__] = self.state()
            state.num_train_epochs -= batches.epochs_ahead

    def on_substep_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        batches = named["train_dataloader"]
        self._has_gradients = isinstance(batches, Batches) and not batches.loader.steps_left

    def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._has_gradients = False
        if isinstance(batches := named["train_dataloader"], Batches):
            loader = batches.loader
            self.loader_state = loader.state_dict()
            state.epoch = self.loader_state["epoch"] + 1 - loader.steps_left / len(loader)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._has_gradients and not (control.should_epoch_stop or control.should_training_stop):
            raise InvalidArgumentError(
                "This version of transformers did not step the optimizer after the last batches of "
                "the resumed epoch. Upgrade it, or resume on the number of ranks that saved."
            )


def saved_in(checkpoint: str) -> tuple[int, dict[str, Any] | None]:
    """The number of steps taken, and the Loader's state."""
    state = TrainerState.load_from_json(os.path.join(checkpoint, "trainer_state.json"))
    saved = state.stateful_callbacks.get(SafeclientLoaderState.__name__, {})
    return state.global_step, saved.get("attributes", {}).get("loader_state")
