"""Fetching a batch's objects at once, before the datasets inside are asked for them one by one.

A plan only says what to fetch early. Each item still comes from the outermost `__getitem__`, so a
wrong plan costs requests and changes no sample.

Invariant: a plan and a `ReadingState` belong to one thread, and are neither pickled nor inherited.
"""

import collections
import inspect
import itertools
import logging
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from safeclient import _callers as callers
from safeclient._bad_samples import Policy
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import ignoring
from safeclient._job.counter_table import Shared
from safeclient._job.job_counters import is_first_time
from safeclient.torch._data.batch_sampler import Batch, Outlook
from safeclient.torch._data.reader import BatchReader, Fetched
from safeclient.torch._data.routes import Share, Source, as_index, follow, parts_of

_log = logging.getLogger("safeclient")
_SLOW_READS_BEFORE_A_WARNING = 16
_RECENT_BATCHES = 8

Readers = dict[int, BatchReader]  # that are fetching ahead, by the id of their dataset


class ReadingState:
    """What one thread keeps about one dataset between its batches."""

    def __init__(self) -> None:
        self.readers: dict[Hashable, tuple[Readers, object]] = {}
        self.asked_as_expected = False  # the last sample read the index that its key names
        self.slow_reads = 0
        self.policy: Policy | None = None
        self.is_replacing = False
        self.good_keys = collections.deque[list[Any]](maxlen=_RECENT_BATCHES)  # newest first
        self.last_loader: weakref.ref[Any] | None = None  # that read those batches

    def keep(self, name: Hashable, readers: Readers, epoch: object) -> None:
        """Until the next batch. Or until the epoch is dropped, if that is in this process."""
        state = weakref.ref(self)

        def drop(_: object) -> None:
            alive = state()
            if alive:
                alive.readers.pop(name, None)

        self.readers[name] = readers, None if epoch is None else weakref.ref(epoch, drop)


# By `id`, since a subclass may have an `__eq__`, and then no hash.
_states: ProcessLocal[dict[int, tuple[object, dict[int, ReadingState]]]] = ProcessLocal(dict)


def state_of(dataset: Any) -> ReadingState:
    states, name, thread = _states.get(), id(dataset), threading.get_ident()
    if name not in states:
        states.setdefault(name, (weakref.ref(dataset, lambda _: states.pop(name, None)), {}))
    by_thread = states[name][1]
    if thread not in by_thread:
        for ended in by_thread.keys() - {each.ident for each in threading.enumerate()}:
            by_thread.pop(ended, None)
        by_thread[thread] = ReadingState()
    return by_thread[thread]


class _Fetch:
    """One source's objects in a batch.

    A subclass or a wrapper may ask for other indices than its keys name. So its objects are fetched
    at once only after a sample has asked for the index that was expected.
    """

    def __init__(self, share: Share, reader: BatchReader | None, budget: int | None) -> None:
        dataset: Source = share.dataset
        if reader is None or reader.fetcher is not dataset.fetcher:
            reader = dataset._new_reader()  # noqa: SLF001
        self.reader, self._share, self._budget = reader, share, budget
        self._state, self._reads, self.is_confirmed = state_of(dataset), 0, False
        self._indices = self._indices_for(share.batches[0])
        self._has_begun = False

    def begin_if_certain(self) -> None:
        is_told = self._share.dataset._tells_its_indices  # noqa: SLF001
        if self._share.is_certain and (is_told or self._state.asked_as_expected):
            self._begin(0)

    def confirm(self, index: int) -> bool:
        """Whether the index that is read now is the one that was expected."""
        at, self._reads = self._reads, self._reads + 1
        self.is_confirmed = self._state.asked_as_expected = self._indices[at : at + 1] == [index]
        if self.is_confirmed and not self._has_begun:
            self._begin(at)
        return self.is_confirmed

    def finish(self, failed: bool) -> bool:
        """Whether a later batch has any use for the reader."""
        return self.reader.finish_batch(failed or (bool(self._indices) and not self._has_begun))

    def _begin(self, at: int) -> None:
        self._has_begun = True
        now, coming = self._indices[at:], itertools.chain.from_iterable(self._share.batches[1:])
        later = self._indices_for(coming)
        # Most of these were among the coming objects of the batch before.
        url_at, known = self._share.dataset._url_to_fetch, self.reader.urls  # noqa: SLF001
        urls = {i: known.get(i) or url_at(i) for i in (*now, *later) if i is not None}
        self.reader.urls = urls
        self.reader.expect(
            [urls[i] for i in now if i is not None],
            [urls[i] for i in later if i is not None],
            self._budget,
        )

    def _indices_for(self, keys: Iterable[Any]) -> list[int | None]:
        index_for, count = self._share.dataset.index_for, len(self._share.dataset.urls)
        return [as_index(index_for(key), count) for key in keys]


