"""`safeclient sync` beside s5cmd and rclone, on the slow link: up, again, down and again.

python -m benchmarks.sync [small] [large]

Each time is that of the whole command, its start included. The target is the better peer at its
fastest. On a second run those settings go by size and time, and so miss an edit that keeps both.
So rclone also runs with --checksum, which like ours compares contents. s5cmd has no such setting.
"""

import contextlib
import filecmp
import hashlib
import mmap
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import safeclient
from benchmarks._harness import report, run_parts, show
from testbed import scripted_writes
from testbed.environment import isolate
from testbed.slow_link import slow_link

PEERS = Path(__file__).parents[1] / ".tools/sync-peers/bin"
MIB = 2**20
STEPS = "up", "up again", "down", "down again"


def ours(source, destination, endpoint):
    return [sys.executable, "-m", "safeclient", "sync", source, destination]


def s5cmd(source, destination, endpoint):
    source += "*" if "://" in source else ""
    options = ["--log=error", f"--endpoint-url={endpoint}"]
    return [PEERS / "s5cmd", *options, "sync", "--concurrency=16", source, destination]


def rclone_options(endpoint):
    """With its own advice for speed: by default it moves four files at a time."""
    options = ["--quiet", "--config=", "--s3-provider=Other", f"--s3-endpoint={endpoint}"]
    options += ["--s3-env-auth", "--s3-list-version=2", "--s3-no-check-bucket", "--s3-no-head"]
    options += ["--transfers=128", "--checkers=128", "--s3-upload-concurrency=16", "--fast-list"]
    return [*options, "--use-server-modtime"]


def rclone(source, destination, endpoint):
    options = [*rclone_options(endpoint), "--update", "--ignore-checksum", "--s3-disable-checksum"]
    places = (each.replace("s3://", ":s3:") for each in (source, destination))
    return [PEERS / "rclone", "copy", *options, *places]


def rclone_by_checksum(source, destination, endpoint):
    places = (each.replace("s3://", ":s3:") for each in (source, destination))
    return [PEERS / "rclone", "copy", *rclone_options(endpoint), "--checksum", *places]


CHECKING = "rclone --checksum"
TOOLS = {"safeclient": ours, "s5cmd": s5cmd, "rclone": rclone, CHECKING: rclone_by_checksum}


def digests(body, usual=scripted_writes._digests):
    """A small object's ETag is its MD5, as on S3."""
    crc, etag = usual(body)
    return crc, f'"{hashlib.md5(body).hexdigest()}"' if len(body) <= MIB else etag


@contextlib.contextmanager
def empty_bucket(folder):
    with mock.patch.object(scripted_writes, "_digests", digests), slow_link(folder / "none") as url:
        isolate(url)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        os.environ["AWS_REGION"] = "us-east-1"  # or s5cmd asks the bucket
        yield url


def warm_memory():
    """A virtual machine gives free pages back to its host, and whoever next uses them pays."""
    mmap.mmap(-1, 2048 * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def timed(command):
    """Seconds on the clock, and of CPU."""
    warm_memory()
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=120)
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def one_turn(tool, folder, names):
    source, url, copy = f"{folder}/source/", "s3://bucket/data/", f"{folder}/copy/"
    with empty_bucket(folder) as endpoint:
        pairs = [(source, url)] * 2 + [(url, copy)] * 2
        figures = [timed(tool(*pair, endpoint)) for pair in pairs]
        assert len(list(safeclient.S3Fetcher().list(url))) == len(names)
    assert filecmp.cmpfiles(source, copy, names, shallow=False)[0] == names
    shutil.rmtree(copy)
    return dict(zip(STEPS, figures, strict=True))


def race(title, folder, count, size, rounds):
    names = [f"{number % 100}/{number}.bin" for number in range(count)]
    for name in names:
        (path := folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(size))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    timed([*ours("", "", "")[:-2], "--help"])
    os.sync()
    time.sleep(2)  # a file that was written just now is compared again, as it may still change
    turns = [
        {name: one_turn(tool, folder, names) for name, tool in TOOLS.items()} for _ in range(rounds)
    ]
    met = []
    for step in STEPS:
        seconds, cpu = (
            {name: statistics.median(each[name][step][at] for each in turns) for name in TOOLS}
            for at in (0, 1)
        )
        show(f"{title}, {step}, ms", {name: 1000 * each for name, each in seconds.items()})
        ratio = min(seconds["s5cmd"], seconds["rclone"]) / seconds["safeclient"]
        detail = "CPU seconds: " + ", ".join(f"{name} {each:.2f}" for name, each in cpu.items())
        detail = f"{CHECKING} / ours: {seconds[CHECKING] / seconds['safeclient']:.2f}; {detail}"
        met.append(report("the better peer / ours", ratio, detail, 1))
    return all(met)


def small(folder):
    return race("10,000 files of 8 KiB", folder, 10_000, 8 * 1024, rounds=1)


def large(folder):
    return race("4 files of 256 MiB", folder, 4, 256 * MIB, rounds=3)


if __name__ == "__main__":
    run_parts(small, large)
