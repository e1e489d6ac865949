"""The terminal summary. The verdict comes last, where the eye lands when a job ends."""

from collections.abc import Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from safeclient._util.text import printable
from safeclient.probe._analyze import wording
from safeclient.probe._analyze.analysis import Analysis
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._recording import Recording
from safeclient.probe._render import process_table

_COLOURS = {"stable": "green", "leak": "red", "copy-on-read": "yellow", "inconclusive": "blue"}
_MAX_LISTED = 8
_WIDTH_IN_FILES = 110


def print_summary(
    report: Analysis, recordings: Sequence[Recording], out: TextIO, plain: bool = False
) -> None:
    console = Console(file=out, color_system=None if plain else "auto", force_jupyter=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_FILES

    def say(text: str, style: str = "", indent: int = 0) -> None:
        for line in Text(printable(text), style).wrap(console, console.width - indent):
            line.rstrip()
            console.print(Padding.indent(line, indent))

    several = len(recordings) > 1
    recordings = process_table.flagged_first(recordings, report.findings)
    for recording in recordings[:_MAX_LISTED]:
        console.print()
        command = recording.command
        say(f"{recording.host}: {command[:200]}{'...' * (len(command) > 200)}", "bold")
        console.print(_process_table(Timeline(recording), report, console.width))
    if len(recordings) > _MAX_LISTED:
        say(f"The HTML report has the other {len(recordings) - _MAX_LISTED} recordings.")
    say(process_table.CAPTION, "dim")

    console.print()
    for note in report.notes:
        say(f"Note: {note}")
    say(wording.sensitivity(report))
    console.print()
    say(f"Verdict: {report.verdict}", f"bold {_COLOURS[report.verdict]}")
    say(report.reason)
    for number, finding in enumerate(report.findings[:_MAX_LISTED], 1):
        say(f"{number}. {wording.headline(finding, several)}", "bold")
        say(wording.forecast(finding), indent=3)
        say(finding.advice, indent=3)
    if len(report.findings) > _MAX_LISTED:
        say(f"The JSON and HTML reports have {len(report.findings) - _MAX_LISTED} more findings.")
    if report.hints:
        console.print()
        say("Inside the job", "bold")
    for hint in report.hints:
        say(wording.hint_headline(hint, several), "bold", 1)
        say(hint.message, indent=3)


def _process_table(timeline: Timeline, report: Analysis, width: int) -> Table:
    left_out = ("USS", "swap", "files") if width < _WIDTH_IN_FILES else ()
    shown = [at for at, heading in enumerate(process_table.HEADINGS) if heading not in left_out]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at in shown:
        table.add_column(process_table.HEADINGS[at], justify="right" if at else "left")
    for row in process_table.rows(timeline, report.findings):
        table.add_row(*(Text(row.cells[at]) for at in shown), style="red" if row.flagged else None)
    return table
