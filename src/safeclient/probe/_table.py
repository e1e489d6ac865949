"""The table of a job's processes, with those that are alike in one row."""

from dataclasses import dataclass

import numpy as np

from safeclient._util.sizes import format_size
from safeclient.probe._recording import Recording
from safeclient.probe._results import Finding, Report
from safeclient.probe._timeline import Life, Timeline

HEADINGS = ("process", "pid", "anon", "shared", "files", "USS", "RSS", "swap", "fds", "threads")
CAPTION = "At the last full sample. Anon, shared and files are PSS: a shared page is split evenly."
_SIZES = ("pss_anon", "pss_shared", "pss_file", "uss", "rss", "swap")
_ROLE_ORDER = ("launcher", "main", "rank", "worker", "other")
_ROWS_BEFORE_GROUPING = 24


@dataclass(frozen=True)
class Row:
    cells: tuple[str, ...]
    command: str
    blamed: bool


def family(life: Life) -> tuple[int, int]:
    """Sorts by rank and then by role."""
    process = life.process
    return -1 if process.rank is None else process.rank, _ROLE_ORDER.index(process.role)


def label(life: Life, count: int = 1) -> str:
    role, rank = life.process.role, life.process.rank
    name = role if count == 1 else f"{count} {'others' if role == 'other' else role + 's'}"
    if rank is None:
        return name
    return f"rank {rank}" if name == "rank" else f"rank {rank}: {name}"


def blamed_pids(recording: Recording, findings: tuple[Finding, ...]) -> set[int]:
    own = {process.pid for process in recording.processes.values()}
    return {pid for f in findings if f.host == recording.host for pid in f.pids} & own


def accused_first(report: Report) -> list[Recording]:
    return sorted(report._recordings, key=lambda node: not blamed_pids(node, report.findings))


def rows(timeline: Timeline, findings: tuple[Finding, ...], every: bool = False) -> list[Row]:
    """The processes of the last full sample of the working phase, and any that are to blame."""
    blamed = blamed_pids(timeline.recording, findings)
    readings = timeline.total("pss_anon")[0]
    end = max(
        readings[(readings >= timeline.start) & (readings <= timeline.end)], default=timeline.end
    )
    lives = [
        part
        for life in timeline.lives
        if (life.x[-1] >= end or life.process.pid in blamed) and (part := life.between(0, end))
    ]
    culprits = {finding.pid for finding in findings}
    groups: dict[tuple[int, ...], list[Life]] = {}
    for life in lives:
        pid = life.process.pid
        alone = every or len(lives) <= _ROWS_BEFORE_GROUPING or pid in culprits & blamed
        groups.setdefault((*family(life), pid if alone else -(pid in blamed)), []).append(life)
    return [_row(groups[key], blamed) for key in sorted(groups)]


def _row(lives: list[Life], blamed: set[int]) -> Row:
    def total(column: str) -> float:
        lasts = [y[-1] for life in lives if len(y := life.series(column)[1])]
        return float(sum(lasts)) if lasts else np.nan

    process = lives[0].process
    sizes = ("-" if np.isnan(size) else format_size(size) for size in map(total, _SIZES))
    counts = ("-" if np.isnan(n) else f"{n:.0f}" for n in map(total, ("descriptors", "threads")))
    pid = str(process.pid) if len(lives) == 1 else ""
    cells = (label(lives[0], len(lives)), pid, *sizes, *counts)
    return Row(cells, process.command, process.pid in blamed)
