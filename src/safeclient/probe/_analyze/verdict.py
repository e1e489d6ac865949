"""The verdict: a pure function from recordings to an analysis."""

import dataclasses
import math
from collections.abc import Sequence

from safeclient.probe._analyze.analysis import Analysis, Verdict
from safeclient.probe._analyze.blind_spots import find_blind_spots
from safeclient.probe._analyze.findings import sort_by_urgency, to_findings
from safeclient.probe._analyze.growth import GrowthScan, scan_job
from safeclient.probe._analyze.hints import each_once, find_hints
from safeclient.probe._analyze.limits import Forecast, first_limit, on_one_node
from safeclient.probe._analyze.merged_notes import merge_notes, name_recordings
from safeclient.probe._analyze.metrics import METRICS, MIB
from safeclient.probe._analyze.notes import growth_notes, recording_notes
from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._analyze.trend import MIN_SAMPLES, Uncertainty
from safeclient.probe._analyze.wording import describe_process, format_duration
from safeclient.probe._recording import Recording

_WORST_FIRST: tuple[Verdict, ...] = ("leak", "copy-on-read", "inconclusive", "stable")
_UNCERTAINTIES: dict[Uncertainty, str] = {
    "recent": "began to grow shortly before the end. That could be a leak, or a buffer filling",
    "paused": "stopped growing only shortly before the end, and may grow again",
    "slowing": "is still growing, but ever more slowly, as a cache does",
    "noisy": "may be growing, but varies too much to tell",
    "untouched": "grows as it first writes to memory that it allocated earlier, which may end",
    "few_epochs": "rose in each epoch, but there were too few epochs to call that a leak",
    "few_steps": "rose a few times. That could be a leak, or a pool filling",
    "refilling": "fell and is rising again, but is not yet clearly above where it was",
    "starting": "grew, but that process had only just started",
    "garbage": "grew, but that may be garbage that Python's next full collection will free",
}


def analyze(recording: Recording) -> Analysis:
    timeline = Timeline(recording)
    seconds = recording.samples[-1].time if recording.samples else 0.0
    notes = list(recording_notes(recording))
    scan, missing = GrowthScan(timeline), _length_missing(timeline)
    if not missing:
        scan = scan_job(timeline)
        notes += growth_notes(scan)
    hints = find_hints(scan)
    findings = to_findings(scan.timeline, scan.growths, hints)
    forecast = first_limit(scan.timeline, scan.growths)
    spots = [s for s in find_blind_spots(timeline) if s.matters_with_findings or not findings]
    blind = next((spot for spot in spots if spot.withholds_stable and not findings), None)
    notes += [spot.text for spot in spots if spot is not blind]

    verdict: Verdict
    longer = None
    if any(finding.cause != "copy-on-read" for finding in findings):
        end = "its main loop" if scan.last_phase else "the recording"
        verdict, reason = "leak", f"The job was still growing at the end of {end}."
    elif findings:
        verdict = "copy-on-read"
        reason = "Workers are copying their parent's memory. That ends at one copy in each worker."
    elif blind:
        verdict, reason = "inconclusive", blind.text
        longer = float(math.ceil(max(3 * seconds, 3 * timeline.min_length)))
    elif missing or scan.uncertainties:
        span = float(timeline.x[-1]) if len(timeline.x) else 0.0
        longer = span + missing if missing else 3 * span
        length = f"{longer:.0f} steps" if timeline.by_step else format_duration(longer)
        verdict, reason = "inconclusive", f"{_why_inconclusive(scan)} Run for {length} or more."
        longer = float(math.ceil(longer * seconds / max(span, 1) if timeline.by_step else longer))
    else:
        verdict, reason = "stable", "Nothing keeps growing after warm-up."

    detectable = scan.detectable / MIB
    return Analysis(
        verdict=verdict,
        reason=reason,
        findings=tuple(findings),
        hints=tuple(hints),
        notes=tuple(notes),
        seconds=round(seconds, 2),
        smallest_leak=float(f"{detectable:.2g}") if 0 < detectable < math.inf else None,
        unit="MiB/step" if timeline.by_step else "MiB/s",
        suggested_seconds=longer,
        job_status=(recording.ending or {}).get("status"),
        limit=forecast.limit if forecast else None,
        seconds_left=forecast.seconds_left if forecast else None,
        peak_memory=_peak_memory(timeline),
    )


