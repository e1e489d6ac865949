"""Runs as people keep them: copied, rolled back, with parts, and beside other things."""

import itertools
import pickle
import random
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import CheckpointWriter, latest_checkpoint, prune_checkpoints
from safeclient.torch._checkpoint import order
from tests.backends.stores import WRITABLE, make_store
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import load, on_another_machine, save, state

HERE = Path(__file__).parent


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def save_all(run, *names):
    for name in names:
        save(int(re.search(r"\d+|$", name)[0] or 0), f"{run}/{name}")


def save_stock(run, *names):
    for name in names:
        dcp.save(state(0), checkpoint_id=run / name)
        time.sleep(0.01)  # a file's time moves in ticks


def save_as_version_1(run, *names):
    with mock.patch.object(order, "_new_id", lambda seen: random.randbytes(16).hex()):
        for name in names:
            save_all(run, name)
            time.sleep(0.01)


def copy(run, *names):
    """In this order, with new times."""
    target = run.with_name(f"{run.name}-copy")
    shutil.rmtree(target, ignore_errors=True)
    for name in names:
        shutil.copytree(run / name, target / name, copy_function=shutil.copy)
        time.sleep(0.01)
    return target


def latest(run, **options):
    url = latest_checkpoint(run, **options)
    return url and url.removeprefix(f"{run}/")


def pruned(run, keep, **options):
    return [url.removeprefix(f"{run}/") for url in prune_checkpoints(run, keep, **options)]


def check_in_doubt(run, words, keep=1):
    before = set(run.rglob("*"))
    for call in latest_checkpoint, lambda prefix: prune_checkpoints(prefix, keep):
        with pytest.raises(safeclient.TransferError, match=words):
            call(run)
    assert set(run.rglob("*")) == before


@pytest.mark.parametrize("name", WRITABLE)
def test_a_rolled_back_run_with_parts_survives_a_copy_on_each_store(request, name):
    store = make_store(request, name)
    run, copied, fetcher = f"{store.root}run", f"{store.root}copy", store.fetcher
    for step, part in itertools.product([900, 1100, 1000], ["model", "optimizer"]):
        save(step, f"{run}/step-{step}/{part}", fetcher)
    save(1, f"{run}/best", fetcher)
    save(1200, f"{run}/step-1200/model", fetcher)
    for url in [each.url for each in fetcher.list(f"{run}/")]:
        fetcher.copy(url, copied + url.removeprefix(run))
    assert latest_checkpoint(copied, fetcher) == f"{copied}/step-1000"
    assert prune_checkpoints(copied, 1, fetcher) == [f"{copied}/step-900", f"{copied}/step-1100"]
    left = [each.url.removeprefix(copied) for each in fetcher.list(f"{copied}/", recursive=False)]
    assert left == ["/best/", "/step-1000/", "/step-1200/"]
    assert load(f"{copied}/step-1000/optimizer", fetcher) == 1000


@pytest.mark.parametrize("part", ["", "/model"])
@pytest.mark.parametrize("steps", [2, 40])
def test_a_rollback_wins_whatever_the_machines_clocks_say(run, part, steps):
    with on_another_machine(clock=400 * 86400):
        save_all(run, *(f"step-{10 + n}{part}" for n in range(steps)))
    for step, clock in (5, -86400), (7, 0), (6, -3600):
        with on_another_machine(clock=clock):
            save_all(run, f"step-{step}{part}")
        assert latest(run) == f"step-{step}"


def test_the_frozen_sample_of_ordered_saves_keeps_its_order(run):
    shutil.copytree(HERE / "ordered", run, copy_function=shutil.copy)
    assert (latest(run), load(run / "step-9"), pruned(run, 1)) == ("step-9", 9, ["step-10"])


