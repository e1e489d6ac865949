import subprocess
import sys
from pathlib import Path

import pytest

from testbed.environment import reserve_port

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples/shared_list.py"
# A training job's ranks outlive each other's start. The example's are too brief to, unaided.
LINGERING = f"""
import os, pathlib, runpy, time
names = runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
pathlib.Path("done-" + os.environ["RANK"]).touch()
deadline = time.monotonic() + 120
while not all(map(os.path.exists, ["done-0", "done-1"])) and time.monotonic() < deadline:
    time.sleep(0.05)
"""


def test_torchruns_ranks_share_one_list(tmp_path):
    (tmp_path / "job.py").write_text(LINGERING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={reserve_port()}"]
    output = subprocess.check_output(
        [*launcher, *address, "job.py"], cwd=tmp_path, text=True, timeout=150
    )
    assert output.count("builds the list") == 1
    assert output.count("read 20,000 labels") == 2
