"""A recording as arrays, and the part of it in which each process can be judged."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from safeclient.probe._analyze.fit import Array
from safeclient.probe._recording import COLUMNS, Process, Recording

_MIN_SECONDS = 15.0
_MIN_STEPS = 29.0  # from the first of 30 to the last
_SHUTDOWN_SHARE = 0.04  # of the run
_FIXED_IN_SHUTDOWN = ("heap", "shared", "descriptors", "threads", "children")
_MAX_START_UP = 120  # in a run this short, workers that come only near the end mean a slow start
# A few modules still come once start-up is over, and a job that compiles may make them for ever.
_LATE_IMPORTS, _LATE_IMPORT_SHARE = 20, 0.02
_MAX_IMPORT_SECONDS = 300
_SUMS = {
    "heap": ("anon", "swap"),
    "rss": ("anon", "file", "shared"),
    "pss_held": ("pss_anon", "pss_shared"),
    "in_use": ("malloc_used", "python_used"),
    "free": ("malloc_free", "python_free"),
    "not_free": ("in_use", "other"),
}


@dataclass(frozen=True)
class ProcessSeries:
    process: Process
    x: Array
    table: Array

    @property
    def length(self) -> float:
        return float(self.x[-1] - self.x[0])

    def column(self, name: str) -> Array:
        """A recorded one, or one that follows from them."""
        if name in _SUMS:
            return np.sum([self.column(part) for part in _SUMS[name]], axis=0)  # type: ignore[no-any-return]
        if name == "cuda_free":
            return self.column("cuda_reserved") - self.column("cuda")
        return self.table[:, COLUMNS.index(name)]

    def readings(self, name: str) -> tuple[Array, Array]:
        return _finite(self.x, self.column(name))

    def increase(self, name: str, since: float = -np.inf) -> float | None:
        """The change up to the end, from the last reading at or before `since`."""
        x, y = self.readings(name)
        first = max(int(np.searchsorted(x, since, "right")) - 1, 0)
        return float(y[-1] - y[first]) if len(y) - first >= 2 else None

    def overlap(self, other: "ProcessSeries") -> float:
        return float(min(self.x[-1], other.x[-1]) - max(self.x[0], other.x[0]))

    def between(self, start: float, end: float) -> "ProcessSeries | None":
        inside = (self.x >= start) & (self.x <= end)
        part = ProcessSeries(self.process, self.x[inside], self.table[inside])
        return part if len(part.x) else None

    def imports_end(self) -> float:
        """Where its first long stretch with next to no imports begins, if the agent saw one."""
        x, modules = self.readings("modules")
        if len(x) < 2:
            return float(self.x[0])
        modules = np.maximum.accumulate(modules)
        few_more = modules + np.maximum(modules * _LATE_IMPORT_SHARE, _LATE_IMPORTS)
        ends = np.searchsorted(modules, few_more, "right") - 1
        lengths = x[ends] - x
        quiet = (lengths >= max(lengths.max() / 2, np.ptp(x) / 3)) | (ends == len(x) - 1)
        return float(min(x[np.argmax(quiet)], x[0] + _MAX_IMPORT_SECONDS))

    def before_shutdown(self) -> "ProcessSeries":
        """Without Python's exit, which takes long over a leaked heap and looks like a plateau.

        The interpreter drops its SIGINT handler before it frees anything. A job that drops the
        handler itself gives that away by doing so early, or by growing afterwards.
        """
        caught = np.flatnonzero(self.column("catches_sigint") == 1)
        cut = int(caught[-1]) + 1 if len(caught) else len(self.x)
        if cut == len(self.x) or self.x[-1] - self.x[cut] > self.length / 2:
            return self
        afterwards = (self.column(name)[cut:] for name in _FIXED_IN_SHUTDOWN)
        if any(np.median(values) > 1.01 * values[0] for values in afterwards):
            return self
        return ProcessSeries(self.process, self.x[:cut], self.table[:cut])


class Timeline:
    """`x` counts steps if the job reported any, and seconds otherwise."""

    def __init__(self, recording: Recording, until: float = np.inf) -> None:
        self.recording = recording
        self.by_step = any(sample.step for sample in recording.samples)
        self.in_process = recording.in_process or self.by_step  # older recordings do not say
        self.min_length = _MIN_STEPS if self.by_step else _MIN_SECONDS  # for a verdict
        samples = [s for s in recording.samples if s.ids and (s.step or not self.by_step)]
        samples = [sample for sample in samples if sample.time <= until]
        by_x = {float(s.step or 0) if self.by_step else s.time: s for s in samples}
        self.x: Array = np.array(sorted(by_x))
        self._samples = [by_x[x] for x in self.x]
        self.series = self._split_by_process() if samples else []
        self.start, self.end = self._active_period() if samples else (0.0, 0.0)
        active = [part for series in self.series if (part := series.between(self.start, self.end))]
        long_lived, self.restarted = self._split_by_lifetime(active)
        self.long_lived: list[ProcessSeries] = []
        self.starting: set[Process] = set()  # the long-lived ones that have hardly worked yet
        for series in long_lived:
            self._add_long_lived(series.before_shutdown())

    @property
    def trainers(self) -> list[ProcessSeries]:
        return [series for series in self.long_lived if series.process.role in ("main", "rank")]

    def is_active(self, x: Array) -> NDArray[np.bool_]:
        return (x >= self.start) & (x <= self.end)

    def seconds(self, since: float, until: float) -> float:
        times = [sample.time for sample in self._samples]
        return float(np.ptp(np.interp((since, until), self.x, times)))

    def job_readings(self, name: str) -> tuple[Array, Array]:
        return _finite(self.x, np.array([s.job.get(name, np.nan) for s in self._samples]))

    def latest(self, name: str) -> float | None:
        x, values = self.job_readings(name)
        values = values[x <= self.end]
        return float(values[-1]) if len(values) else None

    def total(
        self, name: str, group: list[ProcessSeries] | None = None, require_all: bool = False
    ) -> tuple[Array, Array]:
        """A column summed over processes, wherever any of them has it, or only where all do."""
        group = self.series if group is None else group
        sums, counts = np.zeros(len(self.x)), np.zeros(len(self.x))
        for series in group:
            x, values = series.readings(name)
            at = np.searchsorted(self.x, x)
            sums[at] += values
            counts[at] += 1
        known = counts >= (len(group) if require_all else 1)
        return self.x[known], sums[known]

    def _add_long_lived(self, series: ProcessSeries) -> None:
        """A launcher, a spawned worker or a helper has imports of its own."""
        whole = next(each for each in self.series if each.process.id == series.process.id)
        at_work = series if self.by_step else series.between(whole.imports_end(), np.inf)
        if at_work and at_work.length >= self.min_length:
            series = at_work
        else:
            self.starting.add(series.process)
        self.long_lived.append(series)

    def _split_by_process(self) -> list[ProcessSeries]:
        ids = np.concatenate([np.asarray(sample.ids) for sample in self._samples])
        table = np.concatenate([np.asarray(sample.values) for sample in self._samples])
        table = table.reshape(len(ids), -1)
        table = np.pad(table, ((0, 0), (0, len(COLUMNS) - table.shape[1])), constant_values=np.nan)
        x = np.repeat(self.x, [len(sample.ids) for sample in self._samples])
        order = np.argsort(ids, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
        by_id = self.recording.processes
        return [ProcessSeries(by_id[int(ids[rows[0]])], x[rows], table[rows]) for rows in groups]

    def _active_period(self) -> tuple[float, float]:
        """From the first rank or worker to the last: before is start-up, and after is shutdown."""
        first, last = float(self.x[0]), float(self.x[-1])
        start, end, span = first, last, last - first
        for role in ("rank", "worker"):
            # A subprocess looks like a forked worker in the instant before its exec.
            if group := [s for s in self.series if s.process.role == role and len(s.x) > 1]:
                alive = np.concatenate([series.x for series in group])
                began, ended = float(alive.min()), float(alive.max())
                # One that is forked now and then, to save a checkpoint, does not mark the work.
                present = np.isin(self.x, alive)
                mostly_present = np.diff(self.x)[present[:-1]].sum() > (last - began) / 2
                in_time = began < last - span / 4 or span < _MAX_START_UP
                if in_time and ended > last - span / 4 and (mostly_present or role == "rank"):
                    start, end = max(start, began), min(end, ended)
        if (self.recording.ending or {}).get("exited"):
            end -= _SHUTDOWN_SHARE * min(end - start, 60.0)
        return max(start, min(self._start_up_end(), end)), end

    def _start_up_end(self) -> float:
        """After the imports, which can take most of a run, and the workers that soon follow them.

        Those workers count however briefly they live: until then, the job has hardly worked.
        """
        if self.by_step:
            return -np.inf
        trainers = [s for s in self.series if s.process.role in ("rank", "main")]
        imported = max(trainers or self.series, key=lambda series: series.length).imports_end()
        workers = [s for s in self.series if s.process.role == "worker" and len(s.x) > 1]
        first_worker = min((float(series.x[0]) for series in workers), default=np.inf)
        return first_worker if imported < first_worker < imported + self.min_length else imported

    def _split_by_lifetime(
        self, group: list[ProcessSeries]
    ) -> tuple[list[ProcessSeries], list[ProcessSeries]]:
        """Those that were there to the end, and those that are replaced again and again.

        What a process gains is given back when it is replaced, so that is no leak. A rank that is
        replaced has crashed, and is judged all the same, as is a script that others followed.
        Their workers are judged by how much of its lifetime they shared.
        """
        generation = self._longest_generation(group)
        periods: dict[int | None, tuple[float, float]] = {}
        siblings: dict[object, list[ProcessSeries]] = {}
        for series in group:
            siblings.setdefault((series.process.parent, series.process.role), []).append(series)
        long_lived, restarted = [], []
        for series in group:  # parents first
            role, length = series.process.role, series.length
            start, end = periods.get(series.process.parent, (self.start, self.end))
            if series.process.id in generation:
                start, end = float(series.x[0]), float(series.x[-1])
            periods[series.process.id], span = (start, end), end - start
            if role in ("worker", "other") and (
                (length < span / 4 and series.x[-1] < end - span / 20)
                or _is_replaced(series, siblings[series.process.parent, role])
            ):
                restarted.append(series)
            elif length >= span / 4 and (series.x[-1] >= end - span / 4 or role == "rank"):
                long_lived.append(series)
        return long_lived, restarted

    def _longest_generation(self, group: list[ProcessSeries]) -> set[int]:
        """The ids of the longest-lived rank or main process and of those that ran beside it."""
        trainers = [s for s in group if s.process.role in ("rank", "main")]
        trainers = [s for s in trainers if s.length >= self.min_length]
        if not trainers:
            return set()
        longest = max(trainers, key=lambda series: series.length)
        return {s.process.id for s in trainers if s.overlap(longest) > longest.length / 2}


def _finite(x: Array, y: Array) -> tuple[Array, Array]:
    return x[np.isfinite(y)], y[np.isfinite(y)]


def _is_replaced(series: ProcessSeries, siblings: list[ProcessSeries]) -> bool:
    """Whether one like it came after it, or lived at least half as long before it."""
    return any(
        other.x[0] > series.x[-1]
        or (other.x[-1] < series.x[0] and other.length > series.length / 2)
        for other in siblings
        if other.process.command == series.process.command or series.process.role == "worker"
    )
