"""The table of a job's processes, with those that are alike in one row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Finding
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._recording import Recording

HEADINGS = ("process", "pid", "anon", "shared", "files", "USS", "RSS", "swap", "fds", "threads")
CAPTION = (
    "Measured near the end. A page that processes share is split between them in anon, shared and"
    " files, counted for each in RSS, and left out of USS."
)
_SIZES = ("pss_anon", "pss_shared", "pss_file", "uss", "rss", "swap")
_ROLE_ORDER = ("launcher", "main", "rank", "worker", "other")
_ROWS_BEFORE_GROUPING = 24


@dataclass(frozen=True)
class Row:
    cells: tuple[str, ...]
    command: str
    flagged: bool


def sort_key(series: ProcessSeries) -> tuple[int, int]:
    """Sorts by rank and then by role."""
    process = series.process
    return -1 if process.rank is None else process.rank, _ROLE_ORDER.index(process.role)


def label(series: ProcessSeries, count: int = 1) -> str:
    role, rank = series.process.role, series.process.rank
    name = role if count == 1 else f"{count} {'others' if role == 'other' else role + 's'}"
    if rank is None:
        return name
    return f"rank {rank}" if name == "rank" else f"rank {rank}: {name}"


def flagged_pids(recording: Recording, findings: Sequence[Finding]) -> set[int]:
    own = {process.pid for process in recording.processes.values()}
    return {pid for f in findings if f.host == recording.host for pid in f.pids} & own


def flagged_first(recordings: Sequence[Recording], findings: Sequence[Finding]) -> list[Recording]:
    return sorted(recordings, key=lambda recording: not flagged_pids(recording, findings))


def rows(timeline: Timeline, findings: Sequence[Finding], ungrouped: bool = False) -> list[Row]:
    """The processes of the last full sample of the active period, and any in a finding."""
    flagged = flagged_pids(timeline.recording, findings)
    x = timeline.total("pss_anon")[0]
    since, end = 0.0, max(x[timeline.is_active(x)], default=timeline.end)
    if len(x) == 1 and end < (timeline.start + timeline.end) / 2:
        # A quick loop reads PSS only at its start. The table does without it.
        since, end = (timeline.start + timeline.end) / 2, timeline.end
    wanted = (s for s in timeline.series if s.x[-1] >= end or s.process.pid in flagged)
    shown = [part for series in wanted if (part := series.between(since, end))]
    fastest = {finding.pid for finding in findings} & flagged
    groups: dict[tuple[int, ...], list[ProcessSeries]] = {}
    for series in shown:
        pid = series.process.pid
        alone = ungrouped or len(shown) <= _ROWS_BEFORE_GROUPING or pid in fastest
        key = pid if alone else -(pid in flagged)
        groups.setdefault((*sort_key(series), key), []).append(series)
    return [_row(groups[key], flagged) for key in sorted(groups)]


def _row(group: list[ProcessSeries], flagged: set[int]) -> Row:
    def total(column: str) -> float:
        lasts = [y[-1] for series in group if len(y := series.readings(column)[1])]
        return float(sum(lasts)) if lasts else np.nan

    process = group[0].process
    sizes = ("-" if np.isnan(size) else format_size(size) for size in map(total, _SIZES))
    counts = ("-" if np.isnan(n) else f"{n:.0f}" for n in map(total, ("descriptors", "threads")))
    pid = str(process.pid) if len(group) == 1 else ""
    cells = (label(group[0], len(group)), pid, *sizes, *counts)
    return Row(cells, process.command, process.pid in flagged)
