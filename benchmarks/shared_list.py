"""Memory for two million keys under torchrun, with two ranks of four workers that each read all.

The same job runs with no keys, a SharedList and a plain list. The data's cost is the difference.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks._harness import report
from testbed import environment

KEYS = 2_000_000
RANKS = 2
WORKERS = 4
MIB = 2**20


def keys():
    return (f"s3://my-bucket/train/class-{n % 1000:04}/image-{n:09}.jpg" for n in range(KEYS))


def data_pss(process):
    """Leaves out files, whose share depends on who else has torch's libraries mapped."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    wanted = (line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
    return 1024 * sum(int(line.split()[1]) for line in wanted)


def rank(kind, results):
    import torch.distributed
    from torch.utils.data import DataLoader, IterableDataset

    import safeclient

    torch.distributed.init_process_group("gloo")
    if kind == "SharedList":
        items = safeclient.SharedList(keys(), name="keys")
    else:
        items = list(keys()) if kind == "list" else []

    class Reader(IterableDataset):
        def __iter__(self):
            yield sum(len(items[index]) for index in range(len(items)))

    loader = DataLoader(
        Reader(), None, num_workers=WORKERS, persistent_workers=True, multiprocessing_context="fork"
    )
    assert list(loader) == [len(next(keys())) * len(items)] * WORKERS
    torch.distributed.barrier()
    me = psutil.Process()
    workers = [worker.memory_full_info() for worker in me.children()]
    assert len(workers) == WORKERS
    pss = sum(map(data_pss, [me, *me.children()]))
    private = max(worker.uss for worker in workers)
    Path(results, str(torch.distributed.get_rank())).write_text(json.dumps([pss, private]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def job(kind):
    """The PSS of all ranks and workers, and the most memory private to a worker."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={environment.reserve_port()}"]
    with tempfile.TemporaryDirectory() as results:
        command = [*launcher, *address, "-m", "benchmarks.shared_list", kind, results]
        subprocess.run(command, check=True, timeout=600)
        ranks = [json.loads(path.read_text()) for path in Path(results).iterdir()]
    return sum(pss for pss, _ in ranks), max(private for _, private in ranks)


def main():
    environment.isolate()
    os.environ.update(OMP_NUM_THREADS="1", PYTHONWARNINGS="ignore:This DataLoader will create")
    one_copy = KEYS * (len(next(keys())) + 8)
    base_pss, base_private = job("none")
    print(f"one copy of the keys and their offsets: {one_copy / MIB:.0f} MiB")
    costs = {}
    for kind in "SharedList", "list":
        pss, private = job(kind)
        costs[kind] = pss, private = pss - base_pss, private - base_private
        print(
            f"{kind:<12}{pss / MIB:7.0f} MiB in all, {pss / one_copy:5.2f}x one copy;"
            f"{private / MIB:7.1f} MiB private to a worker"
        )
    pss, private = costs["SharedList"]
    met = report("total PSS / one copy", pss / one_copy, at_most=1.2)
    return not (report("MiB private to a worker", private / MIB, at_most=5) and met)


if __name__ == "__main__":
    sys.exit(rank(*sys.argv[1:]) if sys.argv[1:] else main())
