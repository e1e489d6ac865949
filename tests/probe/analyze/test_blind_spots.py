"""`stable` is not given for a job that the probe did not see at work."""

import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe.synthetic import MIB, process, recording, times

T = times(np.random.default_rng(0))
WORKING = {"cpu": 500 * T, "wakeups": 20 * T, "cpu_wait": 10 * T}  # milliseconds


@pytest.mark.parametrize(
    ("columns", "verdict", "words"),
    [
        ({"cpu": 900 * np.minimum(T, 5), "wakeups": T / 5}, "inconclusive", "slept or waited"),
        ({"cpu": 50 * T, "cpu_wait": 900 * T}, "inconclusive", "waited for a core 90%"),
        ({"cpu": 500 * T, "cpu_wait": 450 * T}, "stable", "was slowed"),
        ({"cpu": T, "wakeups": 10 * T}, "stable", "more than 0.1% of a core"),
        ({"cpu": 6 * T, "job_cpu": 0, "wakeups": 0}, "inconclusive", "slept or waited"),
        ({"cpu": 50 * T, "cpu_wait": 900 * T, "anon": 5 * T * MIB}, "leak", "almost no progress"),
    ],
)
def test_a_job_that_made_little_progress(columns, verdict, words):
    report = make_report(recording(T, process(**WORKING | columns)))
    assert report.verdict == verdict
    assert words in " ".join([report.reason, *report.notes])


def running(command, *arguments, **columns):
    facts, alive, columns = process(*arguments, **WORKING | columns)
    return facts | {"command": command}, alive, columns


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("/usr/bin/srun -N2 python train.py", "srun safeclient probe"),
        ("docker run --gpus all image python train.py", "docker run IMAGE safeclient probe"),
        ("docker --context gpu compose up", "docker run IMAGE safeclient probe"),
        ("/venv/bin/python3.11 /venv/bin/ray job submit -- python train.py", "raylet"),
        ("python -u -m ray.scripts.scripts job submit -- python train.py", "raylet"),
        ("python /venv/bin/sky launch task.yaml", "task's `run`"),
        ("kubectl exec pod -- python train.py", "kubectl exec POD"),
    ],
)
def test_a_launcher_whose_work_runs_elsewhere(command, fix):
    script = running("bash launch.sh", cpu=0)
    report = make_report(recording(T, script, running(command, 1, "other", None, 0)))
    assert (report.verdict, fix in report.reason) == ("inconclusive", True)

    beside_work = make_report(recording(T, running(command, 0, "other"), process(1, "rank", 0)))
    assert (beside_work.verdict, fix in " ".join(beside_work.notes)) == ("stable", True)


@pytest.mark.parametrize("command", ["python srun.py", "python train.py --launcher srun"])
def test_a_job_at_work_is_stable_and_has_no_note(command):
    report = make_report(recording(T, running(command)))
    assert (report.verdict, report.notes) == ("stable", ())


def test_a_kernel_without_the_counters():
    no_rss = make_report(recording(T, process(alive=T < 0)))
    assert (no_rss.verdict, "RssAnon" in no_rss.reason) == ("inconclusive", True)
    no_pss = make_report(recording(T, process(pss_anon=None)))
    assert "Linux 5.3" in " ".join(no_pss.notes)


def test_a_run_that_found_a_leak_is_not_said_to_say_little():
    columns = {"cpu": T, "wakeups": 10 * T, "anon": 5 * T * MIB}
    report = make_report(recording(T, process(**WORKING | columns)))
    assert (report.verdict, report.notes) == ("leak", ())
