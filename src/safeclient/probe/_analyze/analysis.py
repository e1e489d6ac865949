"""What the probe concludes, as plain data. The JSON has the same fields under the same names."""

from dataclasses import dataclass, field
from typing import Literal

from safeclient.probe._recording import Role

Verdict = Literal["stable", "leak", "copy-on-read", "inconclusive"]
Cause = Literal[
    "heap",
    "fragmentation",
    "shared-memory",
    "file-descriptors",
    "threads",
    "processes",
    "copy-on-read",
]

HintKind = Literal[
    "holder",
    "line",
    "native",
    "boto3-sessions",
    "pinned-views",
    "cycle",
    "shuffle-buffers",
    "autograd-graphs",
    "copied-list",
]


@dataclass(frozen=True)
class Finding:
    """One cause of growth in one place. Workers of one rank that grow alike are one finding."""

    cause: Cause
    role: Role
    rank: int | None
    pid: int
    """The process that grows fastest."""
    pids: tuple[int, ...]
    host: str
    rate: float
    """The growth of all of `pids` together, in `unit`."""
    interval: tuple[float, float]
    """The 95% interval of `rate`."""
    unit: str
    """MiB, descriptors, threads or processes, then "/s" or "/step"."""
    limit: str | None
    """The limit that this growth meets first, in words."""
    seconds_left: float | None
    """Until this growth alone meets `limit`."""
    advice: str
    """Code in it stands between backticks, as in Markdown."""


@dataclass(frozen=True)
class Hint:
    """Something that `--explain` saw inside a process."""

    kind: HintKind
    role: Role
    rank: int | None
    pid: int
    host: str
    source: str | None
    """A file and line, or the name of a variable."""
    size: int | None
    """Bytes."""
    message: str


@dataclass(frozen=True)
class Analysis:
    verdict: Verdict
    reason: str
    findings: tuple[Finding, ...]
    """The one that would end the job soonest comes first."""
    hints: tuple[Hint, ...]
    notes: tuple[str, ...]
    seconds: float
    smallest_leak: float | None
    """The slowest heap leak in one process that this run could have shown, in `unit`."""
    unit: str
    suggested_seconds: float | None
    """How long to run for a verdict, where this one is inconclusive."""
    job_status: int | None
    """The command's exit status, or minus the signal that killed it."""
    limit: str | None = field(default=None, kw_only=True)
    """The limit that all the growth together meets first, in words."""
    seconds_left: float | None = field(default=None, kw_only=True)
    """Until all the growth together meets `limit`."""
    peak_memory: int | None = field(default=None, kw_only=True)
    """The most anonymous and shared memory seen on one node, in bytes of PSS."""
