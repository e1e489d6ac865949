import subprocess
import sys
from pathlib import Path

import pytest

from testbed.environment import reserve_port

pytest.importorskip("torch")
pytestmark = pytest.mark.long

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
        [*launcher, *address, "job.py"], cwd=tmp_path, text=True, timeout=360
    )
    assert output.count("builds the list") == 1
    assert output.count("read 20,000 labels") == 2


UNDER_LIGHTNING = """
import lightning, safeclient, torch

early = safeclient.SharedList(lambda: range(4), name="before fit")

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def setup(self, stage):
        self.late = safeclient.SharedList(lambda: range(4), name="in setup")

    def on_train_start(self):
        identities = early._buffer.identity.hex(), self.late._buffer.identity.hex()
        with open(f"rank-{self.global_rank}", "w") as file:
            print(identities, file=file)

    def training_step(self, batch):
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
)
trainer.fit(Model(), torch.utils.data.DataLoader(early))
"""


def test_lightnings_ranks_share_lists_built_before_and_during_fit(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_LIGHTNING)
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=360)
    assert (tmp_path / "rank-0").read_text() == (tmp_path / "rank-1").read_text()
