"""What the agent's measurements mean: the known ways to waste memory, each with its fix."""

from collections.abc import Iterable, Iterator

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Hint, HintKind
from safeclient.probe._analyze.growth import GrowthScan
from safeclient.probe._analyze.metrics import MIB
from safeclient.probe._analyze.sources import (
    Observation,
    seen_by_memray,
    where_memory_goes,
    with_line,
)
from safeclient.probe._analyze.wording import code
from safeclient.probe._recording import Event, Process

_MIN_WASTE = 16 * MIB
_LARGE_BUFFERS = 64 * MIB
_MANY_CLIENTS = 8
_MANY_ITEMS = 10_000
_MANY_NODES = 100
_TOP_LINES, _NOTABLE_LINE = 3, MIB  # beyond the top ones, only the notable are shown
_ORDER: dict[HintKind, int] = {"holder": 1, "native": 2, "line": 3}  # after the known patterns
_NAME_THEIR_HOLDER = ("boto3-sessions", "cycle", "pinned-views", "autograd-graphs")


def find_hints(scan: GrowthScan) -> list[Hint]:
    """One for each cause. What many processes share is given for the one with the most."""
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

    hints = each_once(
        Hint(seen.kind, p.role, p.rank, p.pid, recording.host, seen.source, seen.size, seen.message)
        for p, seen in _one_for_each_cause(found, insights)
    )
    lines = [hint for hint in hints if hint.kind == "line"]
    trifles = [hint for hint in lines[_TOP_LINES:] if (hint.size or 0) < _NOTABLE_LINE]
    return [hint for hint in hints if hint not in trifles]


def each_once(hints: Iterable[Hint]) -> list[Hint]:
    """In the order in which they are shown."""
    unique: dict[tuple[HintKind, str | None], Hint] = {}
    for hint in sorted(hints, key=lambda hint: (_ORDER.get(hint.kind, 0), -(hint.size or 0))):
        unique.setdefault((hint.kind, hint.source), hint)
    return list(unique.values())


def _one_for_each_cause(
    found: list[tuple[Process, Observation]], insights: dict[Process, Event]
) -> Iterator[tuple[Process, Observation]]:
    """A known pattern takes in its holder, and any hint takes in its line."""
    observations = sorted((seen for _, seen in found), key=lambda seen: -(seen.size or 0))
    holders = [seen for seen in observations if seen.kind == "holder"]
    patterns = [seen for seen in observations if seen.kind in _NAME_THEIR_HOLDER]
    in_patterns = {subject for seen in patterns for subject in seen.subjects}
    told = {subject for seen in observations if seen.kind != "line" for subject in seen.subjects}
    for process, seen in found:
        if seen.kind in _NAME_THEIR_HOLDER:
            own = [holder for holder in holders if holder.subjects & seen.subjects]
            yield process, _with_holders(seen, own, insights[process])
        elif not seen.subjects & {"holder": in_patterns, "line": told}.get(seen.kind, set()):
            yield process, seen


def _with_holders(pattern: Observation, holders: list[Observation], insight: Event) -> Observation:
    """`holders` has the largest first, and may have one variable from several processes."""
    largest = {holder.source: holder.message for holder in reversed(holders)}
    message = " ".join([pattern.message, *largest.values()])
    if not any(holder.also_about for holder in holders):
        message = with_line(message, pattern.source, insight)
    return pattern._replace(message=message)


def _patterns(insight: Event) -> Iterator[Observation]:
    now, before = insight["counts"], insight["counts_before"]
    if max(now["sessions"], now["clients"]) >= _MANY_CLIENTS:
        message = (
            f"The process has {now['sessions']:,} boto3 sessions and {now['clients']:,} clients,"
            ' and each session loads its own service models. Make one `safeclient.client("s3")`'
            " and use it everywhere. It is safe across threads and workers."
        )
        yield Observation("boto3-sessions", insight["boto_source"], None, message)
    for cycle in insight["cycles"]:
        message = (
            f"`itertools.cycle` keeps every batch that it yields. It has {cycle['items']:,}, which"
            f" take {format_size(cycle['size'])}. Write `while True: yield from loader` instead."
        )
        yield Observation("cycle", cycle["source"], cycle["size"], message)
    for container in insight["containers"]:
        items, used, pinned = container["items"], container["used"], container["pinned"]
        if pinned > max(4 * used, _MIN_WASTE):
            message = (
                f"{items:,} slices use {format_size(used)}, but keep {format_size(pinned)} of whole"
                " arrays alive. Call `.copy()` or `.clone()` on a slice before you keep it."
            )
            yield Observation("pinned-views", container["name"], pinned - used, message)
    kept = next((container for container in insight["containers"] if container["graphs"]), None)
    growing = now["nodes"] > 1.25 * before["nodes"] > 0
    if now["nodes"] >= _MANY_NODES and (kept or growing):
        name = kept["name"] if kept else None
        message = (
            f"Tensors are kept{f' in {code(name)}' if name else ''} with their autograd graphs,"
            f" which have {now['nodes']:,} nodes and hold the activations. Keep `loss.item()` or"
            " `tensor.detach()` instead."
        )
        yield Observation("autograd-graphs", insight.get("graph_source"), None, message, name)


def _copied_lists(insight: Event, insights: list[Event]) -> Iterator[Observation]:
    copies = [other["copied"] for other in insights if other["parent"] == insight["pid"]]
    for container in insight["containers"]:
        items, size = container["items"], container["objects"]
        if items >= _MANY_ITEMS and size >= _MIN_WASTE and max(copies, default=0) > size / 4:
            message = (
                f"It holds {items:,} Python objects, which take about {format_size(size)}. A forked"
                f" worker copies each page that it reads, and one has copied"
                f" {format_size(max(copies))}. Keep the items in a `safeclient.SharedList` or a"
                " numpy array."
            )
            yield Observation("copied-list", container["name"], size, message)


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
        f"{len(buffers)} shuffle buffers hold {format_size(total)} in all, and the largest has"
        f" {largest['items']:,} items. Each worker has a buffer for each source. Make them"
        " smaller, shuffle once after mixing, or shuffle before decoding."
    )
    return [(process, Observation("shuffle-buffers", largest["name"], total, message))]
