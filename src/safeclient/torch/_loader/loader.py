"""Batches for one rank, in an order that can be resumed on any number of ranks."""

import contextlib
import copy
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, get_worker_info

from safeclient._errors import InvalidArgumentError
from safeclient._shards.order import key_of
from safeclient._shards.schedule import Schedule, Split, quotas_for
from safeclient._util.arguments import check_flag, wrong_type
from safeclient.torch._loader import accelerate_state, agreement, ranks, state
from safeclient.torch._loader.batches import Batches, Sampler, Workers, plan_work
from safeclient.torch._loader.failures import CANNOT_GO_ON, Failed, Pass, delivered, next_or_failed
from safeclient.torch._loader.sources import Source, refuse_list_of_arrays
from safeclient.torch._loader.state import Place

_MOST_EPOCHS = 2**31
# Unfinished passes of up to this many batches are a look at the data, and not epochs cut short.
_PEEKED_BATCHES = 16
_OWN_ARGUMENTS = {
    "sampler": "it chooses the samples itself: use shuffle=, weights= or a Subset",
    "batch_sampler": "it chooses the samples itself: use shuffle=, weights= or a Subset",
    "generator": "pass seed=",
}
_LIGHTNING = "lightning.pytorch", "pytorch_lightning"


class _OfADataLoader:
    """An attribute that libraries read to build a DataLoader again, with their own sampler."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"A Loader has no {self._name}: it is not a DataLoader, and its datasets are in .data. "
            "It splits the data and resumes by itself, so leave out prepare_data_loader and "
            "skip_first_batches, and use load_state_dict. With transformers, use "
            "safeclient.transformers.Trainer."
        )


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]
    batch_size: int


class Loader:
    """One rank's batches. Each sample comes once an epoch, and all ranks take as many steps.

    The order depends only on the data, the seed and the epoch. A pass over the loader reads the
    rest of its epoch, and the next pass reads the next epoch.

    Args:
        data: A `ShardDataset`, an `S3Dataset` or another map-style dataset, a `Subset` of one, or
            a list of those.
        batch_size: The samples in one rank's batch. An epoch's last two batches may be shorter.
        shuffle: Whether the order is shuffled, anew for each epoch.
        seed: The same on all ranks.
        drop_last: Leaves out an epoch's last samples, if they do not fill every rank's batch.
        rank: The data-parallel rank. By default it is the job's rank.
        world_size: The number of data-parallel ranks. By default it is the job's.
        weights: Each source's share of the samples. A source that runs out begins again, and one
            that is not finished goes on in the next epoch. By default the shares go by size.
        mix: With "batches", all samples of a step are from one source, on all ranks.
        allow_changes: Accepts a state although the objects have been written again since.
        **dataloader_arguments: Such as `num_workers`, `collate_fn` and `pin_memory`.
    """

    __module__ = "safeclient.torch"
    dataset = _OfADataLoader()
    worker_init_fn = _OfADataLoader()
    _start_over = state.START_OVER

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Sequence[float] | None = None,
        mix: Literal["samples", "batches"] = "samples",
        allow_changes: bool = False,
        **dataloader_arguments: Any,
    ) -> None:
        self.data, self.batch_size = data, _integer("batch_size", batch_size, least=1)
        self.drop_last = check_flag("drop_last", drop_last)
        self._allows_changes = check_flag("allow_changes", allow_changes)
        self._given_ranks = _checked_ranks(rank, world_size)
        if mix not in ("samples", "batches"):
            raise InvalidArgumentError(f"mix is 'samples' or 'batches', not {mix!r}")
        self._seed, is_shuffled = _integer("seed", seed, -(2**64)), check_flag("shuffle", shuffle)
        if weights is None:
            refuse_list_of_arrays(data)
        datasets = data if isinstance(data, list | tuple) else [data]
        self._sources = [Source(each, is_shuffled) for each in datasets]
        quotas = _quotas([source.count for source in self._sources], weights)
        orders = [
            source.order(key_of(seed, at) if is_shuffled else None, quota / sum(quotas))
            for at, (source, quota) in enumerate(zip(self._sources, quotas, strict=True))
        ]
        mixes_samples = mix == "samples" or len(quotas) == 1
        self._schedule = Schedule(
            orders, quotas, mixes_samples, self._seed if is_shuffled else None
        )
        self._arguments = _checked_arguments(dataloader_arguments)
        self._resumed: Place | None = None
        self._begin(self._start_of(0))
        self._compared: object = None  # the order of an unfinished pass that the ranks compared
        self._pass: object = None  # a token of the only pass that may deliver batches
        _ = self._dataloader  # so that a wrong argument is raised here

    @property
    def rank(self) -> int:
        """The data-parallel rank that this loader serves."""
        return self._split().rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._split().ranks

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._place.epoch + (self._is_finished() and not self._stays)

    @property
    def steps_left(self) -> int:
        """The steps that the latest batch, or the state that was loaded, leaves of its epoch."""
        return sum(map(self._split().count_steps, self._samples_left(self._place)))

    @property
    def sampler(self) -> Any:
        """Has only `set_epoch` and `batch_size`, which frameworks look for there."""
        return _Sampler(self._set_epoch_as_sampler, self.batch_size)

    @property
    def batch_sampler(self) -> Any:
        """The same as `sampler`."""
        return self.sampler

    def __getitem__(self, key: object) -> NoReturn:
        raise InvalidArgumentError(
            "A Loader is not a dataset: iterate over it, with no DataLoader around it. With "
            "transformers, write: from safeclient.transformers import Trainer"
        )

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return sum(map(self._split().count_steps, self._schedule.queues))

    def __iter__(self) -> Iterator[Any]:
        """Nothing happens before the first batch is asked for."""
        return Pass(self._batches())

    def _batches(self) -> Generator[Any, None, None]:
        with contextlib.closing(self._sized_batches()) as batches:
            for batch, _, is_even in batches:
                if is_even:
                    yield batch
                    continue
                with accelerate_state.checking_shapes(self.world_size):
                    yield batch

    def _sized_batches(self) -> Generator[tuple[Any, int, bool], None, None]:
        """Yields a batch or `Failed`, its size, and whether that is the same on all ranks."""
        split, start = self._split(), self._start_of_pass()
        self._check_that_it_is_not_wrapped(split)
        self._check_that_ranks_can_share(start, split)
        self._place = place = Place(start.epoch, list(start.positions))
        self._pass = own_pass = object()
        self._unfinished_passes += 1

        steps = functools.partial(self._schedule.steps, start.epoch, start.positions, split)
        loader = self._dataloader
        workers = Workers(loader.num_workers, ranks.on_this_node())
        work = plan_work(self._sources, self._schedule, start.epoch, steps(), split, workers)
        loader.batch_sampler.work = work  # type: ignore[union-attr]
        # torch would draw the workers' seeds from the generator that the model uses.
        loader.generator.manual_seed(key_of(self._seed, start.epoch, start.positions, split.rank))

        # So short a pass may be a look at the data on one rank, which the others do not take.
        left = self.steps_left
        is_compared = len(self) > 1 and split.ranks > 1
        left_when_compared = max(left - _PEEKED_BATCHES, 0) if is_compared else None
        if not left:
            self._finish_pass()
        batches = iter(loader) if left else iter(())
        for step in steps():
            batch = next_or_failed(batches)
            if isinstance(batch, Failed):
                self._retry_from(place)
                yield batch, 0, True  # and if the program goes on, it has chosen to skip the batch
                if loader.timeout or self._pass is not own_pass:  # the batch may yet come
                    raise InvalidArgumentError(CANNOT_GO_ON)
                self._start, self._resumed = start, None
            place.positions[step.queue] += step.size
            self._repeatable_batches += 1
            left -= 1
            if left == left_when_compared:
                self._compare_with_other_ranks(start, split)
            if not left:
                self._finish_pass()
            if isinstance(batch, Failed):
                continue
            own = [step.size * rank // split.ranks for rank in (split.rank, split.rank + 1)]
            yield batch, own[1] - own[0], step.size % split.ranks == 0
            if self._pass is not own_pass and left:
                raise InvalidArgumentError(
                    "This pass over the Loader cannot go on: another pass has begun, or the Loader "
                    "was given another epoch or a state. For two passes at once, make two Loaders."
                )
            if self._pass is not own_pass:
                return

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass read this epoch: from a loaded state's position, or from its start."""
        epoch, resumed = _integer("epoch", epoch, 0, _MOST_EPOCHS), self._resumed
        is_read = self._is_finished() or self._repeatable_batches > 1
        if resumed and epoch == resumed.epoch:
            self._begin(resumed, is_resumed=True)
            self._stays = True
        elif resumed is None or (epoch == resumed.epoch + 1 and is_read):
            self._begin(self._start_of(epoch))
        else:
            raise InvalidArgumentError(
                f"set_epoch({epoch}) would lose the position of the state that was loaded, which "
                f"is in epoch {resumed.epoch}. Write: for epoch in range(loader.epoch, epochs)"
            )

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch, as plain JSON. It is the same on all ranks."""
        place = {"epoch": self._place.epoch, "positions": list(self._place.positions)}
        return state.describe(self._sources, self._schedule) | place

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next pass go on from there. Ranks, workers and batch size may differ."""
        own, queues = state.describe(self._sources, self._schedule), self._schedule.queues
        advice = state.START_OVER_IN_LIGHTNING if ranks.of_lightning else self._start_over
        place = state.place_in(state_dict, own, queues, self._allows_changes, advice)
        self._begin(place, is_resumed=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dataloader"}

    @functools.cached_property
    def _dataloader(self) -> DataLoader[Any]:
        batches = Batches([source.dataset for source in self._sources])
        sampler: Any = Sampler()
        generator = torch.Generator()
        return DataLoader(batches, batch_sampler=sampler, generator=generator, **self._arguments)

    def _set_epoch_as_sampler(self, epoch: int) -> None:
        if ranks.of_lightning:
            if self._resumed and self._repeatable_batches and epoch > self._resumed.epoch:
                self._resumed = None  # `limit_train_batches` has ended that epoch
        elif any(name in sys.modules for name in _LIGHTNING):
            raise InvalidArgumentError(
                "Lightning needs a callback to split and resume a Loader. It adds that itself if "
                "you import safeclient.torch before you make the Trainer. Or write: "
                "Trainer(callbacks=[safeclient.lightning.LoaderCallback()]). In a loop of your "
                "own, call loader.set_epoch(epoch)."
            )
        self.set_epoch(epoch)

    def _compare_with_other_ranks(self, start: Place, split: Split) -> None:
        order, start = state.describe(self._sources, self._schedule), self._epochs_start or start
        counts = [source.count for source in self._sources]
        varies = order["shuffle"] or list(self._schedule.quotas) != counts
        order["epoch"], order["positions"] = start.epoch if varies else 0, start.positions
        order["batch_size"], order["drop_last"] = split.batch_size, split.drop_last
        if self._allows_changes:
            order["etags"] = order["contents"] = None
        if order != self._compared:  # or one rank has only begun the same pass again
            self._compared = order
            agreement.compare(order, split.rank, split.ranks)

    def _begin(self, place: Place, is_resumed: bool = False) -> None:
        """Have every pass start at `place`, until one of them has finished."""
        self._start, self._place = place, Place(place.epoch, list(place.positions))
        if place is not self._resumed:
            # Where the other ranks began the epoch, once a failure here has moved `_start`.
            self._epochs_start: Place | None = None
        self._resumed = place if is_resumed else None
        # `set_epoch` has named the loaded state's epoch, so stay in it even if it is finished.
        self._stays = False
        self._pass = None
        self._unfinished_passes: int = 0
        self._repeatable_batches: int = 0  # delivered by the unfinished passes

    def _retry_from(self, place: Place) -> None:
        """The next pass begins with the batch that has failed, on this rank alone."""
        self._epochs_start = self._epochs_start or self._start
        self._start = self._resumed = Place(place.epoch, list(place.positions))
        self._unfinished_passes = 0

    def _finish_pass(self) -> None:
        self._epochs_start = None
        self._place.positions[:] = self._schedule.queues  # with what `drop_last` left out
        self._start, self._resumed, self._stays = self._place, None, False
        self._compared = None
        self._unfinished_passes = self._repeatable_batches = 0

    def _start_of_pass(self) -> Place:
        """An unfinished pass does not count, so a look at the data on one rank loses nothing."""
        is_repeating = self._unfinished_passes > 1 and self._repeatable_batches > _PEEKED_BATCHES
        if is_repeating and self._schedule.seed is not None:
            raise InvalidArgumentError(
                f"{self._unfinished_passes} passes over this Loader were left unfinished, so each "
                "began with the same batches. Call loader.set_epoch(epoch) before each pass, or "
                "keep one iterator."
            )
        if not any(self._samples_left(self._start)) and not self._stays:
            self._start, self._resumed = self._start_of(self._start.epoch + 1), None
        return self._start

    def _start_of(self, epoch: int) -> Place:
        return Place(epoch, [0] * len(self._schedule.queues))

    def _samples_left(self, place: Place) -> list[int]:
        return list(map(operator.sub, self._schedule.queues, place.positions))

    def _is_finished(self) -> bool:
        return not any(self._samples_left(self._place))

    def _split(self) -> Split:
        """Not cached, since a framework may start the ranks after the loader is made."""
        rank, world_size = self._given_ranks or ranks.of_the_job()
        return Split(self.batch_size, rank, world_size, self.drop_last)

    def _check_that_it_is_not_wrapped(self, split: Split) -> None:
        if get_worker_info() is not None:
            raise InvalidArgumentError(
                "This Loader is read in a DataLoader's worker, where each worker would repeat the "
                "same samples and no state would advance. Give num_workers to the Loader itself."
            )
        if split.ranks > 1:
            accelerate_state.refuse_second_split(self)

    def _check_that_ranks_can_share(self, start: Place, split: Split) -> None:
        if not len(self):
            raise InvalidArgumentError(
                f"With drop_last=True an epoch has no step: it takes {split.batch_size} samples "
                f"for each of {split.ranks} ranks, and there are {max(self._schedule.queues)}."
            )
        for at, samples in enumerate(self._schedule.queues):
            if samples and not split.count_steps(samples):
                raise InvalidArgumentError(
                    f"With drop_last=True source {at} would never be read: a step takes "
                    f"{split.batch_size * split.ranks} samples, and it has {samples} in an epoch. "
                    "Leave out drop_last or that source."
                )
        for at, samples in enumerate(self._samples_left(start)):
            if not split.can_share(samples):
                of_source = "" if self._schedule.mixes_samples else f" of source {at}"
                larger = "use a batch_size above 1, " if samples > split.ranks else ""
                raise InvalidArgumentError(
                    f"The {samples} samples{of_source} that this epoch has left cannot give each "
                    f"of {split.ranks} ranks one in every step, and none is ever repeated to fill "
                    f"a batch. Use another number of ranks, {larger}or leave out the last "
                    f"{samples % split.ranks} with drop_last=True."
                )


def sized_batches(loader: Loader) -> Iterator[tuple[Any, int]]:
    """A pass, with the number of samples in each batch."""
    return ((delivered(batch), size) for batch, size, _ in loader._sized_batches())  # noqa: SLF001


def check_split(loader: Loader) -> None:
    """Raises now what a pass over a whole epoch would."""
    loader._check_that_ranks_can_share(loader._start_of(0), loader._split())  # noqa: SLF001


def completed_copy(
    loader: Loader, batch_size: int, known_ranks: tuple[int, int], defaults: Mapping[str, Any]
) -> Loader:
    """A copy for transformers' `Trainer`. It starts at the first epoch, or at a loaded state."""
    own = copy.copy(loader)
    own.batch_size = batch_size
    own._start_over = state.START_OVER_IN_TRAINER  # noqa: SLF001
    own._given_ranks = own._given_ranks or known_ranks  # noqa: SLF001
    own._arguments = {**defaults, **own._arguments}  # noqa: SLF001
    own._begin(own._resumed or own._start_of(0), bool(own._resumed))  # noqa: SLF001
    return own


def _integer(name: str, value: Any, least: int, most: int = 2**64) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise wrong_type(name, "an integer", value)
    if not least <= int(value) <= most:
        raise InvalidArgumentError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def _checked_ranks(rank: Any, world_size: Any) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise InvalidArgumentError("give both rank and world_size, or neither")
    world_size = _integer("world_size", world_size, 1, 2**24)
    return _integer("rank", rank, 0, world_size - 1), world_size


def _quotas(counts: list[int], weights: Any) -> list[int]:
    if not sum(counts):
        raise InvalidArgumentError("the Loader's data has no samples")
    if weights is None:
        return counts
    if isinstance(weights, Mapping | Set | str | bytes):
        raise wrong_type("weights", "a list of numbers", weights)
    try:
        shares = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        raise wrong_type("weights", "a list of numbers", weights) from None
    if len(shares) != len(counts):
        raise InvalidArgumentError(f"there are {len(shares)} weights for {len(counts)} sources")
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise InvalidArgumentError(f"weights must be 0 or more, and not all 0: {shares}")
    quotas = quotas_for(counts, shares)
    for at, share in enumerate(shares):
        if share and not counts[at]:
            raise InvalidArgumentError(f"source {at} has a weight, but no samples")
        if share and not quotas[at]:
            raise InvalidArgumentError(
                f"the weight of source {at} is less than one of an epoch's {sum(counts)} samples"
            )
    return quotas


def _checked_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, reason in _OWN_ARGUMENTS.items():
        if arguments.pop(name, None) is not None:
            raise InvalidArgumentError(f"a Loader takes no {name}: {reason}")
    if not arguments.get("in_order", True):
        raise InvalidArgumentError("a Loader needs in_order=True, to know which batches are done")
    return arguments
