"""Kills the Lightning example, and starts it again on an empty disk until it ends."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from testbed import faults

EXAMPLE = Path(__file__).parents[2] / "examples/resume_lightning.py"
WRITES_OF_A_SAVE = 14  # about, with its `last.ckpt` and the removal of the one before
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
_TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_DEADLINE = 300


class Kill(NamedTuple):
    write: int  # the number of the request, among this life's writes and deletes
    how: str  # "unheard" or "stored": as that request arrives. "later": `seconds` after it.
    seconds: float = 0


class Life(NamedTuple):
    started_at: int | None
    weights: str | None  # None if it was killed


def random_kill(chance, how=None, first=1):
    how = how or chance.choice(["unheard", "stored", "later"])
    return Kill(first + chance.randrange(2 * WRITES_OF_A_SAVE), how, chance.uniform(0, 0.2))


def put_data(server, prefix):
    rows = ({"a": n / 256, "b": n % 7 / 7, "product": n / 256 * (n % 7 / 7)} for n in range(256))
    server.put(f"{prefix}/data/0.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def live(server, prefix, kill=None):
    """`server` is a `ScriptedS3`, and the default endpoint."""
    writes, is_due, is_dead = itertools.count(1), threading.Event(), threading.Event()

    def watch(request, reply):
        if not kill or request.method in {"GET", "HEAD"} or next(writes) != kill.write:
            return
        if kill.how != "later":
            outcome = faults.done_but if kill.how == "stored" else faults.unheard
            outcome(faults.reset())(request, reply)
        is_due.set()
        if kill.how != "later":
            is_dead.wait(_DEADLINE)  # the job gets no reply

    server.always(watch)
    with tempfile.TemporaryDirectory() as disk, tempfile.TemporaryFile("w+") as output:
        variables = dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], disk)
        variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [*_TORCHRUN, EXAMPLE, f"s3://bucket/{prefix}"]
        job = subprocess.Popen(
            command, cwd=disk, env=os.environ | variables, stdout=output, stderr=output
        )
        try:
            deadline = time.monotonic() + _DEADLINE
            while job.poll() is None and not is_due.wait(0.02):
                assert time.monotonic() < deadline, "the job hangs"
            if is_due.is_set() and kill.how == "later":
                time.sleep(kill.seconds)
        finally:
            status = job.poll()
            _kill(job)
            is_dead.set()
        output.seek(0)
        text = output.read()
    assert status in {None, 0}, text
    started, ended = re.search(r"Starting at step (\d+)", text), re.search(r"weights (\w+)", text)
    return Life(started and int(started[1]), ended[1] if status == 0 else None)


def _kill(job):
    if job.poll() is None:  # once it is reaped, its pid may be another's
        processes = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in processes:
            _wait_for_the_death(process)
    job.wait(_DEADLINE)


def _wait_for_the_death(process):
    """Nobody may be there to reap an orphan."""
    deadline = time.monotonic() + _DEADLINE
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def committed(server, prefix):
    """The names of the run's checkpoints."""
    found = (re.fullmatch(rf"{prefix}/run/(.*)/\.metadata", key) for _, key in list(server.objects))
    return sorted(match[1] for match in found if match)
