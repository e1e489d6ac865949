"""A model of 1 GiB into tensors on the slow link, beside Run:ai's streamer, s5cmd and rclone.

python -m benchmarks.model_folder

Each turn starts with torch imported and nothing on the disk, and ends once every tensor has been
read. Each peer first tries several settings, and then races with its best.
"""

import functools
import gc
import os
import resource
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import runai_model_streamer as runai
import safetensors.torch
import torch

from benchmarks._harness import in_fresh_process, report, run_parts, show
from benchmarks.sync import PEERS, rclone_options, warm_memory
from safeclient import Cache, S3Fetcher
from testbed.environment import isolate
from testbed.slow_link import slow_link

MIB = 2**20
SHARDS, TENSORS, TENSOR_SIZE = 4, 32, 8 * MIB
URL = "s3://bucket/model/"
ROUNDS = 3


def make_model(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_bytes(os.urandom(2 * MIB))
    total = 0
    for shard in range(SHARDS):
        tensors = {
            f"{shard}.{number}": torch.randint(2**62, [TENSOR_SIZE // 8]).view(torch.bfloat16)
            for number in range(TENSORS)
        }
        safetensors.torch.save_file(tensors, folder / f"model-{shard}.safetensors")
        total += sum_of(tensors)
    return total


def sum_of(tensors):
    """safetensors only maps a file, so a tensor counts as loaded once it has been read."""
    return sum(int(each.view(torch.int64).sum()) for each in tensors.values())


def load(folder):
    files = map(safetensors.torch.load_file, Path(folder).glob("*.safetensors"))
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def ours(disk):
    with S3Fetcher(cache=Cache(disk, "2gb")).local_dir(URL) as path:
        return load(path)


def streamer(concurrency, chunk, disk):
    """It is given the names, which spares it a listing, and it skips the small files."""
    os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(concurrency)
    os.environ["RUNAI_STREAMER_CHUNK_BYTESIZE"] = str(chunk * MIB)
    with runai.SafetensorsStreamer() as stream:
        stream.stream_files([f"{URL}model-{shard}.safetensors" for shard in range(SHARDS)])
        return dict(stream.get_tensors())


def s5cmd(concurrency, part, disk):
    options = ["--log=error", f"--endpoint-url={os.environ['AWS_ENDPOINT_URL']}", "cp"]
    options += [f"--concurrency={concurrency}", f"--part-size={part}"]
    subprocess.run([PEERS / "s5cmd", *options, f"{URL}*", f"{disk}/"], check=True, timeout=60)
    return load(disk)


def rclone(concurrency, part, disk):
    options = [*rclone_options(os.environ["AWS_ENDPOINT_URL"]), "--ignore-checksum"]
    options += [f"--multi-thread-streams={concurrency}", f"--multi-thread-chunk-size={part}M"]
    options += ["--multi-thread-cutoff=16M", "--multi-thread-write-buffer-size=1M"]
    command = [PEERS / "rclone", "copy", *options, URL.replace("s3://", ":s3:"), disk]
    subprocess.run(command, check=True, timeout=60)
    return load(disk)


# Requests at once, and the MiB in each.
SETTINGS = {
    "Run:ai's streamer": (streamer, [(8, 8), (4, 16), (16, 16), (8, 32)]),
    "s5cmd": (s5cmd, [(8, 32), (16, 16), (32, 8)]),
    "rclone": (rclone, [(8, 32), (16, 16), (32, 8)]),
}


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def one_turn(contestant, disk, expected):
    """Seconds on the clock, and of CPU."""

    def run():
        began, cpu = time.perf_counter(), cpu_seconds()
        assert sum_of(contestant(disk)) == expected
        return time.perf_counter() - began, cpu_seconds() - cpu

    shutil.rmtree(disk, ignore_errors=True)
    warm_memory()
    return in_fresh_process(run, 60)


def model(folder):
    torch.set_num_threads(1)  # its pool would not survive the forks
    expected = make_model(folder / "store/model")
    os.sync()
    gc.freeze()  # or a fork's first collection would copy all of torch's objects
    turn = functools.partial(one_turn, disk=folder / "disk", expected=expected)
    with slow_link(folder / "store") as endpoint:
        isolate(endpoint)
        os.environ.update(AWS_REGION="us-east-1", RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = "http://127.0.0.1:9"
        contestants = {"safeclient": ours}
        turn(ours)  # the server's first reads of its files
        for name, (peer, settings) in SETTINGS.items():
            best = min(settings, key=lambda each, peer=peer: turn(functools.partial(peer, *each)))
            contestants[f"{name}, {best[0]} x {best[1]}"] = functools.partial(peer, *best)
        rounds = [{name: turn(each) for name, each in contestants.items()} for _ in range(ROUNDS)]
        turn(ours)
        again = in_fresh_process(lambda: _seconds(lambda: sum_of(ours(folder / "disk"))))
    seconds, cpu = (
        {name: statistics.median(each[name][at] for each in rounds) for name in contestants}
        for at in (0, 1)
    )
    figures = seconds | {"safeclient, the next job": again}
    show("1 GiB into tensors, ms", {name: 1000 * each for name, each in figures.items()})
    detail = "CPU seconds: " + "; ".join(f"{name} {each:.2f}" for name, each in cpu.items())
    own = seconds.pop("safeclient")
    return report("the best peer / ours", min(seconds.values()) / own, detail, 1.3)


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    run_parts(model)
