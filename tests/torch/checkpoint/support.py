import contextlib
import datetime
import importlib
import multiprocessing
import tempfile
import threading
import time
import traceback
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import safeclient
from safeclient.torch import CheckpointReader, CheckpointWriter
from safeclient.torch._checkpoint import lease, order
from tests.processes import DEADLINE, in_background
from tests.torch.checkpoint.features import collectives_option

URL = "s3://bucket/run/last"


def state(step):
    """In a group, "sharded" is split between the ranks."""
    whole = torch.arange(600.0).reshape(12, 50) + 1000 * step
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        whole = DTensor.from_local(whole.chunk(mesh.size())[dist.get_rank()], mesh, [Shard(0)])
    return {"sharded": whole, "model": {"bias": torch.full((3,), step)}, "step": step}


def save(step, url=URL, fetcher=None, use_collectives=True, **arguments):
    arguments |= collectives_option(use_collectives)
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
    keys = [key for _, key in scripted.objects.copy()]  # the server may be storing one
    return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))


def kinds(scripted, url=URL):
    return sorted(name.rpartition(".")[2] for name in files(scripted, url))


@contextlib.contextmanager
def on_another_machine(clock=0):
    """This process forgets what it has seen of any run, and saves with a clock that is off."""
    order._runs.get().clear()
    with (
        mock.patch.object(lease, "node_id", lambda: "another machine"),
        mock.patch.object(order, "time", mock.Mock(time=lambda: time.time() + clock)),
    ):
        yield
    order._runs.get().clear()


class Held:
    """A call in another thread, whose request of this number waits at the server for `finish`.

    With `answer_late`, the server also looks at its objects only then.
    """

    def __init__(self, scripted, number, call, *arguments, answer_late=False):
        def hold(request, reply):
            reached.set()
            self._released.wait(DEADLINE)
            if answer_late:
                vars(reply).update(vars(scripted.reply_to(request)))

        reached, self._released = threading.Event(), threading.Event()
        scripted.then(*[None] * number, hold)
        self._call = in_background(call, *arguments)
        while not (reached.wait(0.002) or self._call.done()):
            pass
        self.was_reached = reached.is_set()
        if not self.was_reached:
            scripted.forget()

    def finish(self, may_fail=False):
        self._released.set()
        with contextlib.suppress(*[safeclient.TransferError] * may_fail):
            return self._call.result(DEADLINE)
        return None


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
