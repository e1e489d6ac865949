"""`--explain` in one process: now and then a window of tracing, and a look at the heap."""

from __future__ import annotations

import collections
import gc
import json
import os
import resource
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

from .collector import sleep
from .heap import Heap
from .holders import Holders
from .patterns import Patterns
from .tracing import Site, Window

# Rounds go by the machine's clock. Ranks and workers wait for one another, so if each were slow
# at a different time the job would be slow all the time.
_PERIOD = 5.0
_MAX_OFFSET = 2.5  # into the period; it varies, or the windows could all miss a validation
_MAX_LATENESS = 0.75
_TRACE_SECONDS = 1.0
_SETTLE_SECONDS = 0.6  # for what is only in flight to be freed
_MAX_BUSY_SHARE = 0.35
_TOP_LINES = 3


class Explainer:
    def __init__(self, path: str, forked: bool) -> None:
        self._path = path
        # Here, in the fork's hook: by the thread's first turn the job may have copied it all.
        self._inherited = _anonymous() if forked else None
        self._own_faults = 0
        self._earliest = monotonic()
        self._modules = 0
        self._window: Window | None = None
        self._patterns, self._holders = Patterns(), Holders()
        self._kept: collections.Counter[Site] = collections.Counter()
        self._traced_seconds = 0.0

    def is_due(self) -> bool:
        now, modules, self._modules = monotonic(), self._modules, len(sys.modules)
        # Each import under way has a lock. Imports explain no leak, and are slow to trace.
        if modules != self._modules or vars(sys.modules["_frozen_importlib"]).get("_module_locks"):
            self._earliest = max(self._earliest, now + 0.3)
        period, elapsed = divmod(now, _PERIOD)
        offset = period * 0.618 % 1 * _MAX_OFFSET
        return now >= self._earliest and 0 <= elapsed - offset < _MAX_LATENESS

    def run_round(self, is_exiting: Callable[[], bool]) -> None:
        started = monotonic()
        self._window = window = Window()
        try:
            window.open()
            _wait(started + _TRACE_SECONDS, lambda: is_exiting() or window.is_full())
            window.follow_only_frees()
            traced = monotonic()
            if is_exiting():
                return
            insight = self._look()
            _wait(traced + _SETTLE_SECONDS, is_exiting)
            self._kept.update(window.kept())
            self._traced_seconds += traced - started
        finally:
            self.abandon()
            # Time that was left unused carries over, for a period at most.
            unused = max(self._earliest, started - _PERIOD)
            cost = (monotonic() - started) / _MAX_BUSY_SHARE
            self._earliest = max(unused + cost, started + _MAX_LATENESS)
        self._write({**insight, **self._top_lines()})

    def abandon(self) -> None:
        """End the window, also in a child that was forked during one."""
        if self._window:
            self._window.close()
            self._window = None

    def _look(self) -> dict[str, Any]:
        copied = 0 if self._inherited is None else self._inherited - _still_shared(self._inherited)
        copied -= self._own_faults * resource.getpagesize()
        faults, heap = _faults(), Heap()
        insight = {**self._patterns.measure(heap), "holders": self._holders.measure(heap)}
        # The first look touches every container, and so copies inherited pages itself.
        self._own_faults = self._own_faults or _faults() - faults
        insight["frozen"] = gc.get_freeze_count()
        return {**insight, "pid": os.getpid(), "parent": os.getppid(), "copied": max(copied, 0)}

    def _top_lines(self) -> dict[str, Any]:
        lines: collections.Counter[str] = collections.Counter()
        inside: dict[str, str | None] = {}
        largest = self._kept.most_common(1000)
        self._kept = collections.Counter(dict(largest + self._kept.most_common()[1000:][-100:]))
        for site, size in largest:
            lines[site.source] += size
            inside.setdefault(site.source, site.inside)
        top = (+lines).most_common(_TOP_LINES)
        return {
            "lines": top,
            "inside": {source: inside[source] for source, _ in top},
            "traced_seconds": self._traced_seconds,
        }

    def _write(self, insight: dict[str, Any]) -> None:
        with open(self._path + ".partial", "w") as file:
            json.dump(insight, file)
        os.replace(self._path + ".partial", self._path)


def _wait(until: float, is_cut_short: Callable[[], bool]) -> None:
    while monotonic() < until and not is_cut_short():
        sleep(0.05)


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def _anonymous() -> int | None:
    try:
        with open("/proc/self/statm", "rb") as file:
            _, resident, of_files = map(int, file.read().split()[:3])
    except OSError:  # no descriptor left
        return None
    return (resident - of_files) * resource.getpagesize()


def _still_shared(inherited: int) -> int:
    """Falls by a page for each inherited page that is copied, and new ones leave it alone."""
    try:
        with open("/proc/self/smaps_rollup") as file:
            sizes = {words[0]: words[1] for words in map(str.split, file)}
    except FileNotFoundError:  # before Linux 4.14
        return inherited
    return (int(sizes["Anonymous:"]) - int(sizes["Private_Dirty:"])) * 1024
