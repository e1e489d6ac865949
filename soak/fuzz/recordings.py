"""The probe's recordings, read, analysed and summarized.

A run long enough for a verdict is too long to mutate well. So a line `[COLUMN, FIRST, LAST, VALUE]`
changes a column, or a reading of the job, in a range of samples, and `[]` stands for the samples.
"""

import contextlib
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np

from safeclient import ProbeError
from safeclient._util.lru import LRUCache
from safeclient.probe._analyze import fit
from safeclient.probe._recording import COLUMNS, read_recording
from safeclient.probe._results import make_report
from tests.probe import synthetic

_path = Path(tempfile.mkdtemp(), "recording")
_t = np.arange(48.0)
_progress = {"cpu": 900 * _t, "wakeups": 9 * _t, "modules": 500, "full_collections": 1}
_first, *_events, _end = synthetic.events(
    _t,
    synthetic.with_agent(in_use=4 * _t, **_progress),
    synthetic.with_agent(copied=_t * 2**22, descriptors=10 + _t, id=1, role="worker", parent=0),
    agent="explain",
)
_processes, _samples = _events[:2], json.dumps(_events[2:])


def _remembering(function):
    """The fits take most of the time, and most inputs leave most series as they were."""
    results = LRUCache(4096)
    return lambda *given: results.get(pickle.dumps(given), lambda: function(*given))


# The modules that import them by name are loaded at the first report.
fit.fit_lines, fit.fit_levels, fit.slope_since = map(
    _remembering, (fit.fit_lines, fit.fit_levels, fit.slope_since)
)


def seeds():
    for more in [], [synthetic.INSIGHT], [synthetic.ATTACHMENT]:
        sample = {"time": 48, "step": None, "job": {"oom_kills": 1}, "processes": {"0": [1] * 4}}
        yield _lines(_first, *_processes, [], sample, *more, _end)
        yield _lines(_first, *_processes, sample, *more, _end)
    for column in (*COLUMNS, "memory_left", "memory_limit", "shm_files", "step", "time"):
        change = [["cuda", 0, 48, 1]] * (column == "cuda_reserved") + [[column, 0, 48, 1]]
        yield _lines(_first, *_processes, *change, [], _end)


def _lines(*events):
    return b"".join(json.dumps(each, separators=(",", ":")).encode() + b"\n" for each in events)


def check(data):
    samples, lines = json.loads(_samples), []
    for line in data.splitlines(keepends=True):
        if line == b"[]\n":
            line, samples = _lines(*samples), []
        elif line.startswith(b"["):
            with contextlib.suppress(ValueError, TypeError, RecursionError, OverflowError):
                _change(samples, *json.loads(line))
                continue
        lines.append(line)
    _path.write_bytes(b"".join(lines))
    try:
        recording = read_recording(_path)
    except ProbeError:
        return False
    report = make_report(recording)
    report.to_dict()
    str(report).encode()
    return not recording.damaged_lines


def _change(samples, name, first, last, value):
    for sample in samples[first:last]:
        if name in COLUMNS:
            for row in sample["processes"].values():
                row[COLUMNS.index(name)] = value
        elif name in {"step", "time"}:
            sample[name] = value and value * int(sample["time"])
        elif value is None:
            sample["job"].pop(name, None)
        else:
            sample["job"][name] = value
