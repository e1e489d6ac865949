"""What `ckpt_path="last"` finds, and what is kept and removed."""

import io
import json
import os
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import torch

import safeclient
from tests.lightning.support import (
    ROOT,
    SECRET,
    STEPS,
    Killed,
    Model,
    checkpoints,
    contents,
    copy_backwards,
    fetcher,
    fit,
    logged,
    names,
    new_trainer,
    ours,
    pl,
    started_at,
)
from tests.shards.frameworks.support import raises

BEST_TWO = {"monitor": "score", "save_top_k": 2, "save_last": True}


def killed_before(method, at_epoch):
    def die(self, trainer, *arguments):
        if trainer.current_epoch == at_epoch:
            raise Killed
        getattr(ours.ModelCheckpoint, method)(self, trainer, *arguments)

    return type("ModelCheckpoint", (ours.ModelCheckpoint,), {method: die})


def step_in(url):
    return torch.load(io.BytesIO(fetcher.get(url)))["global_step"] / STEPS


def a_moved_run():
    run, moved = f"{ROOT}first", f"{ROOT}moved"
    assert started_at(3, checkpoints(run, **BEST_TWO)) == 0
    copy_backwards(run, moved)
    before = contents(run)
    with logged() as lines:
        trainer = fit(4, callback := checkpoints(f"{moved}/", **BEST_TWO))
    assert not lines
    assert str(trainer.ckpt_path) == f"{trainer.ckpt_path}" == f"{moved}/last.ckpt"
    assert names(moved) == {"epoch=1", "epoch=3", "last"}
    assert callback.best_model_path == f"{moved}/epoch=1.ckpt"
    trainer = fit(6, checkpoints(moved, **BEST_TWO))
    assert trainer.lightning_module.started_at == 4 * STEPS
    assert names(moved) == {"epoch=1", "epoch=5", "last"}
    assert contents(run) == before
    assert not any(SECRET.encode() in data for data in contents(moved).values())
    unbroken = fit(6, resume=None).lightning_module
    assert torch.equal(trainer.lightning_module.layer.weight, unbroken.layer.weight)
    trainer.test(ckpt_path="best", verbose=False)
    assert trainer.ckpt_path == f"{moved}/epoch=1.ckpt"


class Validated(Model):
    val_dataloader = Model.train_dataloader

    def validation_step(self, batch):
        self.log("validated", float(self.current_epoch))


class Dies(pl.Callback):
    def __init__(self, step, save_to=None):
        self.step, self.save_to = step, save_to

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.step:
            raise Killed

    on_test_batch_start = on_train_batch_start

    def on_exception(self, trainer, *arguments):
        if self.save_to:
            trainer.save_checkpoint(self.save_to)


def last_does_not_wait_for_a_better_score():
    validated = {"model": Validated, "check_val_every_n_epoch": 3}
    cases = [
        (f"{ROOT}worse", {"monitor": "score"}, {}),
        (f"{ROOT}top-0", {"save_top_k": 0}, {}),
        (f"{ROOT}validated", {"save_top_k": 0}, validated),
        (f"{ROOT}no-score", {"monitor": "validated", "every_n_train_steps": 2}, validated),
        (os.path.realpath("link"), {"monitor": "score", "save_last": "link"}, {}),
    ]
    for run, options, more in cases:
        epoch = 2 if "no-score" in run else 3
        with raises("", Killed):
            callback = checkpoints(run, **{"save_last": True} | options)
            fit(4, callback, Dies(epoch * STEPS + 1), **more)
        assert started_at(4, checkpoints(run, **{"save_last": True} | options), **more) == epoch
        assert step_in(f"{run}/last.ckpt") == 4, run
    assert step_in("link/epoch=1.ckpt") == 2
    assert names(f"{ROOT}no-score") == {"epoch=2", "last"}

    run, options = f"{ROOT}ended", {"every_n_epochs": 2, "save_last": True}
    fit(3, checkpoints(run, **options))
    resumed = fit(4, checkpoints(run, **options)).lightning_module
    assert resumed.started_at == 3 * STEPS
    assert torch.equal(resumed.layer.weight, fit(4, resume=None).lightning_module.layer.weight)


