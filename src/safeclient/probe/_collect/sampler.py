"""Taking samples of a job, as often as a small share of one core allows.

Every sample reads /proc/PID/status. A full sample also reads smaps_rollup, which is slow.
"""

import collections
import contextlib
import dataclasses
import os
import random
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from safeclient._errors import ProbeError
from safeclient.probe._collect import procfs
from safeclient.probe._collect.agents import Agents, Reading
from safeclient.probe._collect.limits import cgroup_folders, read_limits
from safeclient.probe._collect.process_tree import ProcessTree
from safeclient.probe._collect.redact import redact_command
from safeclient.probe._collect.shm import ShmFiles
from safeclient.probe._recording import COLUMNS, MAX_SAMPLES, AgentMode, Recorder, header

# Shares of one core. Full samples also get what the others leave unused.
_TOTAL_CPU_BUDGET = 0.018
_STATUS_CPU_BUDGET = 0.005
_SHM_CPU_BUDGET = 0.004
_MIN_INTERVAL = 0.2
_MIN_SMAPS_INTERVAL = 2.0
_MAX_SAVED_SECONDS = 15.0  # what start-up leaves of the budget is spent once the job is large
_MAX_IDLE_INTERVAL = 60.0
_SMAPS_OVERHEAD = 100 * 2**20  # a full sample's fixed cost, as the bytes of RSS that cost as much


def check_access(pid: int) -> None:
    """Raise `ProbeError` unless the memory of this process can be read."""
    if not os.path.exists("/proc/self/status"):
        raise ProbeError("the probe needs Linux with /proc mounted, and there is no /proc here")
    if os.readlink("/proc/self") != str(os.getpid()):
        raise ProbeError("/proc shows another PID namespace: mount one for this container")
    try:
        procfs.stat(pid)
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


def open_recorder(
    command: Sequence[str], path: str | None, agent: AgentMode, in_process: bool = False
) -> Recorder:
    shown = redact_command(command)
    return Recorder(header(socket.gethostname(), time.time(), shown, agent, in_process), path)


class Sampler:
    """Not thread-safe. `due` is the `time.monotonic()` at which the next sample should be taken."""

    def __init__(
        self,
        tree: ProcessTree,
        recorder: Recorder,
        shm_folder: str = "/dev/shm",
        agents: Agents | None = None,
    ) -> None:
        root = next(iter(tree.members))
        self._tree = tree
        self._recorder = recorder
        self._agents = agents
        self._shm_folder = shm_folder
        self._shm = ShmFiles(shm_folder, os.stat(f"/proc/{root}").st_uid)
        self._cgroups = []
        with contextlib.suppress(OSError):
            self._cgroups = cgroup_folders(os.fsdecode(procfs.read(f"/proc/{root}/cgroup")))
        self._random = random.Random()
        self._started = self.due = self._smaps_due = self._shm_due = time.monotonic()
        self._smaps_earliest = self._started
        self._smaps_cost_per_byte = 0.0  # in seconds of budget
        # Their median, so that one costly sample does not leave a hole in the recording.
        self._status_costs = collections.deque([0.0] * 7, maxlen=7)

    def sample(self, step: int | None = None, own: Callable[[], Reading] | None = None) -> None:
        """Record the job as it is now. `own` reads this process, where it is part of the job."""
        now, cpu_start = time.monotonic(), time.thread_time()
        self._tree.refresh()
        rows = self._read_status()
        readings = self._agents.take_readings() if self._agents else {}
        if own:
            readings[os.getpid()] = own()
        job = self._add_readings(rows, readings)

        before_extras = time.thread_time()
        if now >= self._shm_due:
            job["shm_files"] = self._shm.measure()
            self._shm_due = now + (time.thread_time() - before_extras) / _SHM_CPU_BUDGET
            if job["shm_files"]:
                self._shm.scan_for_holders(self._tree.members)
        # A full sample is saved up for beforehand, and costs more as the job grows.
        size = _SMAPS_OVERHEAD + sum(r["anon"] + r["file"] + r["shared"] for r in rows.values())
        price = size * self._smaps_cost_per_byte
        if now >= max(self._smaps_due + price, self._smaps_earliest):
            before_smaps = time.thread_time()
            self._read_smaps(rows)
            job |= read_limits(self._cgroups, self._shm_folder)
            self._smaps_due = max(self._smaps_due, now - _MAX_SAVED_SECONDS - price)
            paid = (time.thread_time() - before_smaps) / _TOTAL_CPU_BUDGET
            self._smaps_cost_per_byte = paid / size
            self._smaps_earliest = now + _MIN_SMAPS_INTERVAL
        extras = time.thread_time() - before_extras

        self._record(now, step, job, rows)
        self._record_insights()
        cost = time.thread_time() - cpu_start
        # The first sample reads every process on the machine, once.
        if len(self._recorder.recording.samples) > 1:
            self._smaps_due += cost / _TOTAL_CPU_BUDGET
        self._status_costs.append(cost - extras)
        # A long run keeps only so many samples, so it need not take them as often.
        idle = min((now - self._started) / (2 * MAX_SAMPLES), _MAX_IDLE_INTERVAL)
        median_cost = sorted(self._status_costs)[len(self._status_costs) // 2]
        interval = max(_MIN_INTERVAL, idle, median_cost / _STATUS_CPU_BUDGET)
        # Jitter: a fixed interval could alias with the job's own period and look like a trend.
        self.due = now + interval * self._random.uniform(0.6, 1.4)

    def make_next_full(self) -> None:
        """Have the next sample read PSS and the limits, whatever the budget allows."""
        self._smaps_earliest, self._smaps_cost_per_byte = 0.0, 0.0
        self._smaps_due = min(self._smaps_due, time.monotonic())

    def record_end(self, **ending: int) -> None:
        """With the limits once more, since they show a kill for want of memory."""
        self._record_insights()
        self._recorder.add({"end": ending | read_limits(self._cgroups, self._shm_folder)})

    def _read_status(self) -> dict[int, dict[str, int]]:
        rows, children = {}, self._tree.children()
        for pid, member in self._tree.members.items():
            with contextlib.suppress(OSError):
                if counters := procfs.status_counters(pid):
                    rows[pid] = counters | {
                        "children": children[member.process.id],
                        "catches_sigint": int(member.stat.catches_sigint),
                        "cpu": member.stat.cpu,
                    }
                    self._tree.follow_descriptors(member, counters["descriptors"])
        return rows

    def _add_readings(
        self, rows: dict[int, dict[str, int]], readings: Mapping[int, Reading]
    ) -> dict[str, int]:
        """Returns what they say of the job as a whole."""
        for pid in rows.keys() & readings.keys():
            rows[pid] |= {k: v for k, v in readings[pid].items() if isinstance(v, int)}
            if allocator := readings[pid].get("allocator"):
                self._tree.set_allocator(pid, str(allocator))
        left = [row["cuda_left"] for row in rows.values() if "cuda_left" in row]
        return {"cuda_left": min(left)} if left else {}

    def _record_insights(self) -> None:
        if self._agents:
            self._recorder.add(*self._agents.take_insights())

    def _read_smaps(self, rows: dict[int, dict[str, int]]) -> None:
        for pid, row in rows.items():
            with contextlib.suppress(OSError):
                row |= procfs.smaps_counters(pid)
            with contextlib.suppress(OSError):
                row["cpu_wait"] = procfs.cpu_wait(pid)
            self._tree.read_details(self._tree.members[pid], row["threads"], row["descriptors"])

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
