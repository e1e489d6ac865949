"""`on_error="replace"`: another sample of the same dataset takes a bad one's place."""

import functools
import itertools
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any

from safeclient._bad_samples import FailureLimit, add_to_message, count_replacement
from safeclient._util.text import printable
from safeclient.torch._data import callers
from safeclient.torch._data.composition import route
from safeclient.torch._data.guessing import as_index, is_dry_run
from safeclient.torch._data.reading_state import state_of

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
        count = len(self) if type(self).__getitem__ is wrapper else len(self.urls)
        if state.is_in_sample or (index := as_index(arguments[0], count)) is None:
            return getitem(self, *arguments)
        state.failures = state.failures or FailureLimit(rate, count)
        try:
            state.is_in_sample = True
            keys = _substitutes(self, index, count)
            return _first_good(functools.partial(getitem, self), arguments[0], keys, state)
        finally:
            state.is_in_sample = False

    vars(wrapper)["replaces"] = True
    return wrapper


def _first_good(read: Callable[[Any], Any], key: Any, others: Iterator[int], state: Any) -> Any:
    failure = None
    for attempt in range(_MOST_SUBSTITUTES + 1):
        try:
            item = read(key)
            break
        except Exception as error:
            if not state.failures.tolerates(error):
                raise
            if attempt == _MOST_SUBSTITUTES or (key := next(others, None)) is None:
                add_to_message(error, "not replaced: no good sample was found to take its place")
                raise
            failure = failure or printable(f"{type(error).__name__}: {error}")
    state.failures.note_success()
    if failure:
        count_replacement()
        state.replaced += 1
        level = logging.WARNING if state.replaced.bit_count() == 1 else logging.INFO
        _log.log(level, "Replaced a sample (%d in this process): %s", state.replaced, failure)
    return item


def _substitutes(dataset: Any, index: int, count: int) -> Iterator[int]:
    """The same in every rank and run. From the sample's own `Subset`, so that no split leaks."""
    chance, subsets = random.Random(index), callers.subsets()
    for subset in subsets:
        draws = (subset.indices[chance.randrange(len(subset.indices))] for _ in range(_DRAWS))
        found = (route(subset.dataset, key) for key in draws)
        own = (as_index(key, count) for leaf, key in found if leaf is dataset)
        if (first := next(own, None)) is not None:
            yield from (
                key for key in itertools.chain([first], own) if key is not None and key != index
            )
            return
    yield from (key for _ in range(_DRAWS) if (key := chance.randrange(count)) != index)