@pytest.mark.parametrize("save_old", [save_stock, save_as_version_1])
def test_older_checkpoints_go_by_their_times_only_where_those_can_be_trusted(run, save_old):
    save_old(run, "step-1", "step-3", "step-2")
    assert latest(run) == "step-2"  # a rollback, in its own place
    assert latest(copy(run, "step-1", "step-2", "step-3")) == "step-3"
    check_in_doubt(copied := copy(run, "step-1", "step-3", "step-2"), "no common record")
    check_in_doubt(copied, "no common record", keep=2)
    save_all(copied, "step-0")
    assert (latest(copied), len(pruned(copied, 1))) == ("step-0", 3)


@pytest.mark.parametrize("save_old", [save_stock, save_as_version_1])
def test_an_old_run_that_was_continued_can_be_copied_in_any_order(run, save_old):
    save_old(run, "step-1")
    save_all(run, "step-3", "step-2")
    for names in itertools.permutations(["step-1", "step-2", "step-3"]):
        copied = copy(run, *names)
        assert (latest(copied), pruned(copied, 2)) == ("step-2", ["step-1"])
    time.sleep(0.01)
    save_old(run, "step-4")
    assert latest(run) == "step-4"
    check_in_doubt(copy(run, "step-4", "step-2"), "no common record")


def test_the_frozen_version_1_sample_is_continued_and_pruned(run):
    for name, step in ("together", 7), ("each-rank", 8):
        shutil.copytree(HERE / "version-1" / name, run / f"step-{step}", copy_function=shutil.copy)
    save_all(run, "step-9")
    assert (latest(run), pruned(run, 1)) == ("step-9", ["step-7", "step-8"])
    assert [path.name for path in run.iterdir()] == ["step-9"]


@pytest.mark.parametrize("other", ["best", "last", "best-7", "best/model", "final/step-9"])
def test_other_names_beside_the_steps_are_left_alone(run, other):
    save_all(run, other, "step-1", "step-2", "step-3", other)
    assert (latest(run), pruned(run, 2), pruned(run, 1)) == ("step-3", ["step-1"], ["step-2"])
    load(run / other)


def test_without_steps_the_last_save_counts_and_best_only_alone(run):
    save_all(run, "best")
    assert latest(run) == "best"
    save_all(run, "b", "a", "best")
    assert (latest(run), pruned(run, 1)) == ("a", [])


def test_a_step_that_a_link_leads_to_is_kept_and_a_linked_step_is_found(run, tmp_path):
    save_all(run, "step-1", "step-2", "step-3")
    (run / "best").symlink_to("step-1")
    (run / "step-9").symlink_to("step-3")
    assert (latest(run), pruned(run, 1), load(run / "best")) == ("step-3", ["step-2"], 1)
    (linked := tmp_path / "linked").mkdir()
    (linked / "step-1").symlink_to(run / "step-1")
    assert latest(linked) == "step-1"
    save_all(linked, "step-2")
    assert (pruned(linked, 1), load(run / "step-1")) == ([], 1)


def test_several_series_need_a_choice(run):
    save_all(run, "step-1.bak", "step-1", "step-2")
    assert latest(run) == "step-2"
    save_all(run, "ema-1")
    check_in_doubt(run, "several series")
    save_all(run, "ema-2", "step-3")
    check_in_doubt(run, "series='")
    assert (latest(run, series="ema-*"), latest(run, series="step-*")) == ("ema-2", "step-3")
    assert pruned(run, 1, series="step-*") == ["step-1", "step-2"]
    with pytest.raises(safeclient.TransferError, match="there is no step_"):
        latest(run, series="step_*")


@pytest.mark.parametrize(
    "parts",
    [("model", "optimizer"), ("", "ema"), ("stage-0", "stage-1"), ("a/weights", "b/weights")],
)
def test_a_step_counts_once_it_has_all_its_parts(run, parts):
    save_all(run, *(f"step-{n}/{part}" for n in (1, 2) for part in parts), f"step-3/{parts[0]}")
    assert (latest(run), pruned(run, 1)) == ("step-2", ["step-1"])
    save_all(run, f"step-3/{parts[1]}")
    assert (latest(run), pruned(run, 1)) == ("step-3", ["step-2"])
    assert [path.name for path in run.iterdir()] == ["step-3"]


