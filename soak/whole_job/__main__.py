"""Lightning with FSDP on two nodes, through kills, suspends and the bad network."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path

from soak import _runs
from soak._bad_network import bad_store
from soak.whole_job import audit, clips, mishaps, plan
from soak.whole_job.checkpoint_audit import CheckpointAudit
from soak.whole_job.life import PATIENCE, JobFailed, Life
from testbed.disk import PeakSize

MINUTES = {"s3": 12, "gcs": 3, "azure": 3}
LOADERS = {"s3": "streaming", "gcs": "torchdata", "azure": "streaming"}
LONG_RUN_MINUTES = 6  # a shorter one has time for fewer mishaps


def live_through_mishaps(check, start, checkpoints, minutes):
    """The kills come first, which leaves one long life in which to judge memory."""
    lives, started, is_long = [], time.time(), minutes >= LONG_RUN_MINUTES

    for kill in mishaps.KILLS if is_long else mishaps.FEW_KILLS:
        with start() as life:
            lives.append(life)
            mishaps.befall(kill, life, started)
            life.wait_for_the_end()  # what is left of the job must not hang
        checkpoints.load_listed()
    until = max(started + 60 * minutes, time.time() + 30 * minutes)
    with start(f"--until={until}") as life:
        lives.append(life)
        for suspend in mishaps.SUSPENDS if is_long else mishaps.SUSPENDS[:1]:
            mishaps.befall(suspend, life, started)
        statuses = life.wait_for_the_end(max(until - time.time(), 0) + PATIENCE)
    if any(statuses):
        raise JobFailed(f"the nodes ended with {statuses}\n{life.last_words()}")
    check(True, f"the job ended well after {time.time() - started:.0f} s")
    return lives


def soak(check, store, arguments, scratch, sizes):
    folder, loader = (arguments.keep or scratch) / store, arguments.loader or LOADERS[store]
    print(f"\n{store}, with {loader}'s loader", flush=True)
    minutes = arguments.minutes or MINUTES[store]
    limit = sum(map(audit.on_disk, sizes)) // plan.NODES // 2
    disks = [folder / f"disk{node}" for node in range(plan.NODES)]
    numbers, downloads = itertools.count(), []

    def start(*extra):
        options = [root, f"--loader={loader}", *extra, *["--careless"] * arguments.careless]
        limits = [limit * 3 // 2, limit // 2] if arguments.careless else [limit] * plan.NODES
        own = zip(disks, limits, strict=True)
        by_node = [[*options, f"--disk={disk}", f"--limit={size}"] for disk, size in own]
        return Life(folder / f"life{next(numbers)}", "soak.whole_job.job", by_node)

    def note_download(request):
        # fake-gcs-server answers a check of a cached clip with the clip, where GCS sends a 304.
        is_a_check = "ifGenerationNotMatch" in request.target
        if request.method == "GET" and request.key.endswith(".mp4") and not is_a_check:
            downloads.append(request.key)

    with contextlib.ExitStack() as stack:
        root, spoiler = stack.enter_context(bad_store(store, scratch / "servers"))
        clips.upload(scratch / "data", root)
        spoiler.counts.clear()
        spoiler.on_served = note_download
        peaks = [stack.enter_context(PeakSize(disk / "clips", interval=0.5)) for disk in disks]
        with CheckpointAudit(f"{root}run") as checkpoints:
            lives = live_through_mishaps(check, start, checkpoints, minutes)
        if arguments.careless:
            checkpoints.damage_oldest()
        checkpoints.load_listed()
        checkpoints.report(check, lives)
    audit.faults(check, spoiler)
    audit.samples(check, lives)
    audit.pauses(check, lives)
    for size in peaks:
        check.within(size.peak, limit)
    # A kill costs what was fetched ahead, which only a long run makes up for.
    audit.hits(check, lives if minutes >= LONG_RUN_MINUTES else lives[-1:], sizes, limit)
    audit.downloads(check, lives[-1], len(downloads))
    audit.memory(check, lives[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=MINUTES, default=list(MINUTES))
    parser.add_argument("--minutes", type=float, help=f"for each store (default: {MINUTES})")
    parser.add_argument("--loader", choices=set(LOADERS.values()), help=f"(default: {LOADERS})")
    parser.add_argument("--keep", type=Path, help="a new folder for journals and recordings")
    parser.add_argument("--careless", action="store_true", help="plant faults, to see checks fail")
    arguments, check = parser.parse_args(), _runs.Checks()
    with tempfile.TemporaryDirectory() as name:
        sizes = clips.write(Path(name) / "data")
        for store in arguments.stores:
            try:
                soak(check, store, arguments, Path(name), sizes)
            except JobFailed as failure:
                check(False, failure)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
