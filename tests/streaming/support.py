"""Datasets to read, processes to read them in, and a measure of the disk they take."""

import atexit
import contextlib
import faulthandler
import itertools
import multiprocessing.forkserver
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import streaming
import torch.utils.data

from testbed.disk import size_on_disk
from testbed.environment import reserve_port
from tests.processes import save_coverage

FORK = multiprocessing.get_context("fork")
PATIENCE = 60
RECORD = ".safeclient-versions.jsonl"
_STOCK_PREFIXES = itertools.count(0, 20)


def keep_stock_apart():
    """Stock datasets take the first free shared memory, and so collide with jobs beside them."""
    first = 10**6 + 10_000 * os.getpid() + next(_STOCK_PREFIXES)
    streaming.base.shared.prefix._each_prefix_int = lambda: itertools.count(first)


def first_in_short(*cases):
    """Parameters for a test, of which all but the first are left to `make test-long`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases[1:]]
    return [cases[0], *(pytest.param(*row, marks=pytest.mark.long) for row in rows)]


def text_of(number):
    return random.Random(number).randbytes(200).hex()


def write_shards(folder, count=200, writer="MDSWriter", first=0, size_limit=4096, **options):
    """About nine samples to a shard."""
    columns = {"id": "int", "text": "str"}
    write = getattr(streaming, writer)
    with write(out=str(folder), columns=columns, size_limit=size_limit, **options) as out:
        for number in range(first, first + count):
            out.write({"id": number, "text": text_of(number)})
    return str(folder)


def content_of(number, size=4000):
    return random.Random(number).randbytes(size)


def write_files(folder, count=120, size=4000, size_limit=1024):
    """Shards in `index`, naming one file each in `files`."""
    (folder / "files").mkdir(parents=True)
    columns = {"id": "int", "content_path": "str"}
    with streaming.MDSWriter(
        out=str(folder / "index"), columns=columns, size_limit=size_limit
    ) as out:
        for number in range(count):
            out.write({"id": number, "content_path": f"{number}.bin"})
            (folder / "files" / f"{number}.bin").write_bytes(content_of(number, size))
    return folder


def file_arguments(source, local):
    return {
        "remote": f"{source}/index",
        "extra_remote": f"{source}/files",
        "local": f"{local}/index",
        "extra_local": f"{local}/files",
        "num_canonical_nodes": 1,  # WebVid's default of 64 pads small datasets with repeats
    }


def serve(scripted, folder, prefix="data"):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        scripted.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    return f"s3://bucket/{prefix}"


def requests_for(scripted, ending):
    return sum(request.key.endswith(ending) for request in scripted.requests)


def keys_asked(scripted, ending):
    return {request.key for request in list(scripted.requests) if request.key.endswith(ending)}


def loader(dataset, workers=2, batch_size=4, **options):
    if workers:
        options = {"timeout": 3 * PATIENCE, "multiprocessing_context": "fork"} | options
    return torch.utils.data.DataLoader(
        dataset, batch_size=batch_size, num_workers=workers, collate_fn=list, **options
    )


def epoch(batches):
    try:
        return [sample for batch in batches for sample in batch]
    except Exception as error:
        # Left in a cycle with the error, the loader would take seconds to collect in a later test.
        traceback.clear_frames(error.__traceback__)
        raise


def ids(samples):
    return [sample["id"] for sample in samples]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


class Child:
    """A function in a process that leads a group of its own, and is killed on leaving."""

    def __init__(self, function, *arguments, context=FORK):
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=self._run, args=(theirs, function, arguments))
        self.process.start()
        with contextlib.suppress(PermissionError):  # after an exec, only the child may do it
            os.setpgid(self.process.pid, self.process.pid)

    @staticmethod
    def _run(pipe, function, arguments):
        os.setpgid(0, 0)
        threading.Thread(target=Child._end_with_parent, daemon=True).start()
        faulthandler.register(signal.SIGPWR, sys.__stderr__)
        atexit._clear()
        multiprocessing.forkserver._forkserver.__init__()  # an inherited one is not our child
        try:
            outcome = True, function(*arguments)
        except BaseException:
            outcome = False, traceback.format_exc()
        atexit._run_exitfuncs()  # which free a stock dataset's shared memory
        save_coverage()
        pipe.send(outcome)

    @staticmethod
    def _end_with_parent():
        multiprocessing.parent_process().join()
        os.killpg(0, signal.SIGKILL)

    def result(self, seconds=3 * PATIENCE):
        if not self._pipe.poll(seconds):
            os.killpg(self.process.pid, signal.SIGPWR)  # each of its processes prints its stacks
            self._pipe.poll(1)
            raise AssertionError("the child hangs")
        succeeded, value = self._pipe.recv()
        assert succeeded, value
        return value

    def kill(self):
        if self.process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # a spawned child may have no group yet
        self.process.join(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def in_child(function, *arguments, seconds=3 * PATIENCE):
    with Child(function, *arguments) as child:
        return child.result(seconds)


def torchrun_variables(rank, ranks, per_node):
    return {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
    }


def on_ranks(function, ranks=2, per_node=2, variables=torchrun_variables, group=True):
    """Call `function(rank)` in each process of a job, on gloo if `group`. Returns the results."""
    port = reserve_port()

    def run(rank):
        os.environ.update({k: str(v) for k, v in variables(rank, ranks, per_node).items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if group:
            torch.distributed.init_process_group("gloo", rank=rank, world_size=ranks)
        result = function(rank)
        everyone.wait(PATIENCE)
        return result

    everyone = FORK.Barrier(ranks)
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(run, rank)) for rank in range(ranks)]
        return [child.result() for child in children]


def disk_use(folder):
    """In lengths, as `cache_limit` counts."""
    return size_on_disk(folder, block=1)
