"""A Python from the zygote looks, to itself and its parent, like one that was started anew."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.processes import DEADLINE, in_child
from tests.zygote import preloaded

LOOK_AROUND = """
import json, os, subprocess, sys
print(json.dumps({
    "preloaded": "boto3" in sys.modules,
    "input": sys.stdin.read(),
    "words": [__name__, sys.argv, sys.orig_argv, sys.path, os.getcwd()],
    "proc": [open(f"/proc/self/{name}").read().rstrip("\\0") for name in ("cmdline", "environ")],
    "family": [os.getppid(), os.getsid(0) == os.getpid(), os.environ["COLOUR"]],
}))
sys.exit(3)
"""
NESTED = """
import os, subprocess, sys
code = "import os, sys; print(os.getppid(), 'boto3' in sys.modules)"
assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{os.getpid()} True\\n"
"""


@pytest.mark.parametrize(
    "words", [["job.py"], ["-u", "-m", "job"], ["-Wignore", "-c", LOOK_AROUND]]
)
def test_only_its_imports_differ(tmp_path, words):
    def look_around():
        run = subprocess.run(
            [sys.executable, *words, "argument"],
            input=b"input",
            stdout=subprocess.PIPE,
            cwd=tmp_path,
            env=os.environ | {"COLOUR": "red"},
            start_new_session=True,
            timeout=DEADLINE,
        )
        return json.loads(run.stdout) | {"status": run.returncode}

    (tmp_path / "job.py").write_text(LOOK_AROUND)
    with preloaded("boto3"):
        forked = look_around()
    assert forked == look_around() | {"preloaded": True}


@preloaded("boto3")
def test_its_own_children_come_from_a_zygote():
    subprocess.run([sys.executable, "-c", NESTED], check=True, timeout=DEADLINE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@preloaded("boto3")
def test_a_signal_ends_it(number):
    command = [sys.executable, "-c", "print(flush=True); import time; time.sleep(90)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(DEADLINE) == -number


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_multiprocessing_uses_it_only_inside_the_block(method):
    question = "'boto3' in __import__('sys').modules and __import__('gc').get_freeze_count() > 9999"
    with preloaded("boto3"):
        assert in_child(eval, question, method=method)
    assert not in_child(eval, question, method=method)
