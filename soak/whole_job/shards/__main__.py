"""A `Loader` of five formats on one to three nodes, in a run that is moved and gets new data."""

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import safeclient
from soak import _runs
from soak._bad_network import bad_store
from soak.whole_job import audit, journal, mishaps, plan
from soak.whole_job.life import PATIENCE, JobFailed, Life
from soak.whole_job.shards import data
from testbed.disk import PeakSize

MOST_NODES = 3
LIMIT = data.SIZE // 3  # of each node's cache


class Run:
    """Where the run is kept, which data it has, and its lives so far."""

    def __init__(self, folder, root, options):
        self.folder, self.root, self.options = folder, root, options
        self.fetcher, self.started = safeclient.Fetcher(), time.time()
        self.lives, self.edition = [], None

    def generate_data(self, edition):
        self.edition = edition
        with tempfile.TemporaryDirectory() as name:
            data.write(Path(name), self.edition)
            self.fetcher.sync(name, f"{self.root}data/")
        print(f"     edition {self.edition} of the data is written", flush=True)

    def move(self, root):
        self.fetcher.sync(self.root, root)
        self.fetcher.delete([each.url for each in self.fetcher.list(self.root)])
        self.root = root
        print("     the data and the checkpoints are moved", flush=True)

    def start(self, nodes, *extra):
        print(f"     starting on {nodes} node{'s' * (nodes > 1)}", flush=True)
        options = [self.root, f"--limit={LIMIT}", *self.options, *extra]
        by_node = [[*options, f"--disk={self.folder}/disk{node}"] for node in range(nodes)]
        life = Life(self.folder / f"life{len(self.lives)}", "soak.whole_job.shards.job", by_node)
        life.edition = self.edition
        self.lives.append(life)
        return life

    def train_until(self, kill, nodes):
        with self.start(nodes) as life:
            mishaps.befall(kill, life, self.started)
            life.wait_for_the_end()  # what is left of the job must not hang


def live(check, run, new_root, minutes):
    """Gives the lives that trained. The last is long, since Arrow's allocator fills for minutes."""
    run.generate_data(edition=1)
    run.train_until(mishaps.kill_in_a_save, nodes=2)
    run.train_until(mishaps.kill_a_worker, nodes=3)
    run.move(new_root)
    run.train_until(mishaps.kill_after_an_epoch, nodes=1)
    run.generate_data(edition=2)  # between epochs, data may change
    run.train_until(mishaps.kill_a_worker, nodes=2)
    run.generate_data(edition=3)
    with run.start(1, "--until=0") as refused:
        statuses = refused.wait_for_the_end()
    was_refused = all(statuses) and "saved for other data" in refused.last_words()
    check(was_refused and not whole_steps(refused), "data that changed in mid-epoch was refused")
    run.generate_data(edition=2)
    until = time.time() + 60 * minutes
    with run.start(2, f"--until={until}") as life:
        for suspend in mishaps.SUSPENDS:
            mishaps.befall(suspend, life, run.started)
        statuses = life.wait_for_the_end(max(until - time.time(), 0) + PATIENCE)
    if any(statuses):
        raise JobFailed(f"the nodes ended with {statuses}\n{life.last_words()}")
    check(True, f"the job ended well after {time.time() - run.started:.0f} s")
    return [life for life in run.lives if life is not refused]


def whole_steps(life):
    """Each step that all the ranks began, as one step of the global batch."""
    by_rank = [journal.events(folder, "step") for folder in life.folders]
    return [
        parts[0]
        | {
            "ids": sorted(number for part in parts for number in part["ids"]),
            "loss": statistics.mean(part["loss"] for part in parts),
        }
        for parts in zip(*by_rank, strict=False)
    ]


def is_repeat(lost, again):
    """Another number of ranks adds the same losses in another order."""
    same_samples = lost["ids"] == again.get("ids")
    return same_samples and math.isclose(lost["loss"], again["loss"], rel_tol=1e-5)


def audit_samples(check, lives):
    kept, repeats = audit.history(lives, whole_steps)
    audit.exact_epochs(check, kept, data.SAMPLES)
    same = sum(is_repeat(*pair) for pair in repeats)
    statement = (
        f"{same} of {len(repeats)} steps that were taken again had the same samples and loss"
    )
    check(0 < same == len(repeats), statement)
    wrong = stale = 0
    for life in lives:
        for step in (step for folder in life.folders for step in journal.events(folder, "step")):
            wrong += step["wrong"]
            stale += sum(edition != life.edition for edition in step["editions"])
    check(not wrong, f"{wrong} samples had wrong bytes")
    check(not stale, f"{stale} samples were of another edition")


def soak(check, arguments, scratch):
    folder = arguments.keep or scratch
    caches = [folder / f"disk{node}/cache" for node in range(MOST_NODES)]
    with contextlib.ExitStack() as stack:
        root, spoiler = stack.enter_context(bad_store("s3", scratch / "servers"))
        peaks = [stack.enter_context(PeakSize(cache, interval=0.5)) for cache in caches]
        run = Run(folder, f"{root}first/", ["--careless"] * arguments.careless)
        lives = live(check, run, f"{root}moved/", arguments.minutes)
        saved = {each.url.rpartition("/")[0] for each in run.fetcher.list(f"{run.root}run/")}
        left = len(list(run.fetcher.list(f"{root}first/")))
    check(len(saved) == plan.KEEP, f"pruning left {len(saved)} checkpoints")
    check(not left, f"{left} objects were written to the old place after the move")
    audit.faults(check, spoiler)
    audit_samples(check, lives)
    audit.pauses(check, lives)
    for size in peaks:
        check.within(size.peak, LIMIT)
    audit.memory(check, lives[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=12, help="of the last life (default: 12)")
    parser.add_argument("--keep", type=Path, help="a new folder for journals and recordings")
    parser.add_argument("--careless", action="store_true", help="plant a fault, to see checks fail")
    arguments, check = parser.parse_args(), _runs.Checks()
    with tempfile.TemporaryDirectory() as name:
        try:
            soak(check, arguments, Path(name))
        except JobFailed as failure:
            check(False, failure)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
