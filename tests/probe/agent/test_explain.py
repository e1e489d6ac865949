"""`--explain` on jobs that need no torch."""

import os
import subprocess

from tests.probe.running import ROOT, Probe, python

NATIVE_AND_PYTHON = """
import ctypes, os, time
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
kept, child = [], os.fork()
for _ in range(200):
    if child:
        ctypes.memset(libc.malloc(2**20), 1, 2**20)
    else:
        kept.append(b"x" * 2**20)
    time.sleep(0.1)
if child:
    os.wait()
"""


def test_growth_gets_its_line_or_is_called_native(tmp_path):
    with Probe(tmp_path, "--explain", *python(NATIVE_AND_PYTHON)) as probe:
        status, report = probe.finish()
    assert status == 3
    native, line = report["hints"]
    assert (native["kind"], native["role"]) == ("native", "main")
    assert "memray run --native" in native["message"]
    assert (line["kind"], line["role"], line["source"]) == ("line", "worker", "<string>:10")


def test_the_job_keeps_its_own_sitecustomize_and_path(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 5")
    code = "import sitecustomize, sys; print(sitecustomize.mine, sys.path[1])"
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "stdout": subprocess.PIPE}
    with Probe(tmp_path, "--explain", *python(code), **options) as probe:
        assert probe.process.stdout.read().decode() == f"5 {tmp_path}\n"
        assert probe.finish()[0] == 4


def test_a_snapshot_forgets_traces_once_there_are_many():
    code = """
import tracemalloc
from _safeclient_agent.profiler import HeapProfiler, too_many_traces
tracemalloc.start()
profiler, kept = HeapProfiler(), []
while not too_many_traces():
    kept += map(float, range(10_000))
print(profiler.snapshot()["lines"][0][0], too_many_traces())
kept.append(bytes(2**20))
print(profiler.snapshot()["lines"][0][0])
"""
    agent = ROOT / "src/safeclient/probe/_agent"
    words = python(code)[1:]
    output = subprocess.check_output(words, cwd=agent, text=True, timeout=120)
    assert output == "<string>:7 False\n<string>:9\n"


def test_a_snapshot_keeps_nothing_of_the_job_alive():
    code = """
import gc, weakref
from _safeclient_agent.profiler import HeapProfiler
class Batch: pass
gc.disable()
batches = [Batch()]
batch = weakref.ref(batches[0])
HeapProfiler().snapshot()
del batches
print(batch())
"""
    agent = ROOT / "src/safeclient/probe/_agent"
    assert subprocess.check_output(python(code)[1:], cwd=agent, text=True, timeout=120) == "None\n"
