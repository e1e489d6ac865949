"""Finding what grows in a job: every metric of every long-lived process, symptoms included."""

import numpy as np
from scipy import stats

from safeclient.probe._analyze.copy_on_read import find_copy_on_read
from safeclient.probe._analyze.epochs import EpochGrowth, find_epoch_growth
from safeclient.probe._analyze.fit import Array, LineFit, fit_lines
from safeclient.probe._analyze.heap import judge_heap
from safeclient.probe._analyze.last_phase import last_phase_start
from safeclient.probe._analyze.metrics import (
    METRICS,
    MIB,
    PER_CHILD,
    Growth,
    Metric,
    growth_along,
    min_rise,
)
from safeclient.probe._analyze.pools import fits_new_children, without_new_children, without_pools
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._analyze.trend import (
    MAX_STRAIGHT_MARGIN,
    MIN_SAMPLES,
    Trend,
    Uncertainty,
    find_trend,
)
from safeclient.probe._recording import Process

_MIN_READINGS = 6  # noise puts this many in rising order once in 720 times
# A new process fills the buffers of its connections and queues, by fits and starts.
_SETTLING_SECONDS, _SETTLING_BYTES = 60, 16 * MIB
_PLAIN_METRICS: tuple[Metric, ...] = ("cuda", "descriptors", "threads", "children")


def scan_job(timeline: Timeline) -> "GrowthScan":
    """Of the whole run, or else of the part before its last phase, if something grew until then."""
    whole = GrowthScan(timeline).run()
    if whole.leaks() or (until := last_phase_start(timeline)) is None:
        return whole
    earlier = Timeline(timeline.recording, until)
    if earlier.end - earlier.start < earlier.min_length:
        return whole
    scan = GrowthScan(earlier).run()
    scan.last_phase = timeline.end - until
    return scan if scan.leaks() else whole


class GrowthScan:
    """Empty until `run` is called."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.growths: list[Growth] = []
        self.uncertainties: list[tuple[Uncertainty, Metric, Process]] = []
        self.filling_pools: list[tuple[Metric, Process]] = []
        self.detectable = self.irregular = 0.0  # the largest of any heap's
        self.epoch_growth: EpochGrowth | None = None
        self.last_phase = 0.0  # seconds that were left out at the end
        self.foreign_shm = self.too_little_pss = False

    def leaks(self) -> bool:
        return any(growth.metric != "copied" for growth in self.growths)

    def run(self) -> "GrowthScan":
        group = [s for s in self.timeline.long_lived if len(s.x) >= MIN_SAMPLES]
        for series in group:
            self._scan_heap(series)
            self._scan_plain(series)
            self._scan_cuda_free(series)
            self._scan_shared(series)
        self.epoch_growth = find_epoch_growth(self.timeline)
        if group:
            self._scan_shm_files(group)
        self._withhold_start_up()
        copying, self.too_little_pss = find_copy_on_read(self.timeline)
        self.growths += copying
        return self

    def _add(self, metric: Metric, series: ProcessSeries, line: LineFit) -> None:
        self.growths.append(growth_along(line, metric, series.process))

    def _trend(self, metric: Metric, x: Array, y: Array) -> Trend:
        if not len(x):
            return Trend()
        least, min_length = min_rise(metric, y), self.timeline.min_length / 2
        return find_trend(x, y, least, min_length, max_pooled=METRICS[metric].max_pooled)

    def _withhold_start_up(self) -> None:
        for growth in list(filter(self._may_be_start_up, self.growths)):
            self.growths.remove(growth)
            self.uncertainties.append(("starting", growth.metric, growth.processes[0]))

    def _may_be_start_up(self, growth: Growth) -> bool:
        process = growth.processes[0]
        if process in self.timeline.starting:
            return True
        if not growth.band or self.timeline.by_step:
            return False
        worked = next(s.length for s in self.timeline.long_lived if s.process == process)
        is_uneven = growth.margin > MAX_STRAIGHT_MARGIN * growth.rate
        return is_uneven and worked < _SETTLING_SECONDS and growth.rate * worked < _SETTLING_BYTES

    def _scan_plain(self, series: ProcessSeries) -> None:
        trends = {
            metric: self._trend(metric, *series.readings(metric)) for metric in _PLAIN_METRICS
        }
        for metric, trend in trends.items():
            if metric in PER_CHILD and not trends["children"].line:
                trend = self._discount(metric, series, trend)
            if trend.line:
                self._add(metric, series, trend.line)
            elif trend.uncertainty:
                self.uncertainties.append((trend.uncertainty, metric, series.process))

    def _discount(self, metric: Metric, series: ProcessSeries, trend: Trend) -> Trend:
        """The trend of a count, unless pools or new children explain it.

        Where the rest rises too, the first line stays: it has the true rate.
        """
        if not (trend.line or trend.uncertainty):
            return trend
        if unpooled := without_pools(series, metric):
            rest = self._trend(metric, *unpooled)
            if not (rest.line or rest.uncertainty):
                self.filling_pools.append((metric, series.process))
                return Trend()
        if not trend.line:
            return Trend() if fits_new_children(series, metric) else trend
        rest = self._trend(metric, *without_new_children(series, metric))
        return trend if rest.line else Trend(uncertainty="few_steps")

    def _scan_heap(self, series: ProcessSeries) -> None:
        heap = judge_heap(self.timeline, series)
        self.growths += heap.growths
        if heap.uncertainty:
            self.uncertainties.append((heap.uncertainty, "heap", series.process))
        self.detectable = max(self.detectable, heap.detectable)
        self.irregular = max(self.irregular, heap.irregular)

    def _scan_cuda_free(self, series: ProcessSeries) -> None:
        x, reserved = series.readings("cuda_reserved")
        if len(x):
            least, min_length = min_rise("cuda_free", reserved), self.timeline.min_length / 2
            line = find_trend(*series.readings("cuda_free"), least, min_length).line
            if (
                line
                and (series.increase("cuda_reserved", line.x[0]) or 0) > line.rise_during(x) / 2
            ):
                self._add("cuda_free", series, line)

    def _fit_sparse(self, metric: Metric, x: Array, y: Array) -> LineFit | None:
        """For a metric that may be read too seldom for a trend. Then every reading has to rise."""
        if line := self._trend(metric, x, y).line:
            return line
        x, y = x[1:], y[1:]  # the first is start-up
        if not _MIN_READINGS <= len(x) < 2 * MIN_SAMPLES or np.ptp(x) < self.timeline.min_length:
            return None
        rates = np.diff(y) / np.diff(x)
        if rates.min() > np.median(rates) / 2 and y[-1] - y[0] >= min_rise(metric, y):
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
                if rate * (self.timeline.end - growth.since) >= METRICS["shared"].min_rise:
                    spread = 2 * float(stats.sem(rates)) if len(rates) > 1 else rate
                    margin = max(rate * growth.margin / growth.rate, spread)
                    figures = rate, rate, margin, growth.since, float(mapped[-1])
                    self.growths.append(Growth("shared", growth.processes, *figures))
                    return
        # Under torch's file_system strategy it has no descriptor either.
        if line := self._fit_sparse("shared", x, mapped):
            self._add("shared", series, line)

    def _scan_shm_files(self, group: list[ProcessSeries]) -> None:
        x, y = self.timeline.job_readings("shm_files")
        active = self.timeline.is_active(x)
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
