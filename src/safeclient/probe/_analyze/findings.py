"""From everything that grows to findings: causes without their symptoms, the most urgent first."""

import math
from dataclasses import replace

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Finding
from safeclient.probe._analyze.growth import FRAGMENTATION_SHARE
from safeclient.probe._analyze.metrics import METRICS, MIB, Growth, Metric
from safeclient.probe._analyze.timeline import Timeline

# How much of the second metric one unit of the first can account for, in the same process.
_SYMPTOMS: dict[tuple[Metric, Metric], float] = {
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
_ADVICE: dict[Metric, str] = {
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
_IF_FRAGMENTATION = (
    " The gain is small so far, so it may be malloc fragmenting, which levels off: if so, it goes"
    " away with MALLOC_MMAP_THRESHOLD_=65536."
)


def root_causes(growths: list[Growth]) -> list[Growth]:
    """Drop the symptoms, and join the workers of one rank that grow in the same way."""
    groups: dict[object, list[Growth]] = {}
    for growth in growths:
        if not any(_explains(other, growth) for other in growths):
            process = growth.processes[0]
            owner = (process.parent, process.rank) if process.role == "worker" else process.id
            groups.setdefault((growth.metric, owner), []).append(growth)
    return [_merge(sorted(group, key=lambda growth: -growth.rate)) for group in groups.values()]


def to_findings(timeline: Timeline, growths: list[Growth]) -> list[Finding]:
    findings = []
    for growth in root_causes(growths):
        symptoms = [other for other in growths if _explains(growth, other)]
        limits = [limit for g in (growth, *symptoms) for limit in _limits(timeline, g, growths)]
        x_left, limit = min(limits, default=(None, None))
        findings.append(_finding(timeline, growth, x_left, limit))
    return sort_by_urgency(findings)


def sort_by_urgency(findings: list[Finding]) -> list[Finding]:
    def urgency(finding: Finding) -> tuple[bool, float, bool, float]:
        seconds = math.inf if finding.seconds_left is None else finding.seconds_left
        descriptors = finding.cause == "file-descriptors"
        if descriptors:  # objects that leak in the same process may be what holds them open
            heaps = (f for f in findings if f.cause == "heap" and f.pid == finding.pid)
            seconds = max([seconds, *(urgency(heap)[1] for heap in heaps)])
        return finding.cause == "copy-on-read", seconds, descriptors, -finding.rate

    return sorted(findings, key=urgency)


def _explains(cause: Growth, symptom: Growth) -> bool:
    if (cause.metric, symptom.metric) == ("children", "copied"):
        return symptom.processes[0].parent == cause.processes[0].id
    together = symptom.processes[0] in cause.processes or symptom.metric == "shm_files"
    ratio = _SYMPTOMS.get((cause.metric, symptom.metric), 0)
    return together and symptom.rate <= cause.rate * ratio


def _merge(group: list[Growth]) -> Growth:
    return replace(
        group[0],
        processes=tuple(process for growth in group for process in growth.processes),
        rate=sum(growth.rate for growth in group),
        margin=sum(growth.margin for growth in group),
    )


def _limits(timeline: Timeline, growth: Growth, growths: list[Growth]) -> list[tuple[float, str]]:
    """Each limit that applies, with the seconds or steps until the whole job's growth meets it."""

    limits = []

    def add(name: str, headroom: float | None, rate: float) -> None:
        if headroom is not None:
            limits.append((max(headroom / rate, 0.0), name))

    def total(*metrics: Metric) -> float:
        return sum(g.rate for g in growths if g.metric in metrics)

    free = timeline.latest("memory_left")
    if growth.metric in ("heap", "shared", "shm_files", "copied"):
        cgroup, machine = timeline.latest("cgroup_limit"), timeline.latest("memory_limit")
        owner = "cgroup's limit" if cgroup else "machine's memory"
        # Files that are also mapped must not count twice, and copying ends with what is shared.
        files: Metric = "shm_files" if growth.metric == "shm_files" else "shared"
        copied: tuple[Metric, ...] = ("copied",) if growth.metric == "copied" else ()
        if not copied or growth.level > (free or 0):
            name = f"the {owner} of {format_size(cgroup or machine or 0)}"
            add(name, free, total("heap", files, *copied))
        if growth.metric == files:
            add("the size of /dev/shm", timeline.latest("shm_left"), total(files))
    elif growth.metric == "cuda":
        add("the GPU's memory", timeline.latest("cuda_left"), total("cuda"))
    elif growth.metric == "descriptors":
        if limit := growth.processes[0].descriptor_limit:
            add(f"the limit of {limit:,} open files", limit - growth.level, growth.fastest_rate)
    else:
        add("the limit on tasks", timeline.latest("tasks_left"), total("threads", "children"))
        if growth.metric == "children" and free and (size := _child_size(timeline, growth)):
            add("the memory that is free", free, growth.rate * size)
    return limits


def _child_size(timeline: Timeline, growth: Growth) -> float:
    parents = {process.id for process in growth.processes}
    children = (series for series in timeline.series if series.process.parent in parents)
    sizes = sorted(float(y[-1]) for series in children if len(y := series.readings("pss_anon")[1]))
    return sizes[len(sizes) // 2] if sizes else 0.0


def _finding(
    timeline: Timeline, growth: Growth, x_left: float | None, limit: str | None
) -> Finding:
    process, info, span = growth.processes[0], METRICS[growth.metric], timeline.end - growth.since
    seconds_per_x = timeline.seconds(growth.since, timeline.end) / span
    rate, low, high = (
        float(f"{max(growth.rate + offset, 0) / info.scale:.4g}")
        for offset in (0, -growth.margin, growth.margin)
    )
    newest = process.newest_descriptors
    advice = _ADVICE[growth.metric].format(newest=f" (the newest are {newest})" if newest else "")
    if growth.metric == "heap" and growth.fastest_rate * span < FRAGMENTATION_SHARE * growth.level:
        advice += _IF_FRAGMENTATION
    if growth.metric == "descriptors" and newest == "files in /dev/shm":
        advice = _SMALL_TENSORS
    return Finding(
        cause=info.cause,
        role=process.role,
        rank=process.rank,
        pid=process.pid,
        pids=tuple(process.pid for process in growth.processes),
        host=timeline.recording.host,
        rate=rate,
        interval=(low, high),
        unit=f"{info.unit}/{'step' if timeline.by_step else 's'}",
        limit=limit,
        seconds_left=None if x_left is None else round(x_left * seconds_per_x, 1),
        advice=advice,
    )
