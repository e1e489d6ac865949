"""Which of how many data-parallel ranks a `Loader` serves."""

import os

from safeclient._errors import InvalidArgumentError
from safeclient._job import launch
from safeclient.torch._loader import accelerate_state

of_lightning: dict[int, tuple[int, int]] = {}
"""What the strategy of each running trainer says, by the trainer's id. Our callback fills it."""


def of_the_job() -> tuple[int, int]:
    """By the framework, or else by the process group, or else by the launcher's variables."""
    if of_lightning:
        return next(reversed(of_lightning.values()))
    rank, size = _of_the_process()
    sharing = accelerate_state.sharing_a_batch()
    return rank // sharing, size // sharing


def check_against(framework: str, known: tuple[int, int], own: tuple[int, int]) -> None:
    if own != known:
        raise InvalidArgumentError(
            f"The Loader was given rank={own[0]} and world_size={own[1]}, but by {framework} this "
            f"process is data-parallel rank {known[0]} of {known[1]}. Leave out both arguments."
        )


def on_this_node() -> int:
    """How many ranks share the cache, as far as the launcher tells."""
    place = launch.placement(os.environ)
    return (place.local_size if place else None) or 1


def _of_the_process() -> tuple[int, int]:
    group, place = launch.group_of_rank(), launch.placement(os.environ)
    if group:
        return group.rank, group.size
    if place is None:
        return 0, 1
    if place.rank is None:
        raise InvalidArgumentError(
            f"This process is one of {place.size} ranks, but its variables do not say which. Use "
            "the Loader after init_process_group, or give it rank= and world_size=."
        )
    return place.rank, place.size
