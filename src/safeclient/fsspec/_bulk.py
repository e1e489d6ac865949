"""Running the many reads or transfers of one call in parallel."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import fsspec.utils
from fsspec.callbacks import DEFAULT_CALLBACK

from safeclient._errors import SafeClientError, raise_if_interrupt
from safeclient._os.wait import Cancelled
from safeclient._os.window import Window, fetch_all, fetch_in_order
from safeclient.fsspec._listing import AT_ONCE

COPY_SIZE = 8 * 2**20
_TRANSFERS_AT_ONCE = 32


def as_text(paths: Any) -> Any:
    if isinstance(paths, list | tuple):
        return [as_text(path) for path in paths]
    return fsspec.utils.stringify_path(paths)


def outcomes_of(read: Callable[[Any], Any], paths: Iterable[Any], on_error: str) -> list[Any]:
    def read_or_fail(path: Any) -> Any:
        try:
            return read(path)
        except SafeClientError as error:
            raise_if_interrupt(error)
            return error.with_traceback(None)

    return fetch_all(read if on_error == "raise" else read_or_fail, paths, AT_ONCE)


def transfer_all(
    move: Callable[[Any, Any], None], pairs: list[tuple[Any, Any]], callback: Any = DEFAULT_CALLBACK
) -> None:
    """The first failure stops the rest, and is raised once they have cleaned up."""
    callback.set_size(len(pairs))
    window: Window[tuple[Any, Any], None]
    window = Window(lambda pair: move(*pair), _TRANSFERS_AT_ONCE, stop_at=Exception)
    with contextlib.closing(fetch_in_order(window, pairs, 1000, wait_at_close=True)) as tasks:
        for task in tasks:
            if not isinstance(task.error, Cancelled):  # by a later one, which comes in its turn
                task.result()
                callback.relative_update()
