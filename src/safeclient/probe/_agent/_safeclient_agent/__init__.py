"""The agent that the probe runs in each Python process of a job.

The job's Python may not have safeclient, so this package uses the standard library alone, and
looks at numpy, torch and botocore only if the job has imported them.

Invariants:
- One thread a process does all the work. `threading` does not know of it, it takes no signal, it
  keeps no descriptor, imports nothing and collects no garbage. It ends when the probe does.
- Its one lock is held while it works, so that the interpreter does not shut down meanwhile.
- A forked child gets a new thread and a new lock. A fork waits for nothing.
- A reading is the target of a symbolic link named by the pid, which appears whole and needs no
  descriptor. The next one is made once the probe has taken it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
from _thread import allocate_lock, start_new_thread  # before gevent replaces them
from time import monotonic, process_time, thread_time

from . import c_api, collector, fork_warning
from .counters import Counters

# In the folder: a file that asks for --explain, and a link to the probe's entry in /proc.
EXPLAIN_FLAG, PROBE_LINK = "explain", "probe"
# Shares of one core.
_REPORT_CPU_BUDGET = 0.003
_FLOOR_CPU_BUDGET = 0.003
_MIN_REPORT_INTERVAL = 0.2
_MIN_SLEEP = 0.04
_MAX_SLEEP = 0.5
_EXIT_TIMEOUT = 10.0

_agents: dict[str, _Agent] = {}  # of this process, by folder
_folders: list[str] = []  # a forked child starts one for each


def start(folder: str) -> None:
    """Report on this process, and on those that it forks."""
    if c_api.is_main_interpreter() and _is_watched(folder) and folder not in _folders:
        start_in_forks(folder)
        _agents[folder] = _Agent(folder, forked=False)


def start_in_forks(folder: str) -> None:
    if start_new_thread.__module__ != "_thread":  # gevent's makes a greenlet that never yields
        return
    if not _folders:
        atexit.register(_stop)
        os.register_at_fork(after_in_child=_restart)
        fork_warning.leave_out(lambda: sum(agent.running for agent in _agents.values()))
    _folders[:] = [*filter(_is_watched, _folders), folder]


def _is_watched(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, PROBE_LINK))


def _restart() -> None:
    collector.resume()
    inherited = dict(_agents)
    _agents.clear()
    for agent in inherited.values():
        if agent.explainer:
            agent.explainer.abandon()
    # subprocess runs this hook before a preexec_fn, which may need to be the only thread.
    caller = sys._getframe().f_back  # noqa: SLF001
    if caller is None or caller.f_code.co_name != "_execute_child":
        for folder in filter(_is_watched, _folders):
            _agents[folder] = _Agent(folder, forked=True)


def _stop() -> None:
    for agent in _agents.values():
        agent.exiting = True
        if agent.working.acquire(timeout=_EXIT_TIMEOUT):
            agent.working.release()


class _Budget:
    """When a task may run again, to stay within a share of one core."""

    def __init__(self, share: float, min_interval: float) -> None:
        self._share, self._min_interval = share, min_interval
        self._costs = [0.0] * 3
        self.due = 0.0

    def spend(self, cpu_seconds: float) -> None:
        # Their median, so that one costly turn does not leave a hole in the readings.
        self._costs = [*self._costs[1:], cpu_seconds]
        interval = max(sorted(self._costs)[1] / self._share, self._min_interval)
        self.due = max(self.due, monotonic()) + interval


class _Agent:
    def __init__(self, folder: str, forked: bool) -> None:
        self._folder = folder
        self._link = os.path.join(folder, str(os.getpid()))
        self._counters = Counters()
        self._reports = _Budget(_REPORT_CPU_BUDGET, _MIN_REPORT_INTERVAL)
        self._floors = _Budget(_FLOOR_CPU_BUDGET, _MIN_SLEEP)
        self.working = allocate_lock()
        self.exiting, self.running = False, True
        self.explainer = None
        if os.path.exists(os.path.join(folder, EXPLAIN_FLAG)):
            from .explainer import Explainer

            self.explainer = Explainer(self._link + ".json", forked)
        # The thread inherits the mask, and so never takes a signal that was meant for the job.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            start_new_thread(self._run, ())
        except RuntimeError:  # the interpreter is exiting, or the process may have no more threads
            self.running = False
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        try:
            self._work_until_stopped()
        finally:
            collector.resume()

    def _work_until_stopped(self) -> None:
        pause = _MAX_SLEEP / 2  # a new process may be closing every descriptor
        while self.running:
            cpu_start = thread_time()
            collector.sleep(pause)
            with self.working:
                if self.exiting:
                    return
                try:
                    self._work(cpu_start)
                except Exception:  # such as no descriptor left: the job must not hear of it
                    self._reports.due = self._floors.due = monotonic() + 1
            pause = min(max(self._floors.due - monotonic(), _MIN_SLEEP), _MAX_SLEEP)
            # Jitter, or the readings could all fall in one phase of the job's step.
            pause *= 0.7 + 0.6 * (thread_time() * 1e7 % 1)

    def _work(self, cpu_start: float) -> None:
        if monotonic() >= self._floors.due - _MIN_SLEEP:
            self._counters.note_floor()
            self._floors.spend(thread_time() - cpu_start)
        if monotonic() >= self._reports.due:
            cpu_start = thread_time()
            self.running = _is_watched(self._folder) and not _is_last_thread()
            if self.running and not os.path.islink(self._link):
                reading = {**self._counters.read(), "job_cpu": _job_cpu()}
                os.symlink(" ".join(f"{k}={v}" for k, v in reading.items()), self._link)
            self._reports.spend(thread_time() - cpu_start)
        if self.explainer and self.explainer.is_due():
            self.explainer.run_round(lambda: self.exiting)


def _job_cpu() -> int:
    """The milliseconds of the process and its dead children, without this thread's."""
    return int((process_time() - thread_time() + sum(os.times()[2:4])) * 1000)


def _is_last_thread() -> bool:
    """A child that was forked by a thread ends when that thread does, and so must we."""
    # A task folder has two links more than it has threads, and a dead first thread stays in it.
    alone = os.stat("/proc/self/task").st_nlink <= 3 + len(_agents)
    return alone and not os.path.exists("/proc/self/cwd")