def files_that_the_program_saves():
    run = f"{ROOT}by-hand"
    trainer = fit(3, checkpoints(run, **BEST_TWO))
    trainer.save_checkpoint(f"{run}/final.ckpt")
    trainer.test(ckpt_path="best", verbose=False)
    trainer.save_checkpoint(f"{run}/deploy.ckpt")
    dies = Dies(3 * STEPS + 1, save_to=f"{run}/preempted.ckpt")
    trainer = new_trainer(4, checkpoints(run, **BEST_TWO), dies)
    with raises("", Killed):
        trainer.fit(Model(), ckpt_path="last")
    assert trainer.ckpt_path == f"{run}/last.ckpt"
    trainer.save_checkpoint(f"{run}/afterwards.ckpt")

    trainer = new_trainer(4, checkpoints(run, **BEST_TWO))  # as in a fresh process
    trainer.test(Model(), ckpt_path="last", verbose=False)
    assert trainer.ckpt_path == f"{run}/preempted.ckpt"
    trainer.test(Model(), ckpt_path="best", verbose=False)
    assert trainer.ckpt_path == f"{run}/epoch=1.ckpt"

    before = contents(run)
    trainer = new_trainer(4, callback := checkpoints(run, save_on_exception=True), Dies(0))
    callback._last_global_step_saved = 1
    with raises("", Killed):
        trainer.test(Model(), ckpt_path="last", verbose=False)
    assert contents(run) == before


def a_save_on_an_exception_spares_the_best():
    run = f"{ROOT}interrupted"
    options = {"monitor": "score", "filename": "best", "save_on_exception": True}
    with raises("", Killed):
        fit(5, checkpoints(run, **options), Dies(3 * STEPS + 1))
    assert step_in(f"{run}/best.ckpt") == 2
    assert started_at(5, callback := checkpoints(run, **options)) == 3.5
    assert step_in(callback.best_model_path) == 2


def denied_deletes():
    run = f"{ROOT}kept"
    fetcher.put(f"{ROOT}no-deletes", b"")
    with logged() as lines:
        fit(2, checkpoints(run, save_last=True))
        trainer = fit(3, checkpoints(run, save_last=True))
    assert all("Could not remove" in line for line in lines)
    assert "epoch=1.ckpt" in lines[-1]
    assert names(run) == {"epoch=0", "epoch=1", "epoch=2", "last"}
    fetcher.delete(f"{ROOT}no-deletes")
    trainer.fit_loop.max_epochs = 4
    trainer.fit(trainer.lightning_module)
    assert names(run) == {"epoch=3", "last"}


def without_save_last():
    run, options = f"{ROOT}plain", {"filename": "{epoch}/model"}
    fit(1, checkpoints(run, **options))
    assert started_at(2, checkpoints(run, **options)) == 1
    assert names(run) == {"epoch=1/model"}


def a_second_run_in_the_folder():
    run = f"{ROOT}shared"
    fit(3, checkpoints(run, save_last=True))
    before = contents(run)
    fit(1, checkpoints(run, save_last=True), resume=None)
    assert started_at(3, checkpoints(run, save_last=True)) == 1
    assert names(run) == {"epoch=2", "last", "epoch=2-v1", "last-v1"}
    assert before.items() <= contents(run).items()


def a_rollback_by_a_slow_clock():
    run, moved = f"{ROOT}back", f"{ROOT}back-moved"
    with mock.patch("safeclient.torch._checkpoint.order.time") as clock:
        clock.time.return_value = time.time() + 86400
        fit(4, checkpoints(run, save_top_k=-1))
    fit(2, checkpoints(run), resume=f"{run}/epoch=0.ckpt")
    assert "epoch=0" in names(run)
    copy_backwards(run, moved)
    assert started_at(3, checkpoints(moved)) == 2


