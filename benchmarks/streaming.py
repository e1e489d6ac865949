"""safeclient.streaming against mosaicml-streaming's own classes, on the slow link.

python -m benchmarks.streaming [files] [videos] [shards] [disk] [epochs] [rerun]
"""

import argparse
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import psutil
import streaming
from streaming.multimodal import StreamingOutsideGIWebVid

import safeclient.streaming as ours
from benchmarks._harness import report, show
from testbed import faults
from testbed.disk import PeakSize
from testbed.environment import isolate
from testbed.scripted import ScriptedS3
from testbed.slow_link import slow_link
from tests.streaming.support import (
    file_arguments,
    in_child,
    keep_stock_apart,
    loader,
    on_ranks,
    serve,
    write_files,
)

KIB, MIB = 2**10, 2**20
ROUNDS = 3
URL = "s3://bucket"


def in_turns(scratch, *contestants, rounds=ROUNDS):
    """The results of each contestant, run in a new process on an empty folder in every round."""
    results = [[] for _ in contestants]
    for _ in range(rounds):
        for contestant, found in zip(contestants, results, strict=True):
            keep_stock_apart()
            local = tempfile.mkdtemp(dir=scratch)
            found.append(in_child(contestant, local, seconds=300))
            shutil.rmtree(local)
    return results


def medians(results):
    return [statistics.median(found) for found in results]


def without_its_socket(dataset):
    """Spare a stock dataset its stall: forked workers would share the parent's connection."""
    for stream in dataset.streams:
        stream._downloader.clean_up()
    return dataset


def samples_per_second(batches, most=None):
    start = time.perf_counter()
    count = 0
    for batch in itertools.islice(batches, most):
        count += len(batch)
        end = time.perf_counter()
    return count / (end - start)


