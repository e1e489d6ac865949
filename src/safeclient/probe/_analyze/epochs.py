"""What shows only from epoch to epoch: floors that rise, and workers that grow until replaced."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import signal

from safeclient.probe._analyze.fit import Array, LineFit, fit_levels, fit_lines, slope_since
from safeclient.probe._analyze.metrics import MIB
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._recording import Process

_MIN_EPOCHS = 4
_ALPHA = 1e-3
_MIN_WORKER_GAIN = 8 * MIB
_MAX_WORKERS_FITTED = 64


@dataclass(frozen=True)
class EpochGrowth:
    processes: tuple[Process, ...]  # those that were fitted
    gain: float  # of one worker in one epoch
    length: float  # of an epoch
    rate: float | None  # of one worker, if it is still growing when it is replaced
    at_once: int
    longest_epoch: float | None  # that fits in memory


def rising_floors(timeline: Timeline, series: ProcessSeries, min_rise: float) -> LineFit | None:
    """The line through the lowest use in each epoch, if it rises. The first epoch is warm-up."""
    x, y = series.readings("in_use")
    for cuts in (_worker_starts(timeline, series), _peaks(x, y)):
        *epochs, unfinished = np.split(np.arange(len(x)), np.searchsorted(x, cuts))
        lowest = [epoch[np.argmin(y[epoch])] for epoch in epochs[1:] if len(epoch)]
        if len(lowest) < _MIN_EPOCHS:
            continue
        at, floors = x[lowest], y[lowest]
        # By the epoch's number: where in its epoch a floor was seen is chance.
        line = fit_levels(np.linspace(at[0], at[-1], len(at)), floors, len(at))
        length, half = float(np.ptp(at)), len(at) // 2
        later = (floors[-1] - floors[half]) / (line.x[-1] - line.x[half])
        last = (floors[-1] - floors[-2]) / (line.x[-1] - line.x[-2])
        to_the_end = x[-1] - at[-1] < 2.5 * length / (len(at) - 1) and length > np.ptp(x) / 3
        steady = later > 0.8 * line.slope and last > line.slope / 2
        # The last epoch may not have reached its floor, which can only be lower.
        so_far = y[unfinished].min(initial=np.inf) - floors[-1]
        steady &= so_far > 0.6 * line.slope * length / (len(at) - 1)
        if to_the_end and steady and line.slope > max(line.margin(_ALPHA), min_rise / length):
            return line
    return None


def rises_in_few_epochs(timeline: Timeline, series: ProcessSeries, min_rise: float) -> bool:
    """Whether each of the last two epochs added to the use, in a run of too few to fit a line."""
    x, y = series.readings("in_use")
    epochs = np.split(y, np.searchsorted(x, _worker_starts(timeline, series)))
    levels = [np.median(epoch) for epoch in epochs if len(epoch) >= 4]
    if not 3 <= len(levels) <= _MIN_EPOCHS + 1:
        return False
    earlier, later = np.diff(levels[-3:])
    return bool(min(earlier, later) >= min_rise and later > 0.6 * earlier)


def _worker_starts(timeline: Timeline, series: ProcessSeries) -> Array:
    """When its training workers were started afresh. Those of a validation live less long."""
    workers = [s for s in timeline.restarted if s.process.parent == series.process.id]
    longest = max((worker.length for worker in workers), default=0)
    starts = np.unique([worker.x[0] for worker in workers if worker.length > longest / 2])
    return np.asarray(starts[np.diff(starts, prepend=-np.inf) > longest / 3], float)


def _peaks(x: Array, y: Array) -> Array:
    """Those of a sawtooth, for epochs that nothing else marks."""
    fall = np.max(np.maximum.accumulate(y) - y)
    return np.asarray(x[signal.find_peaks(y, prominence=max(fall / 2, MIB))[0]])


def find_epoch_growth(timeline: Timeline) -> EpochGrowth | None:
    """Of workers that are replaced, and so give back what they gained."""
    workers = [s for s in timeline.restarted if s.process.role == "worker" and len(s.x) >= 4]
    longest = max((worker.length for worker in workers), default=0)
    workers = [worker for worker in workers if worker.length > longest / 2]
    fitted = workers[:: len(workers) // _MAX_WORKERS_FITTED + 1]
    gaining = [s for s in fitted if (s.increase("heap") or 0) > _MIN_WORKER_GAIN]
    if not gaining:
        return None
    rates = [rate for rate in map(_steady_rate, gaining) if rate]
    steady = len(rates) >= len(gaining) / 2
    share = (len(rates) if steady else len(gaining)) / len(fitted)
    alive = (sum(s.x[0] <= np.mean(w.x) <= s.x[-1] for s in workers) for w in fitted)
    at_once = max(round(max(alive) * share), 1)
    rate = float(np.median(rates)) if steady else None
    return EpochGrowth(
        processes=tuple(series.process for series in gaining),
        gain=float(np.median([series.increase("heap") or 0 for series in gaining])),
        length=float(np.median([series.length for series in gaining])),
        rate=rate,
        at_once=at_once,
        longest_epoch=rate and _longest_epoch(timeline, workers, rate * at_once),
    )


def _steady_rate(worker: ProcessSeries) -> float | None:
    """None if its growth dies away, as when it starts up or fills a buffer."""
    x, y = worker.readings("heap")
    x, y = x[1:-1], y[1:-1]  # it is starting, and it is exiting
    for line in fit_lines(x, y)[:1]:
        late = slope_since(x, y, min(x[-1] - np.ptp(x) / 3, x[-4]))
        if late > line.slope / 2 and line.slope * worker.length > _MIN_WORKER_GAIN:
            return line.slope
    return None


def _longest_epoch(timeline: Timeline, workers: list[ProcessSeries], rate: float) -> float | None:
    """The age of the workers at the last reading of free memory, and the time until it is gone."""
    x, left = timeline.job_readings("memory_left")
    for at, free in itertools.islice(zip(x[::-1], left[::-1], strict=True), 64):
        if ages := [at - worker.x[0] for worker in workers if worker.x[0] <= at <= worker.x[-1]]:
            return float(min(ages) + free / rate)
    return None
