"""What a run could not show. `stable` is withheld where that is the job itself."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from safeclient.probe._analyze.heap import has_agent
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline
from safeclient.probe._analyze.trend import MIN_SAMPLES
from safeclient.probe._analyze.wording import code, describe_process, format_duration

# Programs that have a daemon or another machine run the work, and where the probe goes instead.
_CLIENTS = {
    r"srun": "Run the probe inside it: `srun safeclient probe -- python train.py`",
    r"sbatch|qsub|bsub": "In the batch script, write: `safeclient probe -- python train.py`",
    r"(docker|podman|nerdctl)(-compose| .*\b(run|exec|start|up))": (
        "Run the probe in the container: `docker run IMAGE safeclient probe -- python train.py`"
    ),
    r"kubectl": "Run the probe in the pod: `kubectl exec POD -- safeclient probe --pid PID`",
    r"ray(\.scripts\.scripts)? (job submit|submit|exec)": (
        "On each node, watch the raylet: `safeclient probe --pid PID`"
    ),
    r"sky (launch|exec|jobs launch)": (
        "In the task's `run`, write: `safeclient probe -- python train.py`"
    ),
    r"ssh|pdsh": "Run the probe on that host: `ssh HOST safeclient probe -- python train.py`",
}
_INTERPRETER = re.compile(r"python[\d.]*|(ba|da)?sh")
_IDLE_CPU_SHARE = 0.002
_IDLE_WAKEUPS = 0.5  # a second
_LOW_CPU_SHARE = 0.005
_STARVED_SHARE = 0.75
_STARVED_CPU_SECONDS = 5.0
_SLOWED_SHARE = 0.25


class BlindSpot(NamedTuple):
    text: str
    withholds_stable: bool = False
    matters_with_findings: bool = True


def find_blind_spots(timeline: Timeline) -> list[BlindSpot]:
    checks = (_work_elsewhere, _missing_counters, _lack_of_progress, _missing_agents)
    return [spot for check in checks for spot in check(timeline)]


def _client(command: str) -> tuple[str, str] | None:
    """Its name, and what to do instead."""
    words = [os.path.basename(word) for word in command.split()]
    if words and _INTERPRETER.fullmatch(words[0]):
        words = list(itertools.dropwhile(lambda word: word.startswith("-"), words[1:]))
    for pattern, fix in _CLIENTS.items():
        if re.match(rf"({pattern})( |$)", " ".join(words)):
            return words[0], fix
    return None


def _work_elsewhere(timeline: Timeline) -> Iterator[BlindSpot]:
    commands = (timeline.recording.command, *(s.process.command for s in timeline.long_lived))
    if not (client := next(filter(None, map(_client, commands)), None)):
        return
    name, fix = code(client[0]), client[1]
    if timeline.in_process:
        fix = "Use `LeakProbe` in the program that does that work."
    # A Python script that only calls the client, and waits, is not the work either.
    here = [s for s in timeline.long_lived if not _client(s.process.command)]
    if any(s.process.role in ("rank", "worker") or _cpu_share(timeline, s) > 0.05 for s in here):
        yield BlindSpot(f"The probe did not see the work that {name} runs elsewhere. {fix}")
    else:
        text = f"{name} runs the work elsewhere, where the probe cannot see it. {fix}"
        yield BlindSpot(text, withholds_stable=True)


def _missing_counters(timeline: Timeline) -> Iterator[BlindSpot]:
    samples = timeline.recording.samples
    if len(samples) >= MIN_SAMPLES and not timeline.series and not timeline.by_step:
        text = (
            "This kernel does not report a process's memory as `RssAnon`, which happens under"
            " gVisor. The probe needs Linux 5.3 or later, and an ordinary container."
        )
        yield BlindSpot(text, withholds_stable=True)
    elif (
        timeline.long_lived
        and not len(timeline.total("pss_anon")[0])
        and timeline.latest("memory_limit")
    ):
        yield BlindSpot(
            "The probe could not read PSS, so it cannot see copy-on-read, or batches that are kept"
            " but never read. That needs Linux 5.3 or later."
        )


def _per_second(timeline: Timeline, series: ProcessSeries, column: str) -> float | None:
    """In its last two thirds, since a job that hangs has usually started first."""
    x, y = series.readings(column)
    late = x >= series.x[0] + series.length / 3
    if late.sum() < 2:
        return None
    return float(y[late][-1] - y[late][0]) / (timeline.seconds(x[late][0], x[-1]) or 1)


def _cpu_share(timeline: Timeline, series: ProcessSeries) -> float:
    """Without the agent's, where there is one."""
    without_agent = _per_second(timeline, series, "job_cpu")
    cpu = _per_second(timeline, series, "cpu") if without_agent is None else without_agent
    return max(cpu or 0, 0) / 1000


