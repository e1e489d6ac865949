"""Upload images to S3, train on them with DDP and with FSDP under the leak probe, and report."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import demo_data
import rich
import rich.table
from local_s3 import local_bucket

import safeclient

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
        s3 = safeclient.client("s3", endpoint_url=os.environ.get("S3_ENDPOINT_URL"))
        for info in list(fetcher.list(f"{prefix}/")):
            name, key = info.url.removeprefix("s3://").split("/", 1)
            s3.delete_object(Bucket=name, Key=key)


def train(folder, options):
    """Runs train.py under the probe, and watches the size of its cache from outside."""
    folder.mkdir()
    probe = [sys.executable, "-m", "safeclient", "probe", f"--json={folder}/probe.json", "--"]
    script = [Path(__file__).with_name("train.py"), "--count-samples", *options]
    outputs = [f"--cache-dir={folder}/cache", f"--results={folder}/results.json"]
    environment = os.environ | demo_data.ON_ONE_MACHINE
    peak = 0
    with subprocess.Popen([*probe, *demo_data.TORCHRUN, *script, *outputs], env=environment) as job:
        while job.poll() is None:
            peak = max(peak, size_on_disk(folder / "cache/files"))
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.25)
    if job.returncode in {1, 2} or not (folder / "results.json").exists():
        raise SystemExit("Training failed; its own error is above.")
    verdict = json.loads((folder / "probe.json").read_text())["verdict"]
    return json.loads((folder / "results.json").read_text()) | {"peak": peak, "verdict": verdict}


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
            runs = {}
            for strategy in ["ddp", "fsdp"]:
                print(f"\nTraining with {strategy.upper()}: 2 ranks, 2 workers each", flush=True)
                runs[strategy] = train(scratch / strategy, [*options, f"--strategy={strategy}"])
    show(runs, limit)


if __name__ == "__main__":
    try:
        main()
    except safeclient.SafeClientError as error:
        raise SystemExit(f"demo: {error}") from None
