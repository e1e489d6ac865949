"""A pass that outlives a batch's error, as a DataLoader's iterator does.

A generator ends with its first exception. A program that catches the error and asks for the next
batch would take that for the end of the epoch.
"""

from collections.abc import Generator, Iterator
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import unless_interrupt

CANNOT_GO_ON = (
    "This pass over the Loader cannot go on after its error. For the rest of the epoch, call "
    "loader.load_state_dict(loader.state_dict()), and iterate over the Loader again."
)


class Failed:
    """Takes the place of a batch whose loading raised an error."""

    def __init__(self, error: Exception) -> None:
        self.errors = [error]  # emptied when it is raised, or it would be in a cycle


def next_or_failed(batches: Iterator[Any]) -> Any:
    try:
        return next(batches)
    except StopIteration as error:
        raise RuntimeError("a dataset or a collate_fn raised StopIteration") from error
    except unless_interrupt(Exception) as error:
        return Failed(error)


def delivered(batch: Any) -> Any:
    if isinstance(batch, Failed):
        raise batch.errors.pop()
    return batch


class Pass(Iterator[Any]):
    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches, self._is_broken = batches, False

    def __next__(self) -> Any:
        if self._is_broken:
            raise InvalidArgumentError(CANNOT_GO_ON)
        self._is_broken = True
        batch = next(self._batches, self)
        self._is_broken = False
        if batch is self:
            raise StopIteration
        return delivered(batch)

    def close(self) -> None:
        self._batches.close()
