"""`BucketCheckpoints` under a real Trainer. A folder with the rank in its name is a node's disk."""

import atexit
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import safeclient
from safeclient.torch import Loader, ShardDataset
from safeclient.transformers import BucketCheckpoints, Trainer
from tests.processes import DEADLINE
from tests.shards.frameworks.support import from_all_ranks

URL, RANK = os.environ["URL"], int(os.environ.get("RANK", 0))
DATA = [{"x": torch.tensor([number / 20])} for number in range(20)]
BEST = 4
fetcher = safeclient.Fetcher()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(1, 8)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, return_loss=True):
        if not self.training:
            return {"loss": (self.steps - BEST).abs()}
        self.steps += 1
        return {"loss": torch.nn.functional.dropout(self.layer(x)).square().mean()}


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action(control)


def stop_at(step):
    return At(step, lambda control: setattr(control, "should_training_stop", True))


class Gated(safeclient.Fetcher):
    """Calls `before` with the URL of each file that is uploaded."""

    def __init__(self, before):
        super().__init__()
        self.before = before

    def open(self, url, *arguments, **named):
        self.before(url)
        return super().open(url, *arguments, **named)


def trainer_for(folder, *callbacks, kind=transformers.Trainer, data=DATA, **settings):
    usual = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    usual |= {"learning_rate": 0.1, "lr_scheduler_type": "constant", "report_to": []}
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **usual | settings)
    return kind(
        Model(), arguments, train_dataset=data, eval_dataset=DATA[:2], callbacks=list(callbacks)
    )


def train(name, folder, *callbacks, keep=None, **settings):
    checkpoints = BucketCheckpoints(f"{URL}/{name}", keep)
    trainer = trainer_for(folder, *callbacks, checkpoints, **settings)
    trainer.train(checkpoints.latest())
    return trainer


def unbroken(**settings):
    trainer = trainer_for("unbroken", save_strategy="no", **settings)
    trainer.train()
    return weights(trainer)


def weights(trainer):
    return {name: value.tolist() for name, value in trainer.model.state_dict().items()}


def names_in(path):
    start = f"{URL}/{path}/"
    return {info.url.removeprefix(start) for info in fetcher.list(start)}


def steps_in(name):
    found = {each.partition("/")[0].removeprefix("checkpoint-") for each in names_in(name)}
    from_all_ranks("before anybody changes it")
    return sorted(int(each) for each in found if each.isdigit())


def on_one_rank(action):
    from_all_ranks("ready")
    if not RANK:
        action()
    from_all_ranks("done")


def resumes_on_separate_empty_disks():
    expected, before = unbroken(), safeclient.job_stats()
    train("plain", f"a{RANK}", stop_at(5), keep=2, save_total_limit=1)
    after = safeclient.job_stats()
    assert after.written_bytes > before.written_bytes
    assert after.save_wait_seconds > before.save_wait_seconds
    assert {"rng_state_0.pth", "rng_state_1.pth", "optimizer.pt"} < names_in("plain/checkpoint-4")
    assert weights(train("plain", f"b{RANK}", keep=2)) == expected
    assert steps_in("plain") == [6, 8]
    assert sorted(os.listdir(f"b{RANK}")) == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]
    for kind in transformers.Trainer, Trainer:  # as after a kill that follows the last upload
        again = train("plain", f"c{RANK}", keep=2, kind=kind)
        assert (weights(again), again.state.global_step) == (expected, 8)
        assert steps_in("plain") == [6, 8]


def keeps_and_loads_the_best(**settings):
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    name = f"best-{len(settings)}"
    train(name, f"{name}-a{RANK}", stop_at(6), keep=1, save_total_limit=1, **settings)
    assert steps_in(name) == [BEST, 6]
    trainer = train(name, f"{name}-b{RANK}", keep=1, save_total_limit=1, **settings)
    assert trainer.model.steps == BEST
    assert steps_in(name) == [BEST, 8]


def keeps_the_best_when_each_node_saves():
    with mock.patch.object(transformers.TrainingArguments, "local_process_index", 0):
        keeps_and_loads_the_best(save_on_each_node=True)


def stores_a_best_one_from_before_the_callback():
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trainer_for("older", stop_at(6), **settings).train()
    from_all_ranks("saved")
    checkpoints = BucketCheckpoints(f"{URL}/older", keep=1)
    with pytest.raises(
        safeclient.TransferError, match="resume_from_checkpoint='older/checkpoint-6"
    ):
        checkpoints.latest("older")
    trainer_for("older", checkpoints, **settings).train("older/checkpoint-6")
    assert steps_in("older") == [BEST, 8]
    assert checkpoints.latest("older-again") == "older-again/checkpoint-8"