def test_a_part_that_several_steps_lack_needs_a_choice(run):
    save_all(run, "step-1/model", "step-1/ema", "step-2/model", "step-3/model")
    check_in_doubt(run, re.escape("parts=['model']"))
    assert latest(run, parts=["model", "ema"]) == "step-1"
    assert latest(run, parts=["model"]) == "step-3"
    assert pruned(run, 1, parts=["model"]) == ["step-1", "step-2"]
    assert latest(run, parts=["model", "ema"]) is None


def test_a_step_that_is_half_saved_again_is_neither_counted_nor_pruned(run):
    save_all(run, *(f"step-{n}/{part}" for n in (1, 2, 3) for part in "ab"), "step-2/a")
    assert (latest(run), pruned(run, 2), pruned(run, 1)) == ("step-3", [], ["step-1"])
    save_all(run, "step-2/b")
    assert latest(run) == "step-2"


@pytest.mark.parametrize("save_export", [save_all, save_stock])
@pytest.mark.parametrize("parts", [["model", "optimizer"], ["."]], ids=str)
@pytest.mark.parametrize("named", [False, True])
def test_an_export_into_an_old_step_does_not_make_it_the_latest(run, save_export, parts, named):
    options = {"parts": parts} if named else {}
    save_all(run, *(f"step-{n}/{part}".rstrip("/.") for n in (1, 2) for part in parts))
    time.sleep(0.01)
    save_export(run, "step-1/export")
    assert latest(run, **options) == "step-2"
    if save_export is save_all:
        assert latest(copy(run, "step-1", "step-2"), **options) == "step-2"
    assert "step-2" not in pruned(run, 1, **options)
    assert latest(run, **options) == "step-2"


def test_an_export_into_an_old_step_of_torchs_writer_does_not_make_it_the_latest(run):
    save_stock(run, "step-1/model", "step-2/model", "step-1/export")
    assert (latest(run), pruned(run, 1)) == ("step-2", ["step-1"])


@pytest.mark.parametrize("parts", [("a", "b"), ("", "b"), ("a/weights", "b/weights")], ids=str)
def test_a_part_from_a_fast_clock_is_not_taken_for_an_export(run, parts):
    for clock, name in (0, f"1/{parts[0]}"), (86400, f"1/{parts[1]}"), (0, f"2/{parts[0]}"):
        with on_another_machine(clock=clock):
            save_all(run, f"step-{name}")
        time.sleep(0.01)
    assert (latest(run), pruned(run, 1)) == ("step-1", [])


def test_a_rollback_wins_though_its_step_still_has_an_earlier_export(run):
    save_all(run, "step-1/model", "step-1/export", "step-2/model", "step-1/model")
    assert (latest(run, parts=["model"]), pruned(run, 1, parts=["model"])) == ("step-1", ["step-2"])


def test_a_prune_never_leaves_an_old_step_with_an_extra_part_looking_like_the_latest(run):
    save_all(run, "step-1", "step-1/ema", "step-2")
    for step in 3, 4, 5:
        save_all(run, f"step-{step}")
        pruned(run, 1)
        assert latest(run) == f"step-{step}"
    assert sorted(path.name for path in run.iterdir()) == ["step-1", "step-4", "step-5"]


def test_a_loss_in_a_name_is_one_number_however_it_prints(run):
    names = [f"{n}-loss={loss}" for n, loss in enumerate([2.5, 1, 1e-5, -0.25, float("nan")])]
    save_all(run, *names)
    assert latest(run) == latest(run, series="*-loss=*.*") == names[-1]
    assert pruned(run, 1) == names[:-1]


