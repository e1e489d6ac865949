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
from safeclient.probe._collect import memray_attach
from safeclient.probe._collect.agents import Agents
from safeclient.probe._collect.watch import watch_command, watch_pid
from safeclient.probe._live import LiveChecks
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
        help="name what holds the memory and the lines that made it (slows the job by up to half);"
        " with --pid, this attaches memray",
    )
    parser.add_argument(
        "--native",
        action="store_true",
        help="--explain, and attach memray to a process that grows, to name a native library",
    )
    parser.add_argument(
        "--no-agent", action="store_true", help="put nothing into the job, and judge it by RSS"
    )
    parser.add_argument(
        "--warn-within",
        metavar="SECONDS",
        type=float,
        default=3600,
        help="warn once growth will meet its limit this soon (default: %(default)s; 0: never)",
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
    if arguments.no_agent and (arguments.explain or arguments.native):
        raise InvalidArgumentError("--explain and --native look inside the job, so not --no-agent")
    if not arguments.warn_within >= 0:
        raise InvalidArgumentError("--warn-within is a number of seconds, or 0 for no warnings")
    if arguments.duration is not None and (command or not arguments.duration > 0):
        raise InvalidArgumentError(
            "--duration goes with --pid, and is a positive number of seconds"
        )


def _watch(arguments: argparse.Namespace, command: list[str], path: str) -> Recorder:
    if native := arguments.native or (arguments.explain and not command):
        memray_attach.check_installed()
    checks = LiveChecks(arguments.warn_within, arguments.html, native, _say)
    if not command:
        return watch_pid(arguments.pid, path, arguments.duration or math.inf, checks)
    if arguments.no_agent:
        return watch_command(command, path, None, checks)
    with contextlib.closing(Agents(explain=arguments.explain or native)) as agents:
        return watch_command(command, path, agents, checks)


def _temporary_recording() -> str:
    fd, path = tempfile.mkstemp(prefix="safeclient-probe-", suffix=".jsonl")
    os.close(fd)
    return path


def _say(message: str) -> None:
    print(f"safeclient: {printable(message)}", file=sys.stderr, flush=True)
