"""Running the many reads or transfers of one call in parallel."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._concurrency.wait import Cancelled
from safeclient._errors import InvalidArgumentError, SafeClientError, raise_if_interrupt
from safeclient._look_ahead.window import Window, fetch_all, fetch_in_order
from safeclient.fsspec._listing import AT_ONCE

COPY_SIZE = 8 * 2**20
_TRANSFERS_AT_ONCE = 32


def check_on_error(on_error: str, *choices: str) -> None:
    if on_error not in choices:
        raise InvalidArgumentError(f"on_error must be one of {choices}, not {on_error!r}")


def outcomes_of(read: Callable[[Any], Any], paths: Iterable[Any], on_error: str) -> list[Any]:
    def read_or_fail(path: Any) -> Any:
        try:
            return read(path)
        except SafeClientError as error:
            raise_if_interrupt(error)
            return error.with_traceback(None)

    return fetch_all(read if on_error == "raise" else read_or_fail, paths, AT_ONCE)


def transfer_all(
    move: Callable[[Any, Any], None],
    rounds: list[list[tuple[Any, Any]]],
    callback: Any = DEFAULT_CALLBACK,
) -> None:
    """One round after another. The first failure stops the rest, and is raised once they end."""
    callback.set_size(sum(map(len, rounds)))
    for pairs in rounds:
        window: Window[tuple[Any, Any], None]
        window = Window(lambda pair: move(*pair), _TRANSFERS_AT_ONCE, stop_at=Exception)
        was_cancelled = False
        with contextlib.closing(fetch_in_order(window, pairs, 1000, wait_at_close=True)) as tasks:
            for task in tasks:
                if isinstance(task.error, Cancelled):  # by a later one, which comes in its turn
                    was_cancelled = True
                else:
                    task.result()
                    callback.relative_update()
        if was_cancelled:  # by the caller's own job
            raise Cancelled