@pytest.mark.parametrize(
    "names",
    [("loss=0.9-step=1", "loss=0.1-step=2"), ("ckpt_9e2", "ckpt_1e3"), ("ckpt_9E2", "ckpt_1E3")],
    ids=str,
)
def test_a_copy_of_an_old_run_is_ordered_by_the_value_of_the_steps_number(run, names):
    save_stock(run, *names)
    check_in_doubt(copy(run, *sorted(names)), "no common record")
    assert latest(copy(run, *names)) == names[-1]


@pytest.mark.parametrize("name", ["step-1", "step-2"])
def test_a_spare_copy_of_a_step_is_no_rival(run, name):
    save_all(run, "step-1", "step-2")
    shutil.copytree(run / name, run / f"{name}.bak")
    assert (latest(run), pruned(run, 1), latest(run)) == ("step-2", ["step-1"], "step-2")


@pytest.mark.parametrize(
    "name", ["seed-{}/step-5", "seed-{}/last", "version_{}/checkpoints/best", "{}/step-5"]
)
def test_a_folder_of_runs_is_not_taken_for_a_run(run, name):
    save_all(run, name.format(1), name.format(2))
    check_in_doubt(run, "holds? a run of its own")


@pytest.mark.parametrize("name", ["day/time/checkpoints/step-5", "step-5/a/b/c", "a/b/c/d/e/f"])
def test_a_checkpoint_far_below_the_prefix_is_not_none(run, name):
    safeclient.Fetcher().put(f"{run}/logs/a/b/c/d/e/f/g/out.txt", b"text")
    assert latest(run) is None
    save_all(run, name)
    with pytest.raises(safeclient.TransferError, match=f"{name} lies too deep"):
        latest(run)


def test_a_misspelled_part_is_not_none(run):
    save_all(run, "step-1/model")
    with pytest.raises(safeclient.TransferError, match="none of the parts"):
        latest(run, parts=["modl"])


def test_a_later_step_in_one_file_is_an_error_unless_each_step_has_such_a_file(run):
    save_all(run, "step-1")
    safeclient.Fetcher().put(f"{run}/step-2.log", b"text")
    assert latest(run) == "step-1"
    safeclient.Fetcher().put(f"{run}/step-2.pt", b"weights")
    with pytest.raises(safeclient.TransferError, match="not in the format"):
        latest(run)
    safeclient.Fetcher().put(f"{run}/step-1.pt", b"weights")
    assert latest(run) == "step-1"


@pytest.mark.parametrize(
    "name",
    ["last.ckpt", "step-5.pt", "checkpoint-5/model.safetensors", "5/state/d/0a1b", "a/b.pth"],
)
def test_checkpoints_of_another_kind_are_an_error_and_logs_are_not(run, name):
    for path in "config.yaml", "logs/version_0/events.out.tfevents.1", "step-1/sample.png":
        safeclient.Fetcher().put(f"{run}/{path}", b"text")
    assert (latest(run), pruned(run, 1)) == (None, [])
    safeclient.Fetcher().put(f"{run}/{name}", b"weights")
    check_in_doubt(run, "not in the format")


def test_a_later_step_of_another_kind_is_an_error_and_an_unfinished_one_is_not(run):
    save_all(run, "step-1")
    for step in 1, 2:
        safeclient.Fetcher().put(f"{run}/step-{step}/rng.pt", b"state")
    assert latest(run) == "step-1"
    safeclient.Fetcher().put(f"{run}/step-2/model.pt", b"weights")
    with pytest.raises(safeclient.TransferError, match="not in the format"):
        latest(run)


@features.needs_use_collectives
def test_torchs_save_without_collectives_is_an_error_while_it_is_the_latest(run):
    dcp.save(state(1), checkpoint_id=run / "step-1", use_collectives=False)
    with pytest.raises(safeclient.TransferError, match="ranks may be missing"):
        latest(run)
    time.sleep(0.01)
    save_all(run, "step-2")
    assert (latest(run), pruned(run, 1)) == ("step-2", [])


