"""From everything that grows to findings: causes without their symptoms, the most urgent first."""

import math
from dataclasses import replace

from safeclient._util.sizes import format_size
from safeclient.probe._growth import CREEP, MIB, Growth, Kind
from safeclient.probe._results import Cause, Finding
from safeclient.probe._timeline import Timeline

_CAUSES: dict[Kind, Cause] = {
    "heap": "heap",
    "cuda": "heap",
    "shared": "shared-memory",
    "shm_files": "shared-memory",
    "descriptors": "file-descriptors",
    "threads": "threads",
    "children": "processes",
    "copied": "copy-on-read",
}
_COUNTED: dict[Kind, str] = {
    "descriptors": "descriptors",
    "threads": "threads",
    "children": "processes",
}
# How much of the second kind one unit of the first can account for, in the same process.
_SYMPTOMS: dict[tuple[Kind, Kind], float] = {
    ("children", "descriptors"): 16,  # pipes and queues
    ("children", "threads"): 4,  # a feeder for each queue
    ("children", "heap"): 2 * MIB,
    ("children", "shared"): math.inf,  # batches that were prefetched
    ("threads", "descriptors"): 4,
    ("threads", "heap"): 16 * MIB,  # a stack and an arena
    ("shared", "descriptors"): 1 / 4096,  # one for each tensor, of a page or more
    ("shared", "heap"): 0.25,
    ("shared", "shm_files"): 2,  # the same bytes, seen as files
    ("descriptors", "heap"): MIB / 4,  # buffers
}
_ADVICE: dict[Kind, str] = {
    "heap": "Something keeps what each step makes: look for a growing list or cache, a loss kept"
    " without .item(), or a boto3 session for each call. Run with --explain to get the line.",
    "cuda": "This is CUDA memory: look for GPU tensors kept from each step, such as a loss kept"
    " without .item(). torch.cuda.memory._record_memory_history() shows where they were made.",
    "shared": "Shared memory is kept, usually DataLoader batches: replace itertools.cycle(loader)"
    " with a loop that iterates again, and .clone() any part of a batch that you keep.",
    "shm_files": "Files pile up in /dev/shm, where they take memory even after the job ends:"
    " delete each one (SharedMemory.unlink) once used. That they are this job's, and this"
    " process's, is inferred from their owner, their age and what the job wrote.",
    "descriptors": "Descriptors are opened and never closed{newest}. Close them in a `with` block,"
    " response bodies too, and reuse one client.",
    "threads": "Threads are started and never end. Make one pool or client and reuse it, or shut"
    " each one down.",
    "children": "Child processes are started and never ended or waited for. Join or close each"
    " pool and subprocess, and drop old DataLoader iterators.",
    "copied": "Forked workers copy the parent's pages as they read its Python objects, up to one"
    " copy each. Keep the dataset's large list in safeclient.SharedList or a numpy array.",
}
_SMALL_TENSORS = (
    "The descriptors are files in /dev/shm, as every tensor from a DataLoader worker holds:"
    " .clone() any part of a batch that you keep, labels too."
)
_IF_CREEP = (
    " The gain is small so far, so it may be malloc fragmenting, which levels off: if so, it goes"
    " away with MALLOC_MMAP_THRESHOLD_=65536."
)


def causes(growths: list[Growth]) -> list[Growth]:
    """Drop the symptoms, and join the workers of one rank that grow in the same way."""
    groups: dict[object, list[Growth]] = {}
    for growth in growths:
        if not any(_explains(other, growth) for other in growths):
            process = growth.processes[0]
            place = (process.parent, process.rank) if process.role == "worker" else process.id
            groups.setdefault((growth.kind, place), []).append(growth)
    return [_join(sorted(group, key=lambda growth: -growth.rate)) for group in groups.values()]


def to_findings(timeline: Timeline, growths: list[Growth]) -> list[Finding]:
    findings = []
    for growth in causes(growths):
        symptoms = [other for other in growths if _explains(growth, other)]
        limits = [limit for g in (growth, *symptoms) for limit in _limits(timeline, g, growths)]
        x_left, limit = min(limits, default=(None, None))
        findings.append(_finding(timeline, growth, x_left, limit))
    return worst_first(findings)


def worst_first(findings: list[Finding]) -> list[Finding]:
    def urgency(finding: Finding) -> tuple[bool, float, bool, float]:
        seconds = math.inf if finding.seconds_left is None else finding.seconds_left
        descriptors = finding.cause == "file-descriptors"
        if descriptors:  # objects that leak in the same process may be what holds them open
            heaps = (f for f in findings if f.cause == "heap" and f.pid == finding.pid)
            seconds = max([seconds, *(urgency(heap)[1] for heap in heaps)])
        return finding.cause == "copy-on-read", seconds, descriptors, -finding.rate

    return sorted(findings, key=urgency)


