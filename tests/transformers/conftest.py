import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.environment import reserve_port
from tests.shards.frameworks.conftest import transformers_5  # noqa: F401

ROOT = Path(__file__).parents[2]
pytest.importorskip("torch")
pytest.importorskip("accelerate")


@pytest.fixture
def job(bucket, tmp_path):
    """Runs a module's functions one after another on each rank."""

    def run(ranks, module, *functions, status=0, **variables):
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "URL": bucket.url("runs")}
        if ranks > 1:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}
            variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        command = [sys.executable, "-m", "tests.transformers.support", tmp_path, module, *functions]
        processes = []
        try:
            for rank in range(ranks):
                own = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) if ranks > 1 else {}
                environment = os.environ | variables | own
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment))
            assert [process.wait(500) for process in processes] == [status] * ranks
        finally:
            for process in processes:
                process.kill()
                process.wait()

    return run
