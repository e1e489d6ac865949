"""Checkpoints and the Loader with a CUDA device. One is enough, and `make soak` does not need it.

python -m soak.gpu_checkpoints [CHECK ...]
"""

import datetime
import functools
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import safeclient
from safeclient.torch import CheckpointReader, CheckpointWriter, Loader, ShardDataset
from testbed.environment import isolate
from testbed.slow_link import slow_link

MIB = 2**20
URL = "s3://bucket/run"

warnings.simplefilter("ignore")


def model(seed, layers=10):
    """48 MiB a layer, and tensors of odd kinds."""
    torch.manual_seed(seed)
    rand = functools.partial(torch.rand, device="cuda")
    sizes = [12 * MIB, 4 * MIB, 16 * MIB, 16 * MIB, 4096, 4096]
    return {
        **{f"{n}.{at}": rand(size // 4) for n in range(layers) for at, size in enumerate(sizes)},
        "view": rand(100, 100)[5:7, ::10],
        "turned": rand(30, 40).T,
        "empty": rand(0, 3),
        "scalar": rand(()),
        "half": rand(5).bfloat16(),
        "on the host": torch.rand(7),
        "parameter": torch.nn.Parameter(rand(2)),
        "seed": seed,
    }


def assert_equal(state, expected):
    for name, value in expected.items():
        pair = [
            each.to_local() if isinstance(each, DTensor) else each for each in (state[name], value)
        ]
        assert torch.equal(*pair) if torch.is_tensor(value) else pair[0] == value, name


def assert_holds(url, expected, into, **options):
    dcp.load(into, storage_reader=CheckpointReader(url, **options))
    assert_equal(into, expected)


def keep_busy():
    """Queues work, so that a copy that nobody waits for is read before it has been made."""
    square = torch.rand(8192, 8192, device="cuda")
    for _ in range(20):
        square @ square


def saves(folder):
    for seed, ahead in enumerate([0, 1, 10_000_000, 2**40]):
        state = model(seed) | {"large": torch.rand(80 * MIB, device="cuda")}
        keep_busy()
        dcp.save(state, storage_writer=CheckpointWriter(URL, per_thread_copy_ahead=ahead))
        assert_holds(URL, state, model(9) | {"large": torch.zeros_like(state["large"])})


def overlapping_saves(folder):
    class Late(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            assert staged.wait(60)
            return super().resolve_data(item)

    staged, writer = threading.Event(), CheckpointWriter(URL, cache_staged_state_dict=True)
    first = dcp.async_save(model(1), storage_writer=writer, planner=Late())
    state = model(2)
    keep_busy()
    dcp.async_save(state, checkpoint_id=f"{URL}-2", storage_writer=writer).result(60)
    staged.set()
    first.result(60)
    assert_holds(URL, model(1), model(9))
    assert_holds(f"{URL}-2", state, model(9))


def seconds_blocked(folder):
    state = model(0, layers=43)

    def blocked(save, new_writer):
        seconds = []
        for _ in range(4):
            torch.cuda.synchronize()
            started = time.perf_counter()
            saving = save(state, storage_writer=new_writer())
            seconds.append(time.perf_counter() - started)
            if save is dcp.async_save:
                saving.result(60)
        return (
            f"first {seconds[0] * 1e3:.0f} ms, then {statistics.median(seconds[1:]) * 1e3:.0f} ms"
        )

    ours = functools.partial(CheckpointWriter, folder / "ours")
    stock = functools.partial(dcp.FileSystemWriter, folder / "stock")
    kept = stock(cache_staged_state_dict=True)
    for name, save, new_writer in [
        ("async_save, ours, pinned", dcp.async_save, lambda: ours(cache_staged_state_dict=True)),
        ("async_save, torch's, pinned", dcp.async_save, lambda: kept),
        ("async_save, ours", dcp.async_save, ours),
        ("async_save, torch's", dcp.async_save, stock),
        ("save, ours", dcp.save, ours),
        ("save, ours, no copies ahead", dcp.save, lambda: ours(per_thread_copy_ahead=0)),
        ("save, torch's", dcp.save, stock),
    ]:
        took = blocked(save, new_writer)
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"] / MIB
        print(f"  2 GiB to a folder, {name}: {took}; {pinned:.0f} MiB pinned so far", flush=True)


def pinned_batches(folder):
    (folder / "rows.jsonl").write_text("\n".join(f'{{"id": {n}}}' for n in range(100)))
    for workers in 0, 2:
        data = ShardDataset(str(folder / "rows.jsonl"))
        loader = Loader(data, 8, shuffle=True, num_workers=workers, pin_memory=True)
        batches = [batch["id"] for batch in loader]
        assert all(batch.is_pinned() for batch in batches)
        assert sorted(torch.cat(batches).tolist()) == list(range(100))


def sharded(folder):
    def layers(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))).cuda()

    def first_kind(seed):
        wrapped = FullyShardedDataParallel(layers(seed), device_id=0)
        with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
            return wrapped.state_dict()

    for state in first_kind(1), get_model_state_dict(fully_shard(layers(2))):
        seed = 2 if isinstance(state["0.bias"], DTensor) else 1
        url, writer = f"{URL}-{seed}", CheckpointWriter(URL, cache_staged_state_dict=True)
        dcp.save(state, storage_writer=CheckpointWriter(url))
        assert_holds(url, layers(seed).state_dict(), layers(9).state_dict())
        dcp.async_save(
            state, storage_writer=writer, process_group=dist.new_group(backend="gloo")
        ).result(60)
        assert_holds(URL, layers(seed).state_dict(), layers(9).state_dict())


def shared_loads(folder):
    def state(seed):
        whole = model(seed, layers=3) | {"large": torch.rand(80 * MIB, device="cuda")}
        part = torch.rand(2, 4 * MIB, device="cuda").chunk(mesh.size(1))[mesh.get_local_rank(1)]
        return whole | {"hybrid": DTensor.from_local(part, mesh, [Replicate(), Shard(0)])}

    class Failing(dcp.DefaultLoadPlanner):
        def commit_tensor(self, read, tensor):
            if dist.get_rank() == ranks - 1:
                raise ZeroDivisionError

    ranks, fetcher, group = dist.get_world_size(), safeclient.S3Fetcher(), dist.group.WORLD
    mesh = init_device_mesh("cuda", (-(-ranks // 2), min(ranks, 2)))
    url, failures = f"{URL}-shared", {}
    dcp.save(state(1), storage_writer=CheckpointWriter(url))
    try:
        reader = CheckpointReader(url, share_with=group)
        dcp.load(state(2), storage_reader=reader, planner=Failing())
    except dcp.CheckpointException as error:
        failures = error.failures
    assert isinstance(failures[ranks - 1][0], ZeroDivisionError)
    assert_holds(url, state(1), state(2), fetcher=fetcher, share_with=group)
    dist.all_gather_object(downloads := [None] * ranks, fetcher.stats().bytes)
    ratio = sum(downloads) / sum(info.size for info in fetcher.list(url))
    assert ratio < 1.1, ratio


def run_rank(rank, ranks, backend, check, folder):
    # NCCL refuses two ranks on one GPU unless it takes them for two machines.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    if backend:
        timeout = datetime.timedelta(seconds=40)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    check(folder)
    if backend:
        dist.barrier()
        dist.destroy_process_group()


def passes(check, backend=None, ranks=1):
    with tempfile.TemporaryDirectory() as folder, slow_link(folder) as endpoint:
        isolate(endpoint)
        arguments, deadline = (ranks, backend, check, Path(folder)), time.monotonic() + 120
        job = torch.multiprocessing.start_processes(
            run_rank, arguments, ranks, join=False, start_method="spawn"
        )
        try:
            while not job.join(1):
                if time.monotonic() > deadline:
                    raise TimeoutError("a rank hangs")
            failure = ""
        except Exception as error:
            failure = f": {error}"
        for process in job.processes:
            process.kill()
    where = f", {backend}, {ranks} ranks" if backend else ""
    print(f"{'FAIL' if failure else 'ok  '} {check.__name__}{where}{failure}", flush=True)
    return not failure


def main():
    cases = [
        (saves,),
        (overlapping_saves,),
        (pinned_batches,),
        (sharded, "nccl", 1),
        (sharded, "nccl", 2),
        (shared_loads, "nccl", 1),
        (shared_loads, "gloo", 4),
        (shared_loads, "nccl", 4),
        (seconds_blocked,),
    ]
    names = sys.argv[1:]
    results = [passes(*case) for case in cases if not names or case[0].__name__ in names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