def _explains(cause: Growth, symptom: Growth) -> bool:
    if (cause.kind, symptom.kind) == ("children", "copied"):
        return symptom.processes[0].parent == cause.processes[0].id
    together = symptom.processes[0] in cause.processes or symptom.kind == "shm_files"
    return together and symptom.rate <= cause.rate * _SYMPTOMS.get((cause.kind, symptom.kind), 0)


def _join(group: list[Growth]) -> Growth:
    return replace(
        group[0],
        processes=tuple(process for growth in group for process in growth.processes),
        rate=sum(growth.rate for growth in group),
        margin=sum(growth.margin for growth in group),
    )


def _limits(timeline: Timeline, growth: Growth, growths: list[Growth]) -> list[tuple[float, str]]:
    """Each limit that applies, with the seconds or steps until the whole job's growth meets it."""

    def until(left: str, *kinds: Kind) -> float | None:
        room = timeline.latest(left)
        return None if room is None else room / sum(g.rate for g in growths if g.kind in kinds)

    limits: list[tuple[float | None, str]] = []
    if growth.kind in ("heap", "shared", "shm_files", "copied"):
        cgroup, machine = timeline.latest("cgroup_limit"), timeline.latest("memory_limit")
        owner = "cgroup's limit" if cgroup else "machine's memory"
        # Files that are also mapped must not count twice, and copying ends with what is shared.
        files: Kind = "shm_files" if growth.kind == "shm_files" else "shared"
        copied: tuple[Kind, ...] = ("copied",) if growth.kind == "copied" else ()
        if not copied or growth.level > (timeline.latest("memory_left") or 0):
            name = f"the {owner} of {format_size(cgroup or machine or 0)}"
            limits.append((until("memory_left", "heap", files, *copied), name))
        if growth.kind == files:
            limits.append((until("shm_left", files), "the size of /dev/shm"))
    elif growth.kind == "cuda":
        limits.append((until("cuda_left", "cuda"), "the GPU's memory"))
    elif growth.kind == "descriptors":
        if most := growth.processes[0].descriptor_limit:
            limits.append(
                ((most - growth.level) / growth.fastest, f"the limit of {most:,} open files")
            )
    else:
        limits.append((until("tasks_left", "threads", "children"), "the limit on tasks"))
        room = timeline.latest("memory_left")
        if growth.kind == "children" and room and (size := _child_size(timeline, growth)):
            limits.append((room / (growth.rate * size), "the memory that is free"))
    return [(max(left, 0.0), name) for left, name in limits if left is not None]


def _child_size(timeline: Timeline, growth: Growth) -> float:
    parents = {process.id for process in growth.processes}
    children = (life for life in timeline.lives if life.process.parent in parents)
    sizes = sorted(float(y[-1]) for life in children if len(y := life.series("pss_anon")[1]))
    return sizes[len(sizes) // 2] if sizes else 0.0


def _finding(
    timeline: Timeline, growth: Growth, x_left: float | None, limit: str | None
) -> Finding:
    process = growth.processes[0]
    scale = 1 if growth.kind in _COUNTED else MIB
    pace = timeline.seconds(growth.since, timeline.end) / (timeline.end - growth.since)
    rate, low, high = (
        float(f"{max(growth.rate + offset, 0) / scale:.4g}")
        for offset in (0, -growth.margin, growth.margin)
    )
    newest = process.newest_descriptors
    advice = _ADVICE[growth.kind].format(newest=f" (the newest are {newest})" if newest else "")
    if (
        growth.kind == "heap"
        and growth.fastest * (timeline.end - growth.since) < CREEP * growth.level
    ):
        advice += _IF_CREEP
    if growth.kind == "descriptors" and newest == "files in /dev/shm":
        advice = _SMALL_TENSORS
    return Finding(
        cause=_CAUSES[growth.kind],
        role=process.role,
        rank=process.rank,
        pid=process.pid,
        pids=tuple(process.pid for process in growth.processes),
        host=timeline.recording.host,
        rate=rate,
        interval=(low, high),
        unit=f"{_COUNTED.get(growth.kind, 'MiB')}/{'step' if timeline.by_step else 's'}",
        limit=limit,
        seconds_left=None if x_left is None else round(x_left * pace, 1),
        advice=advice,
    )
