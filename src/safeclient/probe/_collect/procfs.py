"""Reading one process from /proc. Each function raises `OSError` once the process is gone.

These are the probe's hot path. psutil has neither PSS by kind nor resident anonymous memory.
"""

import collections
import contextlib
import os
import re
from typing import NamedTuple

from safeclient._job import launch

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_SIGINT = 0x2
_STATUS = re.compile(rb"\n(Rss\w+|VmSwap|Threads|voluntary_ctxt_switches):\s+(\d+)")
_ROLLUP = re.compile(rb"\n(\w+):\s+(\d+)")
_SHARED_MAPPING = re.compile(
    rb"\n(\w+)-(\w+) ...s \S+ \S+ \d+ +(?:/dev/shm/|/memfd:|/dev/zero|/SYSV|\[anon_shmem)"
)
_COLLECTIVE_THREADS = (b"pt_gloo", b"gloo_tcp", b"pt_nccl")


class Stat(NamedTuple):
    name: str
    parent: int
    started: int  # clock ticks after boot; with the pid, this identifies a process
    forked: bool
    dead: bool
    thread: bool
    faults: int
    catches_sigint: bool
    cpu: int  # milliseconds, with those of its dead children


def read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 65536), b""))
    finally:
        os.close(fd)


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def last_pid() -> int:
    """Zero where the kernel hides it."""
    try:
        return int(read("/proc/loadavg").split()[4])
    except OSError:
        return 0


def stat(pid: int) -> Stat:
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(b") ")
    fields = tail.split()
    if not fields:
        raise ProcessLookupError(pid)
    return Stat(
        name=os.fsdecode(head.partition(b"(")[2]),
        parent=int(fields[1]),
        started=int(fields[19]),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        dead=fields[0] in b"ZX",
        thread=fields[35] == b"-1",  # no exit signal
        faults=int(fields[7]) + int(fields[8]),
        catches_sigint=bool(int(fields[31]) & _SIGINT),
        cpu=sum(map(int, fields[11:15])) * 1000 // _TICKS_PER_SECOND,
    )


def status_counters(pid: int) -> dict[str, int]:
    """Empty for a zombie."""
    status = {name: int(value) for name, value in _STATUS.findall(read(f"/proc/{pid}/status"))}
    if b"RssAnon" not in status:
        return {}
    counters = {
        "anon": status[b"RssAnon"] << 10,
        "file": status[b"RssFile"] << 10,
        "shared": status[b"RssShmem"] << 10,
        "swap": status[b"VmSwap"] << 10,
        "threads": status[b"Threads"],
        "wakeups": status.get(b"voluntary_ctxt_switches", 0),
    }
    with contextlib.suppress(PermissionError):
        folder = f"/proc/{pid}/fd"  # its size is the count from Linux 6.2 on
        counters["descriptors"] = os.stat(folder).st_size or len(os.listdir(folder))
    return counters


def smaps_counters(pid: int) -> dict[str, int]:
    rollup = {k: int(v) << 10 for k, v in _ROLLUP.findall(read(f"/proc/{pid}/smaps_rollup"))}
    if b"Pss_Anon" not in rollup:  # before Linux 5.3
        return {}
    mappings = _SHARED_MAPPING.findall(read(f"/proc/{pid}/maps"))
    counters = {
        "pss_anon": rollup[b"Pss_Anon"],
        "pss_file": rollup[b"Pss_File"],
        "pss_shared": rollup[b"Pss_Shmem"],
        "uss": rollup[b"Private_Clean"] + rollup[b"Private_Dirty"],
        "copied": rollup[b"Pss_Anon"] - rollup[b"Anonymous"],
        "shared_mapped": sum(int(end, 16) - int(start, 16) for start, end in mappings),
    }
    with contextlib.suppress(OSError):
        # The most that it can have put in files: by write(), or through a mapping.
        written = int(read(f"/proc/{pid}/io").split()[3])
        counters["written"] = written + stat(pid).faults * _PAGE
    return counters


def cpu_wait(pid: int) -> int:
    """The milliseconds for which the main thread was ready to run, and had no core."""
    return int(read(f"/proc/{pid}/schedstat").split()[1]) // 10**6


def mapped_libraries(pid: int) -> list[str]:
    paths = re.findall(rb" r-xp .*? (/.*)", read(f"/proc/{pid}/maps"))
    return list(dict.fromkeys(map(os.fsdecode, paths)))


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(f"/proc/{pid}/cmdline")).rstrip("\0").split("\0")


def rank(pid: int) -> int | None:
    """Nothing else of a process's environment is kept."""
    return launch.rank_label(launch.start_environment(pid))


def is_python(pid: int) -> bool:
    return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith(("python", "pypy"))


def has_process_group_threads(pid: int) -> bool:
    """Whether it has the threads of a `torch.distributed` process group."""
    threads = os.listdir(f"/proc/{pid}/task")[:512]
    return any(
        read(f"/proc/{pid}/task/{thread}/comm").startswith(_COLLECTIVE_THREADS)
        for thread in threads
    )


def descriptor_limit(pid: int) -> int | None:
    match = re.search(rb"Max open files\s+(\d+)", read(f"/proc/{pid}/limits"))
    return int(match[1]) if match else None


def newest_descriptors(pid: int) -> str | None:
    """What most of the highest descriptors are: where a leak of them would show."""
    kinds: collections.Counter[str] = collections.Counter()
    for fd in os.listdir(f"/proc/{pid}/fd")[-9:]:
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/{pid}/fd/{fd}")
            if target.startswith("/"):
                kinds[f"files in {os.path.dirname(target)}"] += 1
            else:
                kinds[target.removeprefix("anon_inode:").split(":")[0].strip("[]") + "s"] += 1
    return kinds.most_common(1)[0][0] if kinds else None


def files_held(pid: int, folder: str) -> set[str]:
    """The paths under `folder` that the process has open or mapped."""
    paths = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            paths.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    mapped = re.findall(b" (%s/.*)" % re.escape(os.fsencode(folder)), read(f"/proc/{pid}/maps"))
    return {path for path in (*paths, *map(os.fsdecode, mapped)) if path.startswith(folder + "/")}
