"""A `Loader`'s place in its data, and the JSON that stands for it. That is a stored format."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._shards import order
from safeclient._shards.schedule import Schedule
from safeclient.torch._loader.sources import Source, digest_of

VERSION = order.VERSION
# How to do without a state that is refused, by who has loaded it.
START_OVER = "To start on this data from its beginning, leave out load_state_dict."
START_OVER_IN_LIGHTNING = (
    "To start on this data from its beginning, load the model with load_from_checkpoint, and "
    "leave out ckpt_path."
)
START_OVER_IN_TRAINER = (
    "To resume the model and begin an epoch of this data, give TrainingArguments "
    "ignore_data_skip=True."
)
_SETTINGS = {
    "shuffle": "another `shuffle`",
    "seed": "another seed",
    "mix": "another `mix`",
    "quotas": "other weights",
}


@dataclasses.dataclass
class Place:
    epoch: int
    positions: list[int]  # in each of the schedule's queues


def describe(sources: Sequence[Source], schedule: Schedule) -> dict[str, Any]:
    """All that the order depends on, apart from the place."""
    fingerprints = (source.fingerprint for source in sources)
    identities, contents, places, versions = zip(*fingerprints, strict=True)
    return {
        "version": VERSION,
        "data": digest_of(identities),
        "contents": digest_of(contents),
        "location": digest_of(places),
        "etags": digest_of(versions),
        "shuffle": schedule.seed is not None,
        "seed": schedule.seed or 0,
        "mix": "samples" if schedule.mixes_samples else "batches",
        "quotas": digest_of(schedule.quotas),
    }


def is_state(value: object) -> bool:
    """Tells ours from the state of another kind of loader."""
    return isinstance(value, Mapping) and {"data", "quotas", "epoch", "positions"} <= value.keys()


def place_in(
    state: Any, own: Mapping[str, Any], queues: Sequence[int], allow_changes: bool, start_over: str
) -> Place:
    """Raises unless the state is of a loader that `own` describes. `start_over` is advice."""
    if not isinstance(state, Mapping) or not _is_count(state.get("version")):
        raise InvalidArgumentError("this is not what a Loader's state_dict() returned")
    if state["version"] > VERSION:
        raise InvalidArgumentError("this state was saved by a newer safeclient: upgrade it")
    missing = [name for name in (*own, "epoch", "positions") if name not in state]
    if missing:
        raise InvalidArgumentError(f"this Loader state is damaged: it has no {missing[0]!r}")
    if state["data"] != own["data"]:
        raise InvalidArgumentError(
            "This state was saved for other data: the sources, their order, a Subset or the shards "
            f"differ. {start_over}"
        )
    is_rewritten = state["location"] == own["location"] and state["etags"] != own["etags"]
    if (is_rewritten or state["contents"] != own["contents"]) and not allow_changes:
        raise InvalidArgumentError(
            "This state was saved for objects of the same names and counts, but not for these very "
            "ones. If they hold the same samples, give the Loader allow_changes=True. "
            f"{start_over}"
        )
    for name, difference in _SETTINGS.items():
        if state[name] != own[name]:
            values = "" if name == "quotas" else f" ({state[name]!r}, not {own[name]!r})"
            raise InvalidArgumentError(
                f"This state was saved with {difference}{values}, so its position is one in "
                f"another order. {start_over}"
            )
    epoch, positions = state["epoch"], state["positions"]
    is_whole = isinstance(positions, list | tuple) and len(positions) == len(queues)
    if not (is_whole and _is_count(epoch) and all(map(_is_count, positions, queues))):
        raise InvalidArgumentError("this Loader state is damaged: its position is not in the data")
    return Place(epoch, list(positions))


def _is_count(value: Any, most: float = 2**31) -> bool:
    return type(value) is int and 0 <= value <= most
