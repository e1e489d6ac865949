"""`safeclient probe`: watch a job from outside and say whether it leaks."""

import argparse
import contextlib
import math
import os
import sys
import tempfile
from pathlib import Path

from safeclient._cli import report
from safeclient._errors import InvalidArgumentError, ProbeError
from safeclient._util.text import printable
from safeclient.probe._collect.explain import AgentSpool
from safeclient.probe._collect.watch import watch_command, watch_pid
from safeclient.probe._recording import Recorder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (--pid PID | -- COMMAND...)"
    report.add_output_arguments(parser)
    parser.add_argument(
        "--record", metavar="FILE", type=Path, help="keep the recording, for `safeclient report`"
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="look inside each Python process and name the lines that hold memory (slows the job)",
    )
    parser.add_argument("--pid", type=int, help="watch a running process and its descendants")
    parser.add_argument(
        "--duration",
        metavar="SECONDS",
        type=float,
        help="with --pid, stop after this long (default: at Ctrl-C, or when the process ends)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    _check(arguments, command)
    kept = arguments.record and arguments.record.expanduser()
    report.check_outputs([arguments.json, arguments.html, kept])
    path = str(kept or _temporary_recording())
    if not kept:
        _say(f"recording to {path} until the report is done")
    try:
        recorder = _watch(arguments, command, path)
    except ProbeError as error:
        if not kept:
            os.unlink(path)
        raise InvalidArgumentError(str(error)) from None
    if recorder.write_error:
        _say(f"the recording {path} is cut off: {recorder.write_error.strerror}")
    status = report.publish([recorder.recording], arguments, sys.stderr)
    if not kept:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    return status


def _check(arguments: argparse.Namespace, command: list[str]) -> None:
    if (arguments.pid is None) == (not command):
        raise InvalidArgumentError(
            "give either a command, as in `safeclient probe -- python train.py`, or --pid"
        )
    if arguments.explain and not command:
        raise InvalidArgumentError("--explain has to start the job itself, so not with --pid")
    if arguments.duration is not None and (command or not arguments.duration > 0):
        raise InvalidArgumentError(
            "--duration goes with --pid, and is a positive number of seconds"
        )


def _watch(arguments: argparse.Namespace, command: list[str], path: str) -> Recorder:
    if not command:
        return watch_pid(arguments.pid, path, arguments.duration or math.inf)
    if not arguments.explain:
        return watch_command(command, path, os.environ)
    with tempfile.TemporaryDirectory(prefix="safeclient-", ignore_cleanup_errors=True) as folder:
        spool = AgentSpool(folder)
        recorder = watch_command(command, path, spool.environment(os.environ), spool.collect)
    if not recorder.recording.insights:
        _say("--explain saw nothing: it needs a Python that honours PYTHONPATH and runs for 2 s")
    return recorder


def _temporary_recording() -> str:
    fd, path = tempfile.mkstemp(prefix="safeclient-probe-", suffix=".jsonl")
    os.close(fd)
    return path


def _say(message: str) -> None:
    print(f"safeclient: {printable(message)}", file=sys.stderr, flush=True)
