"""A recording as arrays, and the part of it in which each process can be judged."""

from dataclasses import dataclass

import numpy as np

from safeclient.probe._lines import Array
from safeclient.probe._recording import COLUMNS, Process, Recording

_SHORTEST_SECONDS = 15.0
_SHORTEST_STEPS = 29.0  # from the first of 30 to the last
_SHUTDOWN = 0.04  # of the run
_FIXED_IN_SHUTDOWN = ("heap", "shared", "descriptors", "threads", "children")
_START_UP = 120  # in a run this short, workers that come only near the end mean a slow start


@dataclass(frozen=True)
class Life:
    process: Process
    x: Array
    table: Array

    @property
    def length(self) -> float:
        return float(self.x[-1] - self.x[0])

    def column(self, name: str) -> Array:
        """Besides the recorded ones, `heap` is anonymous memory with what was swapped out."""
        if name == "heap":
            return self.column("anon") + self.column("swap")
        if name == "rss":
            return self.column("anon") + self.column("file") + self.column("shared")
        return self.table[:, COLUMNS.index(name)]

    def series(self, name: str) -> tuple[Array, Array]:
        values = self.column(name)
        known = np.isfinite(values)
        return self.x[known], values[known]

    def gain(self, name: str, since: float = -np.inf) -> float | None:
        """The change up to the end, from the last reading at or before `since`."""
        x, y = self.series(name)
        first = max(int(np.searchsorted(x, since, "right")) - 1, 0)
        return float(y[-1] - y[first]) if len(y) - first >= 2 else None

    def overlap(self, other: "Life") -> float:
        return float(min(self.x[-1], other.x[-1]) - max(self.x[0], other.x[0]))

    def between(self, start: float, end: float) -> "Life | None":
        inside = (self.x >= start) & (self.x <= end)
        return Life(self.process, self.x[inside], self.table[inside]) if inside.any() else None

    def before_shutdown(self) -> "Life":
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
        return Life(self.process, self.x[:cut], self.table[:cut])


class Timeline:
    """`x` counts steps if the job reported any, and seconds otherwise."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.by_step = any(sample.step for sample in recording.samples)
        self.shortest = _SHORTEST_STEPS if self.by_step else _SHORTEST_SECONDS  # for a verdict
        samples = [s for s in recording.samples if s.ids and (s.step or not self.by_step)]
        by_x = {float(s.step or 0) if self.by_step else s.time: s for s in samples}
        self.x: Array = np.array(sorted(by_x))
        self._samples = [by_x[x] for x in self.x]
        self.lives = self._split_by_process()
        self.start, self.end = self._working_phase() if self.lives else (0.0, 0.0)
        working = [part for life in self.lives if (part := life.between(self.start, self.end))]
        lasting, self.restarted = self._sort_by_fate(working)
        self.lasting = [life.before_shutdown() for life in lasting]

    def seconds(self, since: float, until: float) -> float:
        times = [sample.time for sample in self._samples]
        return float(np.ptp(np.interp((since, until), self.x, times))) if times else 0.0

    def job_series(self, name: str) -> tuple[Array, Array]:
        values = np.array([sample.job.get(name, np.nan) for sample in self._samples])
        known = np.isfinite(values)
        return self.x[known], values[known]

    def latest(self, name: str) -> float | None:
        x, values = self.job_series(name)
        values = values[x <= self.end]
        return float(values[-1]) if len(values) else None

    def total(
        self, name: str, lives: list[Life] | None = None, whole: bool = False
    ) -> tuple[Array, Array]:
        """A column summed over processes, wherever any of them has it, or all if `whole`."""
        lives = self.lives if lives is None else lives
        sums, counts = np.zeros(len(self.x)), np.zeros(len(self.x))
        for life in lives:
            x, values = life.series(name)
            at = np.searchsorted(self.x, x)
            sums[at] += values
            counts[at] += 1
        known = counts >= (len(lives) if whole else 1)
        return self.x[known], sums[known]

    def _split_by_process(self) -> list[Life]:
        if not self._samples:
            return []
        ids = np.concatenate([np.asarray(sample.ids) for sample in self._samples])
        table = np.concatenate([np.asarray(sample.values) for sample in self._samples])
        table = table.reshape(-1, len(COLUMNS))
        x = np.repeat(self.x, [len(sample.ids) for sample in self._samples])
        order = np.argsort(ids, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
        processes = self.recording.processes
        return [Life(processes[int(ids[rows[0]])], x[rows], table[rows]) for rows in groups]

    def _working_phase(self) -> tuple[float, float]:
        """From the first rank or worker to the last: before is start-up, and after is shutdown."""
        first, last = float(self.x[0]), float(self.x[-1])
        start, end, span = first, last, last - first
        for role in ("rank", "worker"):
            # A subprocess looks like a forked worker in the instant before its exec.
            lives = [life for life in self.lives if life.process.role == role and len(life.x) > 1]
            if lives:
                born, gone = min(life.x[0] for life in lives), max(life.x[-1] for life in lives)
                # One that is forked now and then, to save a checkpoint, does not mark the work.
                present = np.isin(self.x, np.concatenate([life.x for life in lives]))
                usual = np.diff(self.x)[present[:-1]].sum() > (last - born) / 2
                timely = gone > last - span / 4 and (born < last - span / 4 or span < _START_UP)
                if timely and (usual or role == "rank"):
                    start, end = max(start, float(born)), min(end, float(gone))
        if (self.recording.ending or {}).get("exited"):
            end -= _SHUTDOWN * min(end - start, 60.0)
        return start, end

    def _sort_by_fate(self, lives: list[Life]) -> tuple[list[Life], list[Life]]:
        """Those that were there to the end, and those that are replaced again and again.

        What a process gains is given back when it is replaced, so that is no leak. A rank that is
        replaced has crashed, and is judged all the same, as is a script that others followed.
        Their workers are judged by how much of that life they shared.
        """
        leading = self._longest_generation(lives)
        stretches: dict[int | None, tuple[float, float]] = {}
        kin: dict[object, list[Life]] = {}
        for life in lives:
            kin.setdefault((life.process.parent, life.process.role), []).append(life)
        lasting, restarted = [], []
        for life in lives:  # parents first
            role, length = life.process.role, life.length
            start, end = stretches.get(life.process.parent, (self.start, self.end))
            if life.process.id in leading:
                start, end = float(life.x[0]), float(life.x[-1])
            stretches[life.process.id], span = (start, end), end - start
            if role in ("worker", "other") and (
                (length < span / 4 and life.x[-1] < end - span / 20)
                or _takes_turns(life, kin[life.process.parent, role])
            ):
                restarted.append(life)
            elif length >= span / 4 and (life.x[-1] >= end - span / 4 or role == "rank"):
                lasting.append(life)
        return lasting, restarted

    def _longest_generation(self, lives: list[Life]) -> set[int]:
        """The ids of the longest-lived rank or main process and of those that ran beside it."""
        heads = [
            life
            for life in lives
            if life.process.role in ("rank", "main") and life.length >= self.shortest
        ]
        if not heads:
            return set()
        longest = max(heads, key=lambda life: life.length)
        return {life.process.id for life in heads if life.overlap(longest) > longest.length / 2}


def _takes_turns(life: Life, kin: list[Life]) -> bool:
    """Whether one like it came after it, or lived at least half as long before it."""
    return any(
        other.x[0] > life.x[-1] or (other.x[-1] < life.x[0] and other.length > life.length / 2)
        for other in kin
        if other.process.command == life.process.command or life.process.role == "worker"
    )
