"""Which of how many data-parallel ranks a `Loader` serves."""

import os

from safeclient._errors import InvalidArgumentError
from safeclient._job import launch


def of_the_job() -> tuple[int, int]:
    """By the process group, or else by the launcher's variables."""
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


def on_this_node() -> int:
    """How many ranks share the cache, as far as the launcher tells."""
    place = launch.placement(os.environ)
    return (place.local_size if place else None) or 1
