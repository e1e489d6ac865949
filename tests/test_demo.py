"""The demo as a user runs it on their own images and bucket, shortened."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("streaming")

DEMO = [sys.executable, Path(__file__).parents[1] / "examples/demo.py"]


def write_images(folder):
    from PIL import Image

    chance = random.Random(0)
    for name, lowest in {"dark things": 0, "Light": 128}.items():
        (folder / name).mkdir()
        (folder / name / ".DS_Store").touch()
        for number in range(100):
            pixels = bytes(lowest + chance.randrange(128) for _ in range(144))
            Image.frombytes("L", (12, 12), pixels).save(folder / name / f"{number} #.PNG")


@pytest.mark.timeout(400)
@pytest.mark.long
def test_it_trains_with_ddp_and_fsdp_resumes_and_cleans_up(bucket, tmp_path, capfd):
    write_images(tmp_path)
    bucket.put("mine", b"")
    options = [
        f"--images={tmp_path}",
        f"--bucket={bucket.name}",
        f"--endpoint-url={bucket.endpoint}",
    ]
    output = subprocess.check_output([*DEMO, *options, "--seconds=3"], text=True, timeout=380)
    table = output[output.index("Measured in this run") :]

    def row(label):
        line = next(line for line in table.splitlines() if label in line)
        return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", line)]

    assert [accuracy > 90 for accuracy in row("accuracy")] == [True, True]
    ddp_exact, ddp_epochs, fsdp_exact, fsdp_epochs = row("every sample once")
    assert (ddp_exact, fsdp_exact) == (ddp_epochs, fsdp_epochs)
    unbroken = output[: output.index("FSDP again")]
    assert unbroken.count("of 160 samples, 0 missed, 0 repeated") == ddp_epochs + fsdp_epochs >= 2
    ddp_peak, limit, fsdp_peak, _ = row("peak cache")
    assert limit == 200 * 4 / 2
    assert 0 < ddp_peak <= limit >= fsdp_peak > 0
    # Which verdict so short a run gets depends on the load. tests/probe/analyze checks that.
    verdicts = re.findall(r"Verdict: ([\w-]+)", capfd.readouterr().err)
    assert verdicts == list(re.search(r"leak verdict\W+([\w-]+)\W+([\w-]+)", table).groups())
    sample, alike, steps = row("Resumed")
    assert 0 < sample < 160
    assert alike == steps > 0
    left = bucket.server.client.list_objects_v2(Bucket=bucket.name)["Contents"]
    assert [entry["Key"] for entry in left] == ["mine"]


def test_a_folder_without_classes_is_explained(tmp_path):
    run = subprocess.run(
        [*DEMO, f"--images={tmp_path}"], capture_output=True, text=True, timeout=90
    )
    assert run.returncode == 1
    assert "at least 2 class folders" in run.stderr
