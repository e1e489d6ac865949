"""`safeclient probe` and `safeclient report` as a user runs them."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from safeclient._cli.main import main
from safeclient.probe._recording import read_recording
from soak.probe_jobs import JOBS
from soak.probe_workloads import command
from tests.probe.running import SAFECLIENT, Probe, python, safeclient, wait_until

WORKLOADS = (
    "leak_after_warm_up",
    "open_files",
    "pool_for_each_batch",
    "zombies",
    "mapped_file",
    "leak_with_a_slow_exit",
)


@pytest.fixture(scope="module")
def workloads(tmp_path_factory):
    """They mostly sleep, so they run together."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(Probe(tmp_path_factory.mktemp(name), *command(name, 30)))
            for name in WORKLOADS
        }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["probe"], "give either a command"),
        (["probe", "--pid", "1", "--", "true"], "give either a command"),
        (["probe", "--no-agent", "--explain", "true"], "so not --no-agent"),
        (["probe", "--warn-within", "-1", "true"], "--warn-within is a number of seconds"),
        (["probe", "--duration", "5", "--", "true"], "--duration goes with --pid"),
        (["probe", "--pid", str(2**22 + 1)], "there is no process 4194305"),
        (["probe", "--json", "no/such/report.json", "--", "true"], "there is no folder no/such"),
        (["probe", "--json", "a", "--record", "./a", "--", "true"], "given twice"),
        (["report", "a", "--json", "a"], "would be overwritten"),
        (["report", "missing"], "cannot read the recording missing: No such file"),
    ],
)
def test_usage_errors_exit_2(words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--pid", "1", "--explain"], ["--native", "true"]])
def test_what_needs_memray_says_how_to_get_it(words, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    assert main(["probe", *words]) == 2
    assert "pip install memray" in capsys.readouterr().err


def test_a_missing_command_exits_2_and_spares_an_earlier_recording(tmp_path):
    (tmp_path / "old").write_text("precious")
    result = safeclient("probe", "--record", tmp_path / "old", "--", "no-such-program")
    assert result.returncode == 2
    assert result.stderr == "safeclient: cannot run no-such-program: command not found\n"
    assert (tmp_path / "old").read_text() == "precious"


def test_a_script_without_its_python_spares_an_earlier_recording(tmp_path):
    for name in ("old", "train.py"):
        (tmp_path / name).write_text("precious")
    result = safeclient("probe", "--record", "old", "--", "train.py", cwd=tmp_path)
    assert result.returncode == 2
    assert "put `python` before it" in result.stderr
    assert (tmp_path / "old").read_text() == "precious"


def test_the_job_keeps_its_input_and_output_and_a_short_run_exits_4(tmp_path):
    result = safeclient("probe", "--", "cat", input="hello", env=os.environ | {"TMPDIR": tmp_path})
    assert (result.returncode, result.stdout) == (4, "hello")
    assert "Verdict: inconclusive" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_signal_reaches_the_job_and_a_killed_job_gets_a_report(tmp_path):
    with Probe(tmp_path, "sleep", "100") as probe:
        wait_until(lambda: '"time"' in probe.recorded())
        probe.process.send_signal(signal.SIGTERM)
        status, report = probe.finish()
    assert (status, report["job_status"]) == (1, -signal.SIGTERM)
    assert "ended by signal 15" in probe.log.read_text()


def test_the_job_has_the_terminal_and_gets_ctrl_c_once(tmp_path):
    # Two SIGINTs in a row may merge into one. So the job then leaves the terminal's group, and the
    # second Ctrl-C can reach it only through the probe, which would pass it on before SIGUSR1.
    job = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print("ready", os.tcgetpgrp(0) == os.getpgrp(), flush=True)
assert signal.sigtimedwait([signal.SIGINT], 60)
os.setpgid(0, 0)
print("interrupted", flush=True)
assert signal.sigtimedwait([signal.SIGUSR1], 60)
raise SystemExit(9 if signal.SIGINT in signal.sigpending() else 7)
"""
    take_terminal = (
        "import os, sys; os.open(os.ttyname(0), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"
    )
    words = [*SAFECLIENT, "probe", "--json", tmp_path / "json", *python(job)]
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", take_terminal, *words],
        stdin=terminal,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as probe:
        for expected in (b"ready True\n", b"interrupted\n"):
            assert probe.stdout.readline() == expected
            os.write(keyboard, b"\x03")
            assert os.read(keyboard, 2) == b"^C"  # echoed once the signal is sent
        probe.send_signal(signal.SIGUSR1)
        assert probe.wait(60) == 1
    os.close(keyboard)
    os.close(terminal)
    assert json.loads((tmp_path / "json").read_text())["job_status"] == 7


def test_the_job_blocks_and_ignores_the_signals_that_it_would_without_the_probe():
    def masks(output):
        # posix_spawn leaves the C library's own signals, from 32 on, ignored.
        return [int(line.split()[1], 16) % 2**31 for line in output.splitlines()]

    job = "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"
    assert masks(safeclient("probe", *job).stdout) == masks(subprocess.check_output(job))


def test_a_killed_probe_leaves_a_recording_with_orphans_and_without_secrets(tmp_path):
    script = "exec 3<&0; (cat <&3 &); read line"
    environment = os.environ | {"AWS_SECRET_ACCESS_KEY": "hunter2"}
    words = "sh", "-c", script, "--token", "hunter2", "\x1b[2J[red]"
    with Probe(tmp_path, *words, stdin=subprocess.PIPE, env=environment) as probe:
        wait_until(lambda: '"command":"cat"' in probe.recorded())
        probe.process.kill()
    result = safeclient("report", probe.recording)
    assert result.returncode == 4
    assert "The recording is cut off" in result.stdout
    assert r"--token *** '\x1b[2J[red]'" in result.stdout
    assert "hunter2" not in probe.recorded()


@pytest.mark.long
def test_a_running_job_is_watched_and_left_running(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        with (
            Probe(tmp_path / "a", "--pid", job.pid) as interrupted,
            Probe(tmp_path / "b", "--pid", job.pid, "--duration", 0.5) as timed,
        ):
            wait_until(lambda: '"time"' in interrupted.recorded())
            interrupted.process.send_signal(signal.SIGSTOP)  # for longer than its wait for a sample
            timed.finish()
            time.sleep(1.1)
            samples = interrupted.recorded().count('"time"')
            interrupted.process.send_signal(signal.SIGCONT)
            wait_until(lambda: interrupted.recorded().count('"time"') > samples + 2, seconds=30)
            interrupted.process.send_signal(signal.SIGINT)
            assert interrupted.finish()[0] == timed.finish()[0] == 4
        assert job.poll() is None
    assert [p.pid for p in read_recording(timed.recording).processes.values()] == [job.pid]


@pytest.mark.long
@pytest.mark.parametrize("name", WORKLOADS)
def test_real_jobs_get_the_right_verdict(workloads, name):
    job, (status, report) = JOBS[name], workloads[name].finish()
    found = [(finding["cause"], finding["role"], finding["rate"]) for finding in report["findings"]]
    expected = [(job.cause, "main", pytest.approx(job.rate, rel=0.2))] if job.cause else []
    assert (status, found) == (3 if job.cause else 0, expected)


@pytest.mark.long
def test_recordings_render_later_and_merge(workloads, tmp_path):
    probes = workloads["mapped_file"], workloads["open_files"]
    findings = [finding for probe in probes for finding in probe.finish()[1]["findings"]]
    result = safeclient("report", *(probe.recording for probe in probes), "--json", tmp_path / "j")
    assert result.returncode == 3
    assert json.loads((tmp_path / "j").read_text())["findings"] == findings
    assert "The newest are files in" in " ".join(result.stdout.split())