@pytest.mark.parametrize("into", ["step-2", "last"])
def test_a_copy_that_keeps_old_times_loses_nothing_to_a_prune_half_way(run, into):
    save_all(run, "step-1", "last")
    shutil.copytree(run, target := run.with_name("target"))
    save(2, run / into)
    for paths in itertools.permutations((run / into).iterdir()):
        shutil.copytree(target, copied := run.with_name("copy"))
        (copied / into).mkdir(exist_ok=True)
        for path in paths:
            shutil.copy(path, copied / into)
            with mock.patch("time.time", return_value=time.time() + 30 * 86400):
                prune_checkpoints(copied, 1)
            load(latest_checkpoint(copied))
        assert load(copied / into) == 2
        shutil.rmtree(copied)


@pytest.mark.parametrize("missing", [".metadata", "*.distcp"])
@pytest.mark.parametrize("names", [["step-1"], ["step-1", "best"], ["last", "best"]], ids=str)
def test_a_run_of_which_no_step_has_arrived_whole_is_not_none_or_best(run, missing, names):
    save_all(run, *names)
    next((run / names[0]).glob(missing)).unlink()
    with pytest.raises(safeclient.TransferError, match="let it finish"):
        latest(run)


@pytest.mark.parametrize(
    "options",
    [{"series": "best"}, {"series": 1}, {"parts": "model"}, {"parts": []}, {"parts": [1]}],
)
def test_bad_choices_are_refused(run, options):
    with pytest.raises(safeclient.InvalidArgumentError, match=next(iter(options))):
        latest(run, **options)


@pytest.mark.long
def test_the_cost_follows_the_number_of_checkpoints_and_not_of_their_files(scripted):
    run, steps = "s3://bucket/run", 40
    save_all(run, *(f"step-{step}" for step in range(steps)))
    for (_, key), stored in list(scripted.objects.items()):
        for rank in range(1, 100) if key.endswith("distcp") else ():
            scripted.objects["bucket", key.replace("__0_0", f"__{rank}_0")] = stored
    scripted.page_size = 50

    def requests_of(call, *arguments):
        scripted.forget()
        call(*arguments)
        kinds = [each.operation for each in scripted.requests]
        return kinds.count("list"), kinds.count("get")

    lists, gets = requests_of(latest_checkpoint, run)
    assert (lists <= steps + 15, gets) == (True, 2)
    lists, gets = requests_of(prune_checkpoints, run, steps)
    assert (lists <= steps + 15, gets) == (True, 0)
    prune_checkpoints(run, steps - 1)
    assert requests_of(prune_checkpoints, run, steps - 2)[1] <= 5  # kept steps are read once
    assert requests_of(save_all, run, "step-99")[0] <= 10


@features.with_and_without_collectives
def test_no_secret_of_the_fetcher_reaches_the_files(scripted, collectives):
    keys = {"aws_access_key_id": "key-id-1234", "aws_secret_access_key": "secret-1234"}
    fetcher = safeclient.S3Fetcher(**keys, aws_session_token="token-1234")
    for step in 1, 2:
        options = {"storage_writer": CheckpointWriter(f"s3://bucket/run/step-{step}", fetcher)}
        saved = dcp.save(
            {"t": torch.ones(1)}, **options, **features.collectives_option(collectives)
        )
    assert prune_checkpoints("s3://bucket/run", 1, fetcher)
    bodies = [bytes(each.body) for each in scripted.requests if each.method == "PUT"]
    assert len(bodies) >= 10
    assert b"-1234" not in b"".join([*bodies, pickle.dumps(saved)])


def test_an_order_is_in_each_new_id_and_in_no_old_one(run):
    save_all(run, "step-1")
    (new,) = {path.name.split(".")[1] for path in (run / "step-1").glob("__*")}
    assert abs(order.order_of(new) / 1000 - time.time()) < 3600
    assert order.order_of("42ef5621600b7e2c699b900f3daaddb4") is None
