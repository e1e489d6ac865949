"""The agent, `--explain`, the warnings and memray on real jobs, through the command."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from safeclient.probe._recording import read_recording
from tests.probe.running import Probe, wait_until

pytestmark = pytest.mark.long

PRELUDE = """
import ctypes, os, select, sqlite3, sys, time
def steps(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end and not select.select([sys.stdin], [], [], 0.1)[0]:
        yield
"""
IN_SQLITE = """
database = sqlite3.connect(":memory:")
database.execute("create table samples(data)")
for _ in steps(600):
    database.execute("insert into samples values (zeroblob(200000))")
"""
JOBS = {
    "evaluation": """
        kept = []
        for _ in steps(25):
            kept.append(b"x" * 2**18)
        for _ in steps(15):
            b"x" * 2**18
    """,
    "asleep": "time.sleep(25)",
    "--explain": """
        libc, kept, child = ctypes.CDLL(None), [], os.fork()
        libc.malloc.restype = ctypes.c_void_p
        for _ in steps(35):
            if child:
                ctypes.memset(libc.malloc(2**19), 1, 2**19)
            else:
                kept.append((b"x" * (2**19 + child), "wJalrXUtnFEMIK7MDENG"))
        if child:
            os.wait()
    """,
}


def script(folder, code):
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(code))
    return sys.executable, folder / "job.py"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """They mostly sleep, so they run together."""
    with contextlib.ExitStack() as stack:
        probes = {}
        for name, code in JOBS.items():
            folder, flags = tmp_path_factory.mktemp("job"), [name] * name.startswith("--")
            probe = Probe(folder, *flags, *script(folder, code), stdin=subprocess.PIPE)
            probes[name] = stack.enter_context(probe)
        yield probes


@pytest.mark.usefixtures("jobs")
@pytest.mark.timeout(700)
def test_a_job_is_warned_once_before_its_limit_and_its_page_is_current(tmp_path):
    page, job = tmp_path / "page.html", script(tmp_path, IN_SQLITE)
    with (
        Probe(tmp_path, "--warn-within=1e7", "--html", page, *job, stdin=subprocess.PIPE) as probe,
        Probe(tmp_path / "far", "--warn-within=5", *job, stdin=subprocess.PIPE) as far,
    ):
        # On a busy machine the first check may come too early to judge, and each can take
        # minutes, since it runs at low priority.
        wait_until(lambda: page.exists() and "Verdict: leak" in page.read_text(), seconds=290)
        first = page.read_text()
        assert "The job is still running" in first
        wait_until(lambda: page.read_text() != first, seconds=290)
        for each in (probe, far):
            each.process.stdin.close()
            assert each.finish()[0] == 3
    assert probe.log.read_text().count("safeclient: warning: heap in the main process") == 1
    assert "warning" not in far.log.read_text()
    assert "still running" not in page.read_text()
    assert len(read_recording(probe.recording).processes) == 1  # a check is no part of the job


def test_a_leak_before_a_last_evaluation_is_a_leak(jobs):
    status, report = jobs["evaluation"].finish()
    assert (status, [finding["cause"] for finding in report["findings"]]) == (3, ["heap"])
    assert "ran other code" in " ".join(report["notes"])


def test_a_job_that_only_sleeps_is_not_stable(jobs):
    status, report = jobs["asleep"].finish()
    assert (status, "almost no progress" in report["reason"]) == (4, True)


def test_growth_gets_its_holder_and_line_or_is_called_native(jobs):
    status, report = jobs["--explain"].finish()
    hints = {(hint["kind"], hint["role"]): hint for hint in reversed(report["hints"])}
    assert (status, hints["holder", "worker"]["source"]) == (3, "kept")
    assert 'kept.append((b"x" * (2**19 + child), "***"))' in hints["holder", "worker"]["message"]
    assert ("line", "worker") not in hints
    assert "wJalr" not in jobs["--explain"].recorded()
    assert "--native" in hints["native", "main"]["message"]
    assert ("native", "worker") not in hints


def assert_names_sqlite(report):
    native = next(hint for hint in report["hints"] if hint["kind"] == "native")
    assert "database.execute(" in native["message"], report["notes"]
    assert "sqlite3" in native["message"].partition(", in ")[2]
    assert native["source"].endswith("job.py:11")


@pytest.fixture
def memray():
    pytest.importorskip("memray")
    if not shutil.which("gdb"):
        pytest.skip("needs gdb")


def test_memray_names_the_library_and_the_line_and_the_job_goes_on(tmp_path, memray):
    job = script(tmp_path, IN_SQLITE)
    with (
        subprocess.Popen(job, stdin=subprocess.PIPE) as running,
        Probe(tmp_path / "a", "--native", *job, stdin=subprocess.PIPE) as started,
        Probe(tmp_path / "b", "--explain", "--pid", running.pid, "--duration", 5) as attached,
    ):
        assert_names_sqlite(attached.finish()[1])
        assert running.poll() is None
        wait_until(lambda: '"attachment"' in started.recorded())
        started.process.stdin.close()
        status, report = started.finish()
    assert (status, running.returncode) == (3, 0)
    assert_names_sqlite(report)


def test_the_report_says_why_memray_could_not_attach(tmp_path, memray):
    no_debugger = os.environ | {"PATH": str(tmp_path)}
    with subprocess.Popen(script(tmp_path, IN_SQLITE), stdin=subprocess.PIPE) as job:
        words = "--explain", "--pid", job.pid, "--duration", 1
        with Probe(tmp_path, *words, env=no_debugger) as probe:
            notes = " ".join(probe.finish()[1]["notes"])
    assert f"memray could not look into process {job.pid}: " in notes
    assert "gdb" in notes
