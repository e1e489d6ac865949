"""From everything that grows to findings: causes without their symptoms, the most urgent first."""

import math
from collections.abc import Sequence
from dataclasses import replace

from safeclient.probe._analyze.advice import SHM, advise
from safeclient.probe._analyze.analysis import Finding, Hint
from safeclient.probe._analyze.limits import Forecast, first_limit
from safeclient.probe._analyze.metrics import METRICS, MIB, PER_CHILD, Growth, Metric
from safeclient.probe._analyze.timeline import Timeline

# How much of the second metric one unit of the first can account for, in the same process.
_SYMPTOMS: dict[tuple[Metric, Metric], float] = {
    ("children", "descriptors"): PER_CHILD["descriptors"],
    ("children", "threads"): PER_CHILD["threads"],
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


def root_causes(growths: list[Growth]) -> list[Growth]:
    """Drop the symptoms, and join the workers of one rank that grow in the same way."""
    groups: dict[object, list[Growth]] = {}
    for growth in growths:
        if not any(_explains(other, growth) for other in growths):
            process = growth.processes[0]
            owner = (process.parent, process.rank) if process.role == "worker" else process.id
            groups.setdefault((growth.metric, owner), []).append(growth)
    return [_merge(sorted(group, key=lambda growth: -growth.rate)) for group in groups.values()]


def to_findings(timeline: Timeline, growths: list[Growth], hints: Sequence[Hint]) -> list[Finding]:
    findings, causes = [], root_causes(growths)
    for cause in causes:
        symptoms = [other for other in growths if _explains(cause, other)]
        forecast = first_limit(timeline, [cause, *symptoms])
        findings.append(_finding(timeline, cause, forecast, advise(timeline, cause, causes, hints)))
    return sort_by_urgency(findings)


def sort_by_urgency(findings: list[Finding]) -> list[Finding]:
    def urgency(finding: Finding) -> tuple[float, bool, float]:
        seconds = math.inf if finding.seconds_left is None else finding.seconds_left
        return seconds, finding.cause == "copy-on-read", -finding.rate

    return sorted(findings, key=urgency)


def _explains(cause: Growth, symptom: Growth) -> bool:
    if (cause.metric, symptom.metric) == ("children", "copied"):
        return symptom.processes[0].parent == cause.processes[0].id
    together = symptom.processes[0] in cause.processes or symptom.metric == "shm_files"
    ratio = _SYMPTOMS.get((cause.metric, symptom.metric), 0)
    if (cause.metric, cause.processes[0].newest_descriptors) == ("descriptors", SHM):
        ratio = min(ratio, _TENSOR_OBJECT)
    return together and symptom.rate <= cause.rate * ratio


def _merge(group: list[Growth]) -> Growth:
    return replace(
        group[0],
        processes=tuple(process for growth in group for process in growth.processes),
        rate=sum(growth.rate for growth in group),
        margin=sum(growth.margin for growth in group),
    )


def _finding(timeline: Timeline, growth: Growth, forecast: Forecast | None, advice: str) -> Finding:
    process, info = growth.processes[0], METRICS[growth.metric]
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
        limit=forecast.limit if forecast else None,
        seconds_left=forecast.seconds_left if forecast else None,
        advice=advice,
    )
