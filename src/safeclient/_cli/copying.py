"""What `get` and `put` share: many copies at once, under one progress bar."""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

import rich.console
import rich.progress

from safeclient._cli.batch import Batch
from safeclient._errors import CredentialsError, NoProgressError, NoSpaceError
from safeclient._util.sizes import format_size

_AT_ONCE = 16
_WOULD_FAIL_THE_REST = (CredentialsError, NoProgressError, NoSpaceError)


class _Sized(Protocol):
    @property
    def size(self) -> int | None: ...


C = TypeVar("C", bound=_Sized)
Progress = Callable[[int], object]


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
