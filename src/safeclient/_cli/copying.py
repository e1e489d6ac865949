"""A command's many transfers, under one progress bar. A failure is reported, and the rest go on."""

import functools
import os
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import rich.console
import rich.progress

from safeclient._errors import InvalidArgumentError
from safeclient._transfer.bulk import WOULD_FAIL_THE_REST, run_all
from safeclient._util.sizes import format_size
from safeclient._util.text import printable

_AT_ONCE = 16

Progress = Callable[[int], object]


class Copy(NamedTuple):
    source: str
    destination: str
    size: int | None = None
    refusal: Exception | None = None  # why it is skipped, to be reported in its turn


class LocalDestination:
    """Refuses a file that would replace one of the same command's sources, or of its results."""

    def __init__(self, folder: str | Path, source_folder: str | None) -> None:
        self._source = source_folder and os.path.realpath(source_folder)
        self._folders: dict[str, Path] = {}  # by their real paths
        if self._is_in_source(os.path.realpath(folder)):
            raise InvalidArgumentError(f"cannot copy {source_folder} into itself")

    def checked(self, copy: Copy) -> Copy:
        if copy.refusal:
            return copy
        folder = Path(copy.destination).parent
        real = os.path.realpath(folder)
        if self._is_in_source(real):
            why = "it lies in the folder being copied"
        elif self._folders.setdefault(real, folder) != folder:
            why = f"a link makes its folder the same as {self._folders[real]}"
        else:
            return copy
        return copy._replace(refusal=InvalidArgumentError(f"skipped {copy.destination}: {why}"))

    def _is_in_source(self, real: str) -> bool:
        return bool(self._source and Path(real).is_relative_to(self._source))


def progress_bar(*columns: str | rich.progress.ProgressColumn) -> rich.progress.Progress:
    """It shows only on a terminal."""
    console = rich.console.Console(stderr=True)
    return rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )


def bytes_bar(*labels: str) -> rich.progress.Progress:
    return progress_bar(
        *labels,
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
    )


def counted(files: int) -> str:
    return f"{files:,} file{'s' * (files != 1)}"


def print_error(progress: rich.progress.Progress, error: BaseException) -> None:
    progress.console.out(f"safeclient: {printable(str(error))}", highlight=False)


def copy_all(transfer: Callable[[Copy, Progress], Awaitable[int]], copies: Iterable[Copy]) -> int:
    """Returns the exit status. `transfer` returns the bytes that it has moved."""
    progress = bytes_bar()
    bar = progress.add_task("", total=None)
    listed_bytes = copied_bytes = 0

    def add_to_total(copy: Copy) -> Copy:
        nonlocal listed_bytes
        listed_bytes += copy.size or 0
        progress.update(bar, total=listed_bytes or None)
        return copy

    async def run(copy: Copy) -> int:
        if copy.refusal:
            raise copy.refusal
        return await transfer(copy, functools.partial(progress.advance, bar))

    def add_copied(size: int) -> None:
        nonlocal copied_bytes
        copied_bytes += size

    on_error = functools.partial(print_error, progress)
    with progress:
        files, failed = run_all(
            run,
            map(add_to_total, copies),
            _AT_ONCE,
            add_copied,
            on_error,
            WOULD_FAIL_THE_REST,
            uses_disk=True,
        )
    if files:
        print(f"Copied {counted(files)}, {format_size(copied_bytes)}.")
    return 1 if failed else 0
