"""Remarks on a run: growth that is harmless, and what became of the job and the recording."""

from collections.abc import Iterator

import numpy as np

from safeclient._util.sizes import format_size
from safeclient.probe import _wording
from safeclient.probe._growth import MIB, Survey
from safeclient.probe._lines import Array, fit_lines
from safeclient.probe._recording import Recording
from safeclient.probe._timeline import Timeline

_WORTH_A_NOTE = 32 * MIB
_NEAR = 0.03  # of the heap


def on_the_ending(recording: Recording) -> Iterator[str]:
    ending = recording.ending
    if ending is None:
        yield (
            "The recording is cut off: the probe was killed or is still running."
            " This report covers what was written."
        )
    elif ending.get("status"):
        yield _wording.failure(ending["status"])
    if recording.damaged_lines:
        yield f"Damaged lines in the recording were skipped: {recording.damaged_lines}."
    readings = [*(sample.job for sample in recording.samples), ending or {}]
    kills = [reading["oom_kills"] for reading in readings if "oom_kills" in reading]
    if kills and kills[-1] > kills[0]:
        yield "The kernel killed a process in the job's cgroup for want of memory."


def warm_up_end(timeline: Timeline) -> float:
    """Where the job's memory first comes near the course that it holds in the second half."""
    x, y = timeline.total("heap")
    later = (x >= (timeline.start + timeline.end) / 2) & (x <= timeline.end)
    lines = fit_lines(x[later], y[later])
    if not lines:
        return timeline.end
    course = lines[0].slope * x + lines[0].intercept
    near = (y >= course - _NEAR * np.median(y[later])) & (x >= timeline.start)
    return float(x[np.argmax(near)])


def on_harmless_growth(timeline: Timeline, found: Survey) -> Iterator[str]:
    growths = found.growths
    if found.crept:
        yield (
            f"One process gained {format_size(found.crept)} by fits and starts, as malloc does"
            " while it fragments. That levels off; a longer run would confirm it."
        )
    if found.foreign_shm:
        yield "Files piled up in /dev/shm, but the job wrote too little to own them."
    kinds = {growth.kind for growth in growths}
    warm = warm_up_end(timeline)
    x, heap = timeline.total("heap", timeline.lasting)
    if not growths and len(x) and np.interp(warm, x, heap) - heap[0] > _WORTH_A_NOTE:
        # The course that ends warm-up may itself still climb.
        settled = max(warm, x[np.argmax(heap >= (1 - _NEAR) * _final_level(heap))])
        until = f"step {settled:.0f}" if timeline.by_step else _wording.duration(settled)
        yield (f"Memory rose until {until} and then held its level: start-up, or a buffer filling.")

    files = _rise(*timeline.total("file", timeline.lasting), warm)
    if files > _WORTH_A_NOTE:
        yield (
            f"RSS rose by {format_size(files)} of mapped files. That is page cache, which the"
            " kernel takes back when it needs to, and no leak."
        )
    shared = _rise(*timeline.total("shared", timeline.lasting), warm)
    if shared > _WORTH_A_NOTE and not kinds & {"shared", "shm_files", "children"}:
        yield (
            f"RSS rose by {format_size(shared)} of shared memory without a steady rise in what is"
            " mapped: processes are touching more of blocks whose size is fixed."
        )
    gains = [life.gain("heap") or 0 for life in timeline.restarted if life.process.role == "worker"]
    if gains and np.median(gains) > _WORTH_A_NOTE / 4:
        yield (
            f"Workers gain about {format_size(float(np.median(gains)))} each and give it back when"
            " they are restarted. With longer epochs or persistent_workers they may gain more."
        )
    rss, real = timeline.total("rss")[1], timeline.total("pss_anon")[1]
    if len(real) and len(timeline.lasting) > 1 and rss.max() > 1.5 * real.max() + _WORTH_A_NOTE:
        yield (
            f"RSS summed over the processes peaks at {format_size(rss.max())}, but counts shared"
            f" pages many times, and files. Their anonymous memory is {format_size(real.max())}."
        )


def _rise(x: Array, y: Array, since: float) -> float:
    y = y[x >= since]
    if len(y) < 10:
        return 0.0
    return _final_level(y) - float(np.median(y[: len(y) // 10]))


def _final_level(y: Array) -> float:
    return float(np.median(y[-len(y) // 10 :]))
