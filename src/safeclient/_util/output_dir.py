"""Refusing a URL where transformers' `Trainer` takes a local folder."""

import os
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import ignoring
from safeclient._util.arguments import check_local_path

_CALLBACK = "checkpoints = safeclient.transformers.BucketCheckpoints(url)"
_RESUME = "trainer.train(resume_from_checkpoint=checkpoints.latest())"


def check_output_dir(folder: Any) -> None:
    instead = (
        f"store the checkpoints there with a callback.\n    {_CALLBACK}\n    trainer = Trainer("
        f'model, TrainingArguments("run", ...), callbacks=[checkpoints], ...)\n    {_RESUME}'
    )
    try:
        _check("output_dir", folder, instead)
    except InvalidArgumentError:
        with ignoring(OSError):
            os.removedirs(folder)  # the empty ones that Trainer's constructor has made
        raise


def check_model_folder(folder: Any) -> None:
    instead = f"write\n    {_CALLBACK}\n    checkpoints.export(trainer, model_url)"
    _check("save_model's output_dir", folder, instead)


def check_checkpoint(folder: Any) -> None:
    _check("resume_from_checkpoint", folder, f"write\n    {_CALLBACK}\n    {_RESUME}")


def _check(name: str, folder: Any, instead: str) -> None:
    if folder and isinstance(folder, str | os.PathLike):
        check_local_path(name, folder, instead)
