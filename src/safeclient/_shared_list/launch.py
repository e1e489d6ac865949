"""Which processes are ranks of one launch, and so mean the same thing by a name.

A launch is known by its launcher: the nearest ancestor that was not itself started as a rank.
/proc may hide or refuse any ancestor, and none of that is an error.
"""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safeclient._os.launch import job_variables, placement, start_environment
from safeclient._os.open_files import OUT_OF_REACH

# With one of these, the job's variables are enough to stand in for a launcher that is hidden.
_JOB_IDS = ("SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "TORCHELASTIC_RUN_ID")
_SET_BY_RAY = ("RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_OUT_OF_SIGHT = "its launcher is outside its namespace"


class LaunchScope(NamedTuple):
    """The first two are equal in a node's ranks, and in no other job, earlier run or restart."""

    launcher: str
    settings: list[str | None]  # one launcher may start several jobs, or one job several times
    rank_zero: int | None  # the pid of a rank 0 that started this rank, as under Lightning
    doubt: str | None  # why the node's other ranks may have another scope


def current_scope() -> LaunchScope:
    own = _own_pid()
    pid = _multiprocessing_parent(own) or own
    # What a process was started with, not os.environ: a launcher may be a rank as well.
    environment = _environment(pid) or {}
    rank_zero = doubt = None
    if placement(environment):
        launcher, rank_zero, doubt = _climb(pid, environment)
    elif pid == own and placement(os.environ):
        # Ray tells a running worker its rank. Any other such process may start the rest itself.
        by_ray = all(name in os.environ for name in _SET_BY_RAY)
        launcher = _identity(_parent(own) if by_ray else own)
        doubt = None if by_ray else "it set its own rank, which tells nothing of its launcher"
    else:
        launcher = _identity(pid)
    # A node's first rank may be its only one, and one rank has to build anyway.
    place = placement(os.environ)
    if not (place and place.local_rank):
        rank_zero = doubt = None
    return LaunchScope(launcher, job_variables(os.environ), rank_zero, doubt)


def _climb(pid: int, environment: Mapping[str, str]) -> tuple[str, int | None, str | None]:
    """A rank's `LaunchScope`, less the settings."""
    launcher, rank_zero, started_with = pid, None, environment
    fallback = "hidden" if any(name in environment for name in _JOB_IDS) else None
    while parent := _parent(pid):
        above = _environment(parent)
        if above is None:
            # slurmstepd, or a container's wrapper around this one task.
            doubt = _OUT_OF_SIGHT if not fallback and in_user_namespace() else None
            return fallback or _identity(parent), rank_zero, doubt
        left_torchrun = "TORCHELASTIC_RUN_ID" in environment.keys() - above.keys()
        if left_torchrun or placement(above) != placement(environment):
            launcher = parent
            if "LOCAL_RANK" in environment and environment.get("RANK") == above.get("RANK"):
                rank_zero = rank_zero or parent
        if left_torchrun or not placement(above):
            return _identity(parent), rank_zero, None
        pid, environment = parent, above
    # The variables are set for the whole container, so only a change in them shows a launcher.
    doubt = _OUT_OF_SIGHT if placement(environment) == placement(started_with) else None
    return fallback or _identity(launcher), rank_zero, doubt


def in_user_namespace() -> bool:
    return (_read("self/uid_map") or b"").split() not in ([], [b"0", b"0", b"4294967295"])


def _multiprocessing_parent(own: int) -> int | None:
    if parent := multiprocessing.parent_process():
        if own == os.getpid():
            return parent.pid
    elif not any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
        return None
    # A new process imports the main module before multiprocessing tells it of its parent.
    pid = _parent(own)
    is_server = b"from multiprocessing.forkserver" in (_read(f"{pid}/cmdline") or b"")
    return _parent(pid) if is_server else pid


def _own_pid() -> int:
    """As /proc numbers it, which may belong to an outer PID namespace."""
    with contextlib.suppress(OSError):
        return int(os.readlink("/proc/self"))
    return os.getpid()


def _identity(pid: int) -> str:
    """The time of its start, where that shows, tells it from an earlier owner of the pid."""
    return f"{pid} {_status(pid)[19:20]}"


def _parent(pid: int) -> int:
    if status := _status(pid):
        return int(status[1])
    return os.getppid() if pid == os.getpid() else 0


def _environment(pid: int) -> Mapping[str, str] | None:
    with contextlib.suppress(*OUT_OF_REACH):
        return start_environment(pid)
    return os.environ if pid == os.getpid() else None


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the command: the parent is second, the start 20th."""
    return (_read(f"{pid}/stat") or b"").rpartition(b")")[2].decode().split()


def _read(name: str) -> bytes | None:
    with contextlib.suppress(*OUT_OF_REACH):
        return Path("/proc", name).read_bytes()
    return None
