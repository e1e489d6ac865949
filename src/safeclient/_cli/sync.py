"""`safeclient sync`: copy what differs from one folder or prefix to another."""

import argparse

import rich.progress

from safeclient._cli.connection import add_connection_arguments, fetcher_from
from safeclient._cli.copying import bytes_bar, counted, print_error
from safeclient._errors import SafeClientError
from safeclient._fetcher.folders.sync import Sync, Watcher
from safeclient._fetcher.folders.tree import Tree
from safeclient._util.sizes import format_size
from safeclient._util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a local folder, or a prefix in any store")
    parser.add_argument("destination", metavar="DESTINATION", help="the same; it gets the contents")
    parser.add_argument("--delete", action="store_true", help="remove what the source lacks")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="neither copy nor delete these files or folders, such as '*.tmp'; may be repeated",
    )
    parser.add_argument("--dry-run", action="store_true", help="only print what would be done")
    add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    fetcher = fetcher_from(arguments)
    source, destination = Tree(fetcher, arguments.source), Tree(fetcher, arguments.destination)
    with bytes_bar("{task.description}") as progress:
        sync = Sync(source, destination, _Bar(progress))
        result = sync.run(arguments.exclude, arguments.delete, arguments.dry_run)
    copied, deleted = "Copied", "deleted"
    if arguments.dry_run:
        copied, deleted = "Would copy", "delete"
        for action, names in ("copy", result.copied), ("delete", result.deleted):
            for name in names:
                print(f"{action:<6} {printable(name)}")
    line = f"{copied} {counted(len(result.copied))} ({format_size(result.bytes)})"
    if result.deleted:
        line += f" and {deleted} {len(result.deleted):,}"
    print(f"{line}. {result.unchanged:,} unchanged.")
    if sync.failures:
        kept = ", so the destination's other files were not deleted" * arguments.delete
        raise SafeClientError(f"{counted(len(sync.failures))} could not be synced{kept}")
    return 0


class _Bar(Watcher):
    def __init__(self, progress: rich.progress.Progress) -> None:
        super().__init__()
        self._progress, self._bar = progress, progress.add_task("Listing", total=None)

    def begin(self, stage: str, total_bytes: int) -> None:
        self._progress.reset(self._bar, total=total_bytes, description=stage)

    def advance(self, size: int) -> None:
        if not self._progress.disable:
            self._progress.advance(self._bar, size)

    def failed(self, error: SafeClientError) -> None:
        print_error(self._progress, error)