def write_shards(folder, shards, shard_size):
    data = random.Random(0).randbytes(100 * KIB)
    with streaming.MDSWriter(out=str(folder), columns={"x": "bytes"}, size_limit=shard_size) as out:
        for _ in range(shards * (shard_size // (len(data) + 100))):
            out.write({"x": data})


def files(source, scratch):
    count = 3200
    write_files(source, count, 100 * KIB, size_limit=MIB)
    order = {"batch_size": 16, "shuffle": True}

    def stock(local):
        dataset = StreamingOutsideGIWebVid(**file_arguments(URL, local), **order)
        return samples_per_second(loader(without_its_socket(dataset), 2, 16), most=14)

    def safe(local):
        limit = count * 100 * KIB // 5
        dataset = ours.StreamingFileDataset(
            **file_arguments(URL, local), **order, extra_cache_limit=limit
        )
        return samples_per_second(loader(dataset, 2, 16))

    yield
    theirs, mine = medians(in_turns(scratch, stock, safe))
    rates = {"safeclient": mine, "StreamingOutsideGIWebVid": theirs}
    show("Per-sample files of 100 KiB, samples a second", rates, panel="streaming")
    yield report("100 KiB files, times stock", mine / theirs, at_least=25)


def peak_memory():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * KIB


class StockVideos(StreamingOutsideGIWebVid):
    def get_item(self, index):
        super().get_item(index)
        return peak_memory()


def decode(sample):
    with open(sample["content"], "rb", buffering=0) as video:
        piece = bytearray(MIB)
        while video.readinto(piece):
            pass
    return peak_memory()


def videos(source, scratch):
    count = 20
    for size in (20, 200):
        folder = write_files(source / str(size), count, 0)
        (folder / "video").write_bytes(random.Random(0).randbytes(size * MIB))
        for path in list((folder / "files").iterdir()):
            path.unlink()
            path.hardlink_to(folder / "video")

    def read(dataset, most=None):
        start, peaks = time.perf_counter(), []
        for batch in itertools.islice(loader(dataset, 2, 1), most):
            peaks += batch
            rate = len(peaks) / (time.perf_counter() - start)
        return rate, max(peaks) / MIB

    def stock(size):
        return lambda local: read(
            without_its_socket(StockVideos(**file_arguments(f"{URL}/{size}", local), batch_size=1)),
            most=4,
        )

    def safe(size):
        return lambda local: read(
            ours.StreamingFileDataset(
                **file_arguments(f"{URL}/{size}", local),
                batch_size=1,
                extra_cache_limit=count * size * MIB // 5,
                transform=decode,
                as_paths=True,
            )
        )

    yield
    large = in_turns(scratch, stock(200), safe(200), rounds=2)
    small = in_turns(scratch, stock(20), safe(20), rounds=1)
    theirs, mine = medians([[rate * 200 for rate, _ in found] for found in large])
    detail = f"{mine:.0f} against {theirs:.0f} MiB/s"
    yield report("200 MiB videos, times stock", mine / theirs, detail, at_least=3)
    theirs, mine = (big[0][1] - little[0][1] for big, little in zip(large, small, strict=True))
    name = "a worker's extra MiB at 200 MiB files, over 20 MiB ones"
    yield report(name, mine, f"stock: {theirs:.0f}", at_most=20)


def shards(source, scratch):
    write_shards(source, 4, 64 * MIB)

    def measure(dataset):
        batches = loader(dataset, 2, 16)
        start = time.perf_counter()
        arrivals = [time.perf_counter() - start for _ in batches]
        warm = max(samples_per_second(batches) for _ in range(3))
        return arrivals[0], arrivals[-1], warm

    def stock(local):
        dataset = streaming.StreamingDataset(remote=URL, local=local, batch_size=16)
        return measure(without_its_socket(dataset))

    def safe(local):
        return measure(ours.StreamingDataset(remote=URL, local=local, batch_size=16))

    yield
    theirs, mine = (medians(zip(*found, strict=True)) for found in in_turns(scratch, stock, safe))
    detail = f"{mine[0]:.2f} against {theirs[0]:.2f} s"
    yield report("64 MiB shards, first batch sooner", theirs[0] / mine[0], detail, at_least=2)
    detail = f"{mine[1]:.2f} against {theirs[1]:.2f} s"
    yield report("64 MiB shards, cold epoch sooner", theirs[1] / mine[1], detail, at_least=1)
    detail = f"{mine[2]:.0f} against {theirs[2]:.0f} samples/s"
    yield report("64 MiB shards, warm epoch", mine[2] / theirs[2], detail, at_least=0.95)


def disk(source, scratch):
    write_shards(source / "shards", 24, 2 * MIB)
    write_files(source, 640, 100 * KIB, size_limit=MIB)

    def peak(make, limit, arguments):
        def run(local):
            dataset = make(**arguments(local), cache_limit=limit, batch_size=16)
            if not isinstance(dataset, ours.StreamingDataset):
                without_its_socket(dataset)
            with PeakSize(local, interval=0.002, block=1) as watched:
                samples_per_second(loader(dataset, 8, 16))
            return watched.peak / limit

        return run

    def of_shards(local):
        return {"remote": f"{URL}/shards", "local": local}

    def of_files(local):
        return file_arguments(URL, local)

    yield
    for name, stock, safe, limit, arguments in [
        ("shards", streaming.StreamingDataset, ours.StreamingDataset, 48 * MIB // 5, of_shards),
        ("files", StreamingOutsideGIWebVid, ours.StreamingFileDataset, 64000 * KIB // 5, of_files),
    ]:
        contestants = [peak(make, limit, arguments) for make in (stock, safe)]
        theirs, mine = map(max, in_turns(scratch, *contestants, rounds=1))
        name = f"peak disk over the limit, eight workers, {name}"
        yield report(name, mine, f"stock: {theirs:.2f}", at_most=1)


def epochs(source, scratch):
    count = 640
    write_files(source, count, 100 * KIB, size_limit=4 * KIB)

    def run(local):
        dataset = ours.StreamingFileDataset(
            **file_arguments(URL, local),
            batch_size=16,
            shuffle=True,
            extra_cache_limit=count * 100 * KIB // 5,
        )
        batches, marks = loader(dataset, 2, 16, persistent_workers=True), []
        for _ in range(50):
            samples_per_second(batches)
            family = [psutil.Process(), *psutil.Process().children()]
            marks.append(
                (
                    sum(each.memory_full_info().uss for each in family) / MIB,
                    sum(each.num_threads() for each in family),
                    sum(each.num_fds() for each in family),
                )
            )
        return medians(zip(*marks[10:20], strict=True)), medians(zip(*marks[40:], strict=True))

    yield
    early, late = in_turns(scratch, run, rounds=1)[0][0]
    for name, before, after in zip(["MiB", "threads", "descriptors"], early, late, strict=True):
        detail = f"{before:.0f} in epochs 11-20, {after:.0f} in 41-50"
        yield report(f"growth of {name} over 50 epochs", after / before, detail, at_most=1.1)


def rerun(source, scratch):
    """Counted at a server of its own, since the slow link keeps no record of its requests."""
    count = 200
    write_shards(source, count, 256 * KIB)
    replies = []

    def refuse_listings(request, reply):
        if "list-type" in request.query:
            faults.error(403, "AccessDenied")(request, reply)

    def note(request, reply):
        replies.append(len(reply.body) if request.key else 0)

    def job(rank):
        dataset = ours.StreamingDataset(remote=url, local=local, batch_size=2)
        return [samples_per_second(loader(dataset, 2, 2)) for _ in range(2)]

    yield
    with ScriptedS3() as server:
        isolate(server.endpoint)
        url = serve(server, source)
        # Without the right to list: the refused listing, and then the index and each shard once.
        for fault, role, most in (None, "", 1), (refuse_listings, ", no listing", count + 2):
            server.always(fault, note)
            local = tempfile.mkdtemp(dir=scratch)
            on_ranks(job)
            replies.clear()
            on_ranks(job)
            name = f"a second job on {count} unchanged shards{role}"
            detail = "two ranks of two workers, two epochs"
            yield report(f"{name}, requests", len(replies), detail, at_most=most)
            yield report(f"{name}, bytes of objects", sum(replies), at_most=0)


PARTS = {part.__name__: part for part in (files, videos, shards, disk, epochs, rerun)}


def run(part):
    """A part writes its data, yields once, and then yields whether it met each target."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch("tempfile.tempdir", scratch):
        steps = part(Path(scratch, "source"), scratch)
        next(steps)
        os.sync()
        with slow_link(Path(scratch, "source")) as endpoint:
            isolate(endpoint)
            return all(list(steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS])
    warnings.filterwarnings("ignore", "This DataLoader|The shard cache")
    results = [run(PARTS[name]) for name in parser.parse_args().parts or PARTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
