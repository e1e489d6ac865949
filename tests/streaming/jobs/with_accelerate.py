"""transformers' Trainer and plain accelerate, in forked ranks with torchrun's variables."""

import contextlib
import itertools
import os

import accelerate
import torch
import transformers
from transformers import Trainer

import safeclient.streaming
from testbed.environment import reserve_port
from tests.streaming.jobs.common import BATCH, EPOCHS, SIZES
from tests.streaming.support import Child


class Model(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.epoch, self.layer = job, 0, torch.nn.Linear(1, 1)

    def forward(self, id):
        self.job.note("train" if self.training else "val", self.epoch, id)
        return {"loss": self.layer(id.float()[:, None]).mean(), "logits": id}


class Progress(transformers.TrainerCallback):
    def __init__(self, model):
        self.model = model

    def on_step_begin(self, args, state, control, **_):
        self.model.epoch = state.global_step * EPOCHS // state.max_steps

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.model.job.stop_at:
            control.should_save = control.should_training_stop = True


def with_trainer(job, datasets, dispatch, **config):
    arguments = transformers.TrainingArguments(
        job.folder / "output",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        dataloader_num_workers=job.workers,
        dataloader_persistent_workers=job.persistent,
        accelerator_config={"dispatch_batches": dispatch, **config},
        eval_strategy="epoch",
        save_strategy="no",
        label_names=["id"],
        report_to=[],
        disable_tqdm=True,
    )
    model = Model(job)

    def note_gathered(predictions):
        if arguments.process_index == 0:
            job.note("gathered", model.epoch, predictions.predictions)
        return {}

    trainer = Trainer(
        model,
        arguments,
        train_dataset=datasets("train"),
        eval_dataset=datasets("val"),
        compute_metrics=note_gathered,
        callbacks=[Progress(model)],
    )
    if job.peek:
        next(iter(trainer.get_train_dataloader()))
    trainer.train(resume_from_checkpoint=bool(job.resume_at))


def with_accelerator(job, datasets, dispatch, **config):
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch, **config)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    plain = Model(job)
    model, train, val = accelerator.prepare(plain, *(job.loader(datasets(s)) for s in SIZES))
    if job.peek:
        next(iter(train))
    steps = len(train)
    first_epoch, done = divmod(job.resume_at, steps)
    for plain.epoch in range(first_epoch, EPOCHS):
        batches = accelerate.skip_first_batches(train, done) if done else train
        if job.stop_at or job.resume_at:
            batches.set_epoch(plain.epoch)
        model.train()
        for step, batch in enumerate(batches, plain.epoch * steps + done + 1):
            accelerator.backward(model(batch["id"])["loss"])
            if step == job.stop_at:
                return
        done = 0
        model.eval()
        for batch in val:
            with torch.no_grad():
                gathered = accelerator.gather_for_metrics(model(batch["id"])["logits"])
            if accelerator.is_main_process:
                job.note("gathered", plain.epoch, gathered)


def passes(job, epochs, state=None, batches=None):
    """The ids of each pass in one rank. An epoch of None is left to the loader's own count."""
    safeclient.streaming.install_accelerate()
    dataset = job.dataset("train")
    if state:
        dataset.load_state_dict(dataset.state_dict(0, True) | state)
    loader, seen = accelerate.Accelerator(cpu=True).prepare(job.loader(dataset)), []
    for epoch in epochs:
        if epoch is not None:
            loader.set_epoch(epoch)
        seen.append([int(id) for batch in itertools.islice(loader, batches) for id in batch["id"]])
    return seen


def run(job, framework, dispatch, line=True, ranks=2, **config):
    """Each rank's refusal, or None."""
    port = reserve_port()
    built = {split: job.dataset(split) for split in SIZES} if job.built == "first" else None
    train = {"Trainer": with_trainer, "accelerate": with_accelerator}[framework]

    def in_rank(rank):
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
            os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        # With its own "cpu:0", Trainer cannot load an optimizer's state.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        if line:
            safeclient.streaming.install_accelerate()
        refusal = None
        try:
            train(job, built.get if built else job.dataset, dispatch, **config)
        except safeclient.InvalidArgumentError as error:
            refusal = str(error)
        if ranks > 1:
            torch.distributed.barrier()
        return refusal

    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(in_rank, rank)) for rank in range(ranks)]
        return [child.result() for child in children]
