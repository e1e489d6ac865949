"""Findings as the terminal and the page list them: each with its hints, and no advice twice."""

from dataclasses import dataclass, field

from safeclient.probe._analyze.analysis import Analysis, Finding, Hint


@dataclass
class Entry:
    number: int
    finding: Finding
    advice: str
    hints: list[Hint] = field(default_factory=list)


def arrange(report: Analysis) -> tuple[list[Entry], list[Hint]]:
    """The entries, and the hints that belong to none."""
    entries = [Entry(number, each, each.advice) for number, each in enumerate(report.findings, 1)]
    others: list[Hint] = []
    for hint in report.hints:
        explained = [entry for entry in entries if _explains(hint, entry.finding)]
        # Kept objects cause fragmentation and hold descriptors, and not the other way round.
        explained.sort(key=lambda entry: entry.finding.cause not in ("heap", "shared-memory"))
        (explained[0].hints if explained else others).append(hint)
    first_with: dict[str, Entry] = {}
    for entry in entries:
        first = first_with.setdefault(entry.advice, entry)
        if first is not entry and not entry.hints:
            entry.advice = f"See the advice for finding {first.number}."
    return entries, others


def _explains(hint: Hint, finding: Finding) -> bool:
    if hint.host != finding.host:
        return False
    if finding.cause == "copy-on-read":  # the list is in the workers' parent
        return hint.kind == "copied-list"
    return hint.pid in finding.pids and hint.kind != "copied-list"
