"""What the agent's measurements mean: the known ways to waste memory, each with its fix."""

from collections.abc import Iterator

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Hint, HintKind
from safeclient.probe._analyze.growth import GrowthScan
from safeclient.probe._analyze.metrics import MIB
from safeclient.probe._analyze.sources import Observation, seen_by_memray, where_memory_goes
from safeclient.probe._recording import Event, Process

_MIN_WASTE = 16 * MIB
_LARGE_BUFFERS = 64 * MIB
_MANY_CLIENTS = 8
_MANY_ITEMS = 10_000
_MANY_NODES = 100
_TOP_LINES, _NOTABLE_LINE = 3, MIB  # beyond the top ones, only the notable are shown
_ORDER: dict[HintKind, int] = {"holder": 1, "native": 2, "line": 3}  # after the known patterns


def find_hints(scan: GrowthScan) -> list[Hint]:
    """The same hint from many processes is given once, for the one with the most."""
    timeline, recording = scan.timeline, scan.timeline.recording
    by_pid = {process.pid: process for process in recording.processes.values()}
    insights = {by_pid[pid]: data for pid, data in recording.insights.items() if pid in by_pid}
    found = [
        (process, observation)
        for process, insight in insights.items()
        for observation in (*_patterns(insight), *_copied_lists(insight, list(insights.values())))
    ]
    found += where_memory_goes(scan, insights)
    found += [
        (by_pid[attachment["pid"]], observation)
        for attachment in recording.attachments
        if attachment["pid"] in by_pid
        for observation in seen_by_memray(attachment)
    ]
    readings = timeline.total("heap")[0]
    last = max(readings[readings <= timeline.end], default=0)
    concurrent = {s.process for s in timeline.series if s.x[0] <= last <= s.x[-1]}
    found += _buffers({p: insight for p, insight in insights.items() if p in concurrent})

    hints = [Hint(o[0], p.role, p.rank, p.pid, recording.host, *o[1:]) for p, o in found]
    unique: dict[tuple[HintKind, str | None], Hint] = {}
    for hint in sorted(hints, key=lambda hint: (_ORDER.get(hint.kind, 0), -(hint.size or 0))):
        unique.setdefault((hint.kind, hint.source), hint)
    lines = [hint for hint in unique.values() if hint.kind == "line"]
    trifles = [hint for hint in lines[_TOP_LINES:] if (hint.size or 0) < _NOTABLE_LINE]
    return [hint for hint in unique.values() if hint not in trifles]


def _patterns(insight: Event) -> Iterator[Observation]:
    now, before = insight["counts"], insight["counts_before"]
    if max(now["sessions"], now["clients"]) >= _MANY_CLIENTS:
        message = (
            f"boto3 objects pile up (sessions: {now['sessions']:,}, clients: {now['clients']:,}),"
            ' and each new session loads its own service models. Make one safeclient.client("s3")'
            " and use it everywhere: it is safe across threads and workers."
        )
        yield "boto3-sessions", insight["boto_source"], None, message
    for cycle in insight["cycles"]:
        message = (
            f"itertools.cycle keeps every batch that it yields: {cycle['items']:,} so far, of"
            f" {format_size(cycle['size'])}. Write `while True: yield from loader` instead."
        )
        yield "cycle", cycle["source"], cycle["size"], message
    for container in insight["containers"]:
        items, used, pinned = container["items"], container["used"], container["pinned"]
        if pinned > max(4 * used, _MIN_WASTE):
            message = (
                f"{items:,} views use {format_size(used)} but pin {format_size(pinned)}, since each"
                " keeps its whole array alive. Call .copy() or .clone() on a slice before you keep"
                " it."
            )
            yield "pinned-views", container["name"], pinned - used, message
    kept = next((container for container in insight["containers"] if container["graphs"]), None)
    growing = now["nodes"] > 1.25 * before["nodes"] > 0
    if now["nodes"] >= _MANY_NODES and (kept or growing):
        holder = f" in {kept['name']}" if kept and kept["name"] else ""
        message = (
            f"Tensors are kept{holder} with their autograd graphs ({now['nodes']:,} nodes), and so"
            " with what the graphs saved. Keep loss.item() or tensor.detach() instead."
        )
        yield "autograd-graphs", insight.get("graph_source"), None, message


def _copied_lists(insight: Event, insights: list[Event]) -> Iterator[Observation]:
    copies = [other["copied"] for other in insights if other["parent"] == insight["pid"]]
    for container in insight["containers"]:
        items, size = container["items"], container["objects"]
        if items >= _MANY_ITEMS and size >= _MIN_WASTE and max(copies, default=0) > size / 4:
            message = (
                f"It holds {items:,} Python objects, about {format_size(size)}. A forked"
                f" worker copies each page that it reads, {format_size(max(copies))} in one so"
                " far. Keep the items in safeclient.SharedList or a numpy array."
            )
            yield "copied-list", container["name"], size, message


def _buffers(insights: dict[Process, Event]) -> list[tuple[Process, Observation]]:
    """Containers that keep their length while their items change."""
    buffers = [
        (process, container)
        for process, insight in insights.items()
        for container in insight["containers"]
        if container["turns_over"]
    ]
    total = sum(container["size"] for _, container in buffers)
    if len(buffers) < 2 or total < _LARGE_BUFFERS:
        return []
    process, largest = max(buffers, key=lambda buffer: buffer[1]["size"])
    message = (
        f"{len(buffers)} shuffle buffers hold {format_size(total)} between them, the largest"
        f" {largest['items']:,} items. Every worker has its own for every source: make them"
        " smaller, shuffle once after mixing, or shuffle before decoding."
    )
    return [(process, ("shuffle-buffers", largest["name"], total, message))]
