"""`safeclient top`: the I/O and memory of the user's jobs on this node, by rank and worker."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from safeclient._errors import InvalidArgumentError
from safeclient._monitor.activity import EXPLANATIONS, JobActivity, ProcessActivity, activity
from safeclient._monitor.jobs import read_node
from safeclient._util.sizes import format_size
from safeclient._util.text import printable

_INTERVALS = 0.1, 3600
_HEADINGS = "rank", "worker", "pid", "memory", "req/s", "MiB/s", "p99 ms", "hits", "retry", "waits"
_NO_JOBS = "None of your processes on this node has read or written through safeclient."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interval", type=float, default=2, metavar="SECONDS", help="(default: 2)")
    parser.add_argument("--once", action="store_true", help="print one interval, as into a pipe")
    parser.add_argument("--json", action="store_true", help="print one interval as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not _INTERVALS[0] <= arguments.interval <= _INTERVALS[1]:
        raise InvalidArgumentError("--interval must be from {} to {} seconds".format(*_INTERVALS))
    intervals, console = _intervals(arguments.interval), Console()
    if arguments.json:
        print(json.dumps([job.to_dict() for job in next(intervals)], indent=2))
    elif arguments.once or not sys.stdout.isatty():
        console.print(_view(next(intervals)))
    else:
        live = Live("Measuring...", console=console, auto_refresh=False, screen=True)
        with contextlib.suppress(KeyboardInterrupt), live:
            for jobs in intervals:
                live.update(_view(jobs, console.height), refresh=True)
    return 0


def _intervals(seconds: float) -> Iterator[list[JobActivity]]:
    later = read_node()
    while True:
        time.sleep(seconds)
        earlier, later = later, read_node()
        yield activity(earlier, later, seconds)


def _view(jobs: list[JobActivity], height: int = sys.maxsize) -> RenderableType:
    if not jobs:
        return _NO_JOBS
    lines = max(height // len(jobs) - 7, 1)
    return Group(*(part for job in jobs for part in _job_view(job, lines)))


def _job_view(job: JobActivity, lines: int) -> Iterator[RenderableType]:
    verdict, total = EXPLANATIONS[job.bottleneck], job.total
    if throttles := sum(each.stats.throttles for each in job.processes):
        verdict += f", and was throttled {throttles:,} times in {job.seconds:g} s"
    style = "bold red" if job.bottleneck in {"saves", "storage"} else "bold"
    yield Text(printable(f"Job {job.name} ({job.program}) {verdict}."), style)
    memory = sum(each.latest.memory or 0 for each in job.processes)
    yield Text(
        f"{format_size(memory)} of memory. So far: {total.requests:,} requests, "
        f"{format_size(total.bytes)}, {total.throttles:,} throttles, {total.errors:,} errors, "
        f"{total.replaced_samples:,} samples replaced."
    )
    if total.written_bytes or total.save_wait_seconds:
        written, seconds = format_size(total.written_bytes), total.save_wait_seconds
        yield Text(f"{written} written, and {seconds:,.1f} s blocked in saves.")
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2), collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    shown = job.processes
    if len(shown) > lines:
        shown = sorted(shown, key=lambda each: -each.wait_share - each.save_share)[:lines]
    for each in shown:
        table.add_row(*_cells(each))
    yield table
    hidden = len(job.processes) - len(shown)
    yield f"{hidden} more wait less. --once prints them all." if hidden else ""


def _cells(process: ProcessActivity) -> list[str]:
    reading, stats = process.latest, process.stats
    reads = stats.cache_hits + stats.cache_misses
    for_data = max(process.wait_share, process.shares().waiting_for_loader or 0)
    return [
        "" if reading.rank is None else str(reading.rank),
        "main" if reading.row.worker is None else str(reading.row.worker),
        "ended" if reading.row.pid is None else str(reading.row.pid or "?"),
        "" if reading.memory is None else format_size(reading.memory),
        f"{stats.requests / process.seconds:,.0f}",
        f"{(stats.bytes + stats.written_bytes) / process.seconds / 2**20:,.1f}",
        f"{stats.latency_p99 * 1000:,.0f}" if stats.latency_p99 else "",
        f"{stats.cache_hits / reads:.0%}" if reads else "",
        f"{stats.retries:,}",
        f"{min(for_data + process.save_share, 1):.0%}",
    ]
