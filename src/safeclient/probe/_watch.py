"""Watching a job from outside: a command that we start, or a process that is already running.

Signals are blocked and collected between samples, so no other thread may exist: nothing that
starts one, numpy included, is imported until the watch is over.
"""

import contextlib
import ctypes
import math
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from safeclient._errors import ProbeError
from safeclient.probe import _procfs
from safeclient.probe._masking import masked_command
from safeclient.probe._recording import Event, Recorder, header
from safeclient.probe._sampler import Sampler, check_access
from safeclient.probe._tree import Tree

_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_PASSED_ON = _STOPPING | {signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_TERMINAL = 0x80  # SI_KERNEL
_PR_SET_CHILD_SUBREAPER = 36
_NOT_A_PROGRAM = "it is not executable, or not on PATH; for a script, put `python` before it"


def watch_command(
    command: Sequence[str],
    path: str,
    environment: Mapping[str, str],
    more_events: Callable[[], Sequence[Event]] = tuple,
) -> Recorder:
    """Run the command with our terminal, input and process group, until it ends."""
    check_access(os.getpid())
    if not shutil.which(command[0]):  # before `path` is emptied
        why = _NOT_A_PROGRAM if os.path.exists(command[0]) else "command not found"
        raise ProbeError(f"cannot run {masked_command(command[:1])}: {why}")
    # Orphans come to us rather than to init, so that a helper that detaches is still followed.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signals = _PASSED_ON | {signal.SIGCHLD}
    with _recorder(command, path) as recorder, _blocked(signals) as original_mask:
        pid = _spawn(command, environment, original_mask)
        sampler = Sampler(Tree(pid, adopter=os.getpid()), recorder)
        while (status := _reap(pid)) is None:
            if time.monotonic() >= sampler.due:
                sampler.sample()
                for event in more_events():
                    recorder.add(event)
            received = signal.sigtimedwait(signals, max(sampler.due - time.monotonic(), 0))
            if received and received.si_signo in _PASSED_ON and not _job_has_it(received):
                os.kill(pid, received.si_signo)
        for event in more_events():
            recorder.add(event)
        recorder.add({"end": {"exited": True, "status": status, **sampler.last_limits()}})
    return recorder


def watch_pid(pid: int, path: str, duration: float = math.inf) -> Recorder:
    """Watch until the process ends, the time is up or we are told to stop. Sends it nothing."""
    check_access(pid)
    with _recorder(_procfs.arguments(pid), path) as recorder, _blocked(_STOPPING):
        tree, deadline = Tree(pid), time.monotonic() + duration
        sampler = Sampler(tree, recorder)
        while True:
            sampler.sample()
            exited = pid not in tree.members or tree.members[pid].stat.dead
            wait = min(sampler.due, deadline) - time.monotonic()
            if exited or signal.sigtimedwait(_STOPPING, max(wait, 0)):
                break
            if time.monotonic() >= deadline:
                break
        recorder.add({"end": {"exited": exited, **sampler.last_limits()}})
    return recorder


def _job_has_it(received: signal.struct_siginfo) -> bool:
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
        raise ProbeError(f"cannot run {masked_command(command[:1])}: {error.strerror}") from None


def _reap(job: int) -> int | None:
    """Collect dead orphans, and return the job's exit status if it is among the dead."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == job:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            return None


def _recorder(command: Sequence[str], path: str) -> "contextlib.closing[Recorder]":
    first_line = header(socket.gethostname(), time.time(), masked_command(command))
    return contextlib.closing(Recorder(first_line, path))


@contextlib.contextmanager
def _blocked(signals: set[signal.Signals]) -> Iterator[set[int]]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield set(before)
    finally:
        while signal.sigtimedwait(signals, 0):  # one that ended the job must not end the report
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
