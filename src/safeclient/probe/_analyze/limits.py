"""Which limit a growth meets first, and when."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.metrics import Growth, Metric
from safeclient.probe._analyze.timeline import Timeline

_GPU_MEMORY, _OPEN_FILES = "the GPU's memory", "open files"  # each rank has its own


class Forecast(NamedTuple):
    seconds_left: float
    limit: str


def first_limit(timeline: Timeline, growths: Sequence[Growth]) -> Forecast | None:
    """If these went on together, and nothing else grew."""
    resident = [growth for growth in growths if growth.is_resident]
    forecasts = []
    for growth in resident:
        seconds_per_x = timeline.seconds(growth.since, timeline.end) / (timeline.end - growth.since)
        for name, headroom, rate in _limits(timeline, growth, resident):
            if headroom is not None:
                forecasts.append(Forecast(round(max(headroom / rate, 0) * seconds_per_x, 1), name))
    return min(forecasts, default=None)


def on_one_node(forecasts: Sequence[Forecast]) -> Forecast:
    """From those of a node's ranks. Where they share a limit, their rates add up."""
    together = []
    for limit in {forecast.limit for forecast in forecasts}:
        times = [each.seconds_left for each in forecasts if each.limit == limit]
        is_shared = not limit.endswith((_GPU_MEMORY, _OPEN_FILES))
        seconds = statistics.harmonic_mean(times) / len(times) if is_shared else min(times)
        together.append(Forecast(round(seconds, 1), limit))
    return min(together)


def _limits(
    timeline: Timeline, growth: Growth, growths: list[Growth]
) -> Iterator[tuple[str, float | None, float]]:
    """Each limit on `growth`: its name, the room under it, and how fast `growths` take that."""

    def total(*metrics: Metric) -> float:
        return sum(each.rate for each in growths if each.metric in metrics)

    free = timeline.latest("memory_left")
    if growth.metric in ("heap", "free", "shared", "shm_files", "copied"):
        cgroup, machine = timeline.latest("cgroup_limit"), timeline.latest("memory_limit")
        owner = "cgroup's limit" if cgroup else "machine's memory"
        # Files that are also mapped must not count twice, and copying ends with what is shared.
        files: Metric = "shm_files" if growth.metric == "shm_files" else "shared"
        copied: tuple[Metric, ...] = ("copied",) if growth.metric == "copied" else ()
        if not copied or growth.level > (free or 0):
            name = f"the {owner} of {format_size(cgroup or machine or 0)}"
            yield name, free, total("heap", "free", files, *copied)
        if growth.metric == files:
            yield "the size of /dev/shm", timeline.latest("shm_left"), total(files)
    elif growth.metric in ("cuda", "cuda_free"):
        unusable = growth.level if growth.metric == "cuda_free" else 0
        left = timeline.latest("cuda_left")
        yield _GPU_MEMORY, left and left - unusable, growth.fastest_rate
    elif growth.metric == "descriptors":
        if limit := growth.processes[0].descriptor_limit:
            yield f"the limit of {limit:,} {_OPEN_FILES}", limit - growth.level, growth.fastest_rate
    else:
        yield "the limit on tasks", timeline.latest("tasks_left"), total("threads", "children")
        if growth.metric == "children" and free and (size := _child_size(timeline, growth)):
            yield "the memory that is free", free, growth.rate * size


def _child_size(timeline: Timeline, growth: Growth) -> float:
    parents = {process.id for process in growth.processes}
    children = (series for series in timeline.series if series.process.parent in parents)
    sizes = sorted(float(y[-1]) for series in children if len(y := series.readings("pss_anon")[1]))
    return sizes[len(sizes) // 2] if sizes else 0.0
