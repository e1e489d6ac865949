"""transformers' `Trainer`, which takes a URL for a local path, and has no hook before it does."""

import functools
from collections.abc import Callable
from typing import Any

from safeclient._patches.after_import import after_import
from safeclient._patches.wrapping import wrap
from safeclient._util.output_dir import check_checkpoint, check_model_folder, check_output_dir


@functools.cache
def refuse_urls_as_folders() -> None:
    """The patches wait until the program imports `Trainer`."""

    def patch(module: Any) -> None:
        wrap(module.Trainer, "create_accelerator_and_postprocess", _set_up)
        wrap(module.Trainer, "train", _train)
        wrap(module.Trainer, "save_model", _save_model)

    after_import("transformers.trainer", patch)


def _set_up(original: Callable[[Any], None], trainer: Any) -> None:
    check_output_dir(trainer.args.output_dir)
    original(trainer)


def _train(original: Callable[..., Any], trainer: Any, *arguments: Any, **named: Any) -> Any:
    check_output_dir(trainer.args.output_dir)
    check_checkpoint(arguments[0] if arguments else named.get("resume_from_checkpoint"))
    return original(trainer, *arguments, **named)


def _save_model(original: Callable[..., Any], trainer: Any, *arguments: Any, **named: Any) -> Any:
    check_model_folder(arguments[0] if arguments else named.get("output_dir"))
    return original(trainer, *arguments, **named)
