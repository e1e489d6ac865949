import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import faults
from testbed.roles import role
from testbed.scripted import ScriptedS3

ROOT = Path(__file__).parents[2]
pytest.importorskip("torch")


def deny_by_name(server, request, reply):
    is_write, run = request.method in {"PUT", "POST"}, request.key.partition("/")[0]
    if request.bucket.startswith("may-"):  # such as may-put-get
        role(server, request.bucket.replace("-", " "))(request, reply)
    is_closed = (request.bucket, f"{run}/closed-to-rank-1") in server.objects
    is_delete = request.method == "DELETE" or "delete" in request.query
    if is_delete and request.key == "no-deletes":
        return
    if (
        (is_delete and (request.bucket, "no-deletes") in server.objects)
        or (is_write and run == "denied")
        or (is_write and is_closed and "/__1_0." in request.key)
        or (request.method == "GET" and "unreadable" in request.key)
        or "unlistable" in str(request.query)
    ):
        faults.error(403, "AccessDenied")(request, reply)


@pytest.fixture
def own_endpoint(scripted):
    """A store that only the job's fetcher knows. Nothing may reach the default one."""
    with ScriptedS3() as running:
        running.always(functools.partial(deny_by_name, running))
        yield {"OWN_ENDPOINT": running.endpoint}
    assert not scripted.requests


@pytest.fixture
def job(tmp_path):
    """Runs functions of a module in this folder, one after another, on every rank of one job."""

    def run(ranks, module, *functions, **variables):
        command = [sys.executable]
        if module == "ranks_job":
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            command += ["--local-addr=127.0.0.1"]
        command += ["-m", "tests.lightning.support", module, *functions]
        (tmp_path / "tmp").mkdir(exist_ok=True)
        variables |= {"FOLDER": str(tmp_path), "TMPDIR": str(tmp_path / "tmp")}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables) as process:
            try:
                assert process.wait(500) == 0
            finally:
                process.terminate()  # torchrun then ends its ranks

    return run
