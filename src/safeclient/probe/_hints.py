"""What the agent's measurements mean: the known ways to waste memory, each with its fix."""

from collections.abc import Iterator
from typing import NamedTuple

from safeclient._util.sizes import format_size
from safeclient.probe._growth import MIB, Growth
from safeclient.probe._recording import Event, Process
from safeclient.probe._results import Hint, HintKind
from safeclient.probe._timeline import Timeline
from safeclient.probe._wording import duration

_WASTE = 16 * MIB
_LARGE_BUFFERS = 64 * MIB
_MANY_CLIENTS = 8
_MANY_ITEMS = 10_000
_MANY_NODES = 100


class _Seen(NamedTuple):
    kind: HintKind
    source: str | None
    size: int | None
    message: str


def find_hints(timeline: Timeline, growths: list[Growth]) -> list[Hint]:
    """The same hint from many processes is given once, for the one with the most."""
    recording = timeline.recording
    by_pid = {process.pid: process for process in recording.processes.values()}
    insights = {by_pid[pid]: seen for pid, seen in recording.insights.items() if pid in by_pid}
    lasting = {life.process for life in timeline.lasting}
    found = [
        (process, seen)
        for process, insight in insights.items()
        for seen in (
            *_patterns(insight),
            *_copied_lists(insight, list(insights.values())),
            *_growing_lines(insight, process, growths, process in lasting),
        )
    ]
    readings = timeline.total("heap")[0]
    last = max(readings[readings <= timeline.end], default=0)
    together = {life.process for life in timeline.lives if life.x[0] <= last <= life.x[-1]}
    found += _buffers({p: insight for p, insight in insights.items() if p in together})

    hints: dict[tuple[HintKind, str | None], Hint] = {}
    for process, seen in sorted(found, key=lambda f: (f[1].kind == "line", -(f[1].size or 0))):
        place = process.role, process.rank, process.pid, recording.host
        hint = Hint(seen.kind, *place, seen.source, seen.size, seen.message)
        hints.setdefault((seen.kind, seen.source), hint)
    return list(hints.values())


def _patterns(insight: Event) -> Iterator[_Seen]:
    now, before = insight["counts"], insight["counts_before"]
    if max(now["sessions"], now["clients"]) >= _MANY_CLIENTS:
        message = (
            f"boto3 objects pile up (sessions: {now['sessions']:,}, clients: {now['clients']:,}),"
            ' and each new session loads its own service models. Make one safeclient.client("s3")'
            " and use it everywhere: it is safe across threads and workers."
        )
        yield _Seen("boto3-sessions", insight["boto_source"], None, message)
    for cycle in insight["cycles"]:
        message = (
            f"itertools.cycle keeps every batch that it yields: {cycle['items']:,} so far, of"
            f" {format_size(cycle['size'])}. Write `while True: yield from loader` instead."
        )
        yield _Seen("cycle", cycle["source"], cycle["size"], message)
    for held in insight["containers"]:
        if held["pinned"] > max(4 * held["used"], _WASTE):
            message = (
                f"{held['items']:,} views use {format_size(held['used'])} but pin"
                f" {format_size(held['pinned'])}, since each keeps its whole array alive. Call"
                " .copy() or .clone() on a slice before you keep it."
            )
            yield _Seen("pinned-views", held["name"], held["pinned"] - held["used"], message)
    kept = next((held for held in insight["containers"] if held["graphs"]), None)
    growing = now["nodes"] > 1.25 * before["nodes"] > 0
    if now["nodes"] >= _MANY_NODES and (kept or growing):
        holder = f" in {kept['name']}" if kept and kept["name"] else ""
        message = (
            f"Tensors are kept{holder} with their autograd graphs ({now['nodes']:,} nodes), and so"
            " with what the graphs saved. Keep loss.item() or tensor.detach() instead."
        )
        yield _Seen("autograd-graphs", insight["graph_source"], None, message)


def _copied_lists(insight: Event, everyone: list[Event]) -> Iterator[_Seen]:
    copies = [other["copied"] for other in everyone if other["parent"] == insight["pid"]]
    for held in insight["containers"]:
        size = held["objects"]
        if held["items"] >= _MANY_ITEMS and size >= _WASTE and max(copies, default=0) > size / 4:
            message = (
                f"It holds {held['items']:,} Python objects, about {format_size(size)}. A forked"
                f" worker copies each page that it reads, {format_size(max(copies))} in one so"
                " far. Keep the items in safeclient.SharedList or a numpy array."
            )
            yield _Seen("copied-list", held["name"], size, message)


def _growing_lines(
    insight: Event, process: Process, growths: list[Growth], lasting: bool
) -> Iterator[_Seen]:
    own = [growth for growth in growths if process in growth.processes]
    # Without a finding, only a large gain stands out from the batch in flight.
    least = MIB / 4 if own else _WASTE if lasting else 2 * _WASTE
    for source, size in insight["lines"]:
        if size >= max(least, insight["lines"][0][1] / 10):
            message = (
                f"What this line allocated grew by {format_size(size)} in the last"
                f" {duration(insight['seconds'])}, and is still held."
            )
            yield _Seen("line", source, size, message)
    for growth in own:
        expected = growth.rate / len(growth.processes) * insight["seconds"]
        if growth.kind == "heap" and insight["grown"] < expected / 4:
            message = (
                f"Python sees {format_size(max(insight['grown'], 0))} of about"
                f" {format_size(expected)} that the process gained, so the growth is native: a C"
                " library, or fragmentation. Next, run `memray run --native --follow-fork -o"
                " job.bin SCRIPT.py`, then `memray flamegraph --leaks` on the files it writes."
            )
            yield _Seen("native", None, round(expected), message)


def _buffers(insights: dict[Process, Event]) -> list[tuple[Process, _Seen]]:
    """Containers that keep their length while their items change."""
    buffers = [
        (process, held)
        for process, insight in insights.items()
        for held in insight["containers"]
        if held["turns_over"]
    ]
    total = sum(held["size"] for _, held in buffers)
    if len(buffers) < 2 or total < _LARGE_BUFFERS:
        return []
    process, largest = max(buffers, key=lambda buffer: buffer[1]["size"])
    message = (
        f"{len(buffers)} shuffle buffers hold {format_size(total)} between them, the largest"
        f" {largest['items']:,} items. Every worker has its own for every source: make them"
        " smaller, shuffle once after mixing, or shuffle before decoding."
    )
    return [(process, _Seen("shuffle-buffers", largest["name"], total, message))]
