"""What keeps a stock `Trainer` from resuming where it stopped, and the remedies."""

import functools
import sys
from typing import Any

import torch


def follow_streaming_datasets() -> None:
    """Without this, a resumed epoch has the first one's order, and reads all that it skips."""
    if streaming := sys.modules.get("safeclient.streaming"):
        streaming.install_accelerate()


@functools.cache
def allow_loading_on_cpu_ranks() -> None:
    """transformers 4 loads the optimizer of several CPU ranks to "cpu:0", which torch refuses."""
    after_all_others = 9473  # two of one priority would raise
    torch.serialization.register_package(
        after_all_others, lambda _: None, lambda data, place: data if place == "cpu:0" else None
    )


class SurplusStep:
    """A `Trainer` that resumes from its last step takes one more, unless an epoch ended there.

    No callback can stop it before that step, so the step is made to change nothing.
    """

    def __init__(self, state: Any, model: Any, optimizer: Any) -> None:
        self._place = state.global_step, state.epoch
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0

    def undo(self, state: Any, control: Any) -> None:
        state.global_step, state.epoch = self._place
        control.should_log = control.should_evaluate = control.should_save = False
        with torch.no_grad():
            for buffer, before in self._buffers:
                buffer.copy_(before)
