"""The data of the soak runs, their commands, and the audit of what a job read."""

import collections
import contextlib
import hashlib
import itertools
import json
import random
import sys
from pathlib import Path

import psutil

SAMPLES = 7200  # ten steps of two ranks at batch 360
SMALLEST, LARGEST = 10 * 2**10, 8 * 2**20


def upload(bucket, folder):
    """Mostly small files with a long tail, as photos and clips are. Gives their total size."""
    from streaming import MDSWriter

    def put(number):
        chance = random.Random(number)
        content = chance.randbytes(min(int(SMALLEST * chance.paretovariate(1)), LARGEST))
        bucket.put(f"files/{number}", content)
        return len(content), hashlib.sha256(content).hexdigest()

    sizes, digests = zip(*map(put, range(SAMPLES)), strict=True)
    print(f"{SAMPLES:,} files of {min(sizes):,} to {max(sizes):,} bytes, {sum(sizes):,} in all")
    columns = {"id": "int", "content_path": "str", "sha256": "str"}
    with MDSWriter(out=str(folder / "written"), columns=columns, size_limit=2**16) as index:
        for number, digest in enumerate(digests):
            index.write({"id": number, "content_path": str(number), "sha256": digest})
    bucket.put_folder(folder / "written", "index")
    return sum(sizes)


def command(
    bucket, folder, limit, *options, launch=("--nproc-per-node=2", "--rdzv-endpoint=127.0.0.1:0")
):
    """The job under torchrun, under the probe."""
    return torchrun_under_probe(
        folder,
        *[*launch, "--rdzv-backend=c10d", "--local-addr=127.0.0.1"],
        *[Path(__file__).with_name("_job.py"), f"s3://{bucket.name}", folder, f"--limit={limit}"],
        *options,
    )


def torchrun_under_probe(folder, *arguments):
    folder.mkdir(parents=True, exist_ok=True)
    reports = [f"--json={folder}/probe.json", f"--record={folder}/recording.jsonl"]
    for earlier in ["probe.json", "recording.jsonl"]:
        (folder / earlier).unlink(missing_ok=True)
    return [
        *[sys.executable, "-m", "safeclient", "probe", *reports, "--"],
        *[sys.executable, "-m", "torch.distributed.run", *arguments],
    ]


def kill_job(probe):
    """SIGKILL for everything that the probe watches, which then reports."""
    if probe.poll() is None:  # once it is reaped, its pid may be another's
        for process in psutil.Process(probe.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    probe.wait(120)


def verdict(folder):
    return json.loads((folder / "probe.json").read_text())


def steps_of(log):
    """Without a last line that a kill has cut."""
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def forget_steps_after_checkpoint(folder):
    """They will be taken again, as after any crash."""
    position = json.loads((folder / "checkpoint.json").read_text())[:2]
    for log in folder.glob("rank*.log"):
        kept = [step for step in steps_of(log) if step[1:3] <= position]
        log.write_text("".join(f"{json.dumps(step)}\n" for step in kept))
    return position


def longest_pause(folder, until=None):
    times = sorted(step[0] for log in folder.glob("rank*.log") for step in steps_of(log))
    return max((b - a for a, b in itertools.pairwise(times + [until] * bool(until))), default=0)


def audit(*folders):
    """How many epochs there were, how many had each sample just once, and the wrong hashes."""
    epochs, wrong_hashes = collections.defaultdict(list), 0
    for log in itertools.chain.from_iterable(folder.glob("rank*.log") for folder in folders):
        for _, epoch, _, wrong, ids in steps_of(log):
            epochs[epoch] += ids
            wrong_hashes += wrong
    exact = sum(sorted(ids) == list(range(SAMPLES)) for ids in epochs.values())
    return len(epochs), exact, wrong_hashes


class Checks:
    def __init__(self):
        self.failed = False

    def __call__(self, holds, statement):
        self.failed |= not holds
        print(f"{'ok  ' if holds else 'FAIL'} {statement}", flush=True)

    def exact_epochs(self, *folders):
        epochs, exact, wrong = audit(*folders)
        self(epochs == exact > 1, f"{exact} of {epochs} epochs had every sample exactly once")
        self(wrong == 0, f"{wrong} wrong hashes")

    def within(self, peak, limit):
        self(0 < peak <= limit, f"peak cache size {peak:,} of {limit:,} bytes")
