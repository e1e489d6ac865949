"""Running the many transfers of one call or command.

Invariants:
- Outcomes are reported in the order of the items, and in the caller's thread.
- An error leaves `run_all` only once the other jobs have ended, so each has removed its partial
  file or its parts.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from safeclient._concurrency.wait import Cancelled
from safeclient._errors import SafeClientError
from safeclient._look_ahead.window import Window, fetch_in_order

K = TypeVar("K")
T = TypeVar("T")

_AHEAD = 2000  # enough to give a progress bar its total, and to go on past a large object


class Tally(NamedTuple):
    succeeded: int
    failed: int


def run_all(
    job: Callable[[K], T],
    items: Iterable[K],
    concurrency: int,
    on_result: Callable[[T], object],
    on_error: Callable[[BaseException], object] | None = None,
    fatal: tuple[type[Exception], ...] = (),
) -> Tally:
    """Run `job` on each item. The first failure stops the rest, and is raised.

    With `on_error`, a `SafeClientError` that is not `fatal` goes there, and the rest go on.
    """
    stop_at = fatal if on_error else (Exception,)
    window = Window(job, concurrency, stop_at=stop_at)
    succeeded = failed = 0
    was_cancelled = False
    try:
        for task in fetch_in_order(window, items, _AHEAD):
            stops_the_rest = isinstance(task.error, stop_at)
            if isinstance(task.error, Cancelled):
                was_cancelled = True  # by a later job's failure, which is raised in its turn
            elif on_error and isinstance(task.error, SafeClientError) and not stops_the_rest:
                on_error(task.take_error())
                failed += 1
            else:
                on_result(task.result())
                succeeded += 1
        if was_cancelled:  # no job has failed, so the caller's own job was cancelled
            raise Cancelled
    except BaseException:
        window.close(wait=True)
        raise
    return Tally(succeeded, failed)
