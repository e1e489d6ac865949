"""Taking samples of a job, as often as a small share of one core allows."""

import collections
import contextlib
import dataclasses
import os
import random
import statistics
import time

from safeclient._errors import ProbeError
from safeclient.probe import _procfs
from safeclient.probe._limits import cgroup_folders, read_limits
from safeclient.probe._recording import COLUMNS, MOST_SAMPLES, Recorder
from safeclient.probe._shm import ShmFiles
from safeclient.probe._tree import Tree

# Shares of one core. Deep samples also get what the others leave unused.
_WHOLE_SHARE = 0.018
_QUICK_SHARE = 0.005
_SHM_SHARE = 0.004
_SHORTEST_PAUSE = 0.2
_SHORTEST_DEEP_PAUSE = 2.0
_LONGEST_SAVING = 15.0  # what start-up leaves of the budget is spent once the job is large
_LONGEST_IDLE_PAUSE = 60.0


def check_access(pid: int) -> None:
    """Raise `ProbeError` unless the memory of this process can be read."""
    if not os.path.exists("/proc/self/status"):
        raise ProbeError("the probe needs Linux with /proc mounted, and there is no /proc here")
    if os.readlink("/proc/self") != str(os.getpid()):
        raise ProbeError("/proc shows another PID namespace: mount one for this container")
    try:
        _procfs.stat(pid)
        os.close(os.open(f"/proc/{pid}/maps", os.O_RDONLY))
    except OSError as error:
        if not isinstance(error, PermissionError) and not _exists(pid):
            raise ProbeError(f"there is no process {pid}") from None
        raise ProbeError(
            f"no permission to read process {pid}: run the probe as the user who owns it and in"
            " its container, or with CAP_SYS_PTRACE"
        ) from None


def _exists(pid: int) -> bool:
    """Also where /proc is mounted with hidepid."""
    with contextlib.suppress(OSError, OverflowError):
        return pid > 0 and os.getpgid(pid) >= 0
    return False


class Sampler:
    """Not thread-safe. `due` is the `time.monotonic()` at which the next sample should be taken."""

    def __init__(self, tree: Tree, recorder: Recorder, shm_folder: str = "/dev/shm") -> None:
        root = next(iter(tree.members))
        self._tree = tree
        self._recorder = recorder
        self._shm_folder = shm_folder
        self._shm = ShmFiles(shm_folder, os.stat(f"/proc/{root}").st_uid)
        self._cgroups = []
        with contextlib.suppress(OSError):
            self._cgroups = cgroup_folders(os.fsdecode(_procfs.read(f"/proc/{root}/cgroup")))
        self._random = random.Random()
        self._started = self.due = self._deep_due = self._shm_due = time.monotonic()
        self._deep_earliest = self._started
        self._deep_price = 0.0  # seconds of budget, saved up before each deep sample
        # Their median, so that one costly sample does not leave a hole in the recording.
        self._quick_costs = collections.deque([0.0] * 7, maxlen=7)

    def sample(self, step: int | None = None, cuda: tuple[int, int] | None = None) -> None:
        """Record the job as it is now. `cuda` is this process's CUDA memory, used and left."""
        now, clock = time.monotonic(), time.thread_time()
        self._tree.refresh()
        rows = self._read_quick()
        job: dict[str, int] = {}
        if cuda and os.getpid() in rows:
            rows[os.getpid()]["cuda"], job["cuda_left"] = cuda

        before_extras = time.thread_time()
        if now >= self._shm_due:
            job["shm_files"] = self._shm.measure()
            self._shm_due = now + (time.thread_time() - before_extras) / _SHM_SHARE
            if job["shm_files"]:
                self._shm.search_for_holders(self._tree.members)
        if now >= max(self._deep_due + self._deep_price, self._deep_earliest):
            before_deep = time.thread_time()
            self._read_deep(rows)
            job |= read_limits(self._cgroups, self._shm_folder)
            self._deep_due = max(self._deep_due, now - _LONGEST_SAVING - self._deep_price)
            self._deep_price = (time.thread_time() - before_deep) / _WHOLE_SHARE
            self._deep_earliest = now + _SHORTEST_DEEP_PAUSE
        extras = time.thread_time() - before_extras

        self._record(now, step, job, rows)
        cost = time.thread_time() - clock
        # The first sample reads every process on the machine, once.
        if len(self._recorder.recording.samples) > 1:
            self._deep_due += cost / _WHOLE_SHARE
        self._quick_costs.append(cost - extras)
        # A long run keeps only so many samples, so it need not take them as often.
        idle = min((now - self._started) / (2 * MOST_SAMPLES), _LONGEST_IDLE_PAUSE)
        pause = max(_SHORTEST_PAUSE, idle, statistics.median(self._quick_costs) / _QUICK_SHARE)
        # An even beat against the job's own rhythm would look like a slow trend.
        self.due = now + pause * self._random.uniform(0.6, 1.4)

    def last_limits(self) -> dict[str, int]:
        """For the end of the recording, where it shows a kill for want of memory."""
        return read_limits(self._cgroups, self._shm_folder)

    def _read_quick(self) -> dict[int, dict[str, int]]:
        rows, children = {}, self._tree.children()
        for pid, member in self._tree.members.items():
            with contextlib.suppress(OSError):
                if counters := _procfs.quick_counters(pid):
                    rows[pid] = counters | {
                        "children": children.get(member.process.id, 0),
                        "catches_sigint": int(member.stat.catches_sigint),
                    }
        return rows

    def _read_deep(self, rows: dict[int, dict[str, int]]) -> None:
        for pid, row in rows.items():
            with contextlib.suppress(OSError):
                row |= _procfs.deep_counters(pid)
            self._tree.inspect(self._tree.members[pid], row["threads"])

    def _record(
        self, now: float, step: int | None, job: dict[str, int], rows: dict[int, dict[str, int]]
    ) -> None:
        for process in self._tree.changes():
            self._recorder.add({"process": dataclasses.asdict(process)})
        processes = {}
        for pid, row in rows.items():
            values = [row.get(column) for column in COLUMNS]
            while values[-1] is None:
                values.pop()
            processes[self._tree.members[pid].process.id] = values
        sample = {"time": round(now - self._started, 4), "job": job, "processes": processes}
        self._recorder.add(sample if step is None else sample | {"step": step})
