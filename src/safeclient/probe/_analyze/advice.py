"""What to do about each finding, in terms of what its reader has: the command, or `LeakProbe`."""

from collections.abc import Sequence

from safeclient.probe._analyze.analysis import Hint
from safeclient.probe._analyze.metrics import Growth, Metric
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._analyze.wording import code
from safeclient.probe._recording import Process

SHM = "files in /dev/shm"
_ADVICE: dict[Metric, str] = {
    "cuda_free": "torch reserves more and more CUDA memory that no tensor uses. That happens when"
    " tensors vary in size. Set this before Python starts:"
    " `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`",
    "cuda": "CUDA memory grows. Look for GPU tensors that are kept from each step, such as a loss"
    " without `.item()`. `torch.cuda.memory._record_memory_history()` shows where they were made.",
    "shared": "Shared memory is kept, usually as batches from a DataLoader. Replace"
    " `itertools.cycle(loader)` with a loop that iterates again, and `.clone()` any part of a batch"
    " that you keep.",
    "shm_files": "Files pile up in `/dev/shm`, where they take memory even after the job ends."
    " Delete each one after use, as with `SharedMemory.unlink()`. Linux does not say who made a"
    " file, so the process is inferred from the files' owner and age, and from how much it wrote.",
    "threads": "Threads are started and never end. Make one pool or client and reuse it, or shut"
    " each one down.",
    "children": "Child processes are started and never ended or waited for. Join or close each"
    " pool and subprocess, and drop old DataLoader iterators.",
    "copied": "Reading a Python object changes its reference count, so each forked worker copies"
    " the pages of what it reads. Keep the dataset's large list in a `safeclient.SharedList` or a"
    " numpy array.",
}
_SMALL_TENSORS = (
    "Files in `/dev/shm` stay open. Each tensor from a DataLoader worker holds one, so `.clone()`"
    " any part of a batch that you keep, labels too."
)
_IN_A_WORKER = (
    "A worker keeps shared memory, usually batches that it has sent. If it reads several sources,"
    " it may keep the last batch of each. That growth ends once every source has given a batch."
)
_KEPT = "The bytes in use grow, so something keeps what each step makes."
_UNCOUNTED = (
    "Memory grows outside malloc and Python, in a library that has its own allocator. If the job"
    " reads Parquet or uses Arrow, that may be freed memory that Arrow keeps, which levels off"
    " after some minutes. To tell that from a leak, set `ARROW_DEFAULT_MEMORY_POOL=system` before"
    " Python starts, and run it again."
)
_KEPT_OR_FREE = (
    "Memory grows. Either something keeps what each step makes, or malloc cannot reuse what is"
    " freed."
)
_FRAGMENTED = (
    "The allocator holds more and more free space that it cannot reuse, usually between small"
    " objects that live long."
)
_PINNED_BY_LEAK = "This process also has a `heap` finding. Fixing that may end this growth too."
_CURES = {
    "glibc": "To give large blocks back when they are freed, set this before Python starts:"
    " `MALLOC_MMAP_THRESHOLD_=65536`",
    "jemalloc": "To have jemalloc give free pages back sooner, set this before Python starts:"
    " `MALLOC_CONF=background_thread:true,dirty_decay_ms:1000`",
    "tcmalloc": "To have tcmalloc give free pages back sooner, set this before Python starts:"
    " `TCMALLOC_RELEASE_RATE=10`",
    "python": "The space is between Python's own small objects. Keep lasting values in an array,"
    " or set this before Python starts: `PYTHONMALLOC=malloc`",
}


def advise(
    timeline: Timeline, growth: Growth, causes: Sequence[Growth], hints: Sequence[Hint]
) -> str:
    """`causes` are the growths of all the findings."""
    process = growth.processes[0]
    newest = process.newest_descriptors
    if growth.metric == "heap":
        seen = {None: _KEPT_OR_FREE, "other": _UNCOUNTED}.get(growth.band, _KEPT)
        return _joined(seen, _next_step(timeline, growth, hints))
    if growth.metric == "shared" or (growth.metric, newest) == ("descriptors", SHM):
        if process.role == "worker":
            return _IN_A_WORKER
        if growth.metric == "descriptors":
            return _SMALL_TENSORS
        if any(hint.kind == "cycle" and hint.pid == process.pid for hint in hints):
            return "Shared memory is kept, as batches from a DataLoader."  # the hint has the fix

    keeps_objects = any(each.metric == "heap" and process in each.processes for each in causes)
    pinned = _PINNED_BY_LEAK if keeps_objects else ""
    if growth.metric == "free":
        return _joined(_FRAGMENTED, pinned, cure(timeline, process))
    if growth.metric == "descriptors":
        return _joined(
            "Files or sockets are opened and never closed.",
            f"The newest are {_describe_descriptors(newest)}." if newest else "",
            "Close each in a `with` block, response bodies too, and reuse one client.",
            pinned,
        )
    return _ADVICE[growth.metric]


def cure(timeline: Timeline, process: Process) -> str:
    """The setting against fragmentation, for the allocator whose free space has grown most."""
    series = next(series for series in timeline.series if series.process == process)
    python, malloc = (series.increase(column) or 0 for column in ("python_free", "malloc_free"))
    return _CURES.get(process.allocator or "" if malloc >= python else "python", _CURES["python"])


def _next_step(timeline: Timeline, growth: Growth, hints: Sequence[Hint]) -> str:
    """How to find what holds a growing heap, unless a hint says so."""
    if timeline.in_process:
        return _next_step_from_python(growth)
    recording = timeline.recording
    pids = {process.pid for process in growth.processes}
    looked_into = {*recording.insights}
    looked_into |= {each["pid"] for each in recording.attachments if "error" not in each}
    if any(hint.pid in pids for hint in hints):
        return ""
    if pids & looked_into:
        if hints:
            return "See what `--explain` found in another process: it lists each cause only once."
        return "`--explain` did not find what holds it."
    if growth.band == "other":
        return "To get the library and the line, run the job under `safeclient probe --native`."
    return "To get the variable and the line, run the job under `safeclient probe --explain`."


def _next_step_from_python(growth: Growth) -> str:
    first = ""
    if growth.processes[0].role == "worker":
        first = "Set `num_workers=0`, so that the worker's code runs in this process."
    if growth.band == "other":
        tracker = 'with memray.Tracker("steps.bin", native_traces=True):'
        return _joined(first, f"To record the library, run some steps inside: `{tracker}`")
    return _joined(
        "Look for a list, dict or cache that gains an item in each step, as in"
        " `losses.append(loss)`.",
        first,
        "To get the line, call `tracemalloc.start()`, run some steps, and print:"
        ' `tracemalloc.take_snapshot().statistics("lineno")[:5]`',
    )


def _describe_descriptors(kind: str) -> str:
    folder = kind.removeprefix("files in ")
    return kind if folder == kind else f"files in {code(folder)}"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
