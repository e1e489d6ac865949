import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shards.frameworks.support import SAMPLES
from tests.shards.support import lines

ROOT = Path(__file__).parents[3]
pytest.importorskip("torch")


@pytest.fixture
def torchrun(tmp_path):
    """Runs functions of a module in this folder, one after another, on every rank of one job."""
    for name, first in ("data", 0), ("other", SAMPLES):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.jsonl").write_bytes(lines(range(first, first + 20)))
        (tmp_path / name / "1.jsonl").write_bytes(lines(range(first + 20, first + SAMPLES)))

    def run(ranks, module, *functions, restarts=0, **variables):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [f"--max-restarts={restarts}", "-m", "tests.shards.frameworks.support"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
        with subprocess.Popen(
            [*command, tmp_path, module, *functions], cwd=ROOT, env=environment
        ) as job:
            try:
                assert job.wait(500) == 0
            finally:
                job.terminate()  # torchrun then ends its ranks

    return run


@pytest.fixture
def transformers_5():
    folder = ROOT / ".tools/transformers-5"
    if not folder.exists():
        pytest.skip("needs transformers 5 in .tools/transformers-5: run `make test-long`")
    return folder