def a_rollback_forgets_what_is_gone():
    run = f"{ROOT}gone"
    fit(4, checkpoints(run, **BEST_TWO))
    fetcher.delete(f"{run}/epoch=1.ckpt")
    with logged() as lines:
        fit(5, callback := checkpoints(run, **BEST_TWO), resume=f"{run}/epoch=3.ckpt")
    assert ["best checkpoint, 'epoch=1.ckpt'" in line for line in lines] == [True]
    assert callback.best_model_path == f"{run}/epoch=3.ckpt"
    assert names(run) == {"epoch=3", "epoch=4", "last"}


def a_fork():
    base, other = f"{ROOT}base", f"{ROOT}other"
    fit(1, checkpoints(base, save_last=True))
    fit(1, checkpoints(other, save_last=True))
    before = contents(base) | contents(other)
    fit(2, checkpoints(other, save_last=True), resume=f"{base}/last.ckpt")
    assert started_at(3, checkpoints(other, save_last=True)) == 2
    assert names(other) == {"epoch=0", "last", "epoch=2", "last-v1"}
    # One file is brought in by hand, beside another run's files of the same names.
    fetcher.copy(f"{base}/last.ckpt", f"{other}/last-v7.ckpt")
    fit(2, checkpoints(other, save_last=True), resume=f"{other}/last-v7.ckpt")
    assert before.items() <= (contents(base) | contents(other)).items()


def kills_between_the_files_of_a_save():
    run = f"{ROOT}killed"
    for method, epoch in ("_save_last_checkpoint", 0), ("_remove_checkpoint", 1):
        with raises("", Killed):
            fit(3, checkpoints(run, killed_before(method, epoch), save_last=True))
    assert names(run) == {"epoch=0", "epoch=1"}
    assert started_at(3, checkpoints(run, save_last=True)) == 2
    assert names(run) == {"epoch=2", "last"}
    with raises("", Killed):
        fit(4, checkpoints(run, killed_before("_save_last_checkpoint", 3), save_last=True))
    assert fit(4, checkpoints(run, save_last=True)).lightning_module.started_at is None
    assert names(run) == {"epoch=3", "last"}
    assert step_in(f"{run}/last.ckpt") == 4
    assert started_at(5, checkpoints(run, save_last=True)) == 4


def several_callbacks():
    def callbacks(run):
        best = checkpoints(f"{run}/best", monitor="score")
        weights = checkpoints(f"{run}/weights", save_weights_only=True, every_n_train_steps=1)
        return best, checkpoints(f"{run}/recent", every_n_epochs=3), weights

    run, moved = f"{ROOT}several", f"{ROOT}several-moved"
    fit(4, *callbacks(run))
    copy_backwards(run, moved)
    assert started_at(8, *callbacks(moved)) == 3
    assert names(f"{moved}/best") == {"epoch=7"}
    assert names(f"{moved}/recent") == {"epoch=5"}


def a_run_of_lightnings_own_callback():
    def stock(folder, **options):
        return pl.callbacks.ModelCheckpoint(folder, "{epoch}", **options)

    here, run = os.path.realpath("stock"), f"{ROOT}stock"
    fit(1, stock(f"{here}0", save_last=True), resume=None)
    shutil.copytree(f"{here}0", here)
    fit(3, stock(here, save_last=True), resume=f"{here}/last.ckpt")
    copy_backwards(here, run)
    assert {"last", "last-v1"} < names(run)
    assert started_at(4, checkpoints(run, save_last=True)) == 3
    assert names(run) == {"epoch=0", "last", "epoch=3", "last-v1"}

    fit(3, stock(f"{here}2", save_top_k=-1), resume=None)
    os.utime(f"{here}2/epoch=0.ckpt", (time.time() + 60,) * 2)  # as after a rollback
    shutil.copytree(f"{here}2", f"{here}3")
    with raises("cannot tell whether .*epoch=2.* or .*epoch=0", safeclient.TransferError):
        fit(4, checkpoints(f"{here}3"))
    assert started_at(2, checkpoints(f"{here}2")) == 1


