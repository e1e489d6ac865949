"""The page's charts, as SVG images. No text of the job's goes into them."""

import base64
import io
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from safeclient.probe._analyze.fit import Array
from safeclient.probe._analyze.heap import has_agent
from safeclient.probe._analyze.metrics import METRICS, MIB, Band, Growth, Metric
from safeclient.probe._analyze.notes import warm_up_end
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._render.process_table import label, sort_key

_BLUE, _ORANGE, _GREY, _RED, _GREEN = "#4878a8", "#e8a33d", "#c3c9d1", "#c0392b", "#3d8f62"
_BAND_NAMES = {"in_use": "in use", "other": "other memory", "not_free": "in use and other"}
_MAX_PANELS = 17
_MAX_HEAPS = 3
_MAX_POINTS_PER_PANEL = 4000


class Charts:
    """Each method returns a `data:` URL."""

    def __init__(self, timeline: Timeline, growths: list[Growth], judged_until: float) -> None:
        self._timeline = timeline
        self._growths = growths
        self._judged_until = judged_until
        self._warm = warm_up_end(timeline)

    def by_kind(self) -> str:
        timeline = self._timeline
        figure = Figure((11, 3.1), layout="constrained")
        kinds = {"pss_anon": "anonymous", "pss_shared": "shared", "pss_file": "mapped files"}
        x = timeline.total("pss_anon")[0]
        layers = [timeline.total(column)[1] / MIB for column in kinds]
        has_pss = len(x) > 1  # a quick loop reads it only once
        axes = self._prepare(figure.subplots(), f"Whole job, MiB ({'PSS' if has_pss else 'RSS'})")
        if has_pss:
            axes.stackplot(x, layers, labels=kinds.values(), colors=(_BLUE, _ORANGE, _GREY))
        others = {
            "RSS, summed": (*timeline.total("rss"), "#7b8490", ":"),
            "swap": (*timeline.total("swap"), "#8e5aa8", "-"),
            "CUDA": (*timeline.total("cuda"), _GREEN, "-"),
            "files in /dev/shm": (*timeline.job_readings("shm_files"), "#8a5a2b", "-"),
        }
        for name, (x, y, colour, style) in others.items():
            if y.max(initial=0) >= MIB:
                axes.plot(x, y / MIB, style, color=colour, label=name, linewidth=1.2)
        limit = timeline.latest("cgroup_limit")
        if limit and limit / MIB < 2 * axes.get_ylim()[1]:
            axes.axhline(limit / MIB, color=_RED, label="cgroup's limit")
        axes.axvspan(timeline.x[0], self._warm, color="#000", alpha=0.06, lw=0, label="warm-up")
        axes.set_ylim(bottom=0)
        figure.legend(loc="outside right center", frameon=False, fontsize=9)
        return _data_url(figure)

    def by_band(self) -> str | None:
        """In use, free and other: for the processes that grow, then the largest of each role."""
        fastest = [growth.processes[0] for growth in self._growths]
        group = [s for s in self._timeline.series if s.process.role != "launcher" and has_agent(s)]
        group.sort(
            key=lambda s: (s.process not in fastest, -s.length * np.median(s.column("heap")))
        )
        shown: dict[object, ProcessSeries] = {}
        for series in group:
            process = series.process
            shown.setdefault(process if process in fastest else process.role, series)
        if not shown:
            return None
        heaps = list(shown.values())[:_MAX_HEAPS]
        figure = Figure((11, 2.6), layout="constrained")
        for number, series in enumerate(heaps, 1):
            title = f"{label(series).capitalize()} (pid {series.process.pid}): heap, MiB"
            axes = self._prepare(figure.add_subplot(1, len(heaps), number), title, shade=True)
            x = series.readings("in_use")[0]
            bands = [series.readings(band)[1].clip(0) / MIB for band in ("in_use", "free", "other")]
            axes.stackplot(
                x, bands, labels=("in use", "free", "other"), colors=(_BLUE, _ORANGE, _GREY)
            )
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        return _data_url(figure)

    def by_process(self) -> str:
        """First what grows, then a panel for each rank with its workers."""
        by_rank: dict[int, list[ProcessSeries]] = {}
        for series in sorted(self._timeline.series, key=sort_key):
            by_rank.setdefault(sort_key(series)[0], []).append(series)
        others = [growth for growth in self._growths if growth.metric != "heap" or growth.band][:6]
        flagged = {process.rank for growth in self._growths for process in growth.processes}
        ranks = sorted(sorted(by_rank, key=lambda rank: rank not in flagged)[:_MAX_PANELS])
        columns = min(len(others) + len(ranks), 3)
        rows = math.ceil((len(others) + len(ranks)) / columns)
        figure = Figure((11, 2.4 * rows), layout="constrained")
        for number, growth in enumerate(others, 1):
            self._draw_growth(figure.add_subplot(rows, columns, number), growth)
        for number, rank in enumerate(ranks, len(others) + 1):
            self._draw_rank(figure.add_subplot(rows, columns, number), rank, by_rank[rank])
        return _data_url(figure)

    def _draw_rank(self, axes: Axes, rank: int, group: list[ProcessSeries]) -> None:
        owner = f"Rank {rank}" if rank >= 0 else label(group[0])
        if group[0].process.role != "worker" and any(s.process.role == "worker" for s in group):
            owner += " and workers"
        self._prepare(axes, _title(owner, "heap"), shade=True)
        growths = [growth for growth in self._growths if growth.metric == "heap"]
        flagged = {process for growth in growths for process in growth.processes}
        stride = sum(len(series.x) for series in group) // _MAX_POINTS_PER_PANEL + 1
        by_colour: dict[str, list[Array]] = {}
        for series in group:
            colour = {"worker": _GREEN, "other": _GREY}.get(series.process.role, _BLUE)
            colour = _RED if series.process in flagged else colour
            points = np.column_stack((series.x, series.column("heap") / MIB))[::stride]
            by_colour.setdefault(colour, []).extend((points, np.full((1, 2), np.nan)))  # a gap
        for colour in sorted(by_colour, key=lambda colour: colour == _RED):
            axes.plot(*np.concatenate(by_colour[colour]).T, color=colour, linewidth=1.1, alpha=0.9)
        for growth in growths:
            if not growth.band and any(series.process in growth.processes for series in group):
                fastest = [s for s in self._timeline.series if s.process == growth.processes[0]]
                x, y = fastest[0].readings("heap")
                self._draw_trend(axes, x, y / MIB, growth.since, growth.fastest_rate / MIB)
        axes.set_ylim(bottom=0)

    def _draw_growth(self, axes: Axes, growth: Growth) -> None:
        group = [series for series in self._timeline.series if series.process in growth.processes]
        owner, rate = label(group[0], len(group)), growth.rate
        if growth.band or growth.metric == "free":  # agents report at different times
            group = [series for series in group if series.process == growth.processes[0]]
            owner, rate = label(group[0]), growth.fastest_rate
        self._prepare(axes, _title(owner, growth.metric, growth.band), shade=True)
        scale = METRICS[growth.metric].scale
        if growth.metric == "shm_files":
            x, y = self._timeline.job_readings("shm_files")
        else:
            column = "shared_mapped" if growth.metric == "shared" else growth.band or growth.metric
            x, y = self._timeline.total(column, group, require_all=True)
        if len(x):
            y = y - y[0] if growth.metric == "copied" else y
            axes.plot(x, y / scale, color=_RED)
            self._draw_trend(axes, x, y / scale, growth.since, rate / scale)
            if growth.band:  # start-up would flatten a slow leak
                judged = y[(x >= growth.since) & (x <= self._judged_until)] / scale
                axes.set_ylim(bottom=judged.min() - np.ptp(judged) / 4)

    def _draw_trend(self, axes: Axes, x: Array, y: Array, since: float, slope: float) -> None:
        judged = (x >= since) & (x <= self._judged_until)
        if judged.any():
            ends = np.array([since, self._judged_until])
            intercept = np.median((y - slope * x)[judged])
            axes.plot(ends, slope * ends + intercept, "--", color="#111", linewidth=1.2)

    def _prepare(self, axes: Axes, title: str, shade: bool = False) -> Axes:
        timeline = self._timeline
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xlim(timeline.x[0], timeline.x[-1])
        axes.set_xlabel("steps" if timeline.by_step else "seconds", fontsize=8, labelpad=1)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if shade:
            axes.axvspan(timeline.x[0], self._warm, color="#000", alpha=0.06, linewidth=0)
        return axes


def _title(owner: str, metric: Metric, band: Band | None = None) -> str:
    info = METRICS[metric]
    name = _BAND_NAMES[band] if band else info.name
    return f"{owner.capitalize()}: {name}{', MiB' if info.unit == 'MiB' else ''}"


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
