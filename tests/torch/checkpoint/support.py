import contextlib
import datetime
import importlib
import multiprocessing
import tempfile
import traceback

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from safeclient.torch import CheckpointReader, CheckpointWriter
from tests.processes import DEADLINE

URL = "s3://bucket/run/last"


def state(step):
    """In a group, "sharded" is split between the ranks."""
    whole = torch.arange(600.0).reshape(12, 50) + 1000 * step
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        whole = DTensor.from_local(whole.chunk(mesh.size())[dist.get_rank()], mesh, [Shard(0)])
    return {"sharded": whole, "model": {"bias": torch.full((3,), step)}, "step": step}


def save(step, url=URL, fetcher=None, **arguments):
    return dcp.save(state(step), storage_writer=CheckpointWriter(url, fetcher), **arguments)


def load(url=URL, fetcher=None, reader=None):
    """The step that was saved, once all of the state is seen to be that step's."""
    loaded = state(-1)
    dcp.load(loaded, storage_reader=reader or CheckpointReader(url, fetcher))
    expected = state(loaded["step"])
    local = [
        getattr(each["sharded"], "_local_tensor", each["sharded"]) for each in (loaded, expected)
    ]
    assert torch.equal(*local), "a mix of steps"
    assert torch.equal(loaded["model"]["bias"], expected["model"]["bias"]), "a mix of steps"
    return loaded["step"]


def failure_of(action, *arguments, **named):
    """What torch has wrapped, or None."""
    try:
        action(*arguments, **named)
    except dcp.CheckpointException as error:
        while isinstance(error, dcp.CheckpointException):
            error = next(iter(error.failures.values()))[0]
        return error
    return None


def files(scripted, url=URL):
    prefix = url.removeprefix("s3://bucket/") + "/"
    return sorted(key.removeprefix(prefix) for _, key in scripted.objects if key.startswith(prefix))


def kinds(scripted, url=URL):
    return sorted(name.rpartition(".")[2] for name in files(scripted, url))


class Ranks(contextlib.AbstractContextManager):
    """Forked processes in a gloo group, which call `function()`."""

    def __init__(self, count, function):
        importlib.import_module("torch._dynamo")  # or each rank would, for seconds
        context, self._folder = multiprocessing.get_context("fork"), tempfile.TemporaryDirectory()
        self.processes, self._pipes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            self.processes.append(
                context.Process(target=self._run, args=(rank, count, function, theirs))
            )
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _run(self, rank, count, function, pipe):
        torch.set_num_threads(1)
        dist.init_process_group(
            "gloo",
            f"file://{self._folder.name}/store",
            datetime.timedelta(seconds=DEADLINE),
            count,
            rank,
        )
        try:
            pipe.send((function(), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
        else:
            pipe.poll(DEADLINE)  # a rank that left early would break the others' last collective

    def outcomes(self):
        found = []
        for pipe in self._pipes:
            assert pipe.poll(DEADLINE * 2), "a rank hangs"
            try:
                found.append(pipe.recv())
            except (EOFError, ConnectionError):
                found.append((None, "killed"))
        return found

    def __exit__(self, *exception):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            with contextlib.suppress(OSError):
                pipe.send(None)
            process.join(5)
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()


def on_ranks(count, function):
    with Ranks(count, function) as ranks:
        results, errors = zip(*ranks.outcomes(), strict=True)
    assert not any(errors), "\n".join(filter(None, errors))
    return list(results)
