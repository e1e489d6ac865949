"""The `safeclient` command: parses arguments, runs a subcommand and reports its failure."""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._util.text import printable

# Each module has `add_arguments(parser)` and `run(arguments) -> exit status`. Only the one that is
# asked for is imported, so that no command pays for another's libraries.
_COMMANDS = {
    "probe": "watch a job and say whether it leaks",
    "report": "render probe recordings, merging those of several nodes",
    "cache": "inspect, fill, check or empty a cache folder",
    "get": "copy an object or a prefix from any store",
    "put": "copy a file or a folder to a store",
    "ls": "list the objects and folders under a prefix",
    "sync": "copy what differs between two folders, in any stores",
    "rm": "remove an object, or a folder with all that is in it",
    "du": "add up the sizes under a prefix",
    "index": "count the samples of shards once, for ShardDataset",
    "top": "show the I/O and memory of your jobs on this node, live",
    "metrics": "serve what top shows to Prometheus",
    "doctor": "check this machine, try a read of a URL, and explain each failure",
}
_SHORT_LIVED = {"get", "put", "ls", "sync", "rm", "du"}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None and _SHORT_LIVED.intersection(words[:1]):
        _collect_seldom()
    parser = argparse.ArgumentParser(
        prog="safeclient", description="Safe, bounded and fast cloud storage for PyTorch training."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            command = importlib.import_module(f"safeclient._cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(words)
    try:
        with _stopping_like_ctrl_c():
            status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`, which is nothing to report
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    except (SafeClientError, OSError) as error:
        print(f"safeclient: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgumentError) else 1
    except _Stopped as stop:
        return 128 + int(stop.args[0])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _collect_seldom() -> None:
    """Modules, botocore's models and listings are many objects, and no garbage.

    Searching them for cycles, as they are made and again at exit, is much of a short command.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(importlib.import_module("importlib.metadata").version("safeclient"))
        parser.exit()


class _Stopped(KeyboardInterrupt):
    """Its argument is the signal."""


@contextlib.contextmanager
def _stopping_like_ctrl_c() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the command, so that it removes its parts and partial files."""

    def stop(number: int, frame: object) -> None:
        for each in taken:  # a launcher or a shell may send another, in mid-clean-up
            signal.signal(each, lambda number, frame: None)
        raise _Stopped(number)

    is_main = threading.current_thread() is threading.main_thread()
    wanted = [signal.SIGTERM, signal.SIGHUP] if is_main else []
    taken = [each for each in wanted if signal.getsignal(each) is signal.SIG_DFL]  # not nohup's
    try:
        for each in taken:
            signal.signal(each, stop)
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)
