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
        (folder / name).mkdir(parents=True)
        (folder / name / ".DS_Store").touch()
        for number in range(100):
            pixels = bytes(lowest + chance.randrange(128) for _ in range(144))
            Image.frombytes("L", (12, 12), pixels).save(folder / name / f"{number} #.PNG")


@pytest.mark.timeout(900)
@pytest.mark.long
def test_it_trains_with_ddp_and_fsdp_resumes_and_cleans_up(bucket, tmp_path, capfd):
    write_images(tmp_path / "images")
    bucket.put("mine", b"")
    options = [
        f"--images={tmp_path}/images",
        f"--bucket={bucket.name}",
        f"--endpoint-url={bucket.endpoint}",
        "--epochs=6",
        "--seconds=20",
    ]
    output = subprocess.check_output([*DEMO, *options], text=True, timeout=880, cwd=tmp_path)
    table = output[output.index("Measured in this run") :]

    def row(label):
        line = next(line for line in table.splitlines() if label in line)
        return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", line)]

    ddp_accuracy, fsdp_accuracy = row("accuracy")
    assert ddp_accuracy == fsdp_accuracy > 90
    assert row("every sample once") == [6, 6, 6, 6]
    assert row("DDP and FSDP had") == [30, 30]
    unbroken = output[: output.index("FSDP again")]
    assert unbroken.count("of 160 samples, 0 missed, 0 repeated") == 12
    ddp_peak, limit, fsdp_peak, _ = row("peak cache")
    assert limit == 200 * 4 / 2
    assert 0 < ddp_peak <= limit >= fsdp_peak > 0
    summaries = re.findall(r"Verdict: ([\w-]+)\n(.*)", capfd.readouterr().err)
    ddp, fsdp, sessions = (verdict for verdict, _ in summaries)
    shown = re.findall(r"leak verdict\W+([\w-]+)\W+([\w-]+)", table)
    assert shown == [(ddp, fsdp), (ddp, sessions)]
    for verdict, reason in summaries[:2]:
        # On a busy machine the probe may see too little, but it must not see growth.
        assert verdict == "stable" or re.search("too short|almost no progress", reason), reason
    assert [rate > 0 for rate in row("downloads/s")] == [True, True]
    pages = re.findall(r"file://(\S+)", table)
    assert pages == [f"{tmp_path}/demo-reports/{name}.html" for name in ("ddp", "fsdp", "boto3")]
    for page, (verdict, _) in zip(pages, summaries, strict=True):
        assert f"Verdict: {verdict}" in Path(page).read_text()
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