def trains_on_and_rotates_during_an_upload():
    rotated = threading.Event()

    class Rotation(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 4:
                from_all_ranks("saved")
                assert not os.path.exists("rotating/checkpoint-2")
                rotated.set()

    def wait_for_rotation(url):
        assert rotated.wait(DEADLINE)

    checkpoints = BucketCheckpoints(f"{URL}/rotating", fetcher=Gated(wait_for_rotation))
    trainer_for("rotating", Rotation(), checkpoints, save_total_limit=1, max_steps=4).train()
    assert steps_in("rotating") == [2, 4]
    assert Path(checkpoints.download(2), "optimizer.pt").exists()


def a_failure_on_one_rank_raises_on_all():
    for step in 4, 8:

        def refuse(url, step=step):
            if f"checkpoint-{step}/rng_state_1" in url:
                raise safeclient.AccessDeniedError("no rights")

        checkpoints = BucketCheckpoints(f"{URL}/failing-{step}", 1, Gated(refuse))
        with pytest.raises(safeclient.AccessDeniedError, match="no rights"):
            trainer_for(f"failing-{step}-{RANK}", checkpoints).train()
        assert checkpoints.latest().endswith(f"checkpoint-{step - 2}")


def a_failure_raises_without_waiting_for_the_next_save():
    def refuse(url):
        raise safeclient.AccessDeniedError("no rights")

    def until_it_has_failed(control):
        checkpoints._uploads._task.join()

    checkpoints = BucketCheckpoints(f"{URL}/prompt", fetcher=Gated(refuse))
    trainer = trainer_for("prompt", At(5, until_it_has_failed), checkpoints, save_steps=4)
    with pytest.raises(safeclient.AccessDeniedError, match="no rights"):
        trainer.train()
    assert trainer.state.global_step == 5
    assert checkpoints.latest() is None  # the local checkpoint is no other job's


def saves_and_resumes_with_a_role_that_may_not_replace():
    root = "s3://may-put-get-list/run"
    for folder, callbacks in ("first", [stop_at(4)]), ("second", []):
        checkpoints = BucketCheckpoints(root, keep=1)
        trainer = trainer_for(folder, *callbacks, checkpoints)
        trainer.train(checkpoints.latest())
    assert weights(trainer) == unbroken()
    trainer = trainer_for("rolled-back", checkpoints)  # which saves two steps again
    trainer.train(checkpoints.download(4))
    assert checkpoints.download(6, "third").endswith("checkpoint-6")
    assert fetcher.exists(f"{checkpoints.export(trainer)}/model.safetensors")


def refuses_a_role_that_may_not_list_before_training():
    trainer = trainer_for("unlisted", BucketCheckpoints("s3://may-put-get/run"))
    with pytest.raises(safeclient.AccessDeniedError, match="s3:ListBucket"):
        trainer.train()
    assert trainer.state.global_step == 0


def saves_a_step_twice_at_an_epochs_end():
    settings = {"save_strategy": "epoch", "max_steps": 10}
    also = At(5, lambda control: setattr(control, "should_save", True))
    expected = weights(train("epochs", "epochs-a", also, **settings))
    assert sum(name.endswith("optimizer.pt") for name in names_in("epochs/checkpoint-5")) == 1
    checkpoints = BucketCheckpoints(f"{URL}/epochs")
    trainer = trainer_for("epochs-b", checkpoints, **settings)
    trainer.train(checkpoints.download(5))
    assert weights(trainer) == expected


def rolls_back_past_stale_folders():
    expected = weights(train("rollback", "stale"))
    on_one_rank(lambda: Path("stale/checkpoint-4/stray.bin").write_text("of another run"))
    checkpoints = BucketCheckpoints(f"{URL}/rollback")
    trainer = trainer_for("stale", stop_at(4), checkpoints, save_total_limit=1)
    trainer.train(checkpoints.download(2))
    assert not any("stray" in name for name in names_in("rollback"))

    def copy_and_spoil():
        for name in sorted(names_in("rollback")):
            fetcher.copy(f"{URL}/rollback/{name}", f"{URL}/copy/{name}")
        model = Path("stale/checkpoint-4/model.safetensors")
        model.write_bytes(model.read_bytes()[:-8] + bytes(8))
        Path("stale/checkpoint-6").mkdir()

    on_one_rank(copy_and_spoil)
    assert BucketCheckpoints(f"{URL}/copy").latest().endswith("checkpoint-4")
    assert weights(train("copy", "stale", keep=1)) == expected
    assert steps_in("copy") == [8]


def a_fresh_start_prunes_no_earlier_run():
    train("twice", "first", max_steps=4)
    trainer_for("second", BucketCheckpoints(f"{URL}/twice", 1), max_steps=6, save_steps=3).train()
    assert steps_in("twice") == [2, 4, 6]


def passes_over_damage():
    train("damaged", "damaged", max_steps=6)

    def damage():
        fetcher.delete(f"{URL}/damaged/checkpoint-6/optimizer.pt")
        url = f"{URL}/damaged/checkpoint-4/optimizer.pt"
        fetcher.put(url, bytes(fetcher.stat(url).size))

    on_one_rank(damage)
    checkpoints = BucketCheckpoints(f"{URL}/damaged")
    assert checkpoints.latest(f"mended{RANK}") == f"mended{RANK}/checkpoint-2"
    assert os.listdir(f"mended{RANK}") == ["checkpoint-2"]
    on_one_rank(lambda: fetcher.delete(f"{URL}/damaged/checkpoint-2/scheduler.pt"))
    with pytest.raises(safeclient.IntegrityError, match=r"No checkpoint .* is whole"):
        checkpoints.latest(f"empty{RANK}")
    on_one_rank(lambda: fetcher.put(f"{URL}/foreign/checkpoint-5/model.safetensors", b""))
    with pytest.raises(safeclient.TransferError, match="not stored by BucketCheckpoints"):
        BucketCheckpoints(f"{URL}/foreign").latest()


def stores_sharded_files():
    """As Trainer lays them out for FSDP, which accelerate does not run on CPUs."""
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def sharded(values):
        return {"w": dist.tensor.distribute_tensor(values, mesh, [dist.tensor.Shard(0)])}

    class Sharding(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            dcp.save(sharded(torch.arange(8.0)), checkpoint_id=f"{folder}/pytorch_model_fsdp_0")

    for name in "sharded", f"sharded{RANK}":
        url = name.rstrip("01") + str(len(name))
        with mock.patch("safeclient.transformers._disks.node_id", lambda: f"node{RANK}"):
            train(url, name, kind=Sharding, max_steps=2)
        assert sum("-of-2.stored" in each for each in names_in(url)) == 2
        path, state = BucketCheckpoints(f"{URL}/{url}").latest(f"{name}-b"), {"w": torch.zeros(8)}
        dcp.load(state, checkpoint_id=f"{path}/pytorch_model_fsdp_0", no_dist=True)
        assert state["w"].tolist() == list(range(8))


def stores_again_what_changes_under_an_upload():
    changed = []

    def change(url):
        if url.endswith("scheduler.pt") and len(changed) < times:
            changed.append(url)
            with open(f"changing{times}/checkpoint-2/training_args.bin", "ab") as file:
                file.write(b"more")

    times, checkpoints = 1, BucketCheckpoints(f"{URL}/changing", fetcher=Gated(change))
    trainer_for("changing1", checkpoints, max_steps=2).train()
    assert Path(checkpoints.latest("changed"), "training_args.bin").read_bytes().endswith(b"more")
    times = 9
    with pytest.raises(safeclient.ObjectChangedError, match="keep changing"):
        trainer_for("changing9", checkpoints, max_steps=2).train()


def stores_a_save_on_sigterm():
    def as_on_sigterm(control):
        (own,) = (each for each in callbacks if hasattr(each, "jit_manager"))
        own.jit_manager.is_checkpoint_requested = True

    checkpoints = BucketCheckpoints(f"{URL}/sigterm")
    settings = {"enable_jit_checkpoint": True, "save_steps": 100}
    trainer = trainer_for(f"sigterm{RANK}", At(3, as_on_sigterm), checkpoints, **settings)
    callbacks = trainer.callback_handler.callbacks
    trainer.train()
    with pytest.raises(safeclient.SafeClientError, match="no final model yet"):
        checkpoints.export(trainer)
    assert checkpoints.latest("after-sigterm") == "after-sigterm/checkpoint-3"


def exports_nothing_after_sigterm_beside_a_regular_save():
    class Sigterm(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            self.ask_if("on_step_begin", state)

        def on_step_begin(self, args, state, control, **_):
            self.ask_if("on_pre_optimizer_step", state)

        def on_pre_optimizer_step(self, args, state, control, **_):
            self.ask_if("on_step_end", state)

        def ask_if(self, next_hook, state):
            if (next_hook, state.global_step) == moment:
                (own,) = (each for each in callbacks if hasattr(each, "jit_manager"))
                own.jit_manager.is_checkpoint_requested = True

    cases = [
        (("on_step_end", 2), {"save_strategy": "epoch"}, 3),
        (("on_pre_optimizer_step", 3), {"save_steps": 4}, 4),
        (("on_step_begin", 3), {"save_steps": 3}, 3),
    ]
    for moment, settings, stored in cases:
        checkpoints = BucketCheckpoints(f"{URL}/{moment[0]}")
        settings |= {"enable_jit_checkpoint": True}
        trainer = trainer_for(moment[0], Sigterm(), checkpoints, **settings)
        callbacks = trainer.callback_handler.callbacks
        trainer.train()
        with pytest.raises(safeclient.SafeClientError, match="no final model yet"):
            checkpoints.export(trainer)
        assert checkpoints.latest().endswith(f"checkpoint-{stored}")
    trainer = trainer_for(moment[0], stop_at(7), checkpoints, **settings)
    trainer.train(checkpoints.latest())
    assert checkpoints.export(trainer)  # the program itself has stopped it


def resumes_a_loader():
    rows = "".join(f'{{"x": [{number / 20}]}}\n' for number in range(20))
    on_one_rank(lambda: fetcher.put(f"{URL}/rows/0.jsonl", rows.encode()))
    data = ShardDataset(f"{URL}/rows/", lambda row: {"x": torch.tensor(row["x"])})
    settings = {"kind": Trainer, "data": Loader(data, 2, shuffle=True)}
    train("loader", "loader-a", stop_at(3), **settings)
    assert weights(train("loader", "loader-b", **settings)) == unbroken(**settings)


def exports():
    checkpoints = BucketCheckpoints(f"{URL}/export")
    trainer = trainer_for(f"export{RANK}", max_steps=2)
    trainer.add_callback(checkpoints)
    trainer.train(checkpoints.latest())
    for name in "notes.txt", "model-00001-of-00002.safetensors", "adapter_config.json":
        on_one_rank(lambda name=name: fetcher.put(f"{URL}/export/final/{name}", b""))
    assert checkpoints.export(trainer) == f"{URL}/export/final"
    assert names_in("export/final") == {"model.safetensors", "training_args.bin", "notes.txt"}
    stored = fetcher.get(f"{URL}/export/final/model.safetensors")
    assert stored == fetcher.get(f"{URL}/export/checkpoint-2/model.safetensors")
    assert os.listdir(f"export{RANK}") == ["checkpoint-2"]
    with pytest.raises(ValueError, match="export elsewhere"):
        checkpoints.export(trainer, f"{URL}/export/checkpoint-2")


def stores_no_token():
    checkpoints = BucketCheckpoints(f"{URL}/token")
    trainer = trainer_for("token", checkpoints, max_steps=2, hub_token="hf_SECRET")
    trainer.train()
    checkpoints.export(trainer)
    assert b"hf_SECRET" in Path("token/checkpoint-2/training_args.bin").read_bytes()
    stored = fetcher.get_many(f"{URL}/token/{name}" for name in names_in("token"))
    assert not any(b"hf_SECRET" in data for data in stored)
    assert checkpoints.latest() == "token/checkpoint-2"


def refuses_urls_as_folders():
    for folder in f"{URL}/run", Path(f"{URL}/run"):
        with pytest.raises(ValueError, match=r"output_dir(.|\n)*BucketCheckpoints\(url\)"):
            trainer_for(folder, BucketCheckpoints(URL))
        from_all_ranks("refused")
        with pytest.raises(ValueError, match="output_dir"):
            trainer_for(folder, kind=Trainer)
    with pytest.raises(ValueError, match=r"checkpoints\.export"):
        trainer_for("ours", kind=Trainer).save_model(URL)
    with pytest.raises(ValueError, match=r"checkpoints\.latest"):
        trainer_for("ours", kind=Trainer).train(f"{URL}/checkpoint-2")
    with pytest.raises(ValueError, match="where Trainer saves"):
        trainer_for("same", BucketCheckpoints("same")).train()
    with pytest.raises(ValueError, match="keep must be"):
        BucketCheckpoints(URL, keep=0)
    from_all_ranks("refused")
    assert not os.path.exists("s3:")


def crashes_during_an_upload():
    exiting = threading.Event()
    atexit.register(exiting.set)
    checkpoints = BucketCheckpoints(f"{URL}/crash", fetcher=Gated(lambda _: exiting.wait(DEADLINE)))
    trainer_for("crash", At(3, lambda _: 1 / 0), checkpoints).train()


def finds_what_the_crash_has_stored():
    shutil.rmtree("crash")
    assert BucketCheckpoints(f"{URL}/crash").latest("crash") == "crash/checkpoint-2"
