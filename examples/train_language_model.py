"""Train a small language model on Parquet and JSONL.zst, be killed on two ranks, and end on three.

    python train_language_model.py  # with an embedded S3 server, and no download

It needs the extras `shards` and `transformers`, and moto[server]. The model counts the samples that
it is trained on in a buffer, so its checkpoints hold the counts too.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile

import pyarrow
import pyarrow.parquet
import torch
import transformers
from local_s3 import local_bucket
from transformers.trainer_utils import get_last_checkpoint

import safeclient
from safeclient.torch import Loader, ShardDataset
from safeclient.transformers import Trainer

SUMS, PRODUCTS = 700, 300
LENGTH, BATCH_SIZE = 24, 8


def tokenize(sample):
    tokens = torch.tensor(list(sample["text"].ljust(LENGTH).encode()))
    return {"id": sample["id"], "input_ids": tokens, "labels": tokens}


def train(url, folder, kill_at):
    sums = ShardDataset(f"{url}/sums/", tokenize)
    products = ShardDataset(f"{url}/products/", tokenize)
    loader = Loader([sums, products], BATCH_SIZE, shuffle=True, weights=[0.7, 0.3])
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        learning_rate=3e-3,
        save_steps=10,
        logging_steps=10,
        remove_unused_columns=False,  # keeps "id" for the count
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = CountingTrainer(small_model(), arguments, train_dataset=loader)
    trainer.add_callback(Kill(kill_at))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    if trainer.is_world_process_zero():
        seen = trainer.model.seen
        print(
            f"Ended on {arguments.world_size} ranks: {seen[:SUMS].sum()} + {seen[SUMS:].sum()}"
            f" samples, {(seen == 0).sum()} missed, {(seen > 1).sum()} repeated"
        )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def small_model():
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, **layers
    )
    model = transformers.LlamaForCausalLM(config)
    model.register_buffer("seen", torch.zeros(SUMS + PRODUCTS, dtype=torch.int64))
    return model


class CountingTrainer(Trainer):
    """Only here to show what the ranks were given. safeclient's Trainer reads the same."""

    def training_step(self, model, inputs, *rest):
        counts = torch.bincount(inputs.pop("id"), minlength=SUMS + PRODUCTS)
        torch.distributed.all_reduce(counts)
        self.model.seen += counts
        return super().training_step(model, inputs, *rest)


class Kill(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def write_data(url):
    fetcher = safeclient.Fetcher()
    for first in range(0, SUMS + PRODUCTS, 100):
        pairs = [(id, *divmod(id, 30)) for id in range(first, first + 100)]
        if first < SUMS:
            rows = [{"id": id, "text": f"{a} plus {b} is {a + b}."} for id, a, b in pairs]
            out = pyarrow.BufferOutputStream()
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
            fetcher.put(f"{url}/sums/{first:03}.parquet", out.getvalue().to_pybytes())
        else:
            rows = [{"id": id, "text": f"{a} times {b} is {a * b}."} for id, a, b in pairs]
            text = "".join(json.dumps(row) + "\n" for row in rows).encode()
            packed = pyarrow.compress(text, "zstd", asbytes=True)
            fetcher.put(f"{url}/products/{first:03}.jsonl.zst", packed)


def torchrun(ranks, *arguments, **named):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run([*command, __file__, *arguments], **named)


def demonstrate():
    print(f"transformers {transformers.__version__}", flush=True)
    with local_bucket() as bucket, tempfile.TemporaryDirectory() as folder:
        os.environ["SAFECLIENT_CACHE_DIR"] = f"{folder}/cache"
        write_data(url := f"s3://{bucket}")
        first = torchrun(2, url, folder, "--kill-at=25", stderr=subprocess.PIPE, text=True)
        if "SIGKILL" not in first.stderr:
            sys.exit(first.stderr)
        latest = os.path.basename(get_last_checkpoint(folder))
        print(f"2 ranks were killed at step 25. Three go on from {latest}.", flush=True)
        torchrun(3, url, folder, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("url", nargs="?")
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--kill-at", type=int)
    given = parser.parse_args()
    if given.url:
        train(given.url, given.folder, given.kill_at)
    else:
        demonstrate()
