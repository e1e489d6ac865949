"""The examples that no other test runs. The demo is in test_demo.py, to run beside them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.zygote import preloaded

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(*command):
    scripts = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": scripts}
    return subprocess.check_output(command, text=True, timeout=380, env=environment)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("s3_dataset.py", "epoch 1: 64 samples, 64 hits so far"),
        ("checkpoint.py", "equal: True"),
        ("webdataset_shards.py", "40 samples"),
    ],
)
@preloaded("torch")
def test_a_pytorch_example(bucket, script, expected):
    pytest.importorskip("torch")
    assert expected in output_of(sys.executable, EXAMPLES / script, bucket.url("scratch"))


def needs(module):
    """Without importing it, which takes seconds."""
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@needs("lightning")
@pytest.mark.long
def test_lightning_trains_on_every_digit_once_an_epoch():
    pytest.importorskip("streaming")
    output = output_of(sys.executable, EXAMPLES / "train_lightning.py")
    assert output.count("the ranks got [898, 898] of 1796 samples, 0 missed, 0 repeated") == 3


@needs("accelerate")
@pytest.mark.long
def test_trainer_trains_on_every_sample_of_a_prefix_once_an_epoch(bucket, tmp_path):
    streaming = pytest.importorskip("streaming")
    columns = {"id": "int", "pixels": "json", "label": "int"}
    with streaming.MDSWriter(out=str(tmp_path / "written"), columns=columns) as writer:
        for id in range(100):
            writer.write({"id": id, "pixels": [[id % 10] * 8] * 8, "label": id % 10})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = [bucket.put_folder(tmp_path / "written", "shards"), f"--folder={tmp_path}"]
    output = output_of(*torchrun, EXAMPLES / "train_trainer.py", *options)
    assert output.count("the ranks got [50, 50] of 100 samples, 0 missed, 0 repeated") == 3


def test_the_command_line_example(bucket, tmp_path):
    bucket.put("prefix/a/b", b"value")
    output = output_of("sh", EXAMPLES / "command_line.sh", bucket.url("prefix/"), tmp_path)
    assert "direct" in output
    assert (tmp_path / "a/b").read_bytes() == b"value"


@pytest.mark.long
def test_the_probe_tells_the_planted_leak_from_safeclient():
    assert output_of(sys.executable, EXAMPLES / "leak_probe.py").splitlines()[-2:] == [
        "A new boto3 session for each download: leak",
        "safeclient.client: stable",
    ]
