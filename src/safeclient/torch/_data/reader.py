"""Fetching a dataset's objects for the batch that is being read, and for those that follow.

Invariant: each thread of each process has a reader of its own, so nothing here is shared.
"""

import copy
import functools
from collections.abc import Generator

from safeclient._concurrency.loop import in_thread
from safeclient._errors import NotFoundError, SafeClientError
from safeclient._fetcher import base
from safeclient._fetcher.prefetch import into_cache
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._look_ahead.read_ahead import ReadAhead

_MOST_AT_ONCE, _MOST_FILES_AT_ONCE = 64, 16
_AT_ONCE_THROUGH_A_CACHE = 32  # unless a batch is larger: more would only queue for the ledger

Fetched = bytes | SafeClientError | None


class BatchReader:
    def __init__(self, fetcher: S3Fetcher, as_paths: bool) -> None:
        self.fetcher, self._as_paths = fetcher, as_paths
        self._ahead: ReadAhead[str] | None = None
        self.urls: dict[int, str] = {}  # of the latest plan, by index
        self._promised: list[str] = []
        self._early: set[str] = set()

    def expect(self, now: list[str], later: list[str], budget: int | None) -> None:
        budget = base.GET_MANY_BUDGET if budget is None else budget
        if self._ahead is None or self._ahead.budget != budget:
            self.close()
            self._ahead = self._new_read_ahead(budget, len(now))
        # A sampler inside an unknown wrapper may tell of batches that go elsewhere.
        came_true = all(a == b for a, b in zip(self._promised, now, strict=False))
        self._promised, self._early = later, set(self._promised)
        self._ahead.replace(now, later if came_true else [])

    def take(self, url: str) -> Fetched:
        """None if it was not expected, or is in the cache for `local_path`."""
        outcome = self._ahead.take(url) if self._ahead else None
        value = outcome.value if outcome else None
        # An outage may have ended since it was met in looking ahead.
        is_old = url in self._early and not isinstance(value, bytes | NotFoundError)
        return None if is_old else value

    def finish_batch(self, failed: bool) -> bool:
        """Whether a later batch has any use for this reader."""
        if failed or not self._promised:
            self.close()
        return self._ahead is not None

    def close(self) -> None:
        if self._ahead:
            self._ahead.replace([], [])
        self._ahead, self._promised = None, []

    def _new_read_ahead(self, budget: int, batch_size: int) -> ReadAhead[str]:
        if not self._as_paths:
            is_fewer = self.fetcher.cache and batch_size <= _AT_ONCE_THROUGH_A_CACHE
            at_once = _AT_ONCE_THROUGH_A_CACHE if is_fewer else _MOST_AT_ONCE
            return base.read_ahead_of(self.fetcher, at_once, budget)
        store = base.needed_store(self.fetcher, "as_paths")
        fetch = functools.partial(into_cache, base.requests_of(self.fetcher), store)
        return ReadAhead(fetch, _MOST_FILES_AT_ONCE, budget)


class _OwnGetReader(BatchReader):
    """Through a subclass's `get`, in threads. For its own `local_path`, it fetches nothing."""

    def expect(self, now: list[str], later: list[str], budget: int | None) -> None:
        super().expect([] if self._as_paths else now, [], budget)

    def _new_read_ahead(self, budget: int, batch_size: int) -> ReadAhead[str]:
        get = self.fetcher.get
        return ReadAhead(lambda url: in_thread(lambda: get(url)), _MOST_AT_ONCE, budget)


class _OwnGetManyReader(BatchReader):
    """Through a subclass's `get_many`, which has no way to look ahead."""

    _outcomes: Generator[Fetched, None, None] | None = None

    def expect(self, now: list[str], later: list[str], budget: int | None) -> None:
        self.close()
        self._urls = now[::-1]
        self._outcomes = _outcomes(self.fetcher, now)

    def take(self, url: str) -> Fetched:
        while self._outcomes and url in self._urls:
            outcome = next(self._outcomes)
            if self._urls.pop() == url:
                return outcome
        return None

    def close(self) -> None:
        if self._outcomes:
            self._outcomes.close()
        self._outcomes = None


def reader_for(fetcher: S3Fetcher, as_paths: bool) -> BatchReader:
    if base.overrides(fetcher, "local_path" if as_paths else "get"):
        return _OwnGetReader(fetcher, as_paths)
    if not as_paths and base.overrides(fetcher, "get_many"):
        return _OwnGetManyReader(fetcher, as_paths)
    return BatchReader(fetcher, as_paths)


def _outcomes(fetcher: S3Fetcher, urls: list[str]) -> Generator[Fetched, None, None]:
    """Each object's bytes or error. The user's own `get_many` may not take `return_exceptions`."""
    done = 0
    while done < len(urls):
        try:
            for data in fetcher.get_many(urls[done:], min(len(urls), _MOST_AT_ONCE)):
                done += 1
                yield data
        except SafeClientError as error:
            done += 1
            yield copy.copy(error)
