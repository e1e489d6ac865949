"""How much the job may still take: from its cgroups, the machine and /dev/shm."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from safeclient.probe._collect.procfs import read

# For cgroup versions 2 and 1: the use, the limit, and where kills are counted.
_MEMORY_FILES = (
    ("memory.current", "memory.max", "memory.events"),
    ("memory.usage_in_bytes", "memory.limit_in_bytes", "memory.oom_control"),
)


def cgroup_folders(membership: str, mount: Path = Path("/sys/fs/cgroup")) -> list[Path]:
    """The groups in /proc/PID/cgroup and their ancestors, whose limits apply too."""
    folders = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory", "pids"):
            group = Path(path.lstrip("/"))
            folders += [mount / controllers / part for part in (group, *group.parents)]
    return [folder for folder in folders if folder.is_dir()]


def read_limits(cgroups: list[Path], shm_folder: str) -> dict[str, int]:
    try:
        machine = psutil.virtual_memory()
        limits = {"memory_limit": machine.total, "memory_left": machine.available}
    except OSError:  # /proc shows only processes, so only a cgroup can say what is left
        limits = {"memory_limit": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
    with contextlib.suppress(OSError):
        shm = os.statvfs(shm_folder)
        limits["shm_left"] = shm.f_bavail * shm.f_frsize
    with contextlib.suppress(OSError):
        most = min(int(read(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max"))
        limits["tasks_left"] = most - int(read("/proc/loadavg").split()[3].partition(b"/")[2])
    for folder in cgroups:
        for names in _MEMORY_FILES:
            with contextlib.suppress(OSError):
                _apply_memory_limit(limits, folder, *names)
        with contextlib.suppress(OSError, ValueError):  # the limit may be "max"
            left = int(read(f"{folder}/pids.max")) - int(read(f"{folder}/pids.current"))
            limits["tasks_left"] = min(left, limits.get("tasks_left", left))
    return limits


def _apply_memory_limit(
    limits: dict[str, int], folder: Path, use_file: str, limit_file: str, kills_file: str
) -> None:
    used, text = int(read(f"{folder}/{use_file}")), read(f"{folder}/{limit_file}").strip()
    if "cgroup_used" not in limits:
        limits["cgroup_used"] = used
        kills = re.search(rb"oom_kill (\d+)", read(f"{folder}/{kills_file}"))
        limits["oom_kills"] = int(kills[1]) if kills else 0
    if text.isdigit() and int(text) < limits["memory_limit"]:
        limits["cgroup_limit"] = min(int(text), limits.get("cgroup_limit", int(text)))
        # The page cache counts as used, but gives way. Version 1 lists its totals last.
        stat = dict(re.findall(rb"((?:in)?active_file) (\d+)", read(f"{folder}/memory.stat")))
        left = max(int(text) - used + sum(map(int, stat.values())), 0)
        limits["memory_left"] = min(left, limits.get("memory_left", left))