def files_that_are_no_last():
    run = f"{ROOT}odd"
    fit(2, checkpoints(run, save_top_k=-1))
    data = fetcher.get(f"{run}/epoch=1.ckpt")
    fetcher.put(f"{run}/epoch=1.ckpt", data[:-100])
    assert started_at(2, checkpoints(run)) == 1
    for name, content, why in ("epoch=1", data[:-100], "damaged"), ("init", data, "another name"):
        fetcher.put(f"{run}-{name}/{name}.ckpt", content)
        with raises(why, safeclient.TransferError):
            fit(2, checkpoints(f"{run}-{name}"))


def a_stored_record():
    """The sample is of version 1, and its order is far ahead of the clock."""
    run, sample = f"{ROOT}frozen", Path(__file__).with_name("record-v1.json")
    record = json.loads(sample.read_text())
    fit(3, checkpoints(run, save_top_k=-1))
    for version in 2, 1:
        checkpoint = torch.load(io.BytesIO(fetcher.get(f"{run}/epoch=1.ckpt")))
        assert checkpoint["safeclient"].keys() == record.keys()
        with fetcher.open(f"{run}/epoch=1.ckpt", "wb") as file:
            torch.save(checkpoint | {"safeclient": record | {"version": version}}, file)
        if version == 2:
            with raises("later version", safeclient.TransferError):
                fit(3, checkpoints(run))
    assert started_at(3, checkpoints(run)) == 2


def local_paths():
    fit(1, checkpoints(Path("linked"), save_last="link"))
    os.rename("linked", "renamed")
    assert started_at(3, checkpoints("renamed", save_last="link")) == 1
    assert sorted(os.listdir("renamed")) == ["epoch=2.ckpt", "last.ckpt"]
    assert os.readlink("renamed/last.ckpt") == "epoch=2.ckpt"
    fit(1, checkpoints(None), default_root_dir="root")
    assert started_at(2, checkpoints(None), default_root_dir="root") == 1
    fit(1, checkpoints(None), logger=pl.loggers.CSVLogger("logs"))
    with raises("dirpath="):
        fit(2, checkpoints(None), logger=pl.loggers.CSVLogger("logs"))


def failures():
    with raises("", safeclient.AccessDeniedError):
        fit(1, checkpoints(f"{ROOT}unlistable"))
    with raises("", safeclient.AccessDeniedError):
        fit(1, checkpoints(f"{ROOT}denied"))
    fit(1, checkpoints(f"{ROOT}then"))
    fetcher.copy(f"{ROOT}then/epoch=0.ckpt", f"{ROOT}then/unreadable.ckpt")
    with raises("", safeclient.AccessDeniedError):
        fit(2, checkpoints(f"{ROOT}then"))


def wrong_set_ups():
    with raises("lacks a slash"):
        checkpoints(Path("s3://bucket/run"))
    with raises("fetcher"):
        checkpoints("run", fetcher="s3")
    with raises("save_last=True"):
        fit(1, checkpoints(f"{ROOT}links", save_last="link"))
    with raises("Take AsyncCheckpointIO out"):
        new_trainer(1, checkpoints("run"), plugins=[pl.plugins.AsyncCheckpointIO()]).fit(Model())


def the_other_packages_callback():
    from safeclient.lightning import ModelCheckpoint

    with mock.patch.dict(sys.modules):
        del sys.modules["lightning"], vars(safeclient.lightning)["ModelCheckpoint"]
        assert safeclient.lightning.ModelCheckpoint is ours.ModelCheckpoint
    with raises("from safeclient.lightning.pytorch_lightning import ModelCheckpoint"):
        fit(1, ModelCheckpoint("run", every_n_epochs=2))
