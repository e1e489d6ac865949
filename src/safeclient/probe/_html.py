"""The report as one page, with no script and nothing to fetch."""

import datetime
from importlib import resources
from typing import Any

import jinja2

from safeclient._util.text import printable
from safeclient.probe import _table, _wording
from safeclient.probe._charts import Charts
from safeclient.probe._copying import find_copying
from safeclient.probe._findings import causes
from safeclient.probe._growth import survey
from safeclient.probe._recording import Recording
from safeclient.probe._results import Report
from safeclient.probe._timeline import Timeline

_MOST_CHARTED = 8


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    source = resources.files("safeclient.probe").joinpath("_report.html").read_text("utf-8")
    nodes = [
        _node(recording, report, charted=number < _MOST_CHARTED)
        for number, recording in enumerate(_table.accused_first(report))
    ]
    template = environment.from_string(source)
    return template.render(report=report, nodes=nodes, wording=_wording, table=_table)


def _node(recording: Recording, report: Report, charted: bool) -> dict[str, Any]:
    timeline = Timeline(recording)
    charts = None
    if charted and len(timeline.x) > 1:
        accused = _table.blamed_pids(recording, report.findings)
        growths = survey(timeline).growths + find_copying(timeline).growths if accused else []
        charts = Charts(timeline, causes(growths))
    started = datetime.datetime.fromtimestamp(recording.started, datetime.timezone.utc)
    return {
        "recording": recording,
        "started": f"{started:%Y-%m-%d %H:%M} UTC",
        "charts": charts,
        "rows": _table.rows(timeline, report.findings),
        "every_row": _table.rows(timeline, report.findings, every=True),
    }
