import contextlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from safeclient import ProbeError
from safeclient.probe._recording import (
    COLUMNS,
    MAX_SAMPLES,
    Recorder,
    Recording,
    header,
    read_recording,
)
from safeclient.probe._results import make_report
from tests.probe import synthetic

VERSION_1 = Path(__file__).with_name("recording-v1.jsonl")


def findings_and_notes(path):
    report = make_report(read_recording(path))
    return [(f.cause, f.role, f.rank, round(f.rate)) for f in report.findings], report.notes


def test_a_version_1_recording_still_opens():
    assert findings_and_notes(VERSION_1)[0] == [("heap", "worker", 1, 2)]
    # Each number is read under the name that the file's header gives its column.
    first_line, *events = map(json.loads, VERSION_1.read_text().splitlines())
    rows = [row for event in events for row in event.get("processes", {}).values()]
    values = np.concatenate([sample.values for sample in read_recording(VERSION_1).samples])
    for row, read in zip(rows, values.reshape(-1, len(COLUMNS)), strict=True):
        stored = {k: v for k, v in zip(first_line["columns"], row, strict=False) if v is not None}
        stored.pop("mapped", None)  # a column that readers do not know, and skip
        assert stored.items() <= dict(zip(COLUMNS, read, strict=True)).items()


def test_each_event_is_on_disk_at_once_in_case_the_probe_is_killed(tmp_path):
    with contextlib.closing(Recorder(header("a", 0, "b"), tmp_path / "file")) as recorder:
        recorder.add({"time": 1, "job": {}, "processes": {}})
        assert len(read_recording(tmp_path / "file").samples) == 1


def test_a_recording_cut_at_any_point_gives_a_report(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "cut"
    for end in np.linspace(whole.index(b"\n"), len(whole) - 9, 12).astype(int):
        path.write_bytes(whole[:end])
        report = make_report(read_recording(path))
        assert "The recording is cut off" in str(report)
    assert report.verdict == "leak"


def test_damage_is_skipped_and_counted(tmp_path):
    lines = VERSION_1.read_bytes().splitlines()
    bad_process = b'{"process": {"id": 1, "pid": 5, "parent": 0, "role": "boss", "rank": "x"}}'
    lines[30:30] = [b"\0\xff\0", b'{"time": "soon"}', b"7", bad_process]
    (tmp_path / "damaged").write_bytes(b"\n".join(lines))
    findings, notes = findings_and_notes(tmp_path / "damaged")
    assert findings == findings_and_notes(VERSION_1)[0]
    assert "Damaged lines in the recording were skipped: 4." in notes


def changed(event, **fields):
    [(kind, content)] = event.items()
    return json.dumps({kind: content | fields})


def write_with_agent(path, *more, **columns):
    t = np.arange(48.0)
    main = synthetic.with_agent(in_use=4 * t)
    worker = synthetic.process(1, "worker", 0, 0, copied=t * 2**22)
    processes = [(facts, alive, own | columns) for facts, alive, own in (main, worker)]
    path.write_text("\n".join([*map(json.dumps, synthetic.events(t, *processes)), *more]))
    return path


def test_whole_insights_and_attachments_are_read(tmp_path):
    failed = '{"attachment":{"pid":100,"error":"no debugger"}}'
    lines = changed(synthetic.INSIGHT), changed(synthetic.ATTACHMENT), failed
    recording = read_recording(write_with_agent(tmp_path / "file", *lines))
    assert recording.damaged_lines == 0
    hints = make_report(recording).hints
    assert {"native", "cycle"} <= {hint.kind for hint in hints}
    assert any("`kept` holds 99 items" in hint.message for hint in hints)


@pytest.mark.parametrize(
    "line",
    [
        '{"attachment":{}}',
        '{"attachment":{"pid":100,"allocations":[{}]}}',
        '{"insight":{"pid":100}}',
        changed(synthetic.INSIGHT, lines=[[1]]),
        changed(synthetic.INSIGHT, holders=[{}]),
        changed(synthetic.INSIGHT, texts=None),
        changed({"process": synthetic.process()[0]}, command=None),
        changed({"process": synthetic.process()[0]}, rank="x"),
        '{"end":{"status":"x"}}',
        '{"end":{"status":-99999}}',
        '{"time":48,"step":"x","job":{},"processes":{"0":[1,1,1,1]}}',
        '{"time":1e308,"job":{},"processes":{"0":[1,1,1,1]}}',
        '{"time":48,"job":{"memory_left":%s},"processes":{}}' % ("9" * 400),
        "[" * 100_000,
    ],
    ids=lambda line: line[:40],
)
def test_json_of_another_shape_is_damage(tmp_path, line):
    findings, notes = findings_and_notes(write_with_agent(tmp_path / "file", line))
    assert ("heap", "main", None, 4) in findings
    assert "Damaged lines in the recording were skipped: 1." in notes


@pytest.mark.parametrize("column", ["anon", "file", "other", "malloc_free", "training"])
def test_a_sample_without_a_reading_that_always_comes_with_the_others_is_damage(tmp_path, column):
    notes = findings_and_notes(write_with_agent(tmp_path / "file", **{column: None}))[1]
    assert "Damaged lines in the recording were skipped: 48." in notes


def test_a_recording_of_one_step_and_no_readings_is_inconclusive(tmp_path):
    path = write_with_agent(tmp_path / "file")
    lines = [line for line in path.read_text().splitlines() if '"processes"' not in line]
    path.write_text("\n".join([*lines, '{"time":48,"step":1,"job":{},"processes":{}}', ""]))
    assert make_report(read_recording(path)).verdict == "inconclusive"


def test_a_recording_that_went_through_windows_reads_the_same(tmp_path):
    text = VERSION_1.read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + text)
    assert findings_and_notes(tmp_path / "saved") == findings_and_notes(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a probe recording"),
        ('{"format": 1, "verdict": "stable"}', "not a probe recording"),
        (json.dumps(header("a", 0, "b") | {"format": 2}), "format 2.*upgrade"),
        (json.dumps(header("a", 1e18, "b")), "not a probe recording"),
        (json.dumps(header("a", 0, "b") | {"columns": [[]]}), "not a probe recording"),
        pytest.param("[" * 100_000, "not a probe recording", id="nested"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ProbeError, match=message):
        read_recording(tmp_path / "file")


def test_a_month_of_restarting_workers_takes_bounded_memory():
    recording, month = Recording(header("a", 0, "b")), 30 * 86400
    for id, time in enumerate(range(0, month, 120)):
        facts = {"id": id, "pid": id, "parent": None, "role": "worker", "rank": 0, "command": ""}
        recording.add({"process": facts})
        recording.add({"time": time, "job": {}, "processes": {id: [1]}})
        recording.add({"insight": {"pid": id, "lines": [[f"train.py:{id}", id]]}})
        assert len(recording.samples) <= MAX_SAMPLES
    assert len(pickle.dumps(recording)) < 2**19  # everything that it holds
    kept = [sample.time for sample in recording.samples]
    assert (kept[0], kept[-1]) == (0, time)
    assert np.diff(kept).max() < month / 200


def test_a_full_disk_does_not_stop_the_watch():
    recorder = Recorder(header("a", 0, "b"), "/dev/full")
    recorder.add({"time": 1, "job": {}, "processes": {}})
    assert recorder.write_error.strerror == "No space left on device"
    assert len(recorder.recording.samples) == 1
