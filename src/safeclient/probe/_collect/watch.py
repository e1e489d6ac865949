"""Watching a job from outside: a command that we start, or a process that is already running.

Signals are blocked and collected between samples, so no other thread may exist: nothing that
starts one, numpy included, is imported until the watch is over.
"""

import ctypes
import os
import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Protocol

from safeclient._errors import ProbeError
from safeclient.probe._collect import procfs
from safeclient.probe._collect.agents import Agents
from safeclient.probe._collect.process_tree import ProcessTree
from safeclient.probe._collect.redact import redact_command
from safeclient.probe._collect.sampler import Sampler, check_access, open_recorder
from safeclient.probe._recording import Recorder

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_FORWARDED = _STOP_SIGNALS | {signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_TERMINAL = 0x80  # SI_KERNEL
_PR_SET_CHILD_SUBREAPER = 36
_NOT_A_PROGRAM = "it is not executable, or not on PATH; for a script, put `python` before it"


class Checks(Protocol):
    def poll(self, recorder: Recorder, tree: ProcessTree) -> None:
        """Called between samples."""

    def finish(self, recorder: Recorder) -> None:
        """Called once the watch is over, and before the recording is closed."""


def watch_command(
    command: Sequence[str],
    path: str,
    agents: Agents | None,
    checks: Checks,
) -> Recorder:
    """Run the command with our terminal, input and process group, until it ends."""
    check_access(os.getpid())
    if not shutil.which(command[0]):  # before `path` is emptied
        why = _NOT_A_PROGRAM if os.path.exists(command[0]) else "command not found"
        raise ProbeError(f"cannot run {redact_command(command[:1])}: {why}")
    # Orphans come to us rather than to init, so that a helper that detaches is still followed.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signals = _FORWARDED | {signal.SIGCHLD}
    recorder = open_recorder(command, path, agents.mode if agents else "off")
    with closing(recorder), _blocked(signals) as original_mask:
        environment = {**os.environ, **(agents.variables() if agents else {})}
        pid = _spawn(command, environment, original_mask)
        tree = ProcessTree(pid, subreaper=os.getpid())
        sampler = Sampler(tree, recorder, agents=agents)
        while (status := _reap(pid)) is None:
            if time.monotonic() >= sampler.due:
                sampler.sample()
            checks.poll(recorder, tree)
            received = _next_signal(signals, sampler.due - time.monotonic())
            if received and received.si_signo in _FORWARDED and not _job_received(received):
                os.kill(pid, received.si_signo)
        sampler.record_end(exited=True, status=status)
        checks.finish(recorder)
    return recorder


def watch_pid(pid: int, path: str, duration: float, checks: Checks) -> Recorder:
    """Watch until the process ends, the time is up or we are told to stop. Sends it nothing."""
    check_access(pid)
    command = procfs.arguments(pid)
    with closing(open_recorder(command, path, "off")) as recorder:
        with _blocked(_STOP_SIGNALS):
            tree, deadline = ProcessTree(pid), time.monotonic() + duration
            sampler = Sampler(tree, recorder)
            while True:
                sampler.sample()
                checks.poll(recorder, tree)
                exited = pid not in tree.members or tree.members[pid].stat.dead
                wait = min(sampler.due, deadline) - time.monotonic()
                stopped = exited or _next_signal(_STOP_SIGNALS, wait)
                if stopped or time.monotonic() >= deadline:
                    break
            sampler.record_end(exited=exited)
        checks.finish(recorder)
    return recorder


def _next_signal(signals: set[signal.Signals], seconds: float) -> signal.struct_siginfo | None:
    """Not by `sigtimedwait`, which makes up a signal if the process is resumed after its time."""
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
    received = signal.sigwaitinfo(signals | {signal.SIGALRM})
    signal.setitimer(signal.ITIMER_REAL, 0)
    return None if received.si_signo == signal.SIGALRM else received


def _job_received(received: signal.struct_siginfo) -> bool:
    """The terminal signals the whole group, except that a hang-up goes to the leader alone."""
    hang_up = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
    return received.si_code == _SENT_BY_TERMINAL and not hang_up


def _spawn(command: Sequence[str], environment: Mapping[str, str], mask: set[int]) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(
            command[0], list(command), environment, setsigmask=mask, setsigdef=ignored_by_python
        )
    except OSError as error:
        raise ProbeError(f"cannot run {redact_command(command[:1])}: {error.strerror}") from None


def _reap(job: int) -> int | None:
    """Collect dead orphans, and return the job's exit status if it is among the dead."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == job:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            return None


@contextmanager
def _blocked(signals: set[signal.Signals]) -> Iterator[set[int]]:
    signals = signals | {signal.SIGALRM}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield set(before)
    finally:
        while signal.sigtimedwait(signals, 0):  # one that ended the job must not end the report
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