def _lack_of_progress(timeline: Timeline) -> Iterator[BlindSpot]:
    group = [s for s in timeline.long_lived if s.process.role != "launcher"] or timeline.long_lived
    group = [series for series in group if _per_second(timeline, series, "cpu") is not None]
    seconds = timeline.end - timeline.start
    if timeline.by_step or not group or seconds < timeline.min_length:
        return
    cpu = max(_cpu_share(timeline, series) for series in group)
    wakeups = max(_per_second(timeline, series, "wakeups") or 0 for series in group)
    waiting = max(_per_second(timeline, series, "cpu_wait") or 0 for series in group) / 1000
    if timeline.in_process:
        if_waiting = "Put the job's work inside the `with LeakProbe()` block."
    else:
        if_waiting = "To see what it waits for, run: `py-spy dump --pid PID`"
    if waiting > _SLOWED_SHARE:
        starved = waiting > _STARVED_SHARE and cpu * seconds < _STARVED_CPU_SECONDS
        effect = "made almost no progress" if starved else "was slowed, and so was any leak"
        text = (
            f"The machine was busy, so the job {effect}. It waited for a core"
            f" {min(waiting, 1):.0%} of the time, and ran for {format_duration(cpu * seconds)}."
            " Run it for longer, or on a quieter machine."
        )
        yield BlindSpot(text, withholds_stable=starved)
    elif cpu < _IDLE_CPU_SHARE and wakeups < _IDLE_WAKEUPS:
        text = f"The job made almost no progress: it slept or waited throughout. {if_waiting}"
        yield BlindSpot(text, withholds_stable=True)
    elif cpu < _LOW_CPU_SHARE:
        yield BlindSpot(
            f"No process used more than {cpu:.1%} of a core. If the job was only waiting, this run"
            f" says little. {if_waiting}",
            matters_with_findings=False,
        )


def _missing_agents(timeline: Timeline) -> Iterator[BlindSpot]:
    recording = timeline.recording
    unseen = "could not tell kept memory from malloc's free space, or see CUDA memory"
    python = [s for s in timeline.long_lived if s.process.role in ("main", "rank", "worker")]
    silent = [s for s in python if len(s.x) >= 2 * MIN_SAMPLES and not has_agent(s)]
    if recording.agent == "off":
        if timeline.in_process:
            fix = "To see those, leave out `agent=False`."
        else:
            fix = "To see those, let the probe start the job: `safeclient probe -- COMMAND`"
        yield BlindSpot(f"With no agent in the job, the probe {unseen}. {fix}")
    elif recording.agent and silent:
        first = silent[0].process
        where = f"{describe_process(first.role, first.rank)} (pid {first.pid})"
        where += f" and {len(silent) - 1} more" * (len(silent) > 1)
        if len(silent[0].readings("in_use")[0]):
            yield BlindSpot(f"The agent in {where} reported too seldom, so the probe {unseen}.")
        elif timeline.in_process:
            yield BlindSpot(
                f"No agent reported from {where}, so the probe {unseen}. Only a Python process that"
                " starts inside the `with LeakProbe()` block gets an agent."
            )
        else:
            yield BlindSpot(
                f"No agent reported from {where}, so the probe {unseen}. An agent does not start"
                " if the job replaces `PYTHONPATH`, or runs Python with `-I`, `-E` or `-S`."
            )
    if any(series.process.allocator == "unknown" for series in timeline.long_lived):
        yield BlindSpot("This malloc has no counters, so its free space counts as memory in use.")
    if recording.agent == "explain" and not recording.insights:
        yield BlindSpot(
            "`--explain` saw nothing. It needs a Python process that has an agent, and that runs"
            " for 10 s after its imports."
        )
