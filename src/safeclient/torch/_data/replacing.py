"""`on_error="replace"`: another sample of the same dataset takes a bad one's place."""

import functools
import logging
import numbers
import random
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Subset

from safeclient._bad_samples import NO_SUBSTITUTE, FailureLimit, add_to_message, count_replacement
from safeclient._util.text import printable
from safeclient.torch._data import callers
from safeclient.torch._data.composition import route
from safeclient.torch._data.guessing import as_index, is_dry_run
from safeclient.torch._data.reading_state import Sample, state_of
from safeclient.torch._data.request import parts_of

_log = logging.getLogger("safeclient")
_MOST_SUBSTITUTES = 32
_DRAWS = 4096

GetItem = Callable[[Any, Any], Any]


def replacing(getitem: GetItem) -> GetItem:
    """Around the outermost `__getitem__`, so that what a subclass adds is the substitute's too."""

    @functools.wraps(getitem)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        rate = self._max_error_rate
        if rate is None or len(arguments) != 1 or named or is_dry_run():
            return getitem(self, *arguments, **named)
        state = state_of(self)
        if state.is_replacing or _is_past_the_end(self, arguments[0]):
            return getitem(self, *arguments)
        state.failures = state.failures or FailureLimit(rate, len(self.urls))
        try:
            state.is_replacing, key = True, arguments[0]
            others = _substitutes(self, key, state.sample)
            return _first_good(functools.partial(getitem, self), key, others, state)
        finally:
            state.is_replacing = False

    vars(wrapper)["replaces"] = True
    return wrapper


def _is_past_the_end(dataset: Any, key: Any) -> bool:
    """That is how a `for` loop over a dataset ends."""
    return isinstance(key, numbers.Integral) and as_index(key, len(dataset)) is None


def _first_good(read: Callable[[Any], Any], key: Any, others: Iterator[Any], state: Any) -> Any:
    failure = None
    for attempt in range(_MOST_SUBSTITUTES + 1):
        try:
            item = read(key)
            break
        except Exception as error:
            if not state.failures.tolerates(error):
                raise
            if attempt == _MOST_SUBSTITUTES or (key := next(others, None)) is None:
                add_to_message(error, NO_SUBSTITUTE)
                raise
            failure = failure or printable(f"{type(error).__name__}: {error}")
    state.failures.note_success()
    if failure:
        count_replacement()
        state.replaced += 1
        level = logging.WARNING if state.replaced.bit_count() == 1 else logging.INFO
        _log.log(level, "Replaced a sample (%d in this process): %s", state.replaced, failure)
    return item


def _substitutes(dataset: Any, key: Any, sample: Sample | None) -> Iterator[Any]:
    """The same in every rank and run. From the sample's own `Subset`, so that no split leaks."""
    count = len(dataset)
    if (index := as_index(key, count)) is None:
        if sample:  # only the sampler can make such keys
            yield from sample.keys[sample.at + 1 :] + sample.keys[: sample.at]
        return
    chance, subsets = random.Random(index), callers.subsets()
    for subset in subsets:
        is_found = False
        for _ in range(_DRAWS):
            leaf, other = route(
                subset.dataset, subset.indices[chance.randrange(len(subset.indices))]
            )
            if _passes_keys_to(leaf, dataset) and (other := as_index(other, count)) is not None:
                is_found = True
                yield from [other] if other != index else []
        if is_found:
            return
    if not subsets:
        yield from (other for _ in range(_DRAWS) if (other := chance.randrange(count)) != index)


def _passes_keys_to(wrapper: Any, dataset: Any, depth: int = 4) -> bool:
    """A wrapper of the same length is taken to leave its keys as they are."""
    if wrapper is dataset or not depth:
        return wrapper is dataset
    parts = (each for each in parts_of(wrapper) if hasattr(type(each), "__getitem__"))
    leads_to_it = any(_passes_keys_to(each, dataset, depth - 1) for each in parts)
    return leads_to_it and not isinstance(wrapper, Subset) and len(wrapper) == len(dataset)
