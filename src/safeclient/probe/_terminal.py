"""The terminal summary. The verdict comes last, where the eye lands when a job ends."""

import io

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from safeclient._util.text import printable
from safeclient.probe import _table, _wording
from safeclient.probe._results import Report
from safeclient.probe._timeline import Timeline

_COLOURS = {"stable": "green", "leak": "red", "copy-on-read": "yellow", "inconclusive": "blue"}
_MOST_LISTED = 8
_WIDTH_IN_FILES = 110


def summary_text(report: Report) -> str:
    text = io.StringIO()
    print_summary(report, Console(file=text, color_system=None, force_jupyter=False))
    return text.getvalue()


def print_summary(report: Report, console: Console) -> None:
    if not console.is_terminal:
        console.width = _WIDTH_IN_FILES

    def say(text: str, style: str = "", indent: int = 0) -> None:
        for line in Text(printable(text), style).wrap(console, console.width - indent):
            line.rstrip()
            console.print(Padding.indent(line, indent))

    several = len(report._recordings) > 1
    recordings = _table.accused_first(report)
    for recording in recordings[:_MOST_LISTED]:
        console.print()
        command = recording.command
        say(f"{recording.host}: {command[:200]}{'...' * (len(command) > 200)}", "bold")
        console.print(_process_table(Timeline(recording), report, console.width))
    if len(recordings) > _MOST_LISTED:
        say(f"The HTML report has the other {len(recordings) - _MOST_LISTED} recordings.")
    say(_table.CAPTION, "dim")

    console.print()
    for note in report.notes:
        say(f"Note: {note}")
    say(_wording.sensitivity(report))
    console.print()
    say(f"Verdict: {report.verdict}", f"bold {_COLOURS[report.verdict]}")
    say(report.reason)
    for number, finding in enumerate(report.findings[:_MOST_LISTED], 1):
        say(f"{number}. {_wording.headline(finding, several)}", "bold")
        say(_wording.outlook(finding), indent=3)
        say(finding.advice, indent=3)
    if len(report.findings) > _MOST_LISTED:
        say(f"The JSON and HTML reports have {len(report.findings) - _MOST_LISTED} more findings.")
    if report.hints:
        console.print()
        say("Inside the job", "bold")
    for hint in report.hints:
        say(_wording.hint_headline(hint, several), "bold", 1)
        say(hint.message, indent=3)


def _process_table(timeline: Timeline, report: Report, width: int) -> Table:
    left_out = ("USS", "swap", "files") if width < _WIDTH_IN_FILES else ()
    shown = [at for at, heading in enumerate(_table.HEADINGS) if heading not in left_out]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at in shown:
        table.add_column(_table.HEADINGS[at], justify="right" if at else "left")
    for row in _table.rows(timeline, report.findings):
        table.add_row(*(Text(row.cells[at]) for at in shown), style="red" if row.blamed else None)
    return table
