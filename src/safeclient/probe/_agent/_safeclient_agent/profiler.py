"""Snapshots of the process's heap: measurements only. The probe decides what they mean."""

from __future__ import annotations

import _tracemalloc
import collections
import contextlib
import gc
import itertools
import operator
import time
import tracemalloc
import types
from typing import Any

from . import containers, heap
from .containers import CONTAINERS, ContainerStats

_MIB = 2**20
_TRACING = "tracemalloc"
_MAX_LINES = 200
_MAX_TENSORS = 5000
_MAX_NODES = 50_000
_MAX_NAMED = 16
_MAX_TRACE_MEMORY = 16 * _MIB  # about 200,000 objects
_REPORTED = ("items", "size", "objects", "used", "pinned", "graphs")  # of `ContainerStats`


def too_many_traces() -> bool:
    """A snapshot takes time and memory for each traced object, so their number is bounded."""
    return tracemalloc.get_tracemalloc_memory() > _MAX_TRACE_MEMORY


class HeapProfiler:
    def __init__(self) -> None:
        self._history: list[tuple[float, dict[str, int], dict[str, int]]] = []
        self._names: dict[int, str | None] = {}
        self._started = time.monotonic()
        self._fingerprints: dict[int, tuple[int, list[int]]] = {}

    def snapshot(self) -> dict[str, Any]:
        sessions = heap.subclasses("boto3.session", "Session")
        botocore = heap.subclasses("botocore.session", "Session")
        clients = heap.subclasses("botocore.client", "BaseClient")
        tensor, own = heap.subclasses("torch", "Tensor")[:1], heap.user_classes()
        holders = (*own, types.GeneratorType)
        boto_classes = (*sessions, *botocore, *clients)
        objects = heap.instances((*CONTAINERS, *holders, itertools.cycle, *boto_classes, *tensor))
        found = collections.defaultdict(list)  # made afterwards, or it would hold itself
        for obj in objects:
            found[id(type(obj))].append(obj)

        def of(*classes: type) -> list[Any]:
            return [obj for cls in classes for obj in found[id(cls)]]

        boto, tensors = of(*sessions) or of(*botocore), of(*tensor)
        counts = {
            "sessions": len(boto),
            "clients": len(of(*clients)),
            "nodes": _graph_size(tensors),
        }
        boto_sites = collections.Counter(map(heap.allocation_site, (boto + of(*clients))[-100:]))
        # The collector does not track a dict of arrays or strings, so reach those by their owners.
        attributes = gc.get_referents(*_namespaces(of(dict)), *of(*own)[:1000])
        is_dict = map(operator.is_, map(type, attributes), itertools.repeat(dict))
        untracked = itertools.filterfalse(gc.is_tracked, itertools.compress(attributes, is_dict))
        unique = {id(held): held for held in untracked if len(held) >= containers.MIN_ITEMS}
        stats = list(containers.measure([*of(*CONTAINERS), *unique.values()]))
        insight = {
            **self._growth(_bytes_by_line(tensors), counts),
            "boto_source": next((source for source, _ in boto_sites.most_common() if source), None),
            "graph_source": _graph_source(tensors),
            "cycles": _cycles(of(itertools.cycle), stats),
            "containers": self._describe(stats, of(*holders), of(dict)),
        }
        if too_many_traces():
            tracemalloc.clear_traces()
            self._history = [(time.monotonic() - self._started, {}, counts)]
        return insight

    def _growth(self, lines: collections.Counter[str], counts: dict[str, int]) -> dict[str, Any]:
        """Against the snapshot of about half the time ago, so that start-up drops out."""
        now = time.monotonic() - self._started
        while len(self._history) > 1 and self._history[1][0] <= now / 2:
            del self._history[0]
        then, lines_then, counts_then = self._history[0] if self._history else (0.0, {}, counts)
        largest = dict(lines.most_common(_MAX_LINES))
        grown = collections.Counter(largest) - collections.Counter(lines_then)
        # Tracing takes memory for each object, and so does its snapshot: that is not native.
        largest[_TRACING] = 2 * tracemalloc.get_tracemalloc_memory()
        self._history.append((now, largest, counts))
        return {
            "seconds": now - then,
            "grown": sum(largest.values()) - sum(lines_then.values()),
            "lines": grown.most_common(3),
            "counts": counts,
            "counts_before": counts_then,
        }

    def _describe(
        self, stats: list[ContainerStats], holders: list[Any], dicts: list[Any]
    ) -> list[dict[str, Any]]:
        notable = [c for c in stats if c.size >= _MIB or c.graphs]
        notable.sort(key=lambda c: -c.size)
        before = self._fingerprints
        self._fingerprints = {id(c.container): (c.items, c.fingerprint) for c in notable}
        named = [c.container for c in notable[:_MAX_NAMED] if id(c.container) not in self._names]
        if named:
            namespaces = set(map(id, dicts))
            holders = holders[:5000] + _namespaces(
                [h for h in gc.get_referrers(*named) if id(h) in namespaces]
            )
            self._names.update((id(held), heap.name_of(held, holders)) for held in named)
        self._names = {key: name for key, name in self._names.items() if key in self._fingerprints}
        described = []
        for c in notable[:256]:
            items, fingerprint = before.get(id(c.container), (0, c.fingerprint))
            turns_over = abs(c.items - items) <= items / 10 and fingerprint != c.fingerprint
            entry = {"name": self._names.get(id(c.container)), "turns_over": turns_over}
            described.append({**entry, **{field: getattr(c, field) for field in _REPORTED}})
        return described


def _namespaces(dicts: list[Any]) -> list[Any]:
    """Namespaces rather than data, whose items must not be touched."""
    return list(itertools.compress(dicts, map((1000).__gt__, map(len, dicts))))


def _bytes_by_line(tensors: list[Any]) -> collections.Counter[str]:
    lines: collections.Counter[str] = collections.Counter()
    # The public Snapshot.statistics runs Python for each trace, itself traced, and takes minutes.
    stacks: collections.Counter[Any] = collections.Counter()
    for trace, count in collections.Counter(_tracemalloc._get_traces()).items():  # noqa: SLF001, RUF100
        stacks[trace[2]] += trace[1] * count
    for frames, size in stacks.most_common(1000):
        if source := heap.source_of(tracemalloc.Traceback(frames)):
            lines[source] += size
    # tracemalloc sees a tensor's Python object but not its storage.
    stride, seen = len(tensors) // _MAX_TENSORS + 1, set()
    for tensor in tensors[::stride]:
        with contextlib.suppress(RuntimeError):  # sparse tensors have none
            _, address, size = containers.buffer_extent(tensor)
            if address not in seen and (source := heap.allocation_site(tensor)):
                seen.add(address)
                lines[source] += size * stride
    return lines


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
    if len(roots) < 16:
        largest = max(roots, key=lambda root: _graph_size([root]), default=None)
        return None if largest is None else heap.allocation_site(largest)
    return collections.Counter(map(heap.allocation_site, roots[-200:])).most_common(1)[0][0]


def _cycles(cycles: list[Any], stats: list[ContainerStats]) -> list[dict[str, Any]]:
    saved = {id(part): cycle for cycle in cycles for part in gc.get_referents(cycle)}
    return [
        {"source": heap.allocation_site(saved[id(c.container)]), "items": c.items, "size": c.size}
        for c in stats
        if id(c.container) in saved and c.size >= _MIB
    ]
