"""The commands, and so the fetcher and the probe, where /proc hides most of the machine."""

import json
import subprocess
import sys

import pytest

from tests.namespaces import AS_A_USER, NO_ACCESS, ONLY_PROCESSES, with_proc
from tests.processes import DEADLINE

SAFECLIENT = [*AS_A_USER, sys.executable, "-m", "safeclient"]
# Starts a child once the watch is under way, and ends when the probe has recorded it.
JOB = """
import os, pathlib, subprocess, sys, time

def wait_for(text):
    deadline = time.monotonic() + 60
    while text not in pathlib.Path("recording").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)

wait_for('"processes"')
with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as late:
    wait_for('"command":"cat"')
"""


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


@pytest.mark.parametrize("options", [ONLY_PROCESSES, None])
def test_get(scripted, tmp_path, options):
    scripted.put("data/key", b"value")
    done = run([*with_proc(options), *SAFECLIENT, "get", "s3://bucket/data/", tmp_path])
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "key").read_bytes() == b"value"


@pytest.mark.parametrize("options", [NO_ACCESS, ONLY_PROCESSES])
def test_the_probe_follows_a_job(tmp_path, options):
    (tmp_path / "job.py").write_text(JOB)
    probe = [*SAFECLIENT, "probe", "--record=recording", "--json=json", sys.executable, "job.py"]
    done = run([*with_proc(options), *probe], cwd=tmp_path)
    assert "Traceback" not in done.stderr
    assert done.returncode in (0, 4), done.stderr  # it may be too short to judge
    assert json.loads((tmp_path / "json").read_text())["job_status"] == 0


def test_the_probe_tells_a_hidden_process_from_none(tmp_path):
    done = run([*with_proc(ONLY_PROCESSES), *SAFECLIENT, "probe", "--pid=1"], cwd=tmp_path)
    assert "no permission to read process 1" in done.stderr
