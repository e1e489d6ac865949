"""What `get` and `put` share: many copies at once, under one progress bar."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

import rich.console
import rich.progress

from safeclient._cli.batch import Batch
from safeclient._errors import CredentialsError, InvalidArgumentError, NoProgressError, NoSpaceError
from safeclient._util.sizes import format_size

_AT_ONCE = 16
_WOULD_FAIL_THE_REST = (CredentialsError, NoProgressError, NoSpaceError)


class _Sized(Protocol):
    @property
    def size(self) -> int | None: ...


C = TypeVar("C", bound=_Sized)
Progress = Callable[[int], object]


class LocalDestination:
    """Refuses a file that would replace one of the same command's sources, or of its results."""

    def __init__(self, folder: str | Path, source_folder: str | None) -> None:
        self._source = source_folder and os.path.realpath(source_folder)
        self._folders: dict[str, Path] = {}  # by their real paths
        if self._is_in_source(os.path.realpath(folder)):
            raise InvalidArgumentError(f"cannot copy {source_folder} into itself")

    def check(self, path: Path) -> None:
        real = os.path.realpath(path.parent)
        if self._is_in_source(real):
            raise InvalidArgumentError(f"skipped {path}: it lies in the folder being copied")
        first = self._folders.setdefault(real, path.parent)
        if first != path.parent:
            raise InvalidArgumentError(
                f"skipped {path}: a link makes its folder the same as {first}"
            )

    def _is_in_source(self, real: str) -> bool:
        return bool(self._source and Path(real).is_relative_to(self._source))


def copy_all(copy: Callable[[C, Progress], int], copies: Iterable[C]) -> int:
    """`copy` returns the bytes that it moved, and this the exit status."""
    console = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        bar, listed_bytes = progress.add_task("", total=None), 0

        def add_to_total(each: C) -> C:
            nonlocal listed_bytes
            listed_bytes += each.size or 0
            progress.update(bar, total=listed_bytes or None)
            return each

        advance = functools.partial(progress.advance, bar)
        batch = Batch(_WOULD_FAIL_THE_REST, console)
        total = sum(
            batch.run(lambda each: copy(each, advance), map(add_to_total, copies), _AT_ONCE)
        )
    if files := batch.succeeded:
        print(f"Copied {files:,} file{'s' * (files != 1)}, {format_size(total)}.")
    return 1 if batch.failed else 0
