"""Upload images to S3, train on them with DDP and with FSDP under the leak probe, and report.

Then the FSDP job runs again, is killed, and resumes from its checkpoint in S3.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import demo_data
import psutil
import rich
import rich.table
from local_s3 import local_bucket

import safeclient
from safeclient.torch import latest_checkpoint

BLOCK = 4096
SMALLEST_CACHE = 256 * 1024


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of class folders (default: digits)")
    parser.add_argument("--bucket", help="your own bucket (default: an embedded server)")
    parser.add_argument("--endpoint-url", help="the server of that bucket, if it is not on AWS")
    parser.add_argument("--seconds", type=float, default=45, help="of training, in each run")
    arguments = parser.parse_args()
    if arguments.endpoint_url and not arguments.bucket:
        parser.error("--endpoint-url needs --bucket")
    return arguments


def in_blocks(size):
    return -(-size // BLOCK) * BLOCK


def file_sizes(folder):
    sizes = {}
    for root, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = in_blocks(os.stat(os.path.join(root, name)).st_size)
    return sizes


def size_on_disk(folder):
    """Looks twice, so that an evicted file is not added to the one that took its room."""
    first, second = file_sizes(folder), file_sizes(folder)
    return sum(min(size, second.get(name, 0)) for name, size in first.items())


@contextlib.contextmanager
def scratch_prefix(arguments):
    """A new prefix. In the user's own bucket, what the demo put there is removed afterwards."""
    if not arguments.bucket:
        with local_bucket() as bucket:
            yield f"s3://{bucket}/images"
        return
    if arguments.endpoint_url:
        os.environ["S3_ENDPOINT_URL"] = arguments.endpoint_url
    bucket = arguments.bucket.strip().removeprefix("s3://").rstrip("/")
    prefix = f"s3://{bucket}/safeclient-demo-{uuid.uuid4().hex[:8]}"
    fetcher = safeclient.S3Fetcher(timeout=15)
    list(fetcher.list(f"{prefix}/"))  # fails now if the bucket cannot be reached
    try:
        yield prefix
    finally:
        fetcher.delete(info.url for info in fetcher.list(f"{prefix}/"))


def start(folder, options, under=()):
    script = [Path(__file__).with_name("train.py"), "--count-samples", *options]
    outputs = [f"--cache-dir={folder}/cache", f"--results={folder}/results.json"]
    command = [*under, *demo_data.TORCHRUN, *script, *outputs]
    return subprocess.Popen(command, env=os.environ | demo_data.ON_ONE_MACHINE)


def train(folder, options):
    """Runs train.py under the probe, and watches the size of its cache from outside."""
    folder.mkdir()
    probe = [sys.executable, "-m", "safeclient", "probe", f"--json={folder}/probe.json", "--"]
    peak = 0
    with start(folder, options, probe) as job:
        while job.poll() is None:
            peak = max(peak, size_on_disk(folder / "cache/files"))
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.25)
    if job.returncode in {1, 2} or not (folder / "results.json").exists():
        raise SystemExit("Training failed; its own error is above.")
    verdict = json.loads((folder / "probe.json").read_text())["verdict"]
    return json.loads((folder / "results.json").read_text()) | {"peak": peak, "verdict": verdict}


def kill_and_resume(folder, options, checkpoints):
    """Starts the job, sends SIGKILL to all of it once it has a checkpoint, and starts it again."""
    folder.mkdir()
    options = [*options, f"--checkpoints={checkpoints}"]
    with start(folder, [*options, "--seconds=3600"]) as job:
        try:
            while job.poll() is None and not latest_checkpoint(checkpoints):
                time.sleep(0.05)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
    if job.returncode != -signal.SIGKILL:
        raise SystemExit("Training failed; its own error is above.")
    print("killed", flush=True)
    with start(folder, [*options, "--seconds=0", f"--step-log={folder}/steps"]) as job:
        if job.wait():
            raise SystemExit("Resuming failed; its own error is above.")
    return json.loads((folder / "results.json").read_text())["resumed_at_sample"]


def compare_steps(unbroken, resumed):
    """Of the steps that both runs made: in how many each rank had the same samples and loss."""
    alike = {}
    for path in resumed.glob("steps.*"):
        lines = (unbroken / path.name).read_text().splitlines()
        expected = {step: rest for step, *rest in map(json.loads, lines)}
        for step, loss, samples in map(json.loads, path.read_text().splitlines()):
            if step in expected:
                is_same = samples == expected[step][1] and math.isclose(
                    loss, expected[step][0], rel_tol=1e-6
                )
                alike[step] = is_same and alike.get(step, True)
    return sum(alike.values()), len(alike)


def show(runs, limit):
    table = rich.table.Table("", *(name.upper() for name in runs), title="Measured in this run")
    for label, text in {
        "held-out accuracy": lambda run: f"{run['accuracy']:.1%}",
        "samples/s": lambda run: f"{run['samples_per_second']:,.0f}",
        "epochs with every sample once": lambda run: f"{run['exact_epochs']} of {run['epochs']}",
        "hit rate, cold epoch included": lambda run: f"{run['hit_rate']:.1%}",
        "peak cache / limit, KiB": lambda run: f"{run['peak'] // 1024:,} / {limit // 1024:,}",
        "leak verdict": lambda run: run["verdict"],
    }.items():
        table.add_row(label, *map(text, runs.values()))
    rich.print(table)


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="safeclient-demo-") as name:
        scratch = Path(name)
        folder = arguments.images or demo_data.write_digits(scratch / "digits")
        images, classes = demo_data.find_images(folder)
        print(
            f"{len(images):,} images in {classes} classes: {arguments.images or demo_data.CREDIT}"
        )
        limit = max(sum(in_blocks(path.stat().st_size) for path, _ in images) // 2, SMALLEST_CACHE)
        with scratch_prefix(arguments) as prefix:
            demo_data.upload(safeclient.S3Fetcher(), images, prefix)
            options = [prefix, f"--classes={classes}", f"--cache-limit={limit}"]
            options += [
                f"--seconds={arguments.seconds}",
                f"--image-size={32 if arguments.images else 8}",
            ]
            # Enough epochs to compare after a kill that comes a few checkpoints late.
            fsdp, runs = [*options, "--strategy=fsdp", "--epochs=7"], {}
            saving = [f"--checkpoints={prefix}/unbroken", f"--step-log={scratch}/fsdp/steps"]
            for strategy, chosen in {"ddp": options, "fsdp": fsdp + saving}.items():
                print(f"\nTraining with {strategy.upper()}: 2 ranks, 2 workers each", flush=True)
                runs[strategy] = train(scratch / strategy, chosen)
            print("\nFSDP again, to be killed after a checkpoint in mid-epoch", flush=True)
            interval = (
                f"--save-every={runs['fsdp']['steps'] // runs['fsdp']['epochs'] * 3 // 2 + 1}"
            )
            sample = kill_and_resume(scratch / "resumed", [*fsdp, interval], f"{prefix}/killed")
        alike, steps = compare_steps(scratch / "fsdp", scratch / "resumed")
    show(runs, limit)
    print(
        f"Resumed {sample:,} samples into an epoch: {alike} of {steps} steps had the samples and "
        "the losses of the unbroken run."
    )


if __name__ == "__main__":
    try:
        main()
    except safeclient.SafeClientError as error:
        raise SystemExit(f"demo: {error}") from None
