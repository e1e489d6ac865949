"""`on_error="replace"`: a sample that the same loader reads takes a bad one's place.

A dataset cannot see how a sampler or a wrapper has split it. So a substitute comes only from the
split that the user declared, from the same batch, or from an earlier batch of the same loader.
A batch reads it through its wrappers, so their labels are right. A dataset inside a `StackDataset`
never replaces a sample itself: only a batch that reads whole pairs may.
"""

import contextlib
import functools
import itertools
import logging
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from safeclient._backends.dead_links import ExpendableUrl
from safeclient._backends.stores import is_web
from safeclient._bad_samples import (
    NO_SUBSTITUTE,
    FailureLimit,
    add_to_message,
    count_replacement,
    is_dead_link,
)
from safeclient._errors import release_frames
from safeclient._splits import is_indexed_directly, others_in_split
from safeclient._util.text import printable
from safeclient.torch._data.reading_state import RecentBatches, state_of
from safeclient.torch._data.request import Request
from safeclient.torch._data.routes import as_index, paired_in

_log = logging.getLogger("safeclient")
_MOST_SUBSTITUTES = 32
_REPLACEABLE = "_safeclient_may_replace"  # marks an error that a dataset leaves to its batch
_LINE_TO_ADD = (
    "add dataset.replace_within(range(len(dataset))), or if the dataset is split, "
    "dataset.replace_within(train_indices, validation_indices)"
)
_NONE_IN_THE_BATCH = (
    f"{NO_SUBSTITUTE} in its batch. To look further, as far as max_error_rate allows, "
    f"{_LINE_TO_ADD}"
)
_NO_BATCH = (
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


class _Reading(threading.local):
    in_a_batch = False
    a_substitute = False
    a_last_try = False
    wrappers: tuple[Any, ...] = ()  # that are known to be around what is being read


_reading = _Reading()


@contextlib.contextmanager
def _while_reading(what: str) -> Iterator[None]:
    before = getattr(_reading, what)
    try:
        setattr(_reading, what, True)
        yield
    finally:
        setattr(_reading, what, before)


@contextlib.contextmanager
def _inside(*wrappers: Any) -> Iterator[None]:
    before = _reading.wrappers
    try:
        _reading.wrappers = *before, *wrappers
        yield
    finally:
        _reading.wrappers = before


def note_wrapper(dataset: Any, wrapper: Any) -> None:
    """For the rest of the sample that `dataset` is reading."""
    if state_of(dataset).is_replacing:
        _reading.wrappers = *_reading.wrappers, wrapper


def _is_paired(dataset: Any) -> bool:
    return any(each is dataset for each in paired_in(*_reading.wrappers))


def is_reading_a_batch() -> bool:
    return _reading.in_a_batch


def is_reading_a_substitute() -> bool:
    return _reading.a_substitute


def url_to_fetch(dataset: Any, url: str) -> str:
    """A web URL whose sample can be replaced need not be retried for the whole timeout."""
    if dataset._max_error_rate is None or _reading.a_last_try or not is_web(url):  # noqa: SLF001
        return url
    expendable = ExpendableUrl(url)
    # Less than the whole burst, so that a short outage is waited for and does not end the job.
    expendable.allowance = int(_failures_of(dataset).burst * 3 / 4)
    return expendable


def _failures_of(dataset: Any) -> FailureLimit:
    state = state_of(dataset)
    if state.failures is None:
        state.failures = FailureLimit(dataset._max_error_rate, len(dataset.urls))  # noqa: SLF001
    return state.failures


def replacing(getitem: GetItem) -> GetItem:
    """Around the outermost `__getitem__`, so that what a subclass adds is the substitute's too."""

    @functools.wraps(getitem)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        if self._max_error_rate is None or len(arguments) != 1 or named:
            return getitem(self, *arguments, **named)
        state, key = state_of(self), arguments[0]
        if state.is_replacing or _is_past_the_end(self, key):
            return getitem(self, key)
        read = functools.partial(_read_and_count, getitem, self)
        wrappers = _reading.wrappers
        try:
            return read(key)
        except Exception as error:
            if not _is_replaceable(error):
                raise
            index = as_index(key, len(self))
            splits = self._splits
            if not (splits or _reading.in_a_batch) and is_indexed_directly(self):
                splits = [range(len(self))]
            others = None if index is None else others_in_split(splits, index)
            advice = _NO_BATCH if others is None else NO_SUBSTITUTE
            if _is_paired(self):
                others, advice = None, _IN_A_STACK
            if others is None and _reading.in_a_batch:
                raise
            failure = error
        finally:
            _reading.wrappers = wrappers
        try:
            with _inside():
                return _substitute(self, read, key, failure, others or (), advice)
        finally:
            del failure  # this frame is in its traceback

    vars(wrapper)["replaces"] = True
    return wrapper


def _is_past_the_end(dataset: Any, key: Any) -> bool:
    """That is how a `for` loop over a dataset ends."""
    return isinstance(key, numbers.Integral) and as_index(key, len(dataset)) is None


def _read_and_count(getitem: GetItem, dataset: Any, key: Any) -> Any:
    state, failures = state_of(dataset), _failures_of(dataset)
    try:
        state.is_replacing = True
        item = getitem(dataset, key)
    except Exception as error:
        vars(error)[_REPLACEABLE] = failures.tolerates(error)
        raise
    finally:
        state.is_replacing = False
    failures.note_success()
    return item


def _is_replaceable(error: Exception) -> bool:
    return bool(vars(error).get(_REPLACEABLE))


def _give_up(error: Exception, advice: str) -> None:
    if vars(error).pop(_REPLACEABLE, False):
        add_to_message(error, advice)


def _substitute(
    dataset: Any,
    read: Callable[[Any], Any],
    key: Any,
    failure: Exception,
    others: Iterable[Any],
    advice: str,
) -> Any:
    """The first good one of `others`. Without one, `failure` is raised with `advice`."""
    try:
        with _while_reading("a_substitute"):
            for other in itertools.islice(others, _MOST_SUBSTITUTES):
                try:
                    item = read(other)
                except Exception as error:
                    if not _is_replaceable(error):
                        raise
                else:
                    _report(dataset, failure)
                    return item
            if not is_dead_link(failure):
                raise failure
            with _while_reading("a_last_try"):  # the link may have been given up in an outage
                return read(key)
    except Exception as error:
        _give_up(error, advice)
        raise
    finally:
        del failure


def _report(dataset: Any, failure: Exception) -> None:
    count_replacement()
    state = state_of(dataset)
    state.replaced += 1
    level = logging.WARNING if state.replaced.bit_count() == 1 else logging.INFO
    reason = printable(f"{type(failure).__name__}: {failure}")
    _log.log(level, "Replaced a sample (%d in this process): %s", state.replaced, reason)


def read_items(
    dataset: Any, request: Request, reads: Iterable[tuple[Callable[[], Any], bool]]
) -> list[Any]:
    """A batch of `dataset`, or of a wrapper of it, with its bad samples replaced.

    `reads` has a function for each key, and whether a failure of it concerns that key alone.
    """
    outer, keys = request.outer, request.keys
    recent = state_of(dataset).recent_batches(request.loader)
    items: list[Any] = []
    failures: dict[int, Exception] = {}
    try:
        with _while_reading("in_a_batch"), _inside(outer, *request.wrappers):
            for at, (read, is_alone) in enumerate(reads):
                try:
                    items.append(read())
                except Exception as error:
                    if not (is_alone and _is_replaceable(error)):
                        _give_up(error, _NO_BATCH)
                        raise
                    release_frames(error)
                    failures[at] = error
                    items.append(None)
            good = [key for at, key in enumerate(keys) if at not in failures] if failures else keys
            for turn, at in enumerate(failures):
                others = () if _is_paired(dataset) else _batch_mates(recent, outer, good, turn)
                has_pairs = any(True for _ in paired_in(*_reading.wrappers))
                advice = _IN_A_STACK if has_pairs else _NONE_IN_THE_BATCH
                items[at] = _substitute(
                    dataset, outer.__getitem__, keys[at], failures[at], others, advice
                )
    finally:
        failures.clear()  # this frame is in their tracebacks
    if good:
        recent.appendleft((outer, good))
    return items


def _batch_mates(
    recent: RecentBatches, outer: Any, good: Sequence[Any], turn: int
) -> Iterator[Any]:
    """Each `turn` starts at another key, so that one sample does not fill the batch."""
    earlier = (keys for owner, keys in recent if owner is outer)
    candidates = [*good] or [key for keys in earlier for key in keys]
    first = turn % len(candidates) if candidates else 0
    return iter(candidates[first:] + candidates[:first])
