"""The sampler and its sources, against real processes and files."""

import os
import subprocess
import sys
import threading
import time
import types

import pytest

from safeclient import ProbeError
from safeclient.probe._collect import pid_scanner, procfs, sampler
from safeclient.probe._collect.limits import cgroup_folders, read_limits
from safeclient.probe._collect.process_tree import ProcessTree
from safeclient.probe._collect.shm import ShmFiles
from safeclient.probe._recording import Recorder, header

MIB = 2**20


def test_memory_is_counted_by_kind():
    """In a fresh process, which has no garbage to free and shares no pages with a fork."""
    code = """
import mmap, sys
input("-")
region = mmap.mmap(-1, 2**26, getattr(mmap, sys.argv[1]))
region[::4096] = bytes(2**14)
input("-")
"""

    def counters_at_a_pause(job):
        assert job.stdout.read(1) == b"-"
        counters = procfs.status_counters(job.pid) | procfs.smaps_counters(job.pid)
        job.stdin.write(b"\n")
        return counters

    def gained(flags):
        command, pipe = [sys.executable, "-S", "-c", code, flags], subprocess.PIPE
        with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe) as job:
            before, after = counters_at_a_pause(job), counters_at_a_pause(job)
        return {name for name, now in after.items() if now - before[name] > 48 * MIB}

    assert gained("MAP_PRIVATE") - {"written"} == {"anon", "pss_anon", "uss"}
    shared = {"shared", "pss_shared", "uss", "shared_mapped"}
    assert gained("MAP_SHARED") - {"written"} == shared


def test_shm_files_are_the_jobs_unless_old_or_held_outside_it(tmp_path):
    (tmp_path / "old").write_bytes(bytes(8 * MIB))
    files, job = ShmFiles(str(tmp_path), os.getuid()), {os.getpid()}
    other_users = ShmFiles(str(tmp_path), os.getuid() + 1)
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "ours").write_bytes(bytes(2 * MIB))
    (tmp_path / "theirs").write_bytes(bytes(4 * MIB))
    with (
        open(tmp_path / "theirs") as theirs,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]),
    ):
        assert files.measure() == 0
        files.scan_for_holders(job)
    assert files.measure() == pytest.approx(2 * MIB, rel=0.05)
    assert other_users.measure() == other_users.measure() == 0


@pytest.mark.parametrize(
    ("membership", "root", "names"),
    [
        ("0::/job/step", "", ("memory.current", "memory.max", "memory.events")),
        (
            "4:memory:/job/step\n1:cpu:/",
            "memory",
            ("memory.usage_in_bytes", "memory.limit_in_bytes", "memory.oom_control"),
        ),
    ],
)
def test_the_limit_of_a_parent_cgroup_applies(tmp_path, membership, root, names):
    unlimited = 2**63 - 4096 if root else "max"
    for group, texts in (("job", (900, 1000, "")), ("job/step", (800, unlimited, "oom_kill 2"))):
        folder = tmp_path / root / group
        folder.mkdir(parents=True)
        for name, text in zip(names, texts, strict=True):
            (folder / name).write_text(f"{text}\n")
        (folder / "memory.stat").write_text("inactive_file 30\nactive_file 20\n")
    limits = read_limits(cgroup_folders(membership, tmp_path), str(tmp_path))
    expected = {"cgroup_used": 800, "cgroup_limit": 1000, "memory_left": 150, "oom_kills": 2}
    assert expected.items() <= limits.items()


def test_sampling_slows_down_when_it_is_costly(monkeypatch, tmp_path):
    clock = {"wall": 0.0, "cpu": 0.0}

    def costing(read, seconds):
        def costly(pid):
            clock["cpu"] += seconds
            return read(pid)

        return costly

    fake_time = type("time", (), {})
    fake_time.monotonic, fake_time.thread_time = lambda: clock["wall"], lambda: clock["cpu"]
    monkeypatch.setattr(sampler, "time", fake_time)
    monkeypatch.setattr(procfs, "status_counters", costing(procfs.status_counters, 0.02))
    monkeypatch.setattr(procfs, "smaps_counters", costing(procfs.smaps_counters, 1.0))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        recorder = Recorder(header("a", time.time(), "cat"), None)
        sampling = sampler.Sampler(ProcessTree(job.pid), recorder, str(tmp_path))
        sampling._random.seed(0)
        while clock["wall"] < 1000:
            sampling.sample()
            clock["wall"] = sampling.due
    assert 0.01 < clock["cpu"] / clock["wall"] < 0.02
    assert sum("memory_left" in sample.job for sample in recorder.recording.samples) >= 10


def test_a_job_that_becomes_large_saves_up_for_its_first_full_sample(monkeypatch, tmp_path):
    clock, gib = {"wall": 0.0, "cpu": 0.0}, 0.01
    read_status, read_smaps = procfs.status_counters, procfs.smaps_counters

    def walk_page_tables(pid):
        clock["cpu"] += 0.005 + 0.05 * gib
        return read_smaps(pid)

    times = {"monotonic": lambda: clock["wall"], "thread_time": lambda: clock["cpu"]}
    monkeypatch.setattr(sampler, "time", types.SimpleNamespace(**times))
    monkeypatch.setattr(procfs, "smaps_counters", walk_page_tables)
    monkeypatch.setattr(
        procfs, "status_counters", lambda pid: read_status(pid) | {"anon": int(gib * 2**30)}
    )
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        recorder = Recorder(header("a", time.time(), "cat"), None)
        sampling = sampler.Sampler(ProcessTree(job.pid), recorder, str(tmp_path))
        while clock["wall"] < 200:
            sampling.sample()
            clock["wall"], gib = sampling.due, 30
            assert clock["cpu"] < 0.02 * max(clock["wall"], 1)
    assert sum("memory_left" in sample.job for sample in recorder.recording.samples) >= 3


def test_no_proc_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(os.path, "exists", lambda path: not path.startswith("/proc"))
    with pytest.raises(ProbeError, match="needs Linux with /proc"):
        sampler.check_access(os.getpid())


def test_no_permission_is_a_clear_error():
    # A process that is not dumpable is closed to everyone without CAP_SYS_PTRACE.
    code = """
import ctypes, os, sys
from safeclient.probe._collect.sampler import check_access
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
if os.fork():
    os.wait()
else:
    if os.getuid() == 0:
        os.setuid(65534)
    check_access(os.getppid())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert b"ProbeError: no permission to read process" in result.stderr


def test_a_new_child_is_found_without_listing_the_machine_and_a_thread_is_not(monkeypatch):
    tree, done = ProcessTree(os.getpid()), threading.Event()
    tree.refresh()
    before = set(tree.members)
    monkeypatch.setattr(pid_scanner, "_MAX_PIDS_TRIED", 2**22)
    monkeypatch.setattr(pid_scanner, "time", types.SimpleNamespace(monotonic=int, thread_time=int))
    last = procfs.last_pid()
    thread = threading.Thread(target=done.wait)
    thread.start()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        if child.pid > last:  # or else the pids have wrapped round
            monkeypatch.setattr(procfs, "pids", set)
        tree.refresh()
    done.set()
    assert tree.members.keys() - before == {child.pid}
