"""Finding what grows in a job: every counter of every lasting process, before any is blamed."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from scipy import stats

from safeclient.probe._lines import Array, Line, fit_lines
from safeclient.probe._recording import Process
from safeclient.probe._timeline import Life, Timeline
from safeclient.probe._trend import FEWEST_SAMPLES, Doubt, Trend, find_trend

MIB = 2**20
# Of a heap. Healthy ranks and workers under glibc's malloc were seen to gain up to an eighth.
CREEP = 0.15
# The line is the tightest of several, so a 95% interval takes a smaller chance than 2.5%.
_TAIL_CHANCE = 0.002
_FEWEST_READINGS = 6  # noise puts this many in rising order once in 720 times

Kind = Literal[
    "heap", "cuda", "shared", "shm_files", "descriptors", "threads", "children", "copied"
]

# The smallest rise that counts: an amount, and a share of what is there already. The amounts are
# a few of the steps that healthy programs take: allocator arenas, pooled connections and threads.
_LEAST: dict[Kind, tuple[float, float]] = {
    "heap": (4 * MIB, 0.03),
    "cuda": (4 * MIB, 0.02),
    "shared": (4 * MIB, 0.02),
    "shm_files": (4 * MIB, 0.02),
    "descriptors": (6, 0.1),
    "threads": (5, 0.1),
    "children": (4, 0.1),
}


@dataclass(frozen=True)
class Growth:
    kind: Kind
    processes: tuple[Process, ...]  # the fastest first
    rate: float  # of them all
    fastest: float
    margin: float
    since: float
    level: float  # at the end


@dataclass
class Survey:
    growths: list[Growth] = field(default_factory=list)
    doubts: list[tuple[Doubt, Kind, Process]] = field(default_factory=list)
    detectable: float = 0.0
    crept: float = 0.0
    foreign_shm: bool = False


def survey(timeline: Timeline) -> Survey:
    found = Survey()
    lives = [life for life in timeline.lasting if len(life.x) >= FEWEST_SAMPLES]
    kinds: tuple[Kind, ...] = ("heap", "cuda", "descriptors", "threads", "children")
    for life in lives:
        for kind in kinds:
            trend = _judge(timeline, kind, *life.series(kind))
            _note(found, trend, kind, life)
            if kind == "heap":
                found.detectable = max(found.detectable, trend.detectable)
                found.crept = max(found.crept, trend.crept)
        _survey_shared(timeline, life, found)

    if lives:
        _survey_shm_files(timeline, lives, found)
    return found


def _judge(timeline: Timeline, kind: Kind, x: Array, y: Array) -> Trend:
    if len(x) < FEWEST_SAMPLES:
        return Trend()
    # A process on its way out frees everything, which says nothing about its floor.
    last = len(y) - int(np.argmax(y[::-1][: max(len(y) // 20, 1)] >= np.median(y[-len(y) // 5 :])))
    least = _least(kind, y)
    if kind == "heap" and timeline.recording.insights:
        least *= 4  # the agent of --explain fragments the heap by itself
    creep = CREEP * float(np.median(y)) if kind == "heap" else 0.0
    return find_trend(x[:last], y[:last], least, timeline.shortest / 2, creep)


def _line_of_costly(timeline: Timeline, kind: Kind, x: Array, y: Array) -> Line | None:
    """For a counter that may be read too seldom for a trend. Then every reading has to rise."""
    if line := _judge(timeline, kind, x, y).line:
        return line
    x, y = x[1:], y[1:]  # the first is start-up
    if not _FEWEST_READINGS <= len(x) < 2 * FEWEST_SAMPLES or x[-1] - x[0] < timeline.shortest:
        return None
    rates = np.diff(y) / np.diff(x)
    if rates.min() > np.median(rates) / 2 and y[-1] - y[0] >= _least(kind, y):
        return next(iter(fit_lines(x, y)), None)
    return None


def _least(kind: Kind, y: Array) -> float:
    amount, share = _LEAST[kind]
    return max(amount, share * float(np.median(y)))


def _note(found: Survey, trend: Trend, kind: Kind, life: Life) -> None:
    if line := trend.line:
        rates = line.slope, line.slope, line.margin(_TAIL_CHANCE)
        since, level = float(line.x[0]), float(line.levels[-1])
        found.growths.append(Growth(kind, (life.process,), *rates, since, level))
    elif trend.doubt:
        found.doubts.append((trend.doubt, kind, life.process))


def _survey_shared(timeline: Timeline, life: Life, found: Survey) -> None:
    # Growth counts only if more is mapped: reading through a fixed block raises RSS too.
    if line := _judge(timeline, "shared", *life.series("shared")).line:
        gain = life.gain("shared_mapped", line.x[0])
        if gain is None or gain > _rise(line, life.series("shared_mapped")[0]) / 2:
            _note(found, Trend(line), "shared", life)
            return
    # A batch that is kept but never read is mapped without being resident, and has a descriptor.
    x, mapped = life.series("shared_mapped")
    for growth in list(found.growths):
        if (growth.kind, growth.processes) == ("descriptors", (life.process,)):
            late = x >= max(x[x <= growth.since], default=growth.since)
            rates = np.diff(mapped[late]) / np.diff(x[late])
            rate = float(np.quantile(rates, 0.5, method="lower")) if len(rates) else 0.0
            if rate * (timeline.end - growth.since) >= _LEAST["shared"][0]:
                spread = 2 * float(stats.sem(rates)) if len(rates) > 1 else rate
                margin = max(rate * growth.margin / growth.rate, spread)
                figures = rate, rate, margin, growth.since, float(mapped[-1])
                found.growths.append(Growth("shared", growth.processes, *figures))
                return
    # Under torch's file_system strategy it has no descriptor either.
    _note(found, Trend(_line_of_costly(timeline, "shared", x, mapped)), "shared", life)


def _survey_shm_files(timeline: Timeline, lives: list[Life], found: Survey) -> None:
    x, y = timeline.job_series("shm_files")
    working = (x >= timeline.start) & (x <= timeline.end)
    line = _line_of_costly(timeline, "shm_files", x[working], y[working])
    if not line:
        return
    # Whoever filled the files wrote at least that much. A dead child's writes go to its parent.
    # Page faults count as writes, except for those that went into a leaking heap.
    heaps = {g.processes[0].id: g.rate / line.slope for g in found.growths if g.kind == "heap"}
    pace = {
        life.process.id: max(written - heaps.get(life.process.id, 0), 0)
        for life in lives
        if (written := _pace(life, "written", line)) is not None
    }
    if pace and sum(pace.values()) < 0.5:
        found.foreign_shm = True
        return
    share = 0.5 / len(lives)
    writers = [life for life in lives if pace.get(life.process.id, 0) >= share] or lives
    likeliest = min(writers, key=lambda life: abs(np.log(pace.get(life.process.id) or 1)))
    _note(found, Trend(line), "shm_files", likeliest)


def _pace(life: Life, column: str, line: Line) -> float | None:
    """How fast a column rises, as a share of the line's slope."""
    gain = life.gain(column, line.x[0])
    return None if gain is None else gain / max(_rise(line, life.series(column)[0]), 1)


def _rise(line: Line, readings: Array) -> float:
    """What the line gains while both it and the readings last."""
    if not len(readings):
        return 0.0
    return float(line.slope * (min(line.x[-1], readings[-1]) - max(line.x[0], readings[0])))
