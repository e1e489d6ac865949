"""A command's many transfers. One's failure is reported, and the rest go on."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console

from safeclient._concurrency.wait import Cancelled
from safeclient._errors import SafeClientError
from safeclient._look_ahead.window import Window, fetch_in_order
from safeclient._util.text import printable

K = TypeVar("K")
T = TypeVar("T")

_AHEAD = 2000  # enough to give a progress bar its total, and to go on past a large object


class Batch:
    def __init__(self, would_fail_the_rest: tuple[type[Exception], ...], console: Console) -> None:
        self.succeeded = self.failed = 0
        self._fatal, self._console = would_fail_the_rest, console

    def run(self, job: Callable[[K], T], keys: Iterable[K], concurrency: int) -> Iterator[T]:
        window = Window(job, concurrency, stop_at=self._fatal)
        # Closing waits, so that each transfer removes its partial file or its parts.
        with contextlib.closing(fetch_in_order(window, keys, _AHEAD, wait_at_close=True)) as tasks:
            for task in tasks:
                if isinstance(task.error, Cancelled):
                    continue  # by a later one's failure, which comes in its turn
                if isinstance(task.error, SafeClientError) and not isinstance(
                    task.error, self._fatal
                ):
                    self.failed += 1
                    message = f"safeclient: {printable(str(task.error))}"
                    self._console.out(message, highlight=False)
                else:
                    yield task.result()
                    self.succeeded += 1
