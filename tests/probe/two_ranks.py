"""Under torchrun: rank 1 leaks, and each rank has a worker of its own kind."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from safeclient.probe import LeakProbe

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    rank, kept = dist.get_rank(), []
    loader = DataLoader(
        range(150), num_workers=1, multiprocessing_context=("spawn", "forkserver")[rank]
    )
    with LeakProbe() as probe:
        for _ in loader:
            if rank == 1:
                kept.append(torch.ones(2**18))
            probe.step()
    report = probe.report(gather=True)
    with open(f"{sys.argv[1]}/rank{rank}.json", "w") as file:
        json.dump(report.to_dict(), file)
    dist.destroy_process_group()
