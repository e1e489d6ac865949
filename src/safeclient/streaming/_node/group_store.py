"""Comparing a value between ranks through the group's store: no collective, and no waiting."""

import os

from safeclient._job import launch


def first_posted(key: str, value: str, ranks: int) -> str:
    """The value that the first rank to get here gave. Without a group of `ranks`, it is `value`."""
    group = launch.process_group()
    if not (group and group.store and group.size == ranks):
        return value
    # torchrun keeps its store over a restart, and counts none where only the nodes have changed.
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{ranks}"
    return bytes(group.store.compare_set(f"safeclient/{attempt}/{key}", "", value)).decode()
