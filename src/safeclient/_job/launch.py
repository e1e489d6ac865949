"""Which rank of which job a process is: by its launcher's variables, and by `torch.distributed`.

A launch is known by its launcher: the nearest ancestor that was not itself started as a rank.
/proc may hide or refuse any ancestor, and none of that is an error.

It imports no torch, so the probe can ask about another process's environment.
"""

import contextlib
import multiprocessing
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safeclient._interrupts import ignoring
from safeclient._local_files.open_files import OUT_OF_REACH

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
_STARTED_BY_MULTIPROCESSING = re.compile(r"(import sys; )?from multiprocessing\.")
# With one of these, the job's variables are enough to stand in for a launcher that is hidden.
_JOB_IDS = ("TORCHELASTIC_RUN_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    *_JOB_IDS,
)
_SET_BY_RAY = ("RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_OUT_OF_SIGHT = "its launcher is outside its namespace"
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
    # A worker that imports this module only after its fork has not noted the group.
    inherited = _is_loader_worker() or any(default is group for group in _inherited_group)
    store = None if inherited else distributed.distributed_c10d._get_default_store()  # noqa: SLF001
    return Group(int(distributed.get_rank()), int(distributed.get_world_size()), store)


def group_of_rank() -> Group | None:
    """`process_group`, or in a process that a rank has spawned, that rank's. It has no store."""
    return process_group() or _parents_group().group


def is_worker_of_unknown_rank() -> bool:
    """True in a spawned DataLoader worker whose parent had not imported safeclient."""
    process = multiprocessing.current_process()
    if not _is_loader_worker() or _parents_group().is_known:
        return False
    return (getattr(process, "_start_method", None) or multiprocessing.get_start_method()) != "fork"


class _ParentsGroup:
    """multiprocessing pickles it for each process that it starts without a fork."""

    def __init__(self, is_known: bool = False, group: Group | None = None) -> None:
        self.is_known, self.group = is_known, group

    def __reduce__(self) -> tuple[Any, ...]:
        group = group_of_rank()
        return _ParentsGroup, (True, group and Group(group.rank, group.size, None))


def _parents_group() -> _ParentsGroup:
    config: dict[str, _ParentsGroup] = multiprocessing.current_process()._config  # type: ignore[attr-defined]  # noqa: SLF001
    return config.setdefault("safeclient group", _ParentsGroup())


def _is_loader_worker() -> bool:
    with contextlib.suppress(KeyError, AttributeError):  # not imported, or not yet wholly
        return sys.modules["torch.utils.data"].get_worker_info() is not None
    return False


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
_parents_group()  # now, so that every process that this one spawns is told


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


def launcher_of(pid: int) -> str:
    """A name that a job's ranks on this node share, and that its user will recognise."""
    environment = _environment(pid) or {}
    if not (place := placement(environment)):
        return str(pid)
    if place.launcher == "slurm" and (job := environment.get("SLURM_JOB_ID")):
        return f"slurm-{job}.{environment.get('SLURM_STEP_ID', 'batch')}"
    if (launcher := _climb(pid, environment)[0]) != "hidden":
        return launcher.partition(" ")[0]
    return next(environment[name] for name in _JOB_IDS if name in environment)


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
    elif not any(map(_STARTED_BY_MULTIPROCESSING.match, sys.orig_argv)):
        return None
    # A new process imports the main module before multiprocessing tells it of its parent.
    pid = _parent(own)
    is_server = b"from multiprocessing.forkserver" in (_read(f"{pid}/cmdline") or b"")
    return _parent(pid) if is_server else pid


def _own_pid() -> int:
    """As /proc numbers it, which may belong to an outer PID namespace."""
    with ignoring(OSError):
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
    with ignoring(*OUT_OF_REACH):
        return start_environment(pid)
    return os.environ if pid == os.getpid() else None


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the command: the parent is second, the start 20th."""
    return (_read(f"{pid}/stat") or b"").rpartition(b")")[2].decode().split()


def _read(name: str) -> bytes | None:
    with ignoring(*OUT_OF_REACH):
        return Path("/proc", name).read_bytes()
    return None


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
