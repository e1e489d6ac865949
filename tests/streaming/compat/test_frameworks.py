"""Two ranks under the real Lightning, transformers, accelerate and torch.multiprocessing.spawn."""

import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("streaming")

from testbed.environment import reserve_port
from tests.streaming.jobs import call
from tests.streaming.jobs.common import BATCH, EPOCHS, SIZES, STEPS, Job
from tests.streaming.support import Child, first_in_short, write_shards
from tests.zygote import preloaded

# Only looked for: the jobs import them, and other tests should run without.
if not all(map(importlib.util.find_spec, ["accelerate", "lightning"])):
    pytest.skip("needs accelerate and lightning", allow_module_level=True)

LINE = "safeclient.streaming.install_accelerate()"
DEADLINE = 360
IN_THE_SECOND_EPOCH = STEPS + 3
LIGHTNING_JOBS = {
    "built first, peeked at, workers": {"peek": True, "workers": 2},
    "built first": {},
    "built first, persistent workers": {"workers": 2, "persistent": True},
    "built in setup, workers": {"built": "setup", "workers": 2},
    "built with the loader": {"built": "loader"},
    "built with the loader, peeked at": {"built": "loader", "peek": True},
    "S3Dataset": {"objects": True, "workers": 2},
}
ACCELERATE_JOBS = {
    "built first, workers": {"workers": 2},
    "built in the ranks": {"built": "ranks"},
    "peeked at, persistent": {"built": "ranks", "peek": True, "workers": 2, "persistent": True},
}
frameworks = pytest.mark.parametrize("framework", ["Trainer", "accelerate"])
dispatching = pytest.mark.parametrize(
    "dispatch", first_in_short(True, False), ids=["dispatch", "no dispatch"]
)


@pytest.fixture(scope="module")
def remote(server, tmp_path_factory):
    bucket, folder = server.new_bucket(), tmp_path_factory.mktemp("shards")
    for split, size in SIZES.items():
        write_shards(folder / split, size)
        for number in range(size):
            bucket.put(f"data/objects/{split}/{number}", json.dumps({"id": number}).encode())
    return bucket.put_folder(folder, "data")


def job_variables(server):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}
    return address | {"AWS_ENDPOINT_URL": server.endpoint}


@pytest.fixture
def launch_afresh(server):
    """Calls a function of `jobs` in a new process."""

    def launch(name, *arguments, **named):
        spawn = multiprocessing.get_context("spawn")
        with Child(call, name, job_variables(server), arguments, named, context=spawn) as child:
            return child.result(DEADLINE)

    return launch


@pytest.fixture
def launch(launch_afresh):
    return preloaded("frameworks")(launch_afresh)


