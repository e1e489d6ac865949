"""Processes, rates and times in words, the same in the terminal and on the page.

In a report's sentences, code stands between backticks, as in Markdown. The job's own text goes in
through `code`, so that a backtick in it stays a backtick.
"""

import re
from typing import NamedTuple

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Analysis, Finding, Hint
from safeclient.probe._recording import Role

_TIME_UNITS = (("years", 365 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))
_SINGULARS = {"descriptors": "descriptor", "threads": "thread", "processes": "process"}
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", re.DOTALL)


class Span(NamedTuple):
    text: str
    is_code: bool


def code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if text != text.strip("` ") or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def spans(sentences: str) -> list[Span]:
    found, end = [], 0
    for match in _CODE_SPAN.finditer(sentences):
        text = match[2][1:-1] if match[2][0] == match[2][-1] == " " else match[2]
        found += [Span(sentences[end : match.start()], False), Span(text, True)]
        end = match.end()
    return [span for span in (*found, Span(sentences[end:], False)) if span.text]


def split_last_code(sentences: str) -> tuple[str, str | None]:
    """Code that ends the text after a colon is shown on a line of its own."""
    for match in _CODE_SPAN.finditer(sentences):
        before = sentences[: match.start()]
        if match.end() == len(sentences) and before.endswith(": "):
            return before.rstrip(), "".join(span.text for span in spans(match[0]))
    return sentences, None


def format_host(name: str) -> str:
    return code(name) if "`" in name else name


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
    if what == "MiB":
        return f"{format_size(value * 2**20)}/{per}"
    number = f"{value:.3g}"
    return f"{number} {_SINGULARS.get(what, what) if number == '1' else what}/{per}"


def headline(finding: Finding, name_host: bool = False) -> str:
    where = describe_process(finding.role, finding.rank, len(finding.pids))
    fastest = "fastest: " if len(finding.pids) > 1 else ""
    host = f" on {format_host(finding.host)}" if name_host else ""
    return f"{finding.cause} in {where} ({fastest}pid {finding.pid}{host})"


def hint_headline(hint: Hint, name_host: bool = False) -> str:
    host = f" on {format_host(hint.host)}" if name_host else ""
    where = f"{describe_process(hint.role, hint.rank)} (pid {hint.pid}{host})"
    return f"{code(hint.source)} in {where}" if hint.source else f"In {where}"


def forecast(finding: Finding, has_others: bool = False) -> str:
    low, high = (format_rate(bound, finding.unit) for bound in finding.interval)
    interval = "" if low == high else f" (95% interval {low} to {high})"
    text = f"Grows by {format_rate(finding.rate, finding.unit)}{interval}."
    if finding.seconds_left is None:
        return text
    reaches = "By itself, it would reach" if has_others else "At that rate, it reaches"
    return f"{text} {reaches} {finding.limit} in about {format_duration(finding.seconds_left)}."


def joint_forecast(analysis: Analysis) -> str:
    """Empty unless the findings together meet a limit sooner than any of them does alone."""
    if analysis.seconds_left is None or len(analysis.findings) < 2:
        return ""
    time, alone = format_duration(analysis.seconds_left), analysis.findings[0].seconds_left
    if alone is not None and format_duration(alone) == time:
        return ""
    return f"Together, the findings reach {analysis.limit} in about {time}."


def sensitivity(analysis: Analysis) -> str:
    text = f"Watched for {format_duration(analysis.seconds)}."
    if analysis.peak_memory:
        text += f" Memory peaked at {format_size(analysis.peak_memory)}."
    if analysis.smallest_leak is not None:
        smallest = format_rate(analysis.smallest_leak, analysis.unit)
        text += f" A leak slower than about {smallest} would not show in this run."
    return text
