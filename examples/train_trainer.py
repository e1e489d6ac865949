"""Train from S3 on two ranks with transformers' Trainer, and count the samples of each epoch.

    python train_trainer.py  # on digits, from an embedded S3 server
    torchrun --standalone --nproc-per-node=2 train_trainer.py s3://bucket/prefix

The prefix holds MDS shards, as demo_data.py writes them. `install_accelerate()` is the one line
that Trainer needs. Without it the job stops at once, and says so.
"""

import argparse
import sys

import accelerate
import torch
import transformers

import safeclient.streaming

BATCH_SIZE = 16


def collate(samples):
    ids, pixels, labels = ([each[key] for each in samples] for key in ("id", "pixels", "label"))
    images = torch.tensor(pixels)[:, None] / 16
    return {"ids": ids, "pixel_values": images, "labels": torch.tensor(labels)}


def tiny_vision_transformer():
    inputs = {"image_size": 8, "patch_size": 4, "num_channels": 1}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2}
    widths = {"hidden_size": 32, "intermediate_size": 64}
    config = transformers.ViTConfig(**inputs, **layers, **widths, num_labels=10)
    return transformers.ViTForImageClassification(config)


class CountingTrainer(transformers.Trainer):
    """Only here to show what the ranks were given. A plain Trainer reads the same."""

    def __init__(self, **arguments):
        self.counter = CountSamples()
        super().__init__(**arguments, callbacks=[self.counter])

    def training_step(self, model, inputs, *rest):
        self.counter.ids += inputs.pop("ids")
        return super().training_step(model, inputs, *rest)


class CountSamples(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_):
        self.ids = []

    def on_epoch_end(self, args, state, control, train_dataloader, **_):
        shares = accelerate.utils.gather_object([self.ids])
        ids, size = [id for share in shares for id in share], train_dataloader.dataset.size
        if state.is_world_process_zero:
            print(
                f"epoch {state.epoch:g}:"
                f" the ranks got {[len(share) for share in shares]} of {size} samples,"
                f" {size - len(set(ids))} missed, {len(ids) - len(set(ids))} repeated"
            )


def train(data, folder):
    safeclient.streaming.install_accelerate()
    arguments = transformers.TrainingArguments(
        output_dir=f"{folder}/checkpoints",
        use_cpu=torch.cuda.device_count() < 2,
        num_train_epochs=3,
        learning_rate=0.005,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=2,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        logging_strategy="epoch",
        disable_tqdm=True,
        report_to=[],
    )
    dataset = safeclient.streaming.StreamingDataset(
        remote=data, local=f"{folder}/shards", batch_size=BATCH_SIZE, shuffle=True
    )
    trainer = CountingTrainer(
        model=tiny_vision_transformer(),
        args=arguments,
        train_dataset=dataset,
        data_collator=collate,
    )
    trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="the S3 prefix (default: an embedded server)")
    parser.add_argument("--folder", default="run", help="for the shards and checkpoints")
    options = parser.parse_args()
    if options.data:
        train(options.data, options.folder)
    else:
        import demo_data

        sys.exit(demo_data.run_on_digit_shards(*demo_data.TORCHRUN, __file__))
