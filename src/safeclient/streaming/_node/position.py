"""How far one worker has read, which torchdata's `StatefulDataLoader` saves and gives back."""

import dataclasses
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.streaming._compat import dataloader
from safeclient.streaming._compat.dataloader import IteratorId
from safeclient.streaming._node.epoch_barrier import EpochBarrier, EpochStart

_MARK, _VERSION = "safeclient_position", 1


@dataclasses.dataclass
class Position:
    epoch: int
    offset: int  # as in `EpochStart`
    samples: int = 0  # of this worker's share
    finished: bool = False


def is_position(state: Any) -> bool:
    return isinstance(state, dict) and _MARK in state


class Bookmark:
    """A dataset's, in one process. A pickle holds none: its reader does not travel with it."""

    _reading: tuple[IteratorId | None, Position] | None = None
    _loaded: tuple[int, Position] | None = None  # with its turn
    _workers_read = False

    def note_new_iterator(self, barrier: EpochBarrier, has_workers: bool) -> None:
        self._reading, self._workers_read = None, has_workers
        if self._loaded and self._loaded[1].finished:
            barrier.set_next_epoch(self._loaded[1].epoch + 1)
            self._loaded = None

    def begin(self, start: EpochStart) -> Position:
        loaded, self._loaded = self._loaded, None
        is_resumed = loaded and (loaded[0], loaded[1].epoch) == (start.turn, start.epoch)
        position = loaded[1] if loaded and is_resumed else Position(start.epoch, start.offset)
        self._reading = dataloader.iterator_of_this_worker(), position
        return position

    def save(self, barrier: EpochBarrier, split: dict[str, Any]) -> dict[str, Any]:
        """`split` has all that decides which samples a worker gets."""
        iterator = dataloader.iterator_of_this_worker()
        if self._workers_read and not iterator:
            raise InvalidArgumentError(
                "Only its workers know how far this dataset has been read: call the state_dict() "
                "of a StatefulDataLoader or StreamingDataLoader, or pass num_samples"
            )
        if self._loaded:
            position = self._loaded[1]
        elif self._reading and self._reading[0] == iterator:
            position = self._reading[1]
        else:
            position = Position(*barrier.expected_start(iterator))
        return {_MARK: _VERSION, **vars(position), **split}

    def load(self, state: dict[str, Any], barrier: EpochBarrier, split: dict[str, Any]) -> None:
        if state[_MARK] != _VERSION:
            raise InvalidArgumentError("This state is from a newer safeclient: upgrade it")
        for name, value in split.items():
            if state[name] != value and name == "samples_per_stream":
                raise InvalidArgumentError(
                    f"This state was saved with {name}={state[name]}, and now it is {value}. To "
                    "go on with the next epoch, leave the loader's state out and set "
                    f"dataset.next_epoch = {state['epoch'] + 1}."
                )
            if state[name] != value:
                raise InvalidArgumentError(
                    f"This state was saved with {name}={state[name]}, and now it is {value}. To "
                    "resume on other ranks or workers, use streaming's StreamingDataLoader."
                )
        position = Position(*(state[field.name] for field in dataclasses.fields(Position)))
        turn = barrier.resume(dataloader.iterator_about_to_start(), position.epoch)
        self._loaded = turn, position
