"""The recording: one JSON object a line on disk, and a downsampled copy of bounded size in memory.

The first line is the header. Each later one describes a process, holds a sample, holds what
`--explain` or memray saw inside a process, or ends the recording.
Readers skip what they do not know, and count a line as damaged if what they know has another shape.

A pickled `Report` holds these classes, so their module, names and attributes are stored data too.
"""

import copy
import dataclasses
import json
import math
import os
import random
import signal
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from safeclient._errors import ProbeError

FORMAT = 1
_SIGNATURE = "safeclient probe recording"
_MAX_LINE_LENGTH = 2**26
MAX_SAMPLES = 1024
_MAX_INSIGHTS = 1024
_DAMAGE = ValueError, TypeError, KeyError, AttributeError, RecursionError

Role = Literal["main", "launcher", "rank", "worker", "other"]
AgentMode = Literal["off", "on", "explain"]
Event = dict[str, Any]

# Sizes are bytes. These cost next to nothing to read, and are in every sample.
_STATUS_COLUMNS = (
    "anon",
    "file",
    "shared",
    "swap",
    "descriptors",
    "threads",
    "children",
    "catches_sigint",
)
# These walk the page tables, so only some samples have them. `copied` is `pss_anon` less `anon`,
# both from one walk: it rises only when pages shared since a fork stop being shared.
_SMAPS_COLUMNS = ("pss_anon", "pss_file", "pss_shared", "uss", "copied", "shared_mapped", "written")
# Milliseconds on a core and waiting for one, and how often the main thread has slept.
_PROGRESS_COLUMNS = ("cpu", "wakeups", "cpu_wait")
# From the agent. malloc's figures are those of its lowest use since the last reading. `other` is
# anonymous memory less all that the allocators have, and so is negative if they have much that was
# never touched. `other_mapped` is the same of all that is mapped for writing.
_AGENT_COLUMNS = (
    *("malloc_used", "malloc_free", "python_used", "python_free", "other", "other_mapped"),
    *("modules", "place", "training", "job_cpu", "cuda_reserved", "full_collections"),
    *("reused_sockets", "pooled_threads", "executors"),
)
# A new one goes at the end: the samples in an older pickle have the first ones only.
COLUMNS = (*_STATUS_COLUMNS, *_SMAPS_COLUMNS, "cuda", *_PROGRESS_COLUMNS, *_AGENT_COLUMNS)


@dataclass(frozen=True)
class Process:
    id: int  # unlike a pid, never used twice
    pid: int
    parent: int | None
    role: Role
    rank: int | None
    command: str
    forked: bool = False
    descriptor_limit: int | None = None
    newest_descriptors: str | None = None
    allocator: str | None = None


@dataclass(frozen=True)
class Sample:
    time: float
    step: int | None
    job: dict[str, float]
    ids: "array[int]"
    values: "array[float]"  # a row of COLUMNS for each id; NaN where nothing was read
    priority: float


def header(
    host: str,
    started: float,
    command: str,
    agent: AgentMode | None = None,
    in_process: bool = False,
) -> Event:
    return {
        "type": _SIGNATURE,
        "format": FORMAT,
        "host": host,
        "started": started,
        "command": command,
        "agent": agent,
        "in_process": in_process,
        "columns": COLUMNS,
    }


