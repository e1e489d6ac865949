"""`on_error="replace"`: the candidates for a bad sample's place. `_bad_samples.py` tries them.

A dataset cannot see how a sampler or a wrapper has split it. So a substitute comes only from the
split that the user declared, from the same batch, or from the batches just before it. A batch reads
it through its wrappers, so their labels are right. A dataset inside a `StackDataset` never replaces
a sample itself: only a batch that reads whole pairs may.
"""

import collections
import functools
import numbers
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import get_worker_info

from safeclient import _bad_samples as bad_samples
from safeclient import _callers as callers
from safeclient._backends.dead_links import ExpendableUrl
from safeclient._backends.stores import is_web
from safeclient._bad_samples import NO_SUBSTITUTE, Policy, is_replaceable
from safeclient._errors import release_frames
from safeclient._splits import others_in_split
from safeclient.torch._data.plan import ReadingState, reading, state_of
from safeclient.torch._data.routes import as_index, inside, is_pairing

_LINE_TO_ADD = (
    "add dataset.replace_within(range(len(dataset))), or if the dataset is split, "
    "dataset.replace_within(train_indices, validation_indices)"
)
_NONE_IN_THE_BATCH = (
    f"{NO_SUBSTITUTE} in its batch. To look further, as far as max_error_rate allows, "
    f"{_LINE_TO_ADD}"
)
NO_BATCH = (
    "not replaced: it was read by itself, so any substitute might be from another split. Give the "
    "DataLoader safeclient.torch.ConcatDataset([your_dataset]) and a batch_size. Or, if no wrapper "
    f"adds labels by index, as StackDataset does, {_LINE_TO_ADD}"
)
_IN_A_STACK = (
    "not replaced: StackDataset would pair the substitute with the bad sample's partners. Give the "
    "DataLoader safeclient.torch.ConcatDataset([your_dataset]), which replaces whole pairs, and a "
    "batch_size above 1. Or give the dataset its labels as labels="
)

GetItem = Callable[[Any, Any], Any]


def policy_of(dataset: Any) -> Policy:
    """That of a sum has no rate: each dataset in it judges its own failures."""
    state = state_of(dataset)
    if state.policy is None:
        state.policy = Policy(getattr(dataset, "_max_error_rate", None), len(dataset))
    return state.policy


def expendable(dataset: Any, url: str) -> str:
    """A web URL whose sample can be replaced need not be retried for the whole timeout."""
    if bad_samples.reading.is_last_try or not is_web(url):
        return url
    link = ExpendableUrl(url)
    # Less than the whole burst, so that a short outage is waited for and does not end the job.
    link.allowance = int(policy_of(dataset).burst * 3 / 4)
    return link


def replacing(getitem: GetItem) -> GetItem:
    """Around the outermost `__getitem__`, so that what a subclass adds is the substitute's too."""

    @functools.wraps(getitem)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        if self._max_error_rate is None or len(arguments) != 1 or named:
            return getitem(self, *arguments, **named)
        state, key = state_of(self), arguments[0]
        if state.is_replacing or _is_past_the_end(self, key):
            return getitem(self, key)
        read = functools.partial(_attempt, getitem, self, state)
        try:
            return read(key)
        except Exception as error:
            if not is_replaceable(error):
                raise
            candidates, advice = _candidates_without_batch(self, key)
            if candidates is None and reading.plan:
                raise  # its batch has candidates
            failure = error
        try:
            return policy_of(self).substitute(read, key, failure, candidates or (), advice)
        finally:
            del failure  # this frame is in its traceback

    vars(wrapper)["replaces"] = True
    return wrapper


def _is_past_the_end(dataset: Any, key: Any) -> bool:
    """That is how a `for` loop over a dataset ends."""
    return isinstance(key, numbers.Integral) and as_index(key, len(dataset)) is None


def _attempt(getitem: GetItem, dataset: Any, state: ReadingState, key: Any) -> Any:
    try:
        state.is_replacing = True
        return (state.policy or policy_of(dataset)).attempt(getitem, dataset, key)
    finally:
        state.is_replacing = False


def _is_being_paired() -> bool:
    return any(is_pairing(dataset) for dataset, _ in callers.running_reads())


def _candidates_without_batch(dataset: Any, key: Any) -> tuple[Iterable[int] | None, str]:
    """The sample's split, or None if that is not known. And the advice if none of it is good."""
    if _is_being_paired():
        return None, _IN_A_STACK
    splits, index = dataset._splits, as_index(key, len(dataset))  # noqa: SLF001
    if not (splits or reading.plan) and callers.is_indexed_directly(dataset):
        splits = [range(len(dataset))]
    candidates = None if index is None else others_in_split(splits, index)
    return candidates, NO_BATCH if candidates is None else NO_SUBSTITUTE


def read_items(
    dataset: Any,
    keys: list[Any],
    read: Callable[[Any], Any],
    loader: Any,
    if_none_is_good: str = _NONE_IN_THE_BATCH,
) -> list[Any]:
    """A batch, with its bad samples replaced by its good ones or by those of the batches before."""
    earlier = _earlier_good_keys(dataset, loader)
    items: list[Any] = []
    failures: dict[int, Exception] = {}
    try:
        for at, key in enumerate(keys):
            try:
                items.append(read(key))
            except Exception as error:
                if not is_replaceable(error):
                    raise
                release_frames(error)
                failures[at] = error
                items.append(None)
        good = [key for at, key in enumerate(keys) if at not in failures] if failures else keys
        for turn, at in enumerate(failures):
            mates = good or [key for batch in earlier for key in batch]
            first = turn % len(mates) if mates else 0  # so that one sample does not fill the batch
            candidates, advice = mates[first:] + mates[:first], if_none_is_good
            if _is_being_paired():
                candidates, advice = [], _IN_A_STACK
            elif any(map(is_pairing, inside(dataset))):  # `replace_within` would not help
                advice = _IN_A_STACK
            items[at] = policy_of(dataset).substitute(
                dataset.__getitem__, keys[at], failures[at], candidates, advice
            )
    finally:
        failures.clear()  # this frame is in their tracebacks
    if good:
        earlier.appendleft(good)
    return items


def _earlier_good_keys(dataset: Any, loader: Any) -> collections.deque[list[Any]]:
    """Empty once another loader has had its turn, since that may read another split."""
    state = state_of(dataset)
    if not get_worker_info():  # a worker serves one loader
        last_loader = state.last_loader() if state.last_loader else None
        if loader is None or loader is not last_loader:
            state.good_keys.clear()
        state.last_loader = weakref.ref(loader) if loader else None
    return state.good_keys
