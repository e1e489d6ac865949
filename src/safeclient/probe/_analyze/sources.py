"""Hints on what holds a process's new memory, and on the lines and libraries that allocated it."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import HintKind
from safeclient.probe._analyze.growth import GrowthScan
from safeclient.probe._analyze.metrics import MIB
from safeclient.probe._analyze.wording import code, format_duration
from safeclient.probe._recording import Event, Process

_MIN_UNASKED = 16 * MIB  # for a holder in a process that has no finding
_TOP = 3
_PYPLOT_FIGURES = "Gcf.figs"
_SEEN_WHOLE = (None, "float", "int", "str", "bytes", "ndarray", "Tensor", "ReferenceType")


class Observation(NamedTuple):
    kind: HintKind
    source: str | None
    size: int | None
    message: str
    also_about: str | None = None  # a holder's line, or the holder of what a line makes

    @property
    def subjects(self) -> set[str]:
        return {subject for subject in (self.source, self.also_about) if subject}


def with_line(message: str, source: str | None, event: Event) -> str:
    """Ends the message with the text of that line, where it is known."""
    text = event.get("texts", {}).get(source)
    return f"{message} The line is: {code(text)}" if text else message


def where_memory_goes(
    scan: GrowthScan, insights: Mapping[Process, Event]
) -> Iterator[tuple[Process, Observation]]:
    """For the processes that grow, or else the top lines of the one that kept most."""
    growing = {process for growth in scan.growths for process in growth.processes}
    growing |= {process for _, _, process in scan.uncertainties}
    if scan.epoch_growth and scan.epoch_growth.rate:
        growing |= set(scan.epoch_growth.processes)
    shown = growing & insights.keys() or sorted(insights, key=lambda p: _kept(insights[p]))[-1:]
    for process, insight in insights.items():
        rate = _growth_rate(scan, process)
        holders = _holders_that_matter(insight, rate, process in growing)
        yield from ((process, _describe_holder(holder, insight)) for holder in holders)
        if process in shown:
            yield from ((process, line) for line in _top_lines(insight, holders))
            if rate and not any(_accounts_for(holder, rate) for holder in holders):
                yield from ((process, each) for each in _unexplained(scan, process, insight, rate))


def seen_by_memray(attachment: Event) -> Iterator[Observation]:
    allocations = attachment.get("allocations", [])
    for each in allocations:
        if each["size"] < allocations[0]["size"] / 10:
            break
        who = code(each["function"]) if each["function"] else "This line"
        if each["function"] and each["library"]:
            who += f", in {code(each['library'])},"
        message = (
            f"{who} allocated {format_size(each['size'])} in the {attachment['seconds']} s that"
            " memray watched, and did not free it."
        )
        message = with_line(message, each["source"], attachment)
        kind: HintKind = "native" if each["function"] else "line"
        yield Observation(kind, each["source"], each["size"], message)


def _kept(insight: Event) -> int:
    return sum(size for _, size in insight["lines"])


def _growth_rate(scan: GrowthScan, process: Process) -> float | None:
    """Of its heap."""
    for growth in scan.growths:
        if growth.metric == "heap" and process in growth.processes:
            return growth.rate / len(growth.processes)
    in_epochs = scan.epoch_growth and process in scan.epoch_growth.processes
    return scan.epoch_growth.rate if scan.epoch_growth and in_epochs else None


def _accounts_for(holder: Event, rate: float) -> bool:
    """A small share is enough: its items may hold native memory too, as figures do."""
    return bool(holder["size"] >= rate * holder["seconds"] / 10)


def _holders_that_matter(insight: Event, rate: float | None, is_growing: bool) -> list[Event]:
    holders = insight.get("holders", [])
    # Something that grew between two looks may only be at a high point.
    most_rises = max((holder["rises"] for holder in holders), default=0)
    holders = [holder for holder in holders if holder["rises"] >= min(most_rises, 2)]
    if not is_growing:
        return [h for h in holders if h["size"] >= _MIN_UNASKED and h["rises"] > 2]
    if large := [holder for holder in holders if _accounts_for(holder, rate or 0)]:
        return [holder for holder in large if holder["size"] >= large[0]["size"] / 10]
    # Images and Arrow's tables are next to nothing to Python.
    return [h for h in holders if h["rises"] > 3 and h["item_type"] not in _SEEN_WHOLE][:1]


def _describe_holder(holder: Event, insight: Event) -> Observation:
    name, source, item_type = holder["name"], holder["source"], holder["item_type"]
    size, time = format_size(holder["size"]), format_duration(holder["seconds"])
    subject = code(name) if name else "A local variable"
    if name == _PYPLOT_FIGURES:
        name = "pyplot's figures"
        message = (
            f"pyplot keeps every figure until `plt.close(figure)`, and has {holder['items']:,}."
            f" The {holder['gained']:,} made in the last {time} take at least {size}."
        )
    elif item_type:
        # Python does not see what native code holds for other types.
        roughly = "about" if item_type in _SEEN_WHOLE else "at least"
        message = (
            f"{subject} holds {holder['items']:,} items, such as {code(item_type)}. The"
            f" {holder['gained']:,} added in the last {time} take {roughly} {size}."
        )
    else:
        message = f"{subject} grew by {size} in {time}, to {format_size(holder['items'])}."
    if source:
        text = insight.get("texts", {}).get(source)
        message += f" The new data comes from {code(source)}" + (f": {code(text)}" if text else ".")
    return Observation("holder", name or source, holder["size"], message, source)


def _top_lines(insight: Event, holders: list[Event]) -> Iterator[Observation]:
    """Those that matter beside the holders' own lines, which the holders' hints give."""
    held: collections.Counter[str] = collections.Counter()
    for holder in holders:
        if holder["source"]:
            held[holder["source"]] += holder["size"]
    traced: collections.Counter[str] = collections.Counter(dict(insight["lines"]))
    top = (held | traced).most_common(_TOP)
    for source, size in top:
        if size >= top[0][1] / 10 and source not in held:
            message = f"About {format_size(size)} that this line allocated was not freed."
            if library := (insight.get("inside", {}).get(source) or "").rpartition("-packages/")[2]:
                message += f" It was allocated inside {code(library)}."
            yield Observation("line", source, size, with_line(message, source, insight))


def _unexplained(
    scan: GrowthScan, process: Process, insight: Event, rate: float
) -> Iterator[Observation]:
    """Growth that Python's objects do not account for, unless memray has had its say."""
    if any("error" not in attachment for attachment in scan.timeline.recording.attachments):
        return
    series = next((s for s in scan.timeline.series if s.process == process), None)
    if not series:
        return
    middle = series.x[0] + series.length / 2
    seen = max(
        sum(h["size"] / max(h["seconds"], 1) for h in insight.get("holders", ())),
        _kept(insight) / max(insight.get("traced_seconds") or insight.get("seconds", 0), 1),
        (series.increase("python_used", middle) or 0) / max(series.x[-1] - middle, 1),
    )
    if seen < rate / 4:
        message = (
            f"The process gains {format_size(rate)}/s, and Python's objects explain only"
            f" {format_size(seen)}/s. A native library probably holds the rest. To name it, run the"
            " job under `safeclient probe --native`."
        )
        yield Observation("native", None, round(rate * series.length), message)
