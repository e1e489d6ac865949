"""The page's charts, as SVG images. No text of the job's goes into them."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from safeclient.probe._growth import MIB, Growth
from safeclient.probe._lines import Array
from safeclient.probe._notes import warm_up_end
from safeclient.probe._table import family, label
from safeclient.probe._timeline import Life, Timeline

_BLUE, _ORANGE, _GREY, _RED, _GREEN = "#4878a8", "#e8a33d", "#c3c9d1", "#c0392b", "#3d8f62"
_MOST_PANELS = 17
_POINTS_IN_A_PANEL = 4000
_TITLES = {
    "heap": "anonymous memory, MiB",
    "cuda": "CUDA memory, MiB",
    "shared": "shared memory, MiB",
    "shm_files": "files in /dev/shm, MiB",
    "descriptors": "open files",
    "threads": "threads",
    "children": "children",
    "copied": "memory copied, MiB",
}
_COUNTS = ("descriptors", "threads", "children")


class Charts:
    """Each method returns a `data:` URL."""

    def __init__(self, timeline: Timeline, growths: list[Growth]) -> None:
        self._timeline = timeline
        self._growths = growths
        self._warm = warm_up_end(timeline)

    def by_kind(self) -> str:
        timeline = self._timeline
        figure = Figure((11, 3.1), layout="constrained")
        axes = self._prepare(figure.subplots(), "Whole job, MiB (PSS)")
        kinds = {"pss_anon": "anonymous", "pss_shared": "shared", "pss_file": "mapped files"}
        x = timeline.total("pss_anon")[0]
        layers = [timeline.total(column)[1] / MIB for column in kinds]
        if len(x):
            axes.stackplot(x, layers, labels=kinds.values(), colors=(_BLUE, _ORANGE, _GREY))
        others = {
            "RSS, summed": (*timeline.total("rss"), "#7b8490", ":"),
            "swap": (*timeline.total("swap"), "#8e5aa8", "-"),
            "CUDA": (*timeline.total("cuda"), _GREEN, "-"),
            "files in /dev/shm": (*timeline.job_series("shm_files"), "#8a5a2b", "-"),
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

    def by_process(self) -> str:
        """First what grows, then a panel for each rank with its workers."""
        families: dict[int, list[Life]] = {}
        for life in sorted(self._timeline.lives, key=family):
            families.setdefault(family(life)[0], []).append(life)
        others = [growth for growth in self._growths if growth.kind != "heap"]
        blamed = {process.rank for growth in self._growths for process in growth.processes}
        ranks = sorted(sorted(families, key=lambda rank: rank not in blamed)[:_MOST_PANELS])
        panels = _panels(len(others[:6]) + len(ranks))
        for growth in others[:6]:
            axes = self._draw_growth(next(panels), growth)
        for rank in ranks:
            axes = self._draw_family(next(panels), rank, families[rank])
        assert isinstance(axes.figure, Figure)
        return _data_url(axes.figure)

    def _draw_family(self, axes: Axes, rank: int, lives: list[Life]) -> Axes:
        owner = f"Rank {rank}" if rank >= 0 else label(lives[0]).capitalize()
        self._prepare(axes, f"{owner}: {_TITLES['heap']}", shade=True)
        growths = [growth for growth in self._growths if growth.kind == "heap"]
        blamed = {process for growth in growths for process in growth.processes}
        stride = sum(len(life.x) for life in lives) // _POINTS_IN_A_PANEL + 1
        groups: dict[str, list[Array]] = {}
        for life in lives:
            role = life.process.role
            colour = {"worker": _GREEN, "other": _GREY}.get(role, _BLUE)
            points = np.column_stack((life.x, life.column("heap") / MIB))[::stride]
            gap = np.full((1, 2), np.nan)
            groups.setdefault(_RED if life.process in blamed else colour, []).extend((points, gap))
        for colour in sorted(groups, key=lambda colour: colour == _RED):
            axes.plot(*np.concatenate(groups[colour]).T, color=colour, linewidth=1.1, alpha=0.9)
        for growth in growths:
            if any(life.process in growth.processes for life in lives):
                self._draw_trend(axes, growth, MIB)
        axes.set_ylim(bottom=0)
        return axes

    def _draw_growth(self, axes: Axes, growth: Growth) -> Axes:
        lives = [life for life in self._timeline.lives if life.process in growth.processes]
        title = f"{label(lives[0], len(lives)).capitalize()}: {_TITLES[growth.kind]}"
        self._prepare(axes, title, shade=True)
        scale = 1 if growth.kind in _COUNTS else MIB
        if growth.kind == "shm_files":
            x, y = self._timeline.job_series("shm_files")
        else:
            column = "shared_mapped" if growth.kind == "shared" else growth.kind
            x, y = self._timeline.total(column, lives, whole=True)
        if len(x):
            y = y - y[0] if growth.kind == "copied" else y
            axes.plot(x, y / scale, color=_RED)
            self._draw_line(axes, x, y / scale, growth.since, growth.rate / scale)
        return axes

    def _draw_trend(self, axes: Axes, growth: Growth, scale: float) -> None:
        life = next(life for life in self._timeline.lives if life.process == growth.processes[0])
        x, y = life.series("heap")
        self._draw_line(axes, x, y / scale, growth.since, growth.fastest / scale)

    def _draw_line(self, axes: Axes, x: Array, y: Array, since: float, slope: float) -> None:
        judged = (x >= since) & (x <= self._timeline.end)
        if judged.any():
            ends = np.array([since, self._timeline.end])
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


def _panels(count: int) -> Iterator[Axes]:
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure((11, 2.4 * rows), layout="constrained")
    return (figure.add_subplot(rows, columns, number + 1) for number in range(count))


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