class Recording:
    # Older pickles lack these.
    agent: AgentMode | None = None
    in_process = False  # whether `LeakProbe` made it
    attachments: tuple[Event, ...] = ()  # what memray saw, or why it could not

    def __init__(self, first_line: Event) -> None:
        self.host = str(first_line["host"])
        self.started = float(first_line["started"])
        self.command = str(first_line["command"])
        self.agent = first_line.get("agent")
        self.in_process = first_line.get("in_process", False)
        self.processes: dict[int, Process] = {}
        self.samples: list[Sample] = []
        self.insights: dict[int, Event] = {}  # the latest from each pid
        self.ending: Event | None = None  # None while running, or if the probe was killed
        self.damaged_lines = 0
        self._columns = list(first_line["columns"])
        self._random = random.Random(0)

    def add(self, event: Event) -> None:
        if "process" in event:
            known = {field.name for field in dataclasses.fields(Process)}
            process = Process(**{k: v for k, v in event["process"].items() if k in known})
            if process.role not in get_args(Role):
                raise ValueError("unknown role")
            self.processes[process.id] = process
        elif "time" in event:
            self._add_sample(event)
        elif "insight" in event:
            pid = event["insight"]["pid"]
            self.insights.pop(pid, None)
            self.insights[pid] = event["insight"]
            if len(self.insights) > _MAX_INSIGHTS:
                del self.insights[next(iter(self.insights))]
        elif "attachment" in event:
            self.attachments = (*self.attachments, dict(event["attachment"]))[-_MAX_INSIGHTS:]
        elif "end" in event:
            self.ending = dict(event["end"])

    def snapshot(self) -> "Recording":
        """A copy that later events leave alone, complete as far as it goes."""
        snapshot = copy.copy(self)
        snapshot.processes, snapshot.samples = dict(self.processes), list(self.samples)
        snapshot.ending = self.ending or {"exited": False, "running": True}
        return snapshot

    def named(self, row: list[float | None]) -> dict[str, float]:
        return {k: v for k, v in zip(self._columns, row, strict=False) if v is not None}

    def _add_sample(self, event: Event) -> None:
        ids, values, has_pss = array("q"), array("d"), False
        for key, row in event["processes"].items():
            if int(key) in self.processes:
                named = self.named(row)
                ids.append(int(key))
                values.extend(named.get(column, math.nan) for column in COLUMNS)
                has_pss = has_pss or "pss_anon" in named
        time = float(event["time"])
        if not math.isfinite(time) or (self.samples and time < self.samples[-1].time):
            raise ValueError("time runs backwards")
        job = {name: float(value) for name, value in event["job"].items()}
        priority = has_pss + self._random.random()
        self.samples.append(Sample(time, event.get("step"), job, ids, values, priority))
        if len(self.samples) > MAX_SAMPLES:
            self._downsample()

    def _downsample(self) -> None:
        """Keep one sample from each time bucket, picked at random to avoid aliasing."""
        first, *middle, last = self.samples
        bucket = (last.time - first.time) / (MAX_SAMPLES * 3 // 4) or 1.0
        kept = {
            (sample.time - first.time) // bucket: sample
            for sample in sorted(middle, key=lambda sample: sample.priority)
        }
        self.samples = [first, *(kept[key] for key in sorted(kept)), last]
        seen = {id for sample in self.samples for id in sample.ids}
        self.processes = {id: process for id, process in self.processes.items() if id in seen}


class Recorder:
    """Adds events to a recording and to its file, each line whole before the next sample."""

    def __init__(self, first_line: Event, path: str | os.PathLike[str] | None) -> None:
        self.recording = Recording(first_line)
        self.write_error: OSError | None = None
        # Unbuffered, so that neither a kill nor a fork loses or repeats a line.
        self._file = None if path is None else open(path, "wb", buffering=0)  # noqa: SIM115
        self._write(first_line)

    def add(self, *events: Event) -> None:
        for event in events:
            self.recording.add(event)
            self._write(event)

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _write(self, event: Event) -> None:
        if self._file:
            try:
                self._file.write(json.dumps(event, separators=(",", ":")).encode() + b"\n")
            except OSError as error:  # a full disk must not end the watch, let alone the job
                self.write_error = error
                self.close()


def _number(low: float, high: float, *kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in (kinds or (int, float)) and low <= value <= high


def _values(shape: Any) -> Callable[[Any], bool]:
    return lambda value: all(_fits(each, shape) for each in value.values())


def _is_row(row: Any) -> bool:
    return all(value is None or -_LARGEST <= value <= _LARGEST for value in row)


def _is_source_and_size(line: Any) -> bool:
    return len(line) == 2 and _fits(line[0], str) and _NUMBER(line[1])


def _fields(names: str, shape: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), shape)


# All that the analysis reads, as `_fits` takes it. A name that ends in "?" may be missing.
_LARGEST = 2**64
_NUMBER, _AMOUNT = _number(-_LARGEST, _LARGEST), _number(0, _LARGEST)
_WHOLE, _SECONDS = _number(-(2**63), 2**63 - 1, int), _number(0, 2**36)
_TEXT = (str, None)
_COUNTS = _fields("sessions clients nodes", _AMOUNT)
_HEADER = {"started": _SECONDS, "columns": [str], "agent?": _TEXT, "in_process?": bool}
_INSIGHT = {
    **_fields("pid parent", _WHOLE),
    **_fields("copied frozen? seconds? traced_seconds?", _NUMBER),
    **_fields("counts counts_before", _COUNTS),
    **_fields("boto_source graph_source?", _TEXT),
    **_fields("inside? texts?", _values(_TEXT)),
    "lines": [_is_source_and_size],
    "cycles": [_fields("items size", _AMOUNT) | {"source": _TEXT}],
    "containers": [
        _fields("items size objects used pinned", _AMOUNT)
        | {"name": _TEXT, "graphs": bool, "turns_over": bool}
    ],
    "holders?": [
        _fields("items gained size seconds rises", _NUMBER)
        | _fields("name item_type source inside", _TEXT)
    ],
}
_ALLOCATION = _fields("source function library", _TEXT) | {"size": _AMOUNT}
_EVENT = {
    "process?": {
        **_fields("id pid", _WHOLE),
        **_fields("parent rank descriptor_limit?", (_WHOLE, None)),
        **_fields("newest_descriptors? allocator?", _TEXT),
        "command": str,
        "forked?": bool,
    },
    "time?": _SECONDS,
    "step?": (_number(0, 2**53, int), None),
    "job?": _values(_NUMBER),
    "processes?": _values(_is_row),
    "insight?": _INSIGHT,
    "attachment?": (
        {"pid": _WHOLE, "error": str, "allocations?": ()},
        {"pid": _WHOLE, "seconds": _SECONDS, "allocations": [_ALLOCATION], "texts?": _values(str)},
    ),
    "end?": {"status?": (_number(1 - signal.NSIG, 255, int), None), "oom_kills?": _AMOUNT},
}

_IN_EVERY_ROW = {"anon", "file", "shared", "swap"}
_BANDS = {"malloc_used", "malloc_free", "python_used", "python_free", "other"}
# The columns that are always read along with another.
_COMPANIONS = {
    **dict.fromkeys([*_BANDS, "full_collections"], _BANDS),
    **dict.fromkeys(["place", "training"], frozenset({"place", "training"})),
    "cuda_reserved": {"cuda"},
}


def _check_columns(row: dict[str, float]) -> None:
    if _IN_EVERY_ROW.union(*(_COMPANIONS[name] for name in _COMPANIONS.keys() & row)) - row.keys():
        raise ValueError("a reading is missing")


def _fits(value: Any, shape: Any) -> bool:
    """A shape is a type, None, a test, a tuple of choices, or a list or dict of shapes."""
    if isinstance(shape, dict):
        return type(value) is dict and all(
            _fits(value[key], part) if (key := name.rstrip("?")) in value else key != name
            for name, part in shape.items()
        )
    if isinstance(shape, list):
        return type(value) is list and all(_fits(each, shape[0]) for each in value)
    if isinstance(shape, tuple):
        return any(_fits(value, choice) for choice in shape)
    if shape is None or isinstance(shape, type):
        return value is shape or type(value) is shape
    return bool(shape(value))


def _checked(event: Event, shape: Event) -> Event:
    if not _fits(event, shape):
        raise ValueError("no probe writes this")
    return event


def read_recording(path: str | os.PathLike[str]) -> Recording:
    """Read as much as is whole. Raises `ProbeError` if the file is not a recording."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = filter(str.strip, iter(lambda: file.readline(_MAX_LINE_LENGTH), ""))
            recording = _parse_header(next(lines, ""), path)
            for line in lines:
                try:
                    event = _checked(json.loads(line), _EVENT)
                    for row in event.get("processes", {}).values():
                        _check_columns(recording.named(row))
                    recording.add(event)
                except _DAMAGE:
                    recording.damaged_lines += 1
    except OSError as error:
        raise ProbeError(f"cannot read the recording {path}: {error.strerror}") from error
    return recording


def _parse_header(line: str, path: str | os.PathLike[str]) -> Recording:
    try:
        first_line = json.loads(line)
        if first_line["type"] == _SIGNATURE:
            if first_line["format"] > FORMAT:
                raise ProbeError(
                    f"{path} is in recording format {first_line['format']}, and this safeclient"
                    f" reads up to {FORMAT}: upgrade it"
                )
            return Recording(_checked(first_line, _HEADER))
    except _DAMAGE:
        pass
    raise ProbeError(
        f"{path} is not a probe recording, or was cut off in its first line;"
        " `safeclient probe --record FILE` writes one"
    )
