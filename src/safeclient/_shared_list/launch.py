"""Which processes are ranks of one launch, and so mean the same thing by a name."""

import multiprocessing
import os
from pathlib import Path

_SETTINGS = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_RANKS_AND_SIZES = {
    "LOCAL_RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_SIZE",
    "SLURM_LOCALID": "SLURM_STEP_NUM_TASKS",
}


def launch_identity() -> str:
    """Equal in all ranks of a launch on this node, and in no other job, earlier run or restart."""
    parent = multiprocessing.parent_process()
    pid = parent.pid if parent and parent.pid else os.getpid()
    settings = [os.environ.get(name) for name in _SETTINGS]  # one parent may start several jobs
    try:
        # What a process was started with, not os.environ: a launcher may be a rank as well.
        environment = _environment(pid)
        if variable := _rank_variable(environment):
            launcher = pid
            while launcher and variable in _environment(launcher):
                launcher = int(_status(launcher)[1])
            # Where the variable is set for a whole container, it says nothing of a launcher.
            pid = launcher or pid
        return f"{pid} {_status(pid)[19]} {settings}"
    except (FileNotFoundError, ProcessLookupError):
        return os.urandom(16).hex()  # the launcher has gone, so nobody is known to be a peer


def _rank_variable(environment: dict[str, str]) -> str | None:
    # A rank with no peers says nothing of a launcher: unrelated jobs are started that way from
    # one shell, and an interactive shell under Slurm is itself a step of one task.
    sizes = ((rank, environment.get(size, "1")) for rank, size in _RANKS_AND_SIZES.items())
    return next((rank for rank, size in sizes if rank in environment and size != "1"), None)


def _environment(pid: int) -> dict[str, str]:
    try:
        raw = Path(f"/proc/{pid}/environ").read_bytes()
    except PermissionError:
        return {}
    return dict(pair.partition("=")[::2] for pair in os.fsdecode(raw).split("\0"))


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the command: the parent is second, the start 20th."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