def assert_once_an_epoch(job, phase="train", split="train", ranks=2):
    epochs = job.seen(phase)
    assert len(epochs) == EPOCHS
    for shares in epochs:
        assert [len(share) for share in shares] == [SIZES[split] // ranks] * ranks
        assert sorted(id for share in shares for id in share) == list(range(SIZES[split]))
    if phase == "train":
        assert len(set(map(str, epochs))) == EPOCHS, "an epoch had the order of another"


def assert_fitted(job):
    assert_once_an_epoch(job)
    assert_once_an_epoch(job, "val", "val")
    [[first, second]] = job.seen("sanity")
    assert len({*first, *second}) == 2 * 2 * BATCH


def stopped_and_resumed(job, step=IN_THE_SECOND_EPOCH):
    return [dataclasses.replace(job, **{name: step}) for name in ("stop_at", "resume_at")]


@pytest.fixture(scope="module")
def fitted_with_ddp(server, remote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    jobs = {name: Job(remote, folder / name, **case) for name, case in LIGHTNING_JOBS.items()}
    resumed = Job(remote, folder / "resumed", workers=2)
    (folder / "jobs").write_bytes(pickle.dumps([*jobs.values(), *stopped_and_resumed(resumed)]))
    command = [sys.executable, "-m", "tests.streaming.jobs.with_lightning", folder / "jobs"]
    options = {"env": os.environ | job_variables(server), "cwd": Path(__file__).parents[3]}
    with preloaded("frameworks"):
        first_rank = subprocess.Popen(command, start_new_session=True, **options)
    try:
        assert first_rank.wait(DEADLINE) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(first_rank.pid, signal.SIGKILL)
    return jobs | {"resumed": resumed}


@pytest.mark.long
@pytest.mark.parametrize("case", LIGHTNING_JOBS)
def test_lightning_ddp_sees_every_sample_once_an_epoch(fitted_with_ddp, case):
    assert_fitted(fitted_with_ddp[case])


@pytest.mark.long
def test_lightning_ddp_resumes_in_mid_epoch(fitted_with_ddp):
    assert_once_an_epoch(fitted_with_ddp["resumed"])


@pytest.mark.parametrize(
    "case",  # what the ranks build for themselves is the same as under `ddp`
    first_in_short(
        "built first, peeked at, workers",
        "built first",
        "built first, persistent workers",
        "built with the loader, peeked at",
        "S3Dataset",
    ),
)
@pytest.mark.long
def test_lightning_ddp_fork_sees_every_sample_once_an_epoch(launch, remote, tmp_path, case):
    job = Job(remote, tmp_path, **LIGHTNING_JOBS[case])
    launch("with_lightning.run", job, "ddp_fork")
    assert_fitted(job)


@pytest.mark.long
def test_lightning_ddp_fork_resumes_in_mid_epoch(launch, remote, tmp_path):
    job = Job(remote, tmp_path)
    for part in stopped_and_resumed(job):
        launch("with_lightning.run", part, "ddp_fork")
    assert_once_an_epoch(job)


@pytest.mark.parametrize(
    "loader, workers, by_steps",  # each pair of values
    first_in_short(
        ("streaming", 0, False),
        ("streaming", 1, True),
        ("torchdata", 0, True),
        ("torchdata", 1, False),
        ("torch", 0, True),
        ("torch", 1, False),
    ),
)
def test_lightning_resumes_from_an_epochs_end_with_the_next(
    launch, tmp_path, loader, workers, by_steps
):
    shards = write_shards(tmp_path / "remote", 16)
    found = launch("lightning_resumes.run", shards, tmp_path, loader, workers, by_steps)
    assert {"last batch", "validation", "epoch end", "last batch, epoch end"} <= found.keys()
    wrong = {moment: pair for moment, pair in found.items() if pair[0] != pair[1]}
    assert not wrong, "; ".join(wrong)


@pytest.mark.long
def test_lightning_ddp_spawn_sees_every_sample_once_an_epoch(launch_afresh, remote, tmp_path):
    job = Job(remote, tmp_path, built="train first", peek=True, workers=2, persistent=True)
    launch_afresh("with_lightning.run", job, "ddp_spawn")
    assert_fitted(job)


@pytest.mark.long
def test_a_dataset_in_a_lightning_checkpoint_loads_without_its_folders(launch, remote, tmp_path):
    launch("with_lightning.run", Job(remote, tmp_path), "ddp_fork")
    shutil.rmtree(tmp_path / "local")
    [checkpoint] = tmp_path.glob("checkpoints/*.ckpt")
    ids = launch("with_lightning.read_from_checkpoint", checkpoint)
    assert sorted(ids) == list(range(SIZES["train"]))


def assert_trained_and_evaluated(job):
    assert_once_an_epoch(job)
    assert_once_an_epoch(job, "gathered", "val", ranks=1)


@pytest.mark.parametrize(
    "framework, dispatch, case",  # each pair of values
    [
        ("Trainer", True, "built first, workers"),
        *first_in_short(
            ("accelerate", False, "built in the ranks"),
            ("accelerate", False, "built first, workers"),
            ("accelerate", True, "peeked at, persistent"),
            ("Trainer", True, "built in the ranks"),
            ("Trainer", False, "peeked at, persistent"),
        ),
    ],
)
def test_with_the_line_accelerate_sees_every_sample_once_an_epoch(
    launch, remote, tmp_path, framework, dispatch, case
):
    job = Job(remote, tmp_path, **ACCELERATE_JOBS[case])
    assert launch("with_accelerate.run", job, framework, dispatch) == [None, None]
    assert_trained_and_evaluated(job)


@frameworks
@dispatching
@pytest.mark.parametrize("case", first_in_short(*list(ACCELERATE_JOBS)[:2]))
def test_without_the_line_every_rank_is_refused_and_given_it(
    launch, remote, tmp_path, framework, dispatch, case
):
    job = Job(remote, tmp_path, **ACCELERATE_JOBS[case])
    refusals = launch("with_accelerate.run", job, framework, dispatch, line=False)
    assert [LINE in str(refusal) for refusal in refusals] == [True, True]
    assert job.seen("train") == []


@frameworks
def test_split_batches_is_refused(launch, remote, tmp_path, framework):
    job = Job(remote, tmp_path, built="ranks")
    refusals = launch("with_accelerate.run", job, framework, False, split_batches=True)
    assert ["Turn off split_batches" in str(refusal) for refusal in refusals] == [True, True]


@dispatching
def test_accelerate_may_split_a_dataset_that_does_not_split_itself(
    launch, remote, tmp_path, dispatch
):
    job = Job(remote, tmp_path, built="ranks", split=False)
    assert launch("with_accelerate.run", job, "accelerate", dispatch, line=False) == [None, None]
    for first, second in job.seen("train"):  # it fills the last step with repeats
        assert {*first, *second} == set(range(SIZES["train"]))
        assert len(first) == len(second) <= STEPS * BATCH
    assert len(job.seen("train")) == EPOCHS


@frameworks
@pytest.mark.parametrize(
    ("ranks", "case"),
    [(2, {"workers": 2}), (2, {"peek": True}), (1, {})],
    ids=["workers", "peeked at", "one rank"],
)
@pytest.mark.long
def test_accelerate_resumes_in_a_later_epoch(launch, remote, tmp_path, framework, ranks, case):
    job = Job(remote, tmp_path, built="ranks", **case)
    for part in stopped_and_resumed(job, 2 * STEPS + 3):
        assert launch("with_accelerate.run", part, framework, None, ranks=ranks) == [None] * ranks
    assert_once_an_epoch(job, ranks=ranks)


def test_a_prepared_loaders_set_epoch_picks_the_order(launch, remote, tmp_path):
    first, second, again = launch("with_accelerate.passes", Job(remote, tmp_path), [0, 1, 0])
    assert first == again != second


def test_unfinished_passes_of_a_prepared_loader_differ(launch, remote, tmp_path):
    first, second = launch("with_accelerate.passes", Job(remote, tmp_path), [None] * 2, batches=2)
    assert first != second


def test_set_epoch_does_not_go_back_to_a_loaded_state(launch, remote, tmp_path):
    state = {"epoch": 5, "sample_in_epoch": 2 * BATCH}
    passes = launch("with_accelerate.passes", Job(remote, tmp_path), [0, 1], state)
    assert list(map(len, passes)) == [SIZES["train"] - 2 * BATCH, SIZES["train"]]


@pytest.mark.long
@pytest.mark.parametrize("line", [True, False], ids=["with the line", "without"])
def test_trainer_splits_an_s3_dataset(launch, remote, tmp_path, line):
    job = Job(remote, tmp_path, built="ranks", objects=True, workers=2)
    assert launch("with_accelerate.run", job, "Trainer", None, line) == [None, None]
    assert len(job.seen("train")) == EPOCHS
    for first, second in job.seen("train"):  # accelerate fills the last step with repeats
        assert {*first, *second} == set(range(SIZES["train"]))
        assert len(first) == len(second) == STEPS * BATCH
    assert_once_an_epoch(job, "gathered", "val", ranks=1)


def test_spawned_ranks_see_every_sample_once_an_epoch(launch, remote, tmp_path):
    cases = [
        {},
        {"peek": True, "workers": 2},
        {"built": "before the group", "workers": 2, "persistent": True},
        {"built": "ranks"},
        {"built": "ranks", "workers": 2},
    ]
    jobs = [Job(remote, tmp_path / str(number), **case) for number, case in enumerate(cases)]
    launch("with_spawn.run", jobs, tmp_path / "store")
    for job in jobs:
        assert_once_an_epoch(job)
