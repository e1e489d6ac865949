"""`LeakProbe` in a loop. Each runs in a fresh interpreter, whose heap has no holes to fill."""

import subprocess
import sys
import textwrap
import types

import pytest

from safeclient import ProbeError
from safeclient.probe import LeakProbe
from safeclient.probe._recording import read_recording
from tests.probe.running import wait_until


def run(code):
    # From 3.12 on, Python warns of any fork beside a thread.
    command = [sys.executable, "-Wignore:This process", "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_loop_that_leaks_fails_with_its_growth_for_each_step():
    result = run("""
        from safeclient.probe import LeakProbe
        kept = []
        with LeakProbe() as probe:
            for _ in range(200):
                kept.append(b"x" * 2**19)
                probe.step()
        finding, = probe.report().findings
        print(finding.cause, round(finding.rate, 1), finding.unit)
        assert finding.limit and probe.report().peak_memory > 90 * 2**20
        probe.assert_stable()
    """)
    assert result.stdout == "heap 0.5 MiB/step\n"
    assert "AssertionError: the verdict is leak" in result.stderr
    assert "heap in the main process" in result.stderr
    assert "tracemalloc.start()" in result.stderr
    assert "--explain" not in result.stderr


def test_a_healthy_loop_is_stable_and_a_forked_child_records_nothing(tmp_path):
    result = run(f"""
        import collections, os
        from safeclient.probe import LeakProbe
        recent = collections.deque(maxlen=50)
        with LeakProbe(record={str(tmp_path / "rec")!r}) as probe:
            if os.fork() == 0:
                probe.step()
                raise SystemExit
            os.wait()
            for _ in range(5000):
                recent.append(b"x" * 2**18)
                probe.step()
        probe.assert_stable()
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "rec").read_text().count('"end"') == 1
    steps = [sample.step for sample in read_recording(tmp_path / "rec").samples if sample.step]
    assert steps == sorted(set(steps))
    assert len(steps) < 500


def test_a_leak_that_fills_holes_is_found_unless_the_agent_is_off():
    result = run("""
        from safeclient.probe import LeakProbe
        for agent in (True, False):
            blocks = [b"x" * (2**15 + n % 2) for n in range(2000)]
            del blocks[::2]
            with LeakProbe(agent=agent) as probe:
                for step in range(300):
                    blocks.append(b"x" * (2**15 - step))
                    probe.step()
            print(probe.report().verdict)
    """)
    assert result.stdout == "leak\nstable\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_start_in_the_block_have_agents_until_it_ends(tmp_path, method):
    result = run(f"""
        import multiprocessing, os, pathlib, time
        from safeclient.probe import LeakProbe
        environment, recording = dict(os.environ), pathlib.Path({str(tmp_path / "rec")!r})
        worker = multiprocessing.get_context("{method}").Process(target=time.sleep, args=[99])
        with LeakProbe(recording):
            worker.start()
            while not any(
                f'"pid":{{worker.pid}},' in line and "glibc" in line for line in recording.open()
            ):
                time.sleep(0.05)
        while len(os.listdir(f"/proc/{{worker.pid}}/task")) > 1:
            time.sleep(0.05)
        print(worker.is_alive(), os.environ == environment)
        worker.kill()
    """)
    assert result.stdout == "True True\n", result.stderr


def test_a_quick_loop_is_told_which_descriptors_it_leaks():
    script = """
        from safeclient.probe import LeakProbe

        kept = []
        with LeakProbe() as probe:
            for step in range(100):
                kept.append(open("/proc/version"))
                probe.step()
        print(probe.report())
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    summary = subprocess.check_output(command, text=True, timeout=120)
    assert "files in `/proc`" in " ".join(summary.split())


def test_too_few_steps_are_not_called_stable():
    with LeakProbe() as probe:
        for _ in range(5):
            probe.step()
        with pytest.raises(AssertionError, match=r"(?s)inconclusive.*Run for \d+\s+steps"):
            probe.assert_stable()


def test_thirty_steps_are_enough_for_a_verdict():
    result = run("""
        from safeclient.probe import LeakProbe
        with LeakProbe() as probe:
            for _ in range(30):
                probe.step()
        print(probe.report().verdict)
    """)
    assert result.stdout == "stable\n", result.stderr


def test_without_steps_it_samples_by_the_clock(tmp_path):
    with LeakProbe(tmp_path / "rec") as probe:
        wait_until(lambda: len(read_recording(tmp_path / "rec").samples) >= 2)
    assert probe.report().unit == "MiB/s"
    assert read_recording(tmp_path / "rec").in_process


def test_cuda_memory_is_judged_where_there_is_any(monkeypatch):
    cuda = types.SimpleNamespace(
        used=0,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        memory_allocated=lambda device: cuda.used,
        memory_reserved=lambda device: cuda.used,
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**33),
    )
    with monkeypatch.context() as patch, LeakProbe() as probe:
        patch.setitem(sys.modules, "torch.cuda", cuda)
        for _ in range(60):
            cuda.used += 3 * 2**20
            probe.step()
    findings = [(f.rate, f.limit) for f in probe.report().findings if "CUDA" in f.advice]
    assert findings == [(3, "the GPU's memory")]


def test_misuse_is_a_clear_error():
    probe = LeakProbe()
    for call in (probe.step, probe.report):
        with pytest.raises(ProbeError, match="with LeakProbe"):
            call()
    with probe, pytest.raises(ProbeError, match="make a new one"):
        probe.__enter__()
