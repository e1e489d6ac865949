"""The examples that no other test runs. The demo is in test_demo.py, to run beside them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(*command):
    scripts = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": scripts}
    return subprocess.check_output(command, text=True, timeout=150, env=environment)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("s3_dataset.py", "epoch 1: 64 samples, 64 hits so far"),
        ("checkpoint.py", "equal: True"),
        ("webdataset_shards.py", "40 samples"),
    ],
)
def test_a_pytorch_example(bucket, script, expected):
    pytest.importorskip("torch")
    assert expected in output_of(sys.executable, EXAMPLES / script, bucket.url("scratch"))


def test_the_command_line_example(bucket, tmp_path):
    bucket.put("prefix/a/b", b"value")
    output = output_of("sh", EXAMPLES / "command_line.sh", bucket.url("prefix/"), tmp_path)
    assert "direct" in output
    assert (tmp_path / "a/b").read_bytes() == b"value"


def test_the_probe_tells_the_planted_leak_from_safeclient():
    assert output_of(sys.executable, EXAMPLES / "leak_probe.py").splitlines()[-2:] == [
        "A new boto3 session for each download: leak",
        "safeclient.client: stable",
    ]
