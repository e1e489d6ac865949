"""Judging one process's heap: the bytes in use, the allocators' free space, and the rest."""

from dataclasses import dataclass, field, replace

import numpy as np

from safeclient.probe._analyze.epochs import rises_in_few_epochs, rising_floors
from safeclient.probe._analyze.fit import LineFit, fit_levels, fit_lines, slope_since
from safeclient.probe._analyze.metrics import METRICS, MIB, Growth, Metric, growth_along, min_rise
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._analyze.trend import MIN_SAMPLES, Uncertainty, find_trend, refills

# Bytes in use are exact, so less counts: this much, and the heap's usual share in an hour.
_MIN_RISE_IN_USE = 3 * MIB
_HOUR = 3600
# In a large heap a share is much memory, so in a short run the other bands need no more than this.
_AMPLE_RISE: dict[Metric, float] = {"heap": 64 * MIB, "free": 256 * MIB}
_MAX_GAP, _MAX_FINAL_GAP = 0.2, 0.12  # in an agent's readings, as shares of the run
# Of a heap that is seen only as RSS. Healthy ones were seen to gain up to an eighth in free space.
_MAX_IRREGULAR_SHARE = 0.15


@dataclass
class HeapTrend:
    growths: list[Growth] = field(default_factory=list)
    uncertainty: Uncertainty | None = None
    detectable: float = 0.0
    irregular: float = 0.0


