"""Processes, rates and times in words, the same in the terminal and on the page."""

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Analysis, Finding, Hint
from safeclient.probe._recording import Role

_TIME_UNITS = (("years", 365 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))


def format_duration(seconds: float) -> str:
    for name, size in _TIME_UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {name}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def describe_process(role: Role, rank: int | None, count: int = 1) -> str:
    of_rank = "" if rank is None else f" of rank {rank}"
    if role == "worker":
        return f"a worker{of_rank}" if count == 1 else f"{count} workers{of_rank}"
    if role == "rank":
        return "a rank" if rank is None else f"rank {rank}"
    names = {"main": "the main process", "launcher": "the launcher"}
    return names.get(role, f"a child process{of_rank}")


def format_rate(value: float, unit: str) -> str:
    what, _, per = unit.partition("/")
    return f"{format_size(value * 2**20)}/{per}" if what == "MiB" else f"{value:.3g} {unit}"


def headline(finding: Finding, name_host: bool = False) -> str:
    where = describe_process(finding.role, finding.rank, len(finding.pids))
    fastest = "fastest: " if len(finding.pids) > 1 else ""
    host = f" on {finding.host}" if name_host else ""
    return f"{finding.cause} in {where} ({fastest}pid {finding.pid}{host})"


def hint_headline(hint: Hint, name_host: bool = False) -> str:
    host = f" on {hint.host}" if name_host else ""
    where = f"{describe_process(hint.role, hint.rank)} (pid {hint.pid}{host})"
    return f"{hint.source}, in {where}" if hint.source else f"In {where}"


def forecast(finding: Finding) -> str:
    low, high = (format_rate(bound, finding.unit) for bound in finding.interval)
    text = f"Grows by {format_rate(finding.rate, finding.unit)} (95% interval {low} to {high})."
    if finding.seconds_left is None:
        return text
    return f"{text} Reaches {finding.limit} in about {format_duration(finding.seconds_left)}."


def sensitivity(analysis: Analysis) -> str:
    watched = f"Watched for {format_duration(analysis.seconds)}."
    if analysis.smallest_leak is None:
        return watched
    smallest = format_rate(analysis.smallest_leak, analysis.unit)
    return f"{watched} The smallest heap leak that this run could have shown is about {smallest}."