class Plan:
    """What is fetched for one batch of `outer`. `earlier` are the readers of the batch before."""

    def __init__(
        self, outer: Any, shares: Iterable[Share], outlook: Outlook | None, earlier: Readers
    ) -> None:
        self._outer, self.may_warn = outer, False
        by_source: dict[int, Share] = {}
        for share in itertools.chain.from_iterable(map(follow, shares)):
            name = id(share.dataset)
            by_source[name] = _joined(by_source[name], share) if name in by_source else share
        budget = outlook.budget if outlook else None
        self._fetches = {
            name: _Fetch(share, earlier.pop(name, None), budget)
            for name, share in by_source.items()
        }
        for reader in earlier.values():
            reader.close()

    def begin(self) -> None:
        for fetch in self._fetches.values():
            fetch.begin_if_certain()

    def take(self, dataset: Source, index: int, url: str) -> Fetched:
        fetch = self._fetches.get(id(dataset))
        is_expected = fetch and (fetch.is_confirmed or fetch.confirm(index))
        if self.may_warn and not is_expected:
            is_subclass = bool(fetch) and not dataset._tells_its_indices  # noqa: SLF001
            _note_slow_read(dataset, dataset if is_subclass else self._outer, is_subclass)
        return fetch.reader.take(url) if fetch else None

    def finish(self, failed: bool) -> Readers:
        return {name: each.reader for name, each in self._fetches.items() if each.finish(failed)}


def _joined(first: Share, second: Share) -> Share:
    batches = [a + b for a, b in zip(first.batches, second.batches, strict=True)]
    return Share(first.dataset, batches, first.is_certain and second.is_certain)


class _Reading(threading.local):
    plan: Plan | None = None  # of the batch that one of our `__getitems__` is reading


reading = _Reading()
# For each loader whose batches reach us sample by sample: its latest keys, and their plan.
_loaders_plans = ProcessLocal(weakref.WeakKeyDictionary[Any, tuple[Any, Plan]])


def take_fetched(dataset: Source, index: int, url: str) -> Fetched:
    """A sample's object, if it was fetched with its batch."""
    plan = reading.plan or _plan_of_loader()
    return plan.take(dataset, index, url) if plan else None


def _plan_of_loader() -> Plan | None:
    """For a wrapper with no `__getitems__`. The plan is made at the batch's first read."""
    batch = callers.loaders_batch()
    if batch is None or not isinstance(batch.keys, Collection):
        return None
    plans, outer = _loaders_plans.get(), batch.loader.dataset
    keys, plan = plans.get(batch.loader, (None, None))
    if keys is batch.keys:
        return plan
    refuse_skipped_wrappers(outer)
    outlook = batch.keys.outlook if isinstance(batch.keys, Batch) else None
    batches = [list(batch.keys), *(outlook.batches if outlook else ())]
    shares = [Share(outer, batches, _is_a_sum(outer))] if outlook or len(batch.keys) > 1 else []
    plan = Plan(outer, shares, outlook, plan.finish(failed=False) if plan else {})
    plan.may_warn = bool(shares)
    plans[batch.loader] = batch.keys, plan
    plan.begin()
    return plan


def _is_a_sum(dataset: Any) -> bool:
    """torch's `ConcatDataset` reads every part sample by sample. A stack may give some a batch."""
    while issubclass(type(dataset), Subset):
        dataset = dataset.dataset
    return issubclass(type(dataset), ConcatDataset)


def refuse_skipped_wrappers(loaders_dataset: Any) -> None:
    """torch takes `__getitems__` from wherever `__getattr__` forwards it, and skips the wrapper."""
    reads = callers.running_reads()
    for at, (dataset, method) in enumerate(reads, 1):
        if method != "__getitems__":
            continue
        kind = type(dataset)
        is_a_subset = getattr(kind, "__getitems__", None) is Subset.__getitems__
        if is_a_subset and kind.__getitem__ is not Subset.__getitem__:  # older torch allows that
            raise InvalidArgumentError(why_skipped(dataset))
        for wrapper in parts_of(reads[at][0]) if at < len(reads) else [loaders_dataset]:
            if _forwards_batches(wrapper, dataset):
                raise InvalidArgumentError(why_skipped(wrapper))


def _forwards_batches(wrapper: Any, dataset: Any) -> bool:
    kind = type(wrapper)
    may_forward = hasattr(kind, "__getattr__") or inspect.isfunction(kind.__getattribute__)
    if may_forward and not hasattr(kind, "__getitems__"):
        with ignoring(Exception):  # any object's `__getattr__` may run here
            return wrapper.__getitems__.__self__ is dataset
    return False


def why_skipped(wrapper: Any) -> str:
    name = type(wrapper).__name__
    return (
        f"{name}.__getitem__ would be passed over, since {name} hands whole batches to the dataset "
        "inside it. Give it a __getitems__ of its own, such as: "
        "def __getitems__(self, indices): return [self[index] for index in indices]"
    )


def _note_slow_read(dataset: Source, culprit: object, is_subclass: bool) -> None:
    state = state_of(dataset)
    state.slow_reads += 1
    if state.slow_reads != _SLOW_READS_BEFORE_A_WARNING:
        return
    if is_first_time(Shared.WARNED_OF_SINGLE_READS):
        _log.warning(
            "A batch's objects are being fetched one at a time, which is slow, because %s",
            _cause(type(culprit).__name__, is_subclass),
        )


def _cause(name: str, is_subclass: bool) -> str:
    if is_subclass:
        return (
            f"there is no telling which of them {name}.__getitem__ will ask for. Give the class "
            "this: def index_for(self, key): return <the index that it passes on>. Or choose the "
            "indices in the sampler."
        )
    return (
        f"{name}, or a wrapper inside it, does not pass batches on. Give it this: "
        "def __getitems__(self, indices): "
        "return [self.transform(item) for item in self.dataset.__getitems__(indices)]. "
        "Or, if it changes the indices, give it an index_for(self, key)."
    )
