"""Which object a subclass's `__getitem__` will ask for, so that a batch can be fetched at once.

Most subclasses pass their key on. That is seen from the reads, and their code runs once. For one
that turns keys into other indices, the code before its `super().__getitem__` is run ahead, on a
copy of the dataset and with the global random state put back. A wrong guess costs only a request.
"""

import collections
import contextlib
import copy
import operator
import queue
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from safeclient._errors import raise_if_interrupt, suppress

_MOST_STRIKES = 3
_HIGHEST_SCORE = 8
_SCORE_IF_LENGTHS_DIFFER = 3  # such a subclass is likely to map, and most maps leave 0 as it is
_USED_UP = Iterator, queue.Queue, queue.SimpleQueue  # by reading from them
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_LONGEST_COPIED = 4096


class _Asked(BaseException):
    """Ends a dry run."""


class _DryRun(threading.local):
    asked: list[int] | None = None


_dry_run = _DryRun()


def is_dry_run() -> bool:
    return _dry_run.asked is not None


def stop_if_dry_run(index: int) -> None:
    """Only once, or code that catches everything and tries again would never end."""
    if (asked := _dry_run.asked) is not None:
        asked.append(index)
        if len(asked) == 1:
            raise _Asked


def as_index(key: Any, count: int) -> int | None:
    with suppress(TypeError):
        if -count <= (index := operator.index(key)) < count:
            return index % count
    return None


class Guesser:
    def __init__(self, dataset: Any) -> None:
        self._needed = 1 if len(dataset) == len(dataset.urls) else _SCORE_IF_LENGTHS_DIFFER
        self._score = self._strikes = 0
        self._runs_ahead = False
        self._known: dict[Any, int | None] = {}

    @property
    def method(self) -> str | None:
        return "dry run" if self._runs_ahead else "key" if self._score >= self._needed else None

    def guess(self, dataset: Any, keys: list[Any]) -> list[int | None]:
        if self.method != "dry run":
            return [as_index(key, len(dataset.urls)) if self.method else None for key in keys]
        # A key that is told of early comes with many batches, and is run ahead once.
        known, self._known, indices = self._known, {}, []
        with _stand_in_for(dataset) as stand_in:
            for key in keys:
                name = repr(key) if isinstance(key, list | dict) else key
                try:
                    index = known[name] if name in known else self._run_ahead(stand_in, key)
                    self._known[name] = index
                except TypeError:  # it has no hash
                    index = self._run_ahead(stand_in, key)
                indices.append(index)
        return indices

    def observe(self, dataset: Any, key: Any, asked: int) -> None:
        """At a sample's first read."""
        step = 1 if as_index(key, len(dataset.urls)) == asked else -1
        self._score = min(max(self._score + step, -_HIGHEST_SCORE), _HIGHEST_SCORE)

    def review(self, dataset: Any, key: Any, asked: int, guessed: int | None) -> None:
        """After the sample, when its code holds no lock that a dry run would wait for."""
        is_own = as_index(key, len(dataset.urls)) == asked
        if guessed == asked or (is_own and not self._runs_ahead) or self._strikes >= _MOST_STRIKES:
            return
        self._known.clear()
        with _stand_in_for(dataset) as stand_in:
            self._runs_ahead = self._run_ahead(stand_in, key) == asked
        self._strikes += not self._runs_ahead

    def _run_ahead(self, stand_in: Any, key: Any) -> int | None:
        if stand_in is None:
            self._strikes, self._runs_ahead = _MOST_STRIKES, False
        if self._strikes >= _MOST_STRIKES:
            return None
        asked, outer = list[int](), _dry_run.asked
        try:
            _dry_run.asked = asked
            stand_in[key]
        except _Asked:
            return asked[0]
        except Exception as error:
            raise_if_interrupt(error)
        finally:
            _dry_run.asked = outer
        # Code that caught the end of the run may have noted a good sample as bad. Never again.
        self._strikes += _MOST_STRIKES if asked else 1
        self._runs_ahead &= self._strikes < _MOST_STRIKES
        return None


def _own_copy(value: Any) -> Any:
    if issubclass(type(value), torch.Generator):
        return value.clone_state()
    if issubclass(type(value), _GENERATORS) and not isinstance(value, random.SystemRandom):
        return copy.deepcopy(value)
    is_container = issubclass(type(value), list | set | dict | collections.deque)
    return copy.copy(value) if is_container and len(value) <= _LONGEST_COPIED else value


@contextlib.contextmanager
def _stand_in_for(dataset: Any) -> Iterator[Any]:
    """A copy that keeps what a run changes from the dataset, or None if none could."""
    members = vars(dataset)
    is_used_up = any(issubclass(type(each), _USED_UP) for each in members.values())
    if is_used_up or hasattr(type(dataset), "__del__"):
        yield None
        return
    stand_in = object.__new__(type(dataset))
    vars(stand_in).update({name: _own_copy(value) for name, value in members.items()})
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield stand_in
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
