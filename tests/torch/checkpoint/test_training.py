import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.zygote import preloaded


@pytest.mark.timeout(400)
@preloaded("torch")
def test_ddp_and_both_fsdps_resume_on_other_ranks_after_each_way_of_saving(bucket):
    command = [sys.executable, "-m", "tests.torch.checkpoint.training_job", bucket.url("run")]
    environment, root = os.environ | {"MASTER_ADDR": "127.0.0.1"}, Path(__file__).parents[3]
    output = subprocess.check_output(command, text=True, timeout=380, env=environment, cwd=root)
    assert "9 resumed" in output
