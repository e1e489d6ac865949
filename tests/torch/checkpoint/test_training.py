import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch.checkpoint import features
from tests.zygote import preloaded


@pytest.mark.parametrize(
    "strategies, ways, count",
    [
        ("ddp fsdp1", "sync thread", 4),
        pytest.param("fsdp2", "sync thread", 2, marks=features.needs_fsdp2_on_cpu),
        pytest.param(
            "ddp fsdp1 fsdp2",
            "process",
            3,
            marks=[features.needs_fsdp2_on_cpu, features.needs_process_mode],
        ),
    ],
)
@preloaded("torch")
@pytest.mark.long
def test_ddp_and_both_fsdps_resume_on_other_ranks_after_each_way_of_saving(
    bucket, strategies, ways, count
):
    command = [sys.executable, "-m", "tests.torch.checkpoint.training_job", bucket.url("run")]
    command += [strategies, ways]
    environment, root = os.environ | {"MASTER_ADDR": "127.0.0.1"}, Path(__file__).parents[3]
    output = subprocess.check_output(command, text=True, timeout=380, env=environment, cwd=root)
    assert f"{count} resumed" in output
