"""What one thread keeps about one dataset while it reads. None of it is pickled or inherited."""

import collections
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from safeclient._bad_samples import FailureLimit
from safeclient._concurrency.fork import ProcessLocal
from safeclient._job.counter_table import Shared
from safeclient._job.job_counters import is_first_time
from safeclient.torch._data.reader import BatchReader, Fetched

_log = logging.getLogger("safeclient")
_SLOW_READS_BEFORE_A_WARNING = 16
_RECENT_BATCHES = 8

# The outermost dataset of each batch, and its good keys, newest first.
RecentBatches = collections.deque[tuple[Any, Sequence[Any]]]


class Sample(NamedTuple):
    """The one of a batch that is being read."""

    take: Callable[[int, str], Fetched]  # an object, by its index and URL


class SingleReads(NamedTuple):
    """A loader's batch that reaches the dataset one sample at a time."""

    keys: Any  # the loader's own object, by which the next batch is told from this one
    reader: BatchReader | None  # None if the batch's objects are not known


class ReadingState:
    def __init__(self) -> None:
        self.readers: dict[Hashable, BatchReader] = {}  # that are fetching ahead
        self.asked_as_expected = False  # the last sample read the index that its key names
        self.failures: FailureLimit | None = None
        self.sample: Sample | None = None
        self.single_reads = weakref.WeakKeyDictionary[Any, SingleReads]()  # by loader
        self.is_replacing = False
        self._recent_batches = weakref.WeakKeyDictionary[Any, RecentBatches]()
        self.replaced = self._slow_reads = 0

    def recent_batches(self, loader: Any) -> RecentBatches:
        """Those of one loader alone, since another may read another split. A worker serves one."""
        if get_worker_info():
            loader = self
        if loader is None:
            return RecentBatches()
        return self._recent_batches.setdefault(loader, RecentBatches(maxlen=_RECENT_BATCHES))

    def keep(self, name: Hashable, reader: BatchReader, epoch: object) -> None:
        """Until the next batch. Or until the epoch is dropped, if that is in this process."""
        self.readers[name] = reader
        if epoch is not None and reader.epoch is None:
            states = weakref.ref(self)
            reader.epoch = weakref.ref(
                epoch, lambda _: (s := states()) and s.readers.pop(name, None)
            )

    def note_slow_read(self, culprit: object, is_subclass: bool) -> None:
        """Of a sample in a loader's batch, whose object was not fetched with the others."""
        self._slow_reads += 1
        if self._slow_reads != _SLOW_READS_BEFORE_A_WARNING:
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
        "Or use safeclient.torch.PrefetchBatchSampler, and if the wrapper changes its indices, "
        "give it an index_for(self, key)."
    )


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
