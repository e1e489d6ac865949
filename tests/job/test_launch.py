"""What each launcher's variables say."""

import pytest

from safeclient._job.launch import Placement, placement, rank_label

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
LIGHTNING = {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "NODE_RANK": "0"}
SLURM = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_LOCALID": "2"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}.items()
}


@pytest.mark.parametrize(
    "environment, expected, label",
    [
        ({}, None, None),
        (TORCHRUN, Placement("torchrun", 4, 3, 1, 2), 3),
        (TORCHRUN | {"RANK": " 3\r"}, Placement("torchrun", 4, 3, 1, 2), 3),
        (SLURM | TORCHRUN, Placement("torchrun", 4, 3, 1, 2), 3),
        (SLURM | {"RANK": "0", "WORLD_SIZE": "1"}, None, 0),
        (LIGHTNING, Placement("lightning", 4, 1, 1, None), 1),
        (LIGHTNING | {"NODE_RANK": "1"}, Placement("lightning", 4, None, 1, None), 1),
        (SLURM, Placement("slurm", 3, 2, 2, None), 2),
        (SLURM | {"SLURM_STEP_NUM_NODES": "1"}, Placement("slurm", 3, 2, 2, 3), 2),
        (SLURM | {"WORLD_SIZE": "3"}, Placement("slurm", 3, 2, 2, None), 2),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}, None, None),
        (SLURM | OPEN_MPI, Placement("openmpi", 8, 5, 1, 4), 5),
        ({"RANK": "first", "WORLD_SIZE": "²"}, None, None),
    ],
)
def test_variables_give_a_placement(environment, expected, label):
    assert (placement(environment), rank_label(environment)) == (expected, label)
