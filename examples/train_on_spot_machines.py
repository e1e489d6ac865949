"""A Trainer job that may lose its machines at any moment. Start it again, and it goes on.

    torchrun --standalone --nproc-per-node=2 train_on_spot_machines.py s3://bucket/run

The three lines that name `BucketCheckpoints` or call `latest` are all that safeclient needs, with
the callback in the Trainer's list. The last line that it prints is the same however often it is
killed.
"""

import argparse
import hashlib

import torch
import transformers

from safeclient.transformers import BucketCheckpoints


def sums(first, last):
    texts = (f"{n // 20} plus {n % 20} is {n // 20 + n % 20}." for n in range(first, last))
    tokens = (torch.tensor(list(text.ljust(20).encode())) for text in texts)
    return [{"input_ids": each, "labels": each} for each in tokens]


def small_model():
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    return transformers.LlamaForCausalLM(config)


def train(url, folder, steps):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        save_steps=4,
        save_total_limit=1,
        use_cpu=torch.cuda.device_count() < 2,
        ddp_find_unused_parameters=False,
        report_to=[],
        disable_tqdm=True,
    )
    checkpoints = BucketCheckpoints(url, keep=2)
    trainer = transformers.Trainer(
        model_init=small_model, args=arguments, train_dataset=sums(0, 160), callbacks=[checkpoints]
    )
    trainer.train(resume_from_checkpoint=checkpoints.latest())
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()
    if trainer.is_world_process_zero():
        digest = hashlib.sha256(weights.numpy()).hexdigest()
        print(f"Ended at step {trainer.state.global_step} with the weights {digest}", flush=True)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="where the checkpoints are kept")
    parser.add_argument("--folder", default="run", help="Trainer's own output_dir")
    parser.add_argument("--steps", type=int, default=26)
    options = parser.parse_args()
    train(options.url, options.folder, options.steps)