def has_agent(series: ProcessSeries) -> bool:
    """Whether its agent reported often enough, and to the end."""
    x = series.readings("in_use")[0]
    enough = min(2 * MIN_SAMPLES, max(len(series.x) // 2, MIN_SAMPLES))
    return len(x) >= enough and bool(
        np.ptp(x) >= 0.7 * series.length
        and np.diff(x).max() <= _MAX_GAP * series.length
        and series.x[-1] - x[-1] <= _MAX_FINAL_GAP * series.length
    )


def judge_heap(timeline: Timeline, series: ProcessSeries) -> HeapTrend:
    if has_agent(series):
        return _Bands(timeline, series).judge()
    x, heap = series.readings("heap")
    max_irregular = _MAX_IRREGULAR_SHARE * float(np.median(heap))
    trend = find_trend(x, heap, min_rise("heap", heap), timeline.min_length / 2, max_irregular)
    growths = [growth_along(trend.line, "heap", series.process)] if trend.line else []
    return HeapTrend(growths, trend.uncertainty, trend.detectable, trend.irregular)


class _Bands:
    def __init__(self, timeline: Timeline, series: ProcessSeries) -> None:
        self._timeline = timeline
        self._series = series
        self._heap = series.readings("heap")[1]
        self._min_length = timeline.min_length / 2

    def judge(self) -> HeapTrend:
        series, process = self._series, self._series.process
        least = self._min_rise("heap", _MIN_RISE_IN_USE)
        trend = find_trend(*series.readings("in_use"), least, self._min_length)
        result = HeapTrend(uncertainty=trend.uncertainty, detectable=trend.detectable)
        in_use = trend.line or rising_floors(self._timeline, series, least)
        other, uncertainty = self._resident_trend("other", self._min_rise("heap"))
        free = self._fragmentation()
        if not (in_use or other or free):
            in_use, other = self._attribute_resident_growth()
        if not in_use and rises_in_few_epochs(self._timeline, series, least):
            uncertainty = "few_epochs"
        if in_use and self._awaits_collection(in_use):
            in_use, uncertainty = None, "garbage"
        if other and self._is_first_touch(other):
            other, uncertainty = None, "untouched"

        if in_use and other:
            whole = growth_along(in_use, "heap", process, "not_free")
            part, rate = growth_along(other, "heap", process), in_use.slope + other.slope
            margin = whole.margin + part.margin
            result.growths.append(replace(whole, rate=rate, fastest_rate=rate, margin=margin))
        elif in_use:
            # What is allocated and never written to takes no memory, and "other" falls by as much.
            is_resident = self._slope("other", in_use) > -0.9 * in_use.slope
            growth = growth_along(in_use, "heap", process, "in_use")
            result.growths.append(replace(growth, is_resident=is_resident))
        elif other:
            result.growths.append(growth_along(other, "heap", process, "other"))
        if free:
            result.growths.append(growth_along(free, "free", process))
        result.uncertainty = None if result.growths else result.uncertainty or uncertainty
        return result

    def _min_rise(self, metric: Metric, ample: float | None = None) -> float:
        """The metric's usual share in the run, or else an `ample` rise and that share an hour."""
        hours = self._timeline.seconds(self._series.x[0], self._series.x[-1]) / _HOUR
        hourly = METRICS[metric].min_share * float(np.median(self._heap)) * hours
        return min(min_rise(metric, self._heap), max(ample or _AMPLE_RISE[metric], hourly))

    def _slope(self, column: str, line: LineFit) -> float:
        return slope_since(*self._series.readings(column), line.x[0])

    def _resident_trend(
        self, column: str, least: float
    ) -> tuple[LineFit | None, Uncertainty | None]:
        x, y = self._series.readings(column)
        trend = find_trend(x, y, least, self._min_length)
        if line := trend.line:
            return line if self._is_resident(line, least) else None, None
        notable = np.ptp(y[len(y) // 6 :]) > max(least, np.median(self._heap) / 10)
        rising = slope_since(*self._series.readings("heap"), x[len(x) // 2]) * np.ptp(x) > least
        return None, trend.uncertainty if notable and rising else None

    def _fragmentation(self) -> LineFit | None:
        """It comes in bursts with long pauses between, so a large rise need not be steady."""
        least = self._min_rise("free")
        if line := self._resident_trend("free", least)[0]:
            return line
        x, free = self._series.readings("free")
        quarters = np.array_split(np.flatnonzero(x >= x[0] + np.ptp(x) / 10), 4)
        at, levels = (np.array([np.median(v[part]) for part in quarters]) for v in (x, free))
        rises = np.diff(levels)
        if rises.sum() < 1.5 * least or rises.min() < rises.sum() / 8:
            return None
        line = fit_levels(at, levels, len(at))
        ongoing = slope_since(x, free, x[quarters[-1][0]]) > line.slope / 4
        return line if ongoing and self._is_resident(line, least) else None

    def _is_resident(self, line: LineFit, least: float) -> bool:
        """A band's rise counts only if it takes memory, not if it comes from another band."""
        gain = self._slope("heap", line) - max(self._slope("in_use", line), 0)
        return bool(gain > max(line.slope / 2, least / float(np.ptp(line.x))))

    def _awaits_collection(self, line: LineFit) -> bool:
        """Whether Python's objects rose since a full collection that freed a like amount."""
        x, collections = self._series.readings("full_collections")
        before = np.flatnonzero(np.diff(collections))
        if not len(before) or x[before[-1]] > line.x[len(line.x) // 4]:
            return False
        # A reading has the floor since the last one, so the fall may show a reading later.
        around = self._series.readings("in_use")[1][before[-1] : before[-1] + 3]
        of_objects = self._slope("python_used", line) > line.slope / 20
        return of_objects and bool(around[0] - around.min() > line.slope * np.ptp(line.x) / 4)

    def _attribute_resident_growth(self) -> tuple[LineFit | None, LineFit | None]:
        """RSS is smoother than its bands, and may show what none of them does by itself."""
        x, least = self._series.readings("heap")[0], self._min_rise("heap")
        if not (line := find_trend(x, self._heap, least, self._min_length).line):
            return None, None
        slopes = {band: self._slope(band, line) for band in ("in_use", "free", "other")}
        band = max(slopes, key=slopes.__getitem__)
        x, y = self._series.readings(band)
        fits = fit_lines(x[x >= line.x[0]], y[x >= line.x[0]])
        fit = fits[0] if fits and slopes[band] > max(line.slope / 2, fits[0].margin(0.02)) else None
        length = float(x[-1] - line.x[0])
        if fit and refills(x, y, length, fit.slope * length):
            return None, None
        return fit if band == "in_use" else None, fit if band == "other" else None

    def _is_first_touch(self, other: LineFit) -> bool:
        """Memory that malloc handed out earlier becomes resident when it is first written to."""
        return other.levels[0] < 0 and self._slope("other_mapped", other) < other.slope / 2
