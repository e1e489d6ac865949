"""`Trainer` over a `Loader`.

`Trainer` finds its place on a resume by dividing the steps taken by the steps of an epoch, and
reads its way there. Here the Loader's state says where that is, and `Trainer` is told how many
passes and steps remain.
"""

import math
from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from safeclient._errors import InvalidArgumentError
from safeclient._util.output_dir import check_checkpoint, check_model_folder, check_output_dir
from safeclient.torch._loader.loader import Loader
from safeclient.transformers import _resuming
from safeclient.transformers._batches import Batches
from safeclient.transformers._loader_state import SafeclientLoaderState, saved_in
from safeclient.transformers._loaders import make_loader, needs_loader


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, which reads a `ShardDataset` or a `Loader` exactly once an epoch.

    Its checkpoints hold the place in the data. A resume seeks to that place, on any number of
    ranks. Other datasets are read as usual. To use it with a subclass of `Trainer`, write
    `class Mine(safeclient.transformers.Trainer, Seq2SeqTrainer)`.
    """

    __module__ = "safeclient.transformers"

    __checkpoint: str | None = None

    def create_accelerator_and_postprocess(self) -> None:
        # The constructor calls this before it makes `output_dir`.
        check_output_dir(self.args.output_dir)
        _resuming.follow_streaming_datasets()
        super().create_accelerator_and_postprocess()

    def save_model(self, output_dir: Any = None, *arguments: Any, **named: Any) -> None:
        check_model_folder(output_dir)
        super().save_model(output_dir, *arguments, **named)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        checkpoint = resume_from_checkpoint
        check_checkpoint(checkpoint)
        _resuming.allow_loading_on_cpu_ranks()
        self.__checkpoint = (
            get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
        )
        ignores_place = self.args.ignore_data_skip
        try:
            return super().train(self.__checkpoint or checkpoint, *arguments, **named)
        finally:
            self.args.ignore_data_skip, self.__checkpoint = ignores_place, None
            self.pop_callback(_UndoIgnoreDataSkip)

    def get_train_dataloader(self) -> Any:
        if not needs_loader(self.train_dataset):
            return super().get_train_dataloader()
        self.__check_evaluation()
        self.pop_callback(SafeclientLoaderState)
        self.add_callback(SafeclientLoaderState())
        return self.__batches(self.train_dataset, self._train_batch_size, is_training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not needs_loader(data):
            return super().get_eval_dataloader(eval_dataset)
        return self.__batches(data, self.args.eval_batch_size)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not needs_loader(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self.__batches(test_dataset, self.args.eval_batch_size)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **named: Any) -> Any:
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(dataloader, *arguments, **named)
        usual: Any = self.gather_function  # type: ignore[has-type]
        self.gather_function = dataloader.gather
        try:
            return super().evaluation_loop(dataloader, *arguments, **named)
        finally:
            self.gather_function = usual

    def set_initial_training_values(self, args: Any, dataloader: Any, *arguments: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader, *arguments)
        if not isinstance(dataloader, Batches):
            if needs_loader(self.train_dataset):
                raise InvalidArgumentError(
                    "This Trainer's get_train_dataloader does not return what safeclient's gives, "
                    "so a resume would lose its place. List safeclient's Trainer first among the "
                    "bases, and pass a Loader as train_dataset to choose how it reads."
                )
            taken = saved_in(self.__checkpoint)[0] if self.__checkpoint else 0
            # From its last step it would take one more.
            return values if taken < values[-1] else (taken // values[1], *values[1:])
        _, per_epoch, *others, last_step = values
        loader = dataloader.loader
        taken = self.__seek(loader, per_epoch)
        in_this_epoch = math.ceil(loader.steps_left / args.gradient_accumulation_steps)
        if args.max_steps < 0:  # it has counted the steps as if all had today's size
            last_step += taken - ((loader.epoch + 1) * per_epoch - in_this_epoch)
        left = last_step - taken
        passes = 1 + math.ceil((left - in_this_epoch) / per_epoch) if left > 0 else 0
        dataloader.epochs_ahead = taken // per_epoch - loader.epoch
        if taken and not args.ignore_data_skip:
            args.ignore_data_skip = True
            self.add_callback(_UndoIgnoreDataSkip())
        return taken // per_epoch + passes, per_epoch, *others, max(last_step, taken)

    def __batches(self, data: Any, batch_size: int, is_training: bool = False) -> Batches:
        collate = self._get_collator_with_removed_columns(self.data_collator)
        return Batches(make_loader(self, data, batch_size, collate, is_training))

    def __check_evaluation(self) -> None:
        """Now, and not after the hours that training may take to get there."""
        given = self.eval_dataset if self.args.eval_strategy != "no" else None
        for data in given.values() if isinstance(given, dict) else [given]:
            if needs_loader(data):
                self.__batches(data, self.args.eval_batch_size)

    def __seek(self, loader: Loader, steps_per_epoch: int) -> int:
        """Returns the number of steps that have been taken."""
        if not self.__checkpoint:
            return 0
        taken, state = saved_in(self.__checkpoint)
        if self.args.ignore_data_skip:
            loader.set_epoch(taken // steps_per_epoch)
        elif state is None:
            raise InvalidArgumentError(
                f"{self.__checkpoint} was not saved with a Loader, so it does not say which "
                "samples have been read. To begin its epoch anew, give TrainingArguments "
                "ignore_data_skip=True."
            )
        else:
            loader.load_state_dict(state)
            loader.set_epoch(loader.epoch)
        return taken


class _UndoIgnoreDataSkip(transformers.TrainerCallback):  # type: ignore[misc]
    """`Trainer` has read it by now. It must not be saved with the arguments in a checkpoint."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        args.ignore_data_skip = False
