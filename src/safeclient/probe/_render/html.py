"""The report as one page, or as part of a notebook, with no script and nothing to fetch."""

import datetime
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib.style

from safeclient._util.text import printable
from safeclient.probe._analyze import wording
from safeclient.probe._analyze.analysis import Analysis
from safeclient.probe._analyze.findings import root_causes
from safeclient.probe._analyze.growth import scan_job
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._recording import Recording
from safeclient.probe._render import process_table
from safeclient.probe._render.charts import Charts
from safeclient.probe._render.entries import arrange

_MAX_CHARTED = 8


def render_page(report: Analysis, recordings: Sequence[Recording]) -> str:
    return _render("page.html", report, recordings)


def render_fragment(report: Analysis, recordings: Sequence[Recording]) -> str:
    """One element, whose styles reach nothing outside it."""
    return _render("report.html", report, recordings)


def _render(template: str, report: Analysis, recordings: Sequence[Recording]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("safeclient.probe._render", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    recordings = process_table.flagged_first(recordings, report.findings)
    nodes = [
        _node(recording, report, charted=number < _MAX_CHARTED)
        for number, recording in enumerate(recordings)
    ]
    entries, other_hints = arrange(report)
    with matplotlib.style.context("default"):  # the program may have chosen a dark one
        return environment.get_template(template).render(
            report=report,
            entries=entries,
            other_hints=other_hints,
            nodes=nodes,
            wording=wording,
            table=process_table,
        )


def _node(recording: Recording, report: Analysis, charted: bool) -> dict[str, Any]:
    timeline = Timeline(recording)
    charts = None
    if charted and len(timeline.x) > 1:
        flagged = process_table.flagged_pids(recording, report.findings)
        scan = scan_job(timeline) if flagged else None
        growths = root_causes(scan.growths) if scan else []
        charts = Charts(timeline, growths, (scan.timeline if scan else timeline).end)
    started = datetime.datetime.fromtimestamp(recording.started, datetime.timezone.utc)
    return {
        "recording": recording,
        "started": f"{started:%Y-%m-%d %H:%M} UTC",
        "running": (recording.ending or {}).get("running"),
        "charts": charts,
        "rows": process_table.rows(timeline, report.findings),
        "all_rows": process_table.rows(timeline, report.findings, ungrouped=True),
    }
