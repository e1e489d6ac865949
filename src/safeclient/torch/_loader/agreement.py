"""Raises if the ranks' passes do not add up to an epoch. It runs no collective and never waits.

Each process appends what its nth pass reads to one key of the process group's store. The last to
do so checks that every order which some process reads has a reader for each of its shares. So
groups of ranks may read different data, and several processes may read one share.
"""

import collections
import json
import os
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import unless_interrupt
from safeclient._job import launch

_SAME_ARGUMENTS = "Pass the same on all ranks."
_SAME_DATA = "Give all the same data, or pass rank=0, world_size=1 for each to read all of its own."
_DIFFERENCES = {
    "data": f"have different data. {_SAME_DATA}",
    "contents": f"have different shards of the same names. {_SAME_DATA}",
    "etags": f"have different objects of the same names. {_SAME_DATA}",
    "shuffle": f"differ in shuffle ({{}} and {{}}). {_SAME_ARGUMENTS}",
    "seed": "have different seeds ({} and {}). Pass the same: the Loader gives each its own share.",
    "mix": f"differ in mix ({{!r}} and {{!r}}). {_SAME_ARGUMENTS}",
    "quotas": f"have different weights. {_SAME_ARGUMENTS}",
    "batch_size": f"have different batch sizes ({{}} and {{}}). {_SAME_ARGUMENTS}",
    "drop_last": f"differ in drop_last ({{}} and {{}}). {_SAME_ARGUMENTS}",
    "epoch": "are in different epochs ({} and {}). Load a state on all ranks, and call "
    "loader.set_epoch(epoch) on all.",
    "positions": "began at different places in the epoch. Call load_state_dict on all ranks.",
}
_process_name = ProcessLocal(lambda: secrets.token_hex(8))


class _Record(NamedTuple):
    process: int
    share: int
    order: dict[str, Any]


def compare(order: Mapping[str, Any], share: int, shares: int) -> None:
    """`order` has the keys of `_DIFFERENCES`, and "location"."""
    group = launch.process_group()
    if not (group and group.store and 1 < shares <= group.size):
        return
    try:
        records = _post(group, _Record(group.rank, share, dict(order)), shares)
    except unless_interrupt(RuntimeError):  # the rank that serves the store may have finished
        return
    if len({record.order["location"] for record in records}) > 1:
        for record in records:  # copies of the data need not have the same ETags
            record.order["etags"] = None
    by_order = collections.defaultdict(list)
    for record in sorted(records, key=lambda each: each.process):
        by_order[json.dumps([record.order[name] for name in _DIFFERENCES])].append(record)
    for readers in by_order.values():
        if unread := set(range(shares)) - {record.share for record in readers}:
            others = [each[0] for each in by_order.values() if each is not readers]
            raise InvalidArgumentError(_explain(readers[0], others, min(unread), shares))


def _post(group: launch.Group, record: _Record, shares: int) -> list[_Record]:
    """The last process gets everyone's record, and the others get none."""
    store, own = group.store, f"safeclient/loader/{shares}/rank {group.rank}"
    number = store.add(f"{own}/{_process_name.get()}", 1)
    # torchrun keeps its store over a restart, and counts none where only the nodes have changed.
    restarts = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{group.size}"
    lives = store.add(f"{own}/{restarts}", int(number == 1))
    key = f"safeclient/loader/{shares}/{restarts}/{lives}/{number}"
    store.append(key, json.dumps(record) + "\n")
    if store.add(f"{key}/count", 1) != group.size:
        return []
    lines = bytes(store.get(key)).splitlines()
    store.set(key, "compared")
    return [_Record(*json.loads(line)) for line in lines]


def _explain(first: _Record, others: list[_Record], unread: int, shares: int) -> str:
    if not others:
        return (
            f"No Loader of this job has rank={unread} of world_size={shares}, so that share would "
            "be lost. Pass each process's data-parallel rank, or leave out both arguments."
        )
    other = others[0]
    name = next(name for name in _DIFFERENCES if first.order[name] != other.order[name])
    difference = _DIFFERENCES[name].format(first.order[name], other.order[name])
    return (
        f"Samples would be lost: the Loaders of ranks {first.process} and {other.process} "
        f"{difference} A Loader that only one rank reads needs rank=0, world_size=1."
    )
