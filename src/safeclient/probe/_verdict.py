"""The verdict: a pure function from recordings to a report."""

import dataclasses
import math
from collections.abc import Sequence

from safeclient.probe import _notes, _wording
from safeclient.probe._copying import find_copying
from safeclient.probe._findings import to_findings, worst_first
from safeclient.probe._growth import MIB, Kind, Survey, survey
from safeclient.probe._hints import find_hints
from safeclient.probe._recording import Recording
from safeclient.probe._results import Report, Verdict
from safeclient.probe._timeline import Timeline
from safeclient.probe._trend import FEWEST_SAMPLES, Doubt

_WORST_FIRST: tuple[Verdict, ...] = ("leak", "copy-on-read", "inconclusive", "stable")
_COUNTERS: dict[Kind, str] = {
    "descriptors": "number of open files",
    "threads": "number of threads",
    "children": "number of children",
    "cuda": "CUDA memory",
}
_DOUBTS: dict[Doubt, str] = {
    "recent": "began to grow too near the end to tell a leak from a buffer filling",
    "paused": "stopped growing too near the end to be sure that it has stopped",
    "slowing": "is still growing, but ever more slowly, as a cache does",
    "noisy": "may be growing, but is too noisy to tell",
}


def judge(*recordings: Recording) -> Report:
    """One report on a job, from a recording for each of its nodes or ranks."""
    return merge([_judge_one(recording) for recording in recordings])


def merge(reports: Sequence[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    worst = min(reports, key=lambda report: _WORST_FIRST.index(report.verdict))
    findings = worst_first([finding for report in reports for finding in report.findings])
    notes: dict[str, list[str]] = {}
    for report in reports:
        undecided = report.verdict == "inconclusive" and report is not worst
        for note in (report.reason,) * undecided + report.notes:
            notes.setdefault(note, []).extend(recording.host for recording in report._recordings)
    statuses = [report.job_status for report in reports if report.job_status is not None]
    smallest = [r.smallest_leak for r in reports if r.smallest_leak and r.unit == worst.unit]
    suggested = [report.suggested_seconds or 0 for report in reports]
    return dataclasses.replace(
        worst,
        findings=tuple(findings),
        hints=tuple(hint for report in reports for hint in report.hints),
        notes=tuple(f"{_some(hosts)}: {note}" for note, hosts in notes.items()),
        seconds=max(report.seconds for report in reports),
        smallest_leak=max(smallest, default=None),
        suggested_seconds=max(suggested) if worst.verdict == "inconclusive" else None,
        job_status=max(statuses, key=abs, default=None),
        _recordings=tuple(recording for report in reports for recording in report._recordings),
    )


def _some(hosts: list[str]) -> str:
    names = list(dict.fromkeys(hosts))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _judge_one(recording: Recording) -> Report:
    timeline = Timeline(recording)
    seconds = recording.samples[-1].time if recording.samples else 0.0
    notes = list(_notes.on_the_ending(recording))
    if recording.insights:
        notes.append("--explain slows the job and adds to its memory: trust a plain run's rates.")
    missing = _length_missing(timeline)
    found = Survey()
    if not missing:
        found, copying = survey(timeline), find_copying(timeline)
        found.growths += copying.growths
        notes += _notes.on_harmless_growth(timeline, found)
        if copying.unjudged:
            notes.append("PSS was read too seldom to show copy-on-read. A longer run would.")
    findings = to_findings(timeline, found.growths)

    verdict: Verdict
    longer = None
    if any(finding.cause != "copy-on-read" for finding in findings):
        verdict, reason = "leak", "The job keeps taking more, and was still doing so at the end."
    elif findings:
        verdict, reason = "copy-on-read", "Workers duplicate their parent's memory, up to a bound."
    elif missing or found.doubts:
        span = float(timeline.x[-1]) if len(timeline.x) else 0.0
        longer = span + missing if missing else 3 * span
        length = f"{longer:.0f} steps" if timeline.by_step else _wording.duration(longer)
        verdict, reason = "inconclusive", f"{_why_unsure(found)} Run for {length} or more."
        longer = float(math.ceil(longer * seconds / span if timeline.by_step else longer))
    else:
        verdict, reason = "stable", "Nothing keeps growing after warm-up."

    detectable = found.detectable / MIB
    return Report(
        verdict=verdict,
        reason=reason,
        findings=tuple(findings),
        hints=tuple(find_hints(timeline, found.growths)),
        notes=tuple(notes),
        seconds=round(seconds, 2),
        smallest_leak=float(f"{detectable:.2g}") if 0 < detectable < math.inf else None,
        unit="MiB/step" if timeline.by_step else "MiB/s",
        suggested_seconds=longer,
        job_status=(recording.ending or {}).get("status"),
        _recordings=(recording,),
    )


def _length_missing(timeline: Timeline) -> float:
    """0 if the run can be judged, or else how much more would be ample."""
    length, shortest = timeline.end - timeline.start, timeline.shortest
    samples = max((len(life.x) for life in timeline.lasting), default=0)
    if length >= shortest and samples >= 2 * FEWEST_SAMPLES:
        return 0.0
    # A big job is sampled slowly, and needs longer for the same number of samples.
    for_samples = 4 * FEWEST_SAMPLES * length / samples if samples else length
    return max(3 * shortest - length, for_samples - length, shortest)


def _why_unsure(found: Survey) -> str:
    if not found.doubts:
        return "The run was too short to tell growth from start-up."
    doubt, kind, process = found.doubts[0]
    where = _wording.place(process.role, process.rank)
    return f"The {_COUNTERS.get(kind, 'memory')} of {where} (pid {process.pid}) {_DOUBTS[doubt]}."
