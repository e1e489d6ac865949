"""The known ways to waste memory: measurements only. The probe decides what they mean."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
from collections.abc import Iterable
from time import monotonic
from typing import Any

from . import containers
from .containers import CONTAINERS, ContainerStats
from .heap import Heap
from .names import name_of
from .tracing import allocation_site

_MIB = 2**20
_MAX_TENSORS = 5000
_MAX_NODES = 50_000
_MAX_NAMED = 3  # in one look
_REPORTED = ("items", "size", "objects", "used", "pinned", "graphs")  # of `ContainerStats`


class Patterns:
    def __init__(self) -> None:
        self._history: list[tuple[float, dict[str, int]]] = []
        self._names: dict[int, str | None] = {}
        self._started = monotonic()
        self._fingerprints: dict[int, tuple[int, dict[int, int]]] = {}
        # An object shows its line only in the window in which it was made.
        self._sources: dict[str, str | None] = dict.fromkeys(("boto_source", "graph_source"))
        self._cycle_sources: dict[int, str | None] = {}

    def measure(self, heap: Heap) -> dict[str, Any]:
        sessions = heap.of(*heap.sessions) or heap.of(*heap.botocore_sessions)
        clients, tensors = heap.of(*heap.clients), heap.of(*heap.tensor)
        counts = {"sessions": len(sessions), "clients": len(clients), "nodes": _graph_size(tensors)}
        sources = {
            "boto_source": _commonest_source(sessions[-100:] + clients[-100:]),
            "graph_source": _graph_source(tensors),
        }
        del tensors
        heap.forget(*heap.tensor)  # the step that is in flight must be able to free them
        self._sources.update((key, source) for key, source in sources.items() if source)
        stats = list(containers.measure(heap.of(*CONTAINERS), heap.arrays))
        return {
            **self._sources,
            "counts": counts,
            "counts_before": self._half_the_time_ago(counts),
            "cycles": self._cycles(heap.of(itertools.cycle), stats),
            "containers": self._describe(stats, heap),
        }

    def _cycles(self, cycles: list[Any], stats: list[ContainerStats]) -> list[dict[str, Any]]:
        """A cycle is made before any window, so its line is that of what it has saved."""
        saved = {id(part) for cycle in cycles for part in gc.get_referents(cycle)}
        lists = {id(c.container): c for c in stats if id(c.container) in saved}
        self._cycle_sources = {
            key: _commonest_source(c.container[-500:]) or self._cycle_sources.get(key)
            for key, c in lists.items()
            if c.size >= _MIB and type(c.container) is list
        }
        return [
            {"source": source, "items": lists[key].items, "size": lists[key].size}
            for key, source in self._cycle_sources.items()
        ]

    def _half_the_time_ago(self, counts: dict[str, int]) -> dict[str, int]:
        """So that start-up drops out."""
        now = monotonic() - self._started
        while len(self._history) > 1 and self._history[1][0] <= now / 2:
            del self._history[0]
        if not self._history or now > 1.1 * self._history[-1][0]:
            self._history.append((now, counts))
        return self._history[0][1]

    def _describe(self, stats: list[ContainerStats], heap: Heap) -> list[dict[str, Any]]:
        notable = sorted((c for c in stats if c.size >= _MIB or c.graphs), key=lambda c: -c.size)
        before = self._fingerprints
        self._fingerprints = {id(c.container): (c.items, c.ids_by_place) for c in notable}
        self._names = {key: name for key, name in self._names.items() if key in self._fingerprints}
        for c in [c for c in notable[:16] if id(c.container) not in self._names][:_MAX_NAMED]:
            self._names[id(c.container)] = name_of(c.container, heap)
        described = []
        for c in notable[:256]:
            items, ids = before.get(id(c.container), (0, {}))
            has_replaced = any(ids.get(at, now) != now for at, now in c.ids_by_place.items())
            turns_over = abs(c.items - items) <= items / 10 and has_replaced
            entry = {"name": self._names.get(id(c.container)), "turns_over": turns_over}
            described.append({**entry, **{field: getattr(c, field) for field in _REPORTED}})
        return described


def _commonest_source(objects: Iterable[Any]) -> str | None:
    sources = collections.Counter(site.source for site in map(allocation_site, objects) if site)
    return max(sources, key=sources.__getitem__, default=None)


def _graph_roots(tensors: list[Any]) -> list[tuple[Any, Any]]:
    roots = []
    for tensor in tensors[-_MAX_TENSORS:]:
        with contextlib.suppress(RuntimeError):  # a view whose base has changed
            if tensor.requires_grad and (node := tensor.grad_fn) is not None:
                roots.append((tensor, node))
    return roots


def _graph_size(tensors: list[Any]) -> int:
    """The size of the autograd graphs that are alive, which also shows `total += loss`."""
    waiting = [node for _, node in _graph_roots(tensors)]
    seen = set(waiting)
    while waiting and len(seen) < _MAX_NODES:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= new
        waiting += new
    return len(seen)


def _graph_source(tensors: list[Any]) -> str | None:
    """The line that made most of the tensors with graphs, or the one with the largest graph."""
    roots = [tensor for tensor, _ in _graph_roots(tensors)]
    if 0 < len(roots) < 16:
        roots = [max(roots, key=lambda root: _graph_size([root]))]
    return _commonest_source(roots[-500:])
