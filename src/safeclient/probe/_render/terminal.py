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
from safeclient.probe._analyze.analysis import Analysis, Hint
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._recording import Recording
from safeclient.probe._render import process_table
from safeclient.probe._render.entries import arrange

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

    def explain(sentences: str, indent: int = 0) -> None:
        sentences, last_code = wording.split_last_code(sentences)
        say(sentences, indent=indent)
        if last_code:  # never wrapped, so that it can be copied
            console.print(Text(" " * (indent + 4) + printable(last_code), "cyan"), soft_wrap=True)

    def show_hint(hint: Hint, indent: int) -> None:
        say(wording.hint_headline(hint, several), "bold", indent)
        explain(hint.message, indent + 2)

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
        explain(f"Note: {note}")
    say(wording.sensitivity(report))
    console.print()
    say(f"Verdict: {report.verdict}", f"bold {_COLOURS[report.verdict]}")
    explain(report.reason)
    if together := wording.joint_forecast(report):
        say(together)
    entries, other_hints = arrange(report)
    for entry in entries[:_MAX_LISTED]:
        say(f"{entry.number}. {wording.headline(entry.finding, several)}", "bold")
        say(wording.forecast(entry.finding, len(entries) > 1), indent=3)
        explain(entry.advice, 3)
        for hint in entry.hints:
            show_hint(hint, 3)
    if unlisted := entries[_MAX_LISTED:]:
        say(f"The JSON and HTML reports have all {len(entries)} findings.")
        other_hints += [hint for entry in unlisted for hint in entry.hints]
    if other_hints:
        console.print()
        say("Also seen inside the job" if entries else "Seen inside the job", "bold")
    for hint in other_hints:
        show_hint(hint, 1)


def _process_table(timeline: Timeline, report: Analysis, width: int) -> Table:
    left_out = ("USS", "swap", "files") if width < _WIDTH_IN_FILES else ()
    shown = [at for at, heading in enumerate(process_table.HEADINGS) if heading not in left_out]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at in shown:
        table.add_column(process_table.HEADINGS[at], justify="right" if at else "left")
    for row in process_table.rows(timeline, report.findings):
        table.add_row(*(Text(row.cells[at]) for at in shown), style="red" if row.flagged else None)
    return table
