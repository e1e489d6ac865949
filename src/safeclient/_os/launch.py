"""Which rank of which job a process is: by its launcher's variables, and by `torch.distributed`.

It imports no torch, so the probe can ask about another process's environment.
"""

import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Launcher = Literal["torchrun", "lightning", "openmpi", "pmi", "slurm"]

# In order of trust: torchrun and Lightning are often started by srun or mpirun, never the reverse.
# Each row names the rank, the world's size, the rank on the node and the ranks on the node.
_VARIABLES: dict[Launcher, tuple[str, str, str, str]] = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "lightning": ("", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "pmi": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # The step's count: a batch script, and a shell in an allocation, have SLURM_NTASKS as well.
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
_JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
)
_LIGHTNING_MODULES = ("lightning.fabric", "lightning_fabric")
_MOST_DIGITS = 9


@dataclass(frozen=True)
class Placement:
    """A process's place among several ranks. None is what the variables do not tell."""

    launcher: Launcher
    size: int
    rank: int | None
    local_rank: int | None
    local_size: int | None


def placement(environment: Mapping[str, str]) -> Placement | None:
    """What the variables say, or None for a process that has no peers by them.

    A launch of one rank says nothing: that rank is usually another launcher, or a plain script.
    """
    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = (_number(environment, name) for name in names)
        numbered = local_rank if launcher == "lightning" or rank is None else rank
        if size is None or numbered is None or (launcher == "torchrun" and rank is None):
            continue
        if size <= 1:
            if launcher == "torchrun":
                return None  # each task of an outer launcher is a job of its own
            continue
        if launcher == "lightning":
            rank = _lightning_rank(environment, numbered, local_size)
        elif launcher == "slurm" and _number(environment, "SLURM_STEP_NUM_NODES") == 1:
            local_size = size
        return Placement(launcher, size, rank, local_rank, local_size)
    return None


def rank_label(environment: Mapping[str, str]) -> int | None:
    """The best number to show for a process: its rank, or else its rank on the node."""
    if found := placement(environment):
        return found.local_rank if found.rank is None else found.rank
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
    return next((n for name in names if (n := _number(environment, name)) is not None), None)


def job_variables(environment: Mapping[str, str]) -> list[str | None]:
    """Equal in all ranks of a job, and seldom in two jobs."""
    return [environment.get(name) for name in _JOB_VARIABLES]


def start_environment(pid: int | str = "self") -> dict[str, str]:
    """What a process was started with, whatever it has set since. Raises if /proc refuses."""
    raw = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes())
    return dict(pair.partition("=")[::2] for pair in raw.split("\0"))


def runs_lightning() -> bool:
    return any(name in sys.modules for name in _LIGHTNING_MODULES)


@dataclass(frozen=True)
class Group:
    """The default process group of `torch.distributed`."""

    rank: int
    size: int
    store: Any
    """Its key-value store, or None in a forked child: the connection is the parent's."""


_inherited_group: list[object] = []


def process_group() -> Group | None:
    """None unless the program has imported torch and joined a group. Runs no collective."""
    if (default := _default_group()) is None:
        return None
    distributed = sys.modules["torch.distributed"]
    inherited = any(default is group for group in _inherited_group)
    store = None if inherited else distributed.distributed_c10d._get_default_store()
    return Group(int(distributed.get_rank()), int(distributed.get_world_size()), store)


def _default_group() -> object | None:
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(AttributeError):  # not imported, or built without it
        if distributed and distributed.is_initialized():
            group: object = distributed.group.WORLD
            return group
    return None


def _note_inherited_group() -> None:
    _inherited_group[:] = [] if (default := _default_group()) is None else [default]


os.register_at_fork(after_in_child=_note_inherited_group)


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS else None


def _lightning_rank(
    environment: Mapping[str, str], local_rank: int, local_size: int | None
) -> int | None:
    node = _number(environment, "NODE_RANK") or _number(environment, "GROUP_RANK")
    if not node:
        return local_rank
    return None if local_size is None else node * local_size + local_rank
