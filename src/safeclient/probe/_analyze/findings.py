"""From everything that grows to findings: causes without their symptoms, the most urgent first."""

import math
from dataclasses import replace

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.analysis import Finding
from safeclient.probe._analyze.metrics import METRICS, MIB, Band, Growth, Metric
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._recording import Process

# How much of the second metric one unit of the first can account for, in the same process.
_SYMPTOMS: dict[tuple[Metric, Metric], float] = {
    ("children", "descriptors"): 16,  # pipes and queues
    ("children", "threads"): 4,  # a feeder for each queue
    ("children", "heap"): 2 * MIB,
    ("children", "shared"): math.inf,  # batches that were prefetched
    ("children", "free"): 2 * MIB,
    ("threads", "free"): 16 * MIB,
    ("heap", "free"): 1,  # the holes between what is kept
    ("cuda", "cuda_free"): 1,
    ("threads", "descriptors"): 4,
    ("threads", "heap"): 16 * MIB,  # a stack and an arena
    ("shared", "descriptors"): 1.25 / 4096,  # one for each tensor of a page or more, and noise
    ("shared", "heap"): 0.25,
    ("shared", "shm_files"): 2,  # the same bytes, seen as files
    ("descriptors", "heap"): MIB / 4,  # buffers
}
_TENSOR_OBJECT = 2048  # bytes of heap: unlike a file or a socket, it has no buffer there
_ADVICE: dict[Metric, str] = {
    "heap": "Anonymous memory grows. Something may keep what each step makes, such as a list, a"
    " cache or a boto3 session for each call; or malloc's free space grows. To tell which, and to"
    " get the line, start the job with `safeclient probe --explain`.",
    "free": "The memory in use does not account for this: the allocator keeps more and more free"
    " space that it cannot reuse, usually between small objects that live long. {cure}",
    "cuda_free": "torch reserves more and more CUDA memory that no tensor uses, as it does when"
    " their sizes vary. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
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
_SHM = "files in /dev/shm"
_SMALL_TENSORS = (
    "The descriptors are files in /dev/shm, as every tensor from a DataLoader worker holds:"
    " .clone() any part of a batch that you keep, labels too."
)
_IN_A_WORKER = (
    "A worker keeps shared memory, usually batches that it has sent. If it has an iterator for each"
    " of several sources, each keeps its last batch, and the growth ends once all have given one."
)
_KEPT = "The bytes in use grow, so something keeps what each step makes."
_UNCOUNTED = (
    "The growth is outside malloc and Python's objects: in memory that a library maps or allocates"
    " by itself, as Arrow does."
)
_BY_BAND: dict[Band, tuple[str, str]] = {  # what was seen, and the next step
    "in_use": (_KEPT, "Run with --explain to get what holds it, and the line."),
    "not_free": (_KEPT, "Run with --explain to get what holds it, and the line."),
    "other": (_UNCOUNTED, "Run with --native to get the library and the line."),
}
_EXPLAINED = 'What was seen of it is under "Inside the job".'
_CURES = {
    "glibc": "Set MALLOC_MMAP_THRESHOLD_=65536 in the job's environment, so that large blocks go"
    " back to the system when they are freed.",
    "jemalloc": "Set MALLOC_CONF=background_thread:true,dirty_decay_ms:1000 in the job's"
    " environment, so that jemalloc gives free pages back sooner.",
    "tcmalloc": "Set TCMALLOC_RELEASE_RATE=10 in the job's environment, so that tcmalloc gives free"
    " pages back sooner.",
    "python": "It is in Python's own arenas, which a few lasting objects pin. Keep such values in"
    " an array, or set PYTHONMALLOC=malloc.",
}


def root_causes(growths: list[Growth]) -> list[Growth]:
    """Drop the symptoms, and join the workers of one rank that grow in the same way."""
    groups: dict[object, list[Growth]] = {}
    for growth in growths:
        if not any(_explains(other, growth) for other in growths):
            process = growth.processes[0]
            owner = (process.parent, process.rank) if process.role == "worker" else process.id
            groups.setdefault((growth.metric, owner), []).append(growth)
    return [_merge(sorted(group, key=lambda growth: -growth.rate)) for group in groups.values()]


def to_findings(timeline: Timeline, growths: list[Growth], has_hints: bool) -> list[Finding]:
    findings = []
    for growth in root_causes(growths):
        symptoms = [other for other in growths if _explains(growth, other)]
        limits = [limit for g in (growth, *symptoms) for limit in _limits(timeline, g, growths)]
        x_left, limit = min(limits, default=(None, None))
        advice = _advice(timeline, growth, has_hints)
        findings.append(_finding(timeline, growth, x_left, limit, advice))
    return sort_by_urgency(findings)


def sort_by_urgency(findings: list[Finding]) -> list[Finding]:
    def urgency(finding: Finding) -> tuple[bool, float, bool, float]:
        seconds = math.inf if finding.seconds_left is None else finding.seconds_left
        # Objects that leak in the same process may be what holds them open, or pins the holes.
        follows = finding.cause in ("file-descriptors", "fragmentation")
        if follows:
            heaps = (f for f in findings if f.cause == "heap" and f.pid == finding.pid)
            seconds = max([seconds, *(urgency(heap)[1] for heap in heaps)])
        return finding.cause == "copy-on-read", seconds, follows, -finding.rate

    return sorted(findings, key=urgency)


def _explains(cause: Growth, symptom: Growth) -> bool:
    if (cause.metric, symptom.metric) == ("children", "copied"):
        return symptom.processes[0].parent == cause.processes[0].id
    together = symptom.processes[0] in cause.processes or symptom.metric == "shm_files"
    ratio = _SYMPTOMS.get((cause.metric, symptom.metric), 0)
    if (cause.metric, cause.processes[0].newest_descriptors) == ("descriptors", _SHM):
        ratio = min(ratio, _TENSOR_OBJECT)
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
        if headroom is not None and growth.is_resident:
            limits.append((max(headroom / rate, 0.0), name))

    def total(*metrics: Metric) -> float:
        return sum(g.rate for g in growths if g.metric in metrics and g.is_resident)

    free = timeline.latest("memory_left")
    if growth.metric in ("heap", "free", "shared", "shm_files", "copied"):
        cgroup, machine = timeline.latest("cgroup_limit"), timeline.latest("memory_limit")
        owner = "cgroup's limit" if cgroup else "machine's memory"
        # Files that are also mapped must not count twice, and copying ends with what is shared.
        files: Metric = "shm_files" if growth.metric == "shm_files" else "shared"
        copied: tuple[Metric, ...] = ("copied",) if growth.metric == "copied" else ()
        if not copied or growth.level > (free or 0):
            name = f"the {owner} of {format_size(cgroup or machine or 0)}"
            add(name, free, total("heap", "free", files, *copied))
        if growth.metric == files:
            add("the size of /dev/shm", timeline.latest("shm_left"), total(files))
    elif growth.metric in ("cuda", "cuda_free"):
        unusable = growth.level if growth.metric == "cuda_free" else 0
        left = timeline.latest("cuda_left")
        add("the GPU's memory", left and left - unusable, growth.fastest_rate)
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
    timeline: Timeline, growth: Growth, x_left: float | None, limit: str | None, advice: str
) -> Finding:
    process, info, span = growth.processes[0], METRICS[growth.metric], timeline.end - growth.since
    seconds_per_x = timeline.seconds(growth.since, timeline.end) / span
    rate, low, high = (
        float(f"{max(growth.rate + offset, 0) / info.scale:.4g}")
        for offset in (0, -growth.margin, growth.margin)
    )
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


