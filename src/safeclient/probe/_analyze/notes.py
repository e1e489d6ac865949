"""Remarks on a run: growth that is harmless, and what became of the job and the recording."""

import signal
from collections.abc import Iterator

import numpy as np

from safeclient._util.sizes import format_size
from safeclient.probe._analyze.advice import cure
from safeclient.probe._analyze.epochs import EpochGrowth
from safeclient.probe._analyze.fit import Array, fit_lines, slope_since
from safeclient.probe._analyze.growth import GrowthScan
from safeclient.probe._analyze.metrics import MIB, Growth
from safeclient.probe._analyze.pools import MAX_POOL_SIZE
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._analyze.wording import code, describe_process, format_duration, format_rate
from safeclient.probe._recording import Recording

_MIN_NOTABLE = 32 * MIB
_MANY_FROZEN = 1000  # objects; some Pythons freeze a few by themselves
_TOLERANCE = 0.03  # of the heap


def recording_notes(recording: Recording) -> Iterator[str]:
    ending = recording.ending
    if ending is None:
        yield (
            "The recording is cut off: the probe was killed or is still running."
            " This report covers what was written."
        )
    elif (status := ending.get("status") or 0) > 0:
        yield f"The job failed with exit status {status}."
    elif status:
        yield f"The job was ended by signal {-status} ({signal.strsignal(-status)})."
    if recording.damaged_lines:
        yield f"Damaged lines in the recording were skipped: {recording.damaged_lines}."
    readings = [*(sample.job for sample in recording.samples), ending or {}]
    kills = [reading["oom_kills"] for reading in readings if "oom_kills" in reading]
    if kills and kills[-1] > kills[0]:
        yield "The kernel killed a process in the job's cgroup because memory ran out."
    if recording.insights:
        yield (
            "`--explain` slows the job, adds to its memory and can fragment its heap. For exact"
            " rates, run without it."
        )
    if any(insight.get("frozen", 0) > _MANY_FROZEN for insight in recording.insights.values()):
        yield "The job called `gc.freeze()`, so `--explain` cannot see the objects made before."
    for attachment in recording.attachments:
        if "error" in attachment:
            error = code(attachment["error"])
            yield f"memray could not look into process {attachment['pid']}: {error}"


def warm_up_end(timeline: Timeline) -> float:
    """Where the job's memory first comes near the trend that it holds in the second half."""
    x, y = timeline.total("heap")
    later = (x >= (timeline.start + timeline.end) / 2) & (x <= timeline.end)
    lines = fit_lines(x[later], y[later])
    if not lines:
        return timeline.end
    trend = lines[0].slope * x + lines[0].intercept
    near = (y >= trend - _TOLERANCE * np.median(y[later])) & (x >= timeline.start)
    return float(x[np.argmax(near)])


def growth_notes(scan: GrowthScan) -> Iterator[str]:
    timeline = scan.timeline
    if scan.last_phase:
        yield (
            f"For its last {format_duration(scan.last_phase)} the job ran other code, such as an"
            " evaluation. The growth had gone on until then."
        )
    if scan.irregular:
        yield (
            f"One process gained {format_size(scan.irregular)} in irregular steps, which is too"
            " little to judge by RSS alone. It may be only malloc's free space."
        )
    for metric, process in dict(reversed(scan.filling_pools)).items():
        what = "threads" if metric == "threads" else "connections"
        yield (
            f"A pool of {what} grew in {describe_process(process.role, process.rank)}. That counts"
            f" as a leak only if it goes on past {MAX_POOL_SIZE} {what}."
        )
    if scan.foreign_shm:
        yield "Files piled up in `/dev/shm`, but this job wrote too little to have made them."
    metrics = {growth.metric for growth in scan.growths}
    warm = warm_up_end(timeline)
    x, heap = timeline.total("heap", timeline.long_lived)
    if not metrics and len(x) and np.interp(warm, x, heap) - heap[0] > _MIN_NOTABLE:
        # The trend that ends warm-up may itself still climb.
        settled = max(warm, x[np.argmax(heap >= (1 - _TOLERANCE) * _final_level(heap))])
        until = f"step {settled:.0f}" if timeline.by_step else format_duration(settled)
        yield f"Memory rose until {until} and then held its level, as when a buffer fills."

    files = _rise(*timeline.total("file", timeline.long_lived), warm)
    if files > _MIN_NOTABLE:
        yield (
            f"RSS rose by {format_size(files)} of page cache, from mapped files. That is no leak:"
            " the kernel takes that memory back when it needs to."
        )
    shared = _rise(*timeline.total("shared", timeline.long_lived), warm)
    if shared > _MIN_NOTABLE and not metrics & {"shared", "shm_files", "children"}:
        yield (
            f"RSS rose by {format_size(shared)} of shared memory. That is no leak: processes are"
            " touching more of blocks whose size is fixed."
        )
    if any(_may_be_garbage(timeline, growth) for growth in scan.growths):
        yield (
            "Python made no full garbage collection while its objects grew, so they may be garbage."
            " To find out, call `gc.collect()` now and then."
        )
    if "free" not in metrics:
        yield from _free_space_note(timeline)
    if scan.epoch_growth:
        yield _epoch_note(timeline, scan.epoch_growth)
    rss, pss = timeline.total("rss")[1], timeline.total("pss_held")[1]
    if len(pss) and len(timeline.long_lived) > 1 and rss.max() > 1.5 * pss.max() + _MIN_NOTABLE:
        yield (
            f"The processes' RSS adds up to {format_size(rss.max())}, but that counts shared pages"
            f" and files many times. They really hold {format_size(pss.max())}."
        )
    if scan.too_little_pss and len(pss):
        yield "The run was too short to check a job of this size for copy-on-read."


def _may_be_garbage(timeline: Timeline, growth: Growth) -> bool:
    series = next(s for s in timeline.series if s.process == growth.processes[0])
    if growth.band != "in_use" or series.increase("full_collections", growth.since) != 0:
        return False
    return slope_since(*series.readings("python_used"), growth.since) > growth.rate / 10


def _free_space_note(timeline: Timeline) -> Iterator[str]:
    rises = [(_rise(*s.readings("free"), timeline.start), s.process) for s in timeline.long_lived]
    rise, process = max(rises, key=lambda each: each[0], default=(0.0, None))
    if process and rise > _MIN_NOTABLE / 2:
        yield (
            f"The allocator's free space in {describe_process(process.role, process.rank)} grew by"
            f" {format_size(rise)}, but not enough or not steadily enough for a finding."
            f" {cure(timeline, process)}"
        )


def _epoch_note(timeline: Timeline, growth: EpochGrowth) -> str:
    def length(x: float) -> str:
        return f"{x:,.0f} steps" if timeline.by_step else format_duration(x)

    note = (
        f"Workers gain about {format_size(growth.gain)} each in an epoch of"
        f" {length(growth.length)}, and give it back when they are restarted."
    )
    if not growth.rate:
        return note
    rate = format_rate(growth.rate / MIB, "MiB/step" if timeline.by_step else "MiB/s")
    note += f" They grow until the epoch ends, by {rate} each, {growth.at_once} at a time."
    if growth.longest_epoch:
        note += f" The longest epoch that fits in memory is about {length(growth.longest_epoch)}."
    return f"{note} With `persistent_workers=True`, this would be a leak."


def _rise(x: Array, y: Array, since: float) -> float:
    y = y[x >= since]
    if len(y) < 10:
        return 0.0
    return _final_level(y) - float(np.median(y[: len(y) // 10]))


def _final_level(y: Array) -> float:
    return float(np.median(y[-len(y) // 10 :]))
