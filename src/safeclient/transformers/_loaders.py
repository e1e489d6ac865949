"""The `Loader` that a `Trainer`'s arguments describe."""

from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.torch._data.routes import inside
from safeclient.torch._loader import accelerate_state, ranks
from safeclient.torch._loader.loader import Loader, check_split, completed_copy
from safeclient.torch._shard_dataset import ShardDataset

_DATALOADER_ARGUMENTS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)


def needs_loader(data: Any) -> bool:
    return isinstance(data, Loader) or any(isinstance(each, ShardDataset) for each in inside(data))


def make_loader(
    trainer: Any, data: Any, batch_size: int, collate: Any, is_training: bool
) -> Loader:
    args = trainer.args
    _check_arguments(trainer)
    if isinstance(data, Loader):
        _check_batch_size(data, args, "train" if is_training else "eval")
    else:
        seed = args.seed if args.data_seed is None else args.data_seed
        shuffle = is_training and _is_shuffled(args)
        drop_last = args.dataloader_drop_last
        data = Loader(data, batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last)
    defaults = {name: getattr(args, f"dataloader_{name}", None) for name in _DATALOADER_ARGUMENTS}
    sharing = max(trainer.get_tp_size(), accelerate_state.size_of("tp"))
    sharing *= accelerate_state.size_of("cp")
    known = args.process_index // sharing, args.world_size // sharing
    loader = completed_copy(data, batch_size, known, defaults | {"collate_fn": collate})
    ranks.check_against("the Trainer", known, (loader.rank, loader.world_size))
    if not is_training:
        check_split(loader)
    return loader


def _is_shuffled(args: Any) -> bool:
    strategy = getattr(args, "train_sampling_strategy", "random")  # since transformers 5
    if getattr(args, "group_by_length", False) or strategy not in ("random", "sequential"):
        raise InvalidArgumentError(
            "Grouping samples by length would read every shard first, and then in a random order. "
            "Turn it off. For data that is stored by length, pass Loader([short, long], "
            "batch_size, shuffle=True, mix='batches')."
        )
    return strategy == "random"


def _check_arguments(trainer: Any) -> None:
    if trainer.accelerator.split_batches:
        raise InvalidArgumentError(
            "Each rank reads its own batches from this data. Turn off split_batches, and give the "
            "batch size of one rank."
        )
    if accelerate_state.size_of("sp") > 1:
        raise InvalidArgumentError("a Loader does not work with DeepSpeed's sequence parallelism")


def _check_batch_size(loader: Loader, args: Any, kind: str) -> None:
    if loader.batch_size != (expected := getattr(args, f"{kind}_batch_size")):
        raise InvalidArgumentError(
            f"The Loader's batch_size is {loader.batch_size}, and the Trainer's is {expected}. "
            f"Give TrainingArguments per_device_{kind}_batch_size={loader.batch_size}."
        )