def merge(analyses: Sequence[Analysis], recordings: Sequence[Recording]) -> Analysis:
    """One analysis of a job, from those of its nodes or ranks and the recording of each."""
    if len(analyses) == 1:
        return analyses[0]
    worst = min(analyses, key=lambda analysis: _WORST_FIRST.index(analysis.verdict))
    notes: list[tuple[str, str]] = []
    named = zip(analyses, name_recordings(recordings), strict=True)
    for analysis, name in sorted(named, key=lambda each: _WORST_FIRST.index(each[0].verdict)):
        undecided = analysis.verdict == "inconclusive" and analysis is not worst
        notes += [(name, note) for note in (analysis.reason,) * undecided + analysis.notes]
    statuses = [a.job_status for a in analyses if a.job_status is not None]
    smallest = [a.smallest_leak for a in analyses if a.smallest_leak and a.unit == worst.unit]
    suggested = [a.suggested_seconds or 0 for a in analyses]
    by_host: dict[str, list[Analysis]] = {}
    for analysis, recording in zip(analyses, recordings, strict=True):
        by_host.setdefault(recording.host, []).append(analysis)
    forecast = min(filter(None, map(_node_forecast, by_host.values())), default=None)
    peak = max(sum(a.peak_memory or 0 for a in ranks) for ranks in by_host.values())
    return dataclasses.replace(
        worst,
        findings=tuple(sort_by_urgency([finding for a in analyses for finding in a.findings])),
        hints=tuple(each_once(hint for a in analyses for hint in a.hints)),
        notes=tuple(merge_notes(notes)),
        seconds=max(a.seconds for a in analyses),
        smallest_leak=max(smallest, default=None),
        suggested_seconds=max(suggested) if worst.verdict == "inconclusive" else None,
        job_status=max(statuses, key=abs, default=None),
        limit=forecast.limit if forecast else None,
        seconds_left=forecast.seconds_left if forecast else None,
        peak_memory=peak or None,
    )


def _node_forecast(ranks: list[Analysis]) -> Forecast | None:
    forecasts = [Forecast(a.seconds_left or 0.0, a.limit) for a in ranks if a.limit]
    return on_one_node(forecasts) if forecasts else None


def _peak_memory(timeline: Timeline) -> int | None:
    """PSS is read seldom, so one process's own memory may show a higher peak."""
    levels = [timeline.total("pss_held")[1], *(s.readings("anon")[1] for s in timeline.series)]
    return int(max(level.max(initial=0) for level in levels)) or None


def _length_missing(timeline: Timeline) -> float:
    """0 if the run can be judged, or else how much more would be ample."""
    length, min_length = timeline.end - timeline.start, timeline.min_length
    samples = max((len(series.x) for series in timeline.long_lived), default=0)
    if length >= min_length and samples >= 2 * MIN_SAMPLES:
        return 0.0
    # A big job is sampled slowly, and needs longer for the same number of samples.
    for_samples = 4 * MIN_SAMPLES * length / samples if samples else length
    return max(3 * min_length - length, for_samples - length, min_length)


def _why_inconclusive(scan: GrowthScan) -> str:
    if not scan.uncertainties:
        return "The run was too short to tell growth from start-up."
    uncertainty, metric, process = scan.uncertainties[0]
    where = describe_process(process.role, process.rank)
    name = "memory" if metric == "heap" else METRICS[metric].name
    what = name if METRICS[metric].unit == "MiB" else f"number of {name}"
    return f"The {what} in {where} (pid {process.pid}) {_UNCERTAINTIES[uncertainty]}."
