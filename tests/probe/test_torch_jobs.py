import json
import subprocess
import sys
from pathlib import Path

import pytest

from safeclient.probe._recording import read_recording
from safeclient.probe._results import make_report
from tests.probe.running import Probe, wait_until

pytest.importorskip("torch")
pytestmark = pytest.mark.long

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    torchrun = (
        "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
        " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    with Probe(folder, sys.executable, *torchrun.split(), HERE / "two_ranks.py", folder) as probe:
        assert probe.finish()[1]["job_status"] == 0, probe.log.read_text()
    return probe


def test_launcher_ranks_and_workers_are_labelled(two_ranks):
    processes = read_recording(two_ranks.recording).processes.values()
    labels = {(p.role, p.rank) for p in processes if p.role != "other"}
    # A child of the launcher can be caught between its fork and its exec.
    assert labels - {("worker", None)} == {
        ("launcher", None),
        ("rank", 0),
        ("rank", 1),
        ("worker", 0),
        ("worker", 1),
    }
    assert {p.role for p in processes if "resource_tracker" in p.command} == {"other"}


def test_rank_0_gathers_the_leak_of_rank_1(two_ranks):
    report = json.loads(two_ranks.json.with_name("rank0.json").read_text())
    found = [(f["role"], f["rank"], f["rate"], f["unit"]) for f in report["findings"]]
    assert found == [("rank", 1, pytest.approx(1, rel=0.2), "MiB/step")]


def test_explain_names_each_known_waste(tmp_path):
    script = HERE / "wasteful.py"
    numbered = list(enumerate(script.read_text().splitlines(), 1))
    line = {text.split("# ")[1]: f"{script}:{number}" for number, text in numbered if "# " in text}
    of_clips = line.pop("pinned-views")  # that hint is named for its holder, and tells the line
    expected = {
        *line.items(),
        ("pinned-views", "clips"),
        ("copied-list", "Captions.captions"),
        ("shuffle-buffers", "Captions.buffer"),
    }

    def missing():
        hints = make_report(read_recording(probe.recording)).hints
        cycle = set() if any(hint.kind == "cycle" for hint in hints) else {"cycle"}
        told = any(hint.source == "clips" and f"`{of_clips}`" in hint.message for hint in hints)
        untold = set() if told else {of_clips}
        return cycle | untold | expected - {(hint.kind, hint.source) for hint in hints}

    with Probe(tmp_path, "--explain", sys.executable, script, stdin=subprocess.PIPE) as probe:
        wait_until(lambda: '"insight"' in probe.recorded())
        wait_until(lambda: not missing(), pause=1, otherwise=missing)
        probe.process.stdin.close()
        report = probe.finish()[1]
    assert report["job_status"] == 0
    assert [hint["kind"] for hint in report["hints"]].count("copied-list") == 1
    assert "safeclient.SharedList" in probe.log.read_text()
