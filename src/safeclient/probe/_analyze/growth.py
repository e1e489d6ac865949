"""Finding what grows in a job: every metric of every long-lived process, symptoms included."""

import numpy as np
from scipy import stats

from safeclient.probe._analyze.copy_on_read import find_copy_on_read
from safeclient.probe._analyze.fit import Array, LineFit, fit_lines
from safeclient.probe._analyze.metrics import METRICS, Growth, Metric
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._analyze.trend import MIN_SAMPLES, Trend, Uncertainty, find_trend
from safeclient.probe._recording import Process

# Of a heap. Healthy ranks and workers under glibc's malloc were seen to gain up to an eighth.
FRAGMENTATION_SHARE = 0.15
# The line is the tightest of several, so a 95% interval takes a smaller alpha than 2.5%.
_INTERVAL_ALPHA = 0.002
_MIN_READINGS = 6  # noise puts this many in rising order once in 720 times
_PLAIN_METRICS: tuple[Metric, ...] = ("heap", "cuda", "descriptors", "threads", "children")


class GrowthScan:
    """Empty until `run` is called."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.growths: list[Growth] = []
        self.uncertainties: list[tuple[Uncertainty, Metric, Process]] = []
        self.detectable = self.fragmentation = 0.0  # the largest of any heap's `Trend`
        self.foreign_shm = self.too_little_pss = False

    def run(self) -> "GrowthScan":
        group = [s for s in self._timeline.long_lived if len(s.x) >= MIN_SAMPLES]
        for series in group:
            for metric in _PLAIN_METRICS:
                trend = self._trend(metric, *series.readings(metric))
                if trend.line:
                    self._add(metric, series, trend.line)
                elif trend.uncertainty:
                    self.uncertainties.append((trend.uncertainty, metric, series.process))
                if metric == "heap":
                    self.detectable = max(self.detectable, trend.detectable)
                    self.fragmentation = max(self.fragmentation, trend.fragmentation)
            self._scan_shared(series)
        if group:
            self._scan_shm_files(group)
        copying, self.too_little_pss = find_copy_on_read(self._timeline)
        self.growths += copying
        return self

    def _add(self, metric: Metric, series: ProcessSeries, line: LineFit) -> None:
        rates = line.slope, line.slope, line.margin(_INTERVAL_ALPHA)
        since, level = float(line.x[0]), float(line.levels[-1])
        self.growths.append(Growth(metric, (series.process,), *rates, since, level))

    def _trend(self, metric: Metric, x: Array, y: Array) -> Trend:
        if len(x) < MIN_SAMPLES:
            return Trend()
        # A process on its way out frees everything, which says nothing about its floor.
        ending = y[::-1][: max(len(y) // 20, 1)]
        last = len(y) - int(np.argmax(ending >= np.median(y[-len(y) // 5 :])))
        min_rise = _min_rise(metric, y)
        if metric == "heap" and self._timeline.recording.insights:
            min_rise *= 4  # the agent of --explain fragments the heap by itself
        fragmentation = FRAGMENTATION_SHARE * float(np.median(y)) if metric == "heap" else 0.0
        min_length = self._timeline.min_length / 2
        return find_trend(x[:last], y[:last], min_rise, min_length, fragmentation)

    def _fit_sparse(self, metric: Metric, x: Array, y: Array) -> LineFit | None:
        """For a metric that may be read too seldom for a trend. Then every reading has to rise."""
        if line := self._trend(metric, x, y).line:
            return line
        x, y = x[1:], y[1:]  # the first is start-up
        if not _MIN_READINGS <= len(x) < 2 * MIN_SAMPLES or np.ptp(x) < self._timeline.min_length:
            return None
        rates = np.diff(y) / np.diff(x)
        if rates.min() > np.median(rates) / 2 and y[-1] - y[0] >= _min_rise(metric, y):
            return next(iter(fit_lines(x, y)), None)
        return None

    def _scan_shared(self, series: ProcessSeries) -> None:
        x, mapped = series.readings("shared_mapped")
        # Growth counts only if more is mapped: reading through a fixed block raises RSS too.
        if line := self._trend("shared", *series.readings("shared")).line:
            increase = series.increase("shared_mapped", line.x[0])
            if increase is None or increase > line.rise_during(x) / 2:
                self._add("shared", series, line)
                return
        # A batch that is kept but never read is mapped but not resident, and has a descriptor.
        for growth in self.growths:
            if (growth.metric, growth.processes) == ("descriptors", (series.process,)):
                late = x >= max(x[x <= growth.since], default=growth.since)
                rates = np.diff(mapped[late]) / np.diff(x[late])
                rate = float(np.quantile(rates, 0.5, method="lower")) if len(rates) else 0.0
                if rate * (self._timeline.end - growth.since) >= METRICS["shared"].min_rise:
                    spread = 2 * float(stats.sem(rates)) if len(rates) > 1 else rate
                    margin = max(rate * growth.margin / growth.rate, spread)
                    figures = rate, rate, margin, growth.since, float(mapped[-1])
                    self.growths.append(Growth("shared", growth.processes, *figures))
                    return
        # Under torch's file_system strategy it has no descriptor either.
        if line := self._fit_sparse("shared", x, mapped):
            self._add("shared", series, line)

    def _scan_shm_files(self, group: list[ProcessSeries]) -> None:
        x, y = self._timeline.job_readings("shm_files")
        active = self._timeline.is_active(x)
        if not (line := self._fit_sparse("shm_files", x[active], y[active])):
            return
        # Whoever filled the files wrote at least that much. A dead child's writes go to its parent.
        # Page faults count as writes, except for those that went into a leaking heap.
        heaps = {g.processes[0].id: g.rate / line.slope for g in self.growths if g.metric == "heap"}
        shares = {}  # what each process wrote, as a share of what the files gained
        for series in group:
            if (written := series.increase("written", line.x[0])) is not None:
                share = written / max(line.rise_during(series.readings("written")[0]), 1)
                shares[series.process.id] = max(share - heaps.get(series.process.id, 0), 0)
        if shares and sum(shares.values()) < 0.5:
            self.foreign_shm = True
            return
        writers = [s for s in group if shares.get(s.process.id, 0) >= 0.5 / len(group)] or group
        likeliest = min(writers, key=lambda s: abs(np.log(shares.get(s.process.id) or 1)))
        self._add("shm_files", likeliest, line)


def _min_rise(metric: Metric, y: Array) -> float:
    return max(METRICS[metric].min_rise, METRICS[metric].min_share * float(np.median(y)))
