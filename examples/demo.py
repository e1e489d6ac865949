"""Upload images to S3, train on them with DDP and with FSDP under the leak probe, and report.

Then the FSDP job runs again, is killed, and resumes from its checkpoint in S3. Last, the DDP job
runs with a new boto3 session for each download.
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
# torch records its last 2,000 collectives. A run this short would only show that buffer filling.
ENVIRONMENT = demo_data.ON_ONE_MACHINE | {"TORCH_FR_BUFFER_SIZE": "0"}
FEWEST_EPOCHS = 3  # the job is killed in its second epoch, and the next one is compared too


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of class folders (default: digits)")
    parser.add_argument("--bucket", help="your own bucket (default: an embedded server)")
    parser.add_argument("--endpoint-url", help="the server of that bucket, if it is not on AWS")
    parser.add_argument("--epochs", type=int, default=8, help="in each run (default: 8)")
    parser.add_argument(
        "--seconds",
        type=float,
        default=25,
        help="a faster run is slowed to last this long, which the probe needs (default: 25)",
    )
    parser.add_argument(
        "--reports",
        type=Path,
        default=Path("demo-reports"),
        help="the folder for the probe's pages (default: demo-reports)",
    )
    arguments = parser.parse_args()
    if arguments.endpoint_url and not arguments.bucket:
        parser.error("--endpoint-url needs --bucket")
    if arguments.epochs < FEWEST_EPOCHS:
        parser.error(f"--epochs must be at least {FEWEST_EPOCHS}")
    if not 0 <= arguments.seconds < math.inf:
        parser.error("--seconds must be 0 or more")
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


def start(folder, options, under=(), script="train.py"):
    script = [Path(__file__).with_name(script), "--count-samples", *options]
    outputs = [f"--cache-dir={folder}/cache", f"--results={folder}/results.json"]
    command = [*under, *demo_data.TORCHRUN, *script, *outputs]
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT)


def train(folder, options, reports, script="train.py"):
    """Runs a script under the probe, and watches the size of its cache from outside."""
    folder.mkdir()
    page = reports.absolute() / f"{folder.name}.html"
    probe = [sys.executable, "-m", "safeclient", "probe", f"--json={folder}/probe.json"]
    probe += [f"--html={page}", "--"]
    peak = 0
    with start(folder, [*options, f"--step-log={folder}/steps"], probe, script) as job:
        while job.poll() is None:
            peak = max(peak, size_on_disk(folder / "cache/files"))
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.25)
    if not (folder / "probe.json").exists():
        raise SystemExit("The probe failed; its own error is above.")
    run = {"report": json.loads((folder / "probe.json").read_text()), "page": page, "peak": peak}
    if run["report"]["job_status"] == 0:
        run |= json.loads((folder / "results.json").read_text())
    return run


def kill_and_resume(folder, options, checkpoints, unbroken, seconds):
    """Starts the job, sends SIGKILL to all of it once it has a checkpoint, and starts it again."""
    epoch_steps = unbroken["steps"] // unbroken["epochs"]
    folder.mkdir()
    options = [*options, f"--checkpoints={checkpoints}", f"--save-every={epoch_steps * 3 // 2 + 1}"]
    # At the pace of the unbroken run, but too long to end before the kill.
    endless = [f"--epochs={unbroken['epochs'] * 100}", f"--min-seconds={seconds * 100}"]
    with start(folder, options + endless) as job:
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
    saved_step = int(latest_checkpoint(checkpoints).rstrip("/").rpartition("-")[2])
    options += [f"--epochs={saved_step // epoch_steps + 2}", f"--step-log={folder}/steps"]
    with start(folder, options) as job:
        if job.wait():
            raise SystemExit("Resuming failed; its own error is above.")
    return json.loads((folder / "results.json").read_text())["resumed_at_sample"]


def compare_steps(first, second):
    """Of the steps that both runs made: in how many each rank had the same samples and loss."""
    alike = {}
    for path in second.glob("steps.*"):
        lines = (first / path.name).read_text().splitlines()
        expected = {step: rest for step, *rest in map(json.loads, lines)}
        for step, loss, samples in map(json.loads, path.read_text().splitlines()):
            if step in expected:
                is_same = samples == expected[step][1] and math.isclose(
                    loss, expected[step][0], rel_tol=1e-6
                )
                alike[step] = is_same and alike.get(step, True)
    return sum(alike.values()), len(alike)


def show(title, runs, rows):
    table = rich.table.Table("", *runs, title=title)
    for label, text in rows.items():
        table.add_row(label, *map(text, runs.values()))
    print()
    rich.print(table)


def speed(run):
    return f"{run['samples_per_second']:,.0f}"


def first_epoch(run, count):
    """How many of these there were each second, until the epoch ended or the job was stopped."""
    if run["report"]["job_status"]:
        return "the job failed"
    return f"{run['first_epoch'][count] / run['first_epoch']['seconds']:,.1f}"


def verdict(run):
    return run["report"]["verdict"]


def peak_memory(run):
    size = run["report"]["peak_memory"]
    return f"{size / 2**20:,.0f}" if size else "not measured"


def show_training(ddp, fsdp, limit):
    rows = {
        "held-out accuracy": lambda run: f"{run['accuracy']:.1%}",
        "samples/s": speed,
        "epochs with every sample once": lambda run: f"{run['exact_epochs']} of {run['epochs']}",
        "hit rate, cold epoch included": lambda run: f"{run['hit_rate']:.1%}",
        "peak cache / limit, KiB": lambda run: f"{run['peak'] // 1024:,} / {limit // 1024:,}",
        "leak verdict": verdict,
    }
    show("Measured in this run", {"DDP": ddp, "FSDP": fsdp}, rows)


def show_contrast(ours, sessions):
    rows = {
        "downloads/s, first epoch": lambda run: first_epoch(run, "downloads"),
        "samples/s, first epoch": lambda run: first_epoch(run, "samples"),
        "peak memory, MiB": peak_memory,
        "leak verdict": verdict,
    }
    runs = {"safeclient": ours, "a boto3 session for each download": sessions}
    show("The same DDP job, downloading in two ways", runs, rows)
    if verdict(sessions) != "stable":
        print(f"With boto3 sessions: {sessions['report']['reason']}")


def run_jobs(arguments, scratch, prefix, options):
    """The three runs under the probe, and the sample at which the killed job resumed."""
    runs, reports, seconds = {}, arguments.reports, arguments.seconds
    whole = [*options, f"--epochs={arguments.epochs}", f"--min-seconds={seconds}"]
    for strategy, saving in {"ddp": [], "fsdp": [f"--checkpoints={prefix}/unbroken"]}.items():
        print(f"\nTraining with {strategy.upper()}: 2 ranks, 2 workers each", flush=True)
        chosen = [*whole, f"--strategy={strategy}", *saving]
        runs[strategy] = train(scratch / strategy, chosen, reports)
        if runs[strategy]["report"]["job_status"]:
            raise SystemExit("Training failed; its own error is above.")

    print("\nFSDP again, to be killed after a checkpoint in mid-epoch", flush=True)
    fsdp = [*options, "--strategy=fsdp"]
    sample = kill_and_resume(scratch / "resumed", fsdp, f"{prefix}/killed", runs["fsdp"], seconds)

    print(f"\nDDP again for {seconds:g} s, with a boto3 session for each download", flush=True)
    cut_short = [*whole, f"--max-seconds={seconds}"]
    runs["boto3"] = train(scratch / "boto3", cut_short, reports, "demo_boto3.py")
    return runs, sample


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="safeclient-demo-") as name:
        scratch = Path(name)
        folder = arguments.images or demo_data.write_digits(scratch / "digits")
        images, classes = demo_data.find_images(folder)
        print(
            f"{len(images):,} images in {classes} classes: {arguments.images or demo_data.CREDIT}"
        )
        try:
            arguments.reports.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SystemExit(f"Cannot make the folder for --reports: {error}") from None
        limit = max(sum(in_blocks(path.stat().st_size) for path, _ in images) // 2, SMALLEST_CACHE)
        with scratch_prefix(arguments) as prefix:
            demo_data.upload(safeclient.S3Fetcher(), images, prefix)
            options = [prefix, f"--classes={classes}", f"--cache-limit={limit}"]
            options += [f"--image-size={32 if arguments.images else 8}"]
            runs, sample = run_jobs(arguments, scratch, prefix, options)
        equal, steps = compare_steps(scratch / "ddp", scratch / "fsdp")
        alike, resumed = compare_steps(scratch / "fsdp", scratch / "resumed")
    show_training(runs["ddp"], runs["fsdp"], limit)
    print(f"A run is slowed to last at least {arguments.seconds:g} s, which limits samples/s.")
    print(f"DDP and FSDP had the same samples and losses in {equal} of {steps} steps.")
    print(
        f"Resumed {sample:,} samples into an epoch: {alike} of {resumed} steps had the samples and "
        "the losses of the unbroken run."
    )
    show_contrast(runs["ddp"], runs["boto3"])
    print("\nThe probe's reports, to open in a browser:")
    for run in runs.values():
        print(f"  {run['page'].as_uri()}")


if __name__ == "__main__":
    try:
        main()
    except safeclient.SafeClientError as error:
        raise SystemExit(f"demo: {error}") from None
