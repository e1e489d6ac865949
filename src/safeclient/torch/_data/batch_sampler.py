"""A batch sampler whose batches tell their worker what it will read next."""

import collections
import copy
import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler

from safeclient import _callers as callers
from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import ignoring
from safeclient._look_ahead.read_ahead import MOST_AHEAD
from safeclient._util.sizes import parse_size

_log = logging.getLogger("safeclient")
_IMMUTABLE = {int, float, bool, str, bytes}


def _elsewhere() -> None:
    return None


class Outlook(NamedTuple):
    batches: list[list[Any]]  # that the same worker gets next
    budget: int
    epoch: Callable[[], object] = _elsewhere  # a weak reference, in the sampler's own process


class Batch(list[Any]):
    def __init__(self, keys: Iterable[Any], outlook: Outlook) -> None:
        super().__init__(keys)
        self.outlook = outlook

    def __reduce__(self) -> Any:
        return Batch, (list(self), Outlook(*self.outlook[:2]))

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        if isinstance(at, slice):  # accelerate's `split_batches` cuts each batch in the same place
            return Batch(
                found, self.outlook._replace(batches=[b[at] for b in self.outlook.batches])
            )
        return found


class PrefetchBatchSampler(BatchSampler):
    """torch's `BatchSampler`, under which an `S3Dataset`'s workers fetch their next batches early.

    Args:
        ahead: The samples that each worker fetches early, rounded up to whole batches.
        budget: The memory that each worker may fill with objects that wait for their turn.
    """

    __module__ = "safeclient.torch"

    def __init__(
        self,
        sampler: Iterable[Any],
        batch_size: int,
        drop_last: bool = False,
        *,
        ahead: int = 64,
        budget: int | str = "256mb",
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        if not isinstance(ahead, int) or not 0 <= ahead <= MOST_AHEAD:
            raise InvalidArgumentError(f"ahead must be 0 to {MOST_AHEAD} samples: {ahead!r}")
        self.ahead, self.budget = ahead, parse_size(budget, "budget")

    def __iter__(self) -> Iterator[list[Any]]:
        return _Epoch(self)


class _Drawn(NamedTuple):
    keys: list[Any]
    state: dict[str, Any]  # the sampler's, just after it gave them


class _Epoch(Iterator[list[Any]]):
    """The sampler runs ahead, so the state that torchdata saves is that of the last batch given."""

    def __init__(self, settings: PrefetchBatchSampler) -> None:
        self._settings, self._sampler = settings, settings.sampler
        self._keys: Any = None
        self._drawn: collections.deque[_Drawn] = collections.deque()
        self._state: dict[str, Any] = {}
        self._newest_copy: dict[str, Any] = {}
        self._keeps_states = True
        self._stride: int | None = None
        self._given, self._has_ended = 0, False

    def __next__(self) -> Batch:
        settings = self._settings
        if self._stride is None:
            consumer = callers.batch_consumer()
            self._stride = _stride(consumer)
            self._keeps_states = consumer.may_save or bool(self._state)
        reach = self._stride * -(-settings.ahead // settings.batch_size)
        self._draw(1 + reach)
        if not self._drawn:
            raise StopIteration
        keys, self._state = self._drawn.popleft()
        self._given += 1
        own = itertools.islice(self._drawn, self._stride - 1, reach, self._stride) if reach else ()
        return Batch(keys, Outlook([each.keys for each in own], settings.budget, weakref.ref(self)))

    def state_dict(self) -> dict[str, Any]:
        if not self._keeps_states:
            raise InvalidArgumentError("to save a position, use torchdata's StatefulDataLoader")
        self._begin()
        return {"batches": self._given, **self._state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "samples_yielded" in state:  # saved under torchdata's own batch sampler
            names = {"sampler": "sampler_state", "iterator": "sampler_iter_state"}
            own = {name: state[theirs] for name, theirs in names.items() if theirs in state}
            batches = -(-state["samples_yielded"] // self._settings.batch_size)
            state = {"batches": batches, **(own or {"random": self._generator().get_state()})}
        self._state, state = dict(state), copy.deepcopy(state)
        self._given, self._has_ended = self._state.pop("batches"), False
        self._drawn.clear()
        if "random" in state:
            return self._replay(state["random"])
        if "sampler" in state:
            self._sampler.load_state_dict(state["sampler"])  # type: ignore[union-attr]
        self._keys = iter(self._sampler)
        if "iterator" in state:
            self._keys.load_state_dict(state["iterator"])
        self._draw(1)  # so that the sampler keeps nothing of this state for its next epoch
        if not (self._given or self._drawn):  # until its first key, it tells of the epoch before
            self._keys, self._has_ended = None, False

    def _replay(self, random: torch.Tensor) -> None:
        """A sampler with no state of its own gives the same keys from the same random state."""
        generator = self._generator()
        before = generator.get_state()
        generator.set_state(random.cpu())
        self._keys = iter(self._sampler)
        collections.deque(itertools.islice(self._keys, self._given * self._settings.batch_size), 0)
        self._draw(1)
        if generator is torch.default_generator:
            generator.set_state(before)

    def _generator(self) -> torch.Generator:
        own = getattr(self._sampler, "generator", None)
        return own if isinstance(own, torch.Generator) else torch.default_generator

    def _begin(self) -> None:
        if self._keys is None:
            random = self._generator().get_state()
            self._keys = iter(self._sampler)
            self._state = self._own_state() or {"random": random}

    def _own_state(self) -> dict[str, Any]:
        """A copy, since a sampler may give its live state."""
        if not self._keeps_states:
            return {}
        parts = {"sampler": self._sampler, "iterator": self._keys}
        states = {name: part.state_dict() for name, part in parts.items() if _is_stateful(part)}
        copied: dict[str, Any] = _copy_of(states, self._newest_copy)
        self._newest_copy = copied
        return copied

    def _draw(self, count: int) -> None:
        self._begin()
        size = self._settings.batch_size
        while len(self._drawn) < count and not self._has_ended:
            keys = list(itertools.islice(self._keys, size))
            self._has_ended = len(keys) < size
            if keys and not (self._has_ended and self._settings.drop_last):
                self._drawn.append(_Drawn(keys, self._own_state() or self._state))


def _is_stateful(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def _copy_of(value: Any, earlier: Any) -> Any:
    """A deep copy that shares what is unchanged, such as an epoch's order, with an earlier copy."""
    kind = type(value)
    if kind is dict:
        before = earlier if type(earlier) is dict else {}
        return {name: _copy_of(each, before.get(name)) for name, each in value.items()}
    if kind is type(earlier) and _is_unchanged(value, earlier):
        return earlier
    if kind in (list, set) and set(map(type, value)) <= _IMMUTABLE:
        return value.copy()
    return copy.deepcopy(value)


def _is_unchanged(value: Any, earlier: Any) -> bool:
    with ignoring(ValueError, RuntimeError):  # a list holds arrays, or a tensor has moved
        if isinstance(value, torch.Tensor):
            return value.dtype == earlier.dtype and torch.equal(value, earlier)
        if isinstance(value, np.ndarray):
            return value.dtype == earlier.dtype and np.array_equal(value, earlier)
        return type(value) in (list, tuple, set) and bool(value == earlier)
    return False


def _stride(consumer: callers.Consumer) -> int:
    """How many batches lie between two of one worker's, or 0 if that cannot be told."""
    if consumer.workers > 1 and not consumer.in_order:
        _log.warning("PrefetchBatchSampler cannot look ahead with in_order=False: leave that out")
        return 0
    return max(consumer.workers, 1) * consumer.ranks