def _advice(timeline: Timeline, growth: Growth, has_hints: bool) -> str:
    process, recording = growth.processes[0], timeline.recording
    seen = {*recording.insights, *(a["pid"] for a in recording.attachments if "error" not in a)}
    explained = any(each.pid in seen for each in growth.processes)
    outcome = _EXPLAINED if has_hints else "A look inside the job did not show what holds it."
    if growth.band:
        what, next_step = _BY_BAND[growth.band]
        return f"{what} {outcome if explained else next_step}"
    if explained and growth.metric == "heap":
        return f"Anonymous memory grows. {outcome}"
    if explained and growth.metric == "shared":
        return f"Shared memory grows, as it does when part of a batch is kept uncloned. {outcome}"
    newest = process.newest_descriptors
    batches = growth.metric == "shared" or (growth.metric, newest) == ("descriptors", _SHM)
    if batches and process.role == "worker":
        return _IN_A_WORKER
    if batches and growth.metric == "descriptors":
        return _SMALL_TENSORS
    return _ADVICE[growth.metric].format(
        newest=f" (the newest are {newest})" if newest else "", cure=cure(timeline, process)
    )


def cure(timeline: Timeline, process: Process) -> str:
    """The setting against fragmentation, for the allocator whose free space has grown most."""
    series = next(series for series in timeline.series if series.process == process)
    python, malloc = (series.increase(column) or 0 for column in ("python_free", "malloc_free"))
    return _CURES.get(process.allocator or "" if malloc >= python else "python", _CURES["python"])
