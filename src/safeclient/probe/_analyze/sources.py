"""Hints on what holds a process's new memory, and on the lines and libraries that allocated it."""

import collections
from collections.abc import Iterator, Mapping

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import HintKind
from safeclient.probe._analyze.growth import GrowthScan
from safeclient.probe._analyze.metrics import MIB
from safeclient.probe._analyze.wording import format_duration
from safeclient.probe._recording import Event, Process

Observation = tuple[HintKind, str | None, int | None, str]  # kind, source, size and message

_MIN_UNASKED = 16 * MIB  # for a holder in a process that has no finding
_TOP = 3
_PYPLOT_FIGURES = "Gcf.figs"
_SEEN_WHOLE = (None, "float", "int", "str", "bytes", "ndarray", "Tensor", "ReferenceType")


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
        who = "This line"
        if each["function"]:
            who = each["function"] + (f", in {each['library']}," if each["library"] else "")
        message = (
            f"{_quoted(each['source'], attachment)}{who} allocated {format_size(each['size'])} that"
            f" was still held after {attachment['seconds']} s under memray."
        )
        yield "native" if each["function"] else "line", each["source"], each["size"], message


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
    name, size, time = holder["name"], holder["size"], format_duration(holder["seconds"])
    if name == _PYPLOT_FIGURES:
        name = "pyplot's figures"
        message = (
            f"pyplot keeps every figure until plt.close(figure): {holder['items']:,} so far. The"
            f" last {holder['gained']:,}, made in {time}, hold {format_size(size)} or more."
        )
    elif holder["item_type"]:
        message = (
            f"{'It' if name else 'A local variable'} has {holder['items']:,} items, such as"
            f" {holder['item_type']}, and gained {holder['gained']:,} in {time}. Of what those"
            f" hold, Python sees about {format_size(size)}."
        )
    else:
        message = (
            f"It has grown by {format_size(size)} in {time}, to {format_size(holder['items'])}."
        )
    if source := holder["source"]:
        text = insight.get("texts", {}).get(source)
        message += f" New ones come from {source}" + (f": `{text}`" if text else ".")
    return "holder", name or source, size, message


def _top_lines(insight: Event, holders: list[Event]) -> Iterator[Observation]:
    """A holder's line stands for all that the holder gained, and a window's for what it saw."""
    held: collections.Counter[str] = collections.Counter()
    inside = dict(insight.get("inside", {}))
    for holder in holders:
        if holder["source"]:
            held[holder["source"]] += holder["size"]
            inside[holder["source"]] = holder["inside"]
    traced: collections.Counter[str] = collections.Counter(dict(insight["lines"]))
    top = (held | traced).most_common(_TOP)
    for source, size in top:
        if size >= top[0][1] / 10:
            library = (inside.get(source) or "").rpartition("-packages/")[2]
            where = f", by way of {library}," if library else ""
            message = (
                f"{_quoted(source, insight)}This line allocated{where} about {format_size(size)}"
                " that was still held when the probe looked again."
            )
            yield "line", source, size, message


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
            f"The objects that Python sees account for {format_size(seen)}/s of the"
            f" {format_size(rate)}/s that the process gains, so the rest is probably a native"
            " library's. Run with --native to name it, or `memray run --native --follow-fork`."
        )
        yield "native", None, round(rate * series.length), message


def _quoted(source: str | None, event: Event) -> str:
    text = event.get("texts", {}).get(source)
    return f"`{text}`: " if text else ""
