"""A model that keeps in its checkpoints which samples it has been trained on."""

import os
import sys
from pathlib import Path

if folder := os.environ.get("TRANSFORMERS_FOLDER"):
    sys.path.insert(0, folder)
    sys.modules["datasets"] = None  # the venv's needs an older huggingface_hub

import accelerate
import torch
import transformers

from safeclient.torch import Loader
from safeclient.transformers import Trainer
from tests.shards.frameworks.support import (
    SAMPLES,
    check_epochs,
    dataset,
    from_all_ranks,
    raises,
    rank,
)

assert not folder or transformers.__version__.startswith("5.")
transformers.logging.set_verbosity_error()
# On CPUs, Trainer loads the optimizer of several ranks to "cpu:0", which torch does not know.
torch.serialization.register_package(11, lambda _: None, lambda x, to: x if to == "cpu:0" else None)
EPOCHS = 2
read = []


def prepare(sample):
    read.append(sample["id"])
    return {"ids": torch.tensor([sample["id"]]), "labels": sample["id"], "unused": "text"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("step_of", torch.full([EPOCHS * SAMPLES * 2], -1))
        self.register_buffer("samples", torch.full([EPOCHS * SAMPLES * 2], -1))
        self.accumulated = []

    def forward(self, ids, labels):
        if self.training:
            self.accumulated += labels.tolist()
        return {"loss": (ids * self.weight).mean(), "logits": ids * 2}

    def steps(self):
        return [self.samples[self.step_of == at].tolist() for at in range(self.step_of.max() + 1)]


class Record(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        parts = from_all_ranks(model.accumulated)[:: getattr(model, "_tp_size", 1)]
        samples, at = [each for part in parts for each in part], int((model.samples >= 0).sum())
        model.samples[at : at + len(samples)] = torch.tensor(samples)
        model.step_of[at : at + len(samples)] = state.global_step
        model.accumulated = []


def new_trainer(data, kind=Trainer, compute_metrics=None, **settings):
    usual = {
        "output_dir": "unused",
        "use_cpu": True,
        "ddp_backend": "gloo" if int(os.environ["WORLD_SIZE"]) > 1 else None,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 5,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0,
        "seed": 0,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(
        Model(),
        transformers.Seq2SeqTrainingArguments(**usual | settings),
        train_dataset=data,
        eval_dataset=dataset(prepare),
        compute_metrics=compute_metrics,
        callbacks=[Record()],
    )


def train(checkpoint=None, data=None, **settings):
    trainer = new_trainer(data or dataset(prepare), **settings)
    trainer.train(checkpoint)
    assert trainer.args.ignore_data_skip == settings.get("ignore_data_skip", False)
    from_all_ranks("saved")
    return trainer


def check(trainer):
    check_epochs(trainer.model.steps(), EPOCHS)
    assert trainer.state.epoch == trainer.state.num_train_epochs == EPOCHS
    assert trainer.state.global_step == trainer.state.max_steps


def saving(folder):
    return {"output_dir": folder, "save_strategy": "steps", "save_steps": 1}


def train_and_save():
    check(train(**saving("first/1")))
    loader = Loader(dataset(prepare), 4, shuffle=True)
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    check(train(data=loader, gradient_accumulation_steps=2, **saving("first/2"), **evaluating))


def resume_from_each(folder, then_save=None):
    for accumulation in 1, 2:
        paths = sorted(Path(folder, str(accumulation)).glob("checkpoint-*"))
        assert len(paths) > 1
        for path in paths:
            print(path)
            read.clear()
            settings = {"gradient_accumulation_steps": accumulation}
            if then_save and path.name == "checkpoint-1":
                settings |= saving(f"{then_save}/{accumulation}")
                settings |= {"restore_callback_states_from_checkpoint": True}
            trainer = train(str(path), **settings)
            taken = int(path.name.rpartition("-")[2])
            trained = [each for step in trainer.model.steps()[taken:] for each in step]
            assert sorted(each for part in from_all_ranks(read) for each in part) == sorted(trained)
            check_epochs(trainer.model.steps(), EPOCHS)
            if trained:
                check(trainer)


def resume():
    resume_from_each("first", then_save="second")
    trainer = train("first/1/checkpoint-4", max_steps=8)
    assert len(trainer.model.steps()) == 8
    assert len({each for step in trainer.model.steps()[:5] for each in step}) > 35
    check_epochs(train(True, output_dir="first/1").model.steps(), EPOCHS)


def resume_again():
    resume_from_each("second")


def evaluate():
    def summary(prediction):
        assert prediction.label_ids.tolist() == list(range(SAMPLES))
        assert prediction.predictions.tolist() == [[2 * each] for each in range(SAMPLES)]
        return {"compared": 1}

    trainer = new_trainer(None, compute_metrics=summary)
    for metrics in trainer.evaluate(), trainer.evaluate(Loader(dataset(prepare), 5)):
        assert metrics["eval_compared"]
        assert abs(metrics["eval_loss"] - (SAMPLES - 1) / 2) < 1e-4
    assert trainer.predict(dataset(prepare)).metrics["test_compared"]

    class Mixed(Trainer, transformers.Seq2SeqTrainer):
        pass

    trainer = new_trainer(None, Mixed, summary)
    assert trainer.evaluate()["eval_compared"]

    labels = []

    def by_batch(prediction, compute_result):
        labels.extend(prediction.label_ids.tolist())
        return {"samples": len(labels)} if compute_result else None

    trainer = new_trainer(None, compute_metrics=by_batch, batch_eval_metrics=True)
    assert trainer.evaluate()["eval_samples"] == SAMPLES


def tensor_parallelism():
    """`from_pretrained(tp_plan=...)` sets this attribute. accelerate builds no mesh on CPUs."""
    trainer = new_trainer(dataset(prepare))
    trainer.model._tp_size = 2
    trainer.train()
    check(trainer)
    evaluate_with = new_trainer(None)
    evaluate_with.model._tp_size = 2
    assert evaluate_with.predict(dataset(prepare)).label_ids.tolist() == list(range(SAMPLES))
    trainer.train_dataset = Loader(dataset(prepare), 4, rank=rank(), world_size=4)
    with raises("by the Trainer this process is data-parallel rank . of 2"):
        trainer.train()


def wrong_set_ups():
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return Loader(self.train_dataset, 4)

    data = dataset(prepare)
    with raises("from safeclient.transformers import Trainer"):
        train(data=Loader(data, 4), kind=transformers.Trainer)
    with raises("per_device_train_batch_size=3"):
        train(data=Loader(data, 3))
    read.clear()
    with raises("use a batch_size above 1"):
        train(eval_strategy="epoch", per_device_eval_batch_size=1)
    assert not read
    with raises("Turn off split_batches"):
        train(accelerator_config={"split_batches": True})
    with raises("mix='batches'"):
        train(
            **{"train_sampling_strategy": "group_by_length"}
            if folder
            else {"group_by_length": True}
        )
    with raises("would lose its place"):
        train(kind=OwnLoader)
    with raises("other data.* ignore_data_skip=True"):
        train("first/1/checkpoint-2", dataset(prepare, "other"))
    train("first/1/checkpoint-2", dataset(prepare, "other"), ignore_data_skip=True, max_steps=3)

    train(data=[data[at] for at in range(SAMPLES)], max_steps=2, **saving("a list"))
    with raises("ignore_data_skip=True"):
        train("a list/checkpoint-2")
    steps = train("a list/checkpoint-2", ignore_data_skip=True, **saving("anew")).model.steps()
    check_epochs(steps[2:], EPOCHS)


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(Loader(dataset(), 4, shuffle=True))
    accelerator.register_for_checkpointing(loader)
    steps = []
    for batch in loader:
        steps.append(accelerator.gather_for_metrics(batch.tolist()))
        if len(steps) == 2:
            accelerator.save_state("accelerate")
    check_epochs(steps, 1)
    accelerator.wait_for_everyone()
    accelerator.load_state("accelerate")
    assert [accelerator.gather_for_metrics(batch.tolist()) for batch in loader] == steps[2:]

    with raises("shape mismatches", accelerate.utils.operations.DistributedOperationException):
        for batch in loader:
            accelerator.gather_for_metrics(batch)
    assert not accelerate.PartialState().debug
    with raises("leave out prepare_data_loader and skip_first_batches", AttributeError):
        accelerator.skip_first_batches(loader, 2)
    with raises("leave out prepare_data_loader", AttributeError):
        accelerator.prepare_data_loader(loader)

    class Wrapper(torch.utils.data.IterableDataset):
        def __init__(self):
            self.loader = Loader(dataset(), 4)

        def __iter__(self):
            return iter(self.loader)

    prepared = accelerate.data_loader.prepare_data_loader(torch.utils.data.DataLoader(Wrapper()))
    with raises("split this rank's share again"):
        next(iter(prepared))
    prepared.end()

    # accelerate takes a `parallelism_config` only on accelerators.
    state = accelerate.state.AcceleratorState()
    state.parallelism_config = accelerate.ParallelismConfig(tp_size=accelerator.num_processes)
    assert (loader.rank, loader.world_size) == (0, 1)
    state.parallelism_config = None
