"""`--explain` on jobs that need no torch."""

import os
import subprocess

from tests.probe.running import Probe, python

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
