"""Over which ranks a dataset is split.

streaming goes by `RANK` and `WORLD_SIZE` alone, at construction. Where those are set and true, so
do we, which keeps its order. Anywhere else we go by the process group, or else by the launcher's
variables. That question is put again whenever it matters, since a dataset is often built before
its launcher has forked or joined a group.

A rank among others reads the whole dataset only if its program has asked for that. The ranks'
records tell which ranks share a node, and whether to raise. They never turn the split off.
"""

import itertools
import logging
import math
import os
import secrets
from collections.abc import Iterator
from typing import Any

from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import Deadline, polls
from safeclient._errors import InvalidArgumentError, NoProgressError
from safeclient._interrupts import ignoring
from safeclient._job import launch
from safeclient._job.launch import Group
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node import peers
from safeclient.streaming._node.other_nodes import difference_from_first
from safeclient.streaming._node.peers import (
    Fingerprint,
    RankRecord,
    ReadRecords,
    first_posted,
    history,
)
from safeclient.streaming._node.shared_state import digest

_log = logging.getLogger("safeclient.streaming")

_SECONDS_FOR_THE_FIRST_MEETING = 60.0
_SECONDS_BEFORE_A_WARNING = 120.0
_CHOOSE = (
    "Pass split_across_ranks=True if the ranks share one dataset, or split_across_ranks=False if "
    "each is to read the whole of its own."
)

_BUILD_IN_THE_RANK = (
    "Build the dataset in the rank, and make it an attribute of the dataset that the DataLoader "
    "gets. Or pass split_across_ranks=False if this process is to read the whole of it."
)

_process_id = ProcessLocal(lambda: secrets.token_hex(8))

ALONE = Layout()


def by_variables() -> Layout | None:
    """What `RANK` and `WORLD_SIZE` say, as streaming reads them. Refuses what cannot be true."""
    found = launch.placement(os.environ)
    if not found or found.launcher != "torchrun" or found.rank is None:
        return None
    per_node = found.local_size or 1
    if found.rank >= found.size:
        raise InvalidArgumentError(f"RANK is {found.rank}, but WORLD_SIZE is only {found.size}")
    misplaced = per_node > 1 and found.local_rank not in (None, found.rank % per_node)
    if found.size % per_node or misplaced:
        raise _uneven_nodes()
    return Layout(found.rank, found.size, per_node)


def _uneven_nodes() -> InvalidArgumentError:
    return InvalidArgumentError(
        "Samples would be lost: streaming needs nodes of one size, with consecutive ranks. Count "
        'each rank as a node: set os.environ["LOCAL_WORLD_SIZE"] = "1" before the dataset.'
    )


class Ranks:
    """Decides which ranks share a dataset."""

    def __init__(self, fingerprint: Fingerprint, split: bool | None) -> None:
        self._split, self.fingerprint = split, fingerprint
        self._ordinal = 0
        self._built_in = self._asked_in = _process_id.get()
        self._circumstances = _circumstances()
        self._layout: Layout | None = None
        self._ended_group: Layout | None = None  # which this process was in when it last asked
        self.declared: Layout | None = None
        self._on_purpose = False
        if split is not False:
            history.built.append(fingerprint)

    def saved(self) -> dict[str, Any]:
        """Plain data. What the variables declared counts only in the process that built it."""
        return {
            "split_across_ranks": self._split,
            "fingerprint": list(self.fingerprint),
            "built_in": self._built_in,
            "declared": self.declared and list(self.declared),
            "declared_on_purpose": self._on_purpose,
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Ranks":
        ranks = cls(Fingerprint(*saved["fingerprint"]), saved["split_across_ranks"])
        ranks._built_in, ranks._asked_in, ranks._circumstances = saved["built_in"], "", ()
        ranks.declared = saved["declared"] and Layout(*saved["declared"])
        ranks._on_purpose = saved["declared_on_purpose"]
        return ranks

    @property
    def is_borrowed(self) -> bool:
        """Whether this is a rank's helper process, which goes by that rank's answer."""
        group = launch.group_of_rank()
        moved = self._asked_in != _process_id.get()
        return moved and not (group and group.store) and self._circumstances == _circumstances()

    @property
    def is_inferred(self) -> bool:
        """Whether the program has not said if the dataset is to be split."""
        return self._split is None

    @property
    def has_found_none(self) -> bool:
        """Whether the dataset is read whole only because no other rank was to be seen."""
        return self._split is not False and not self.declared and self._layout == ALONE

    def locate(self, timeout: float, size_only: bool = False) -> Layout:
        """May wait for the other ranks to come to their datasets, but only once."""
        if not self.is_borrowed:
            here, circumstances = _process_id.get(), _circumstances()
            has_no_group = here == self._asked_in and not launch.group_of_rank()
            # The ranks are still there after their group's end.
            stays_split = has_no_group and self._layout and self._layout.size > 1
            if (here, circumstances) != (self._asked_in, self._circumstances) and not stays_split:
                self._layout, self._ordinal = None, 0
                if not has_no_group:
                    self._ended_group = None
                elif self._circumstances[0]:
                    self._ended_group = Layout(*self._circumstances[0])
                if here != self._built_in and self._split is not False:
                    self._adopt(by_variables(), on_purpose=False)
                elif here != self._built_in and any(circumstances[:2]):
                    self._layout = ALONE._replace(job=here)  # a rank counts its own epochs
            self._asked_in, self._circumstances = here, circumstances
        if self._layout or self._split is False:
            return self._layout or ALONE
        if self.declared and self._is_true(self.declared):
            if size_only:
                return self.declared
            self._layout = self._check_node(self.declared, timeout)
            return self._layout
        return self._announce()[0] if size_only else self._discover(timeout)

    def compare_with_other_nodes(self, layout: Layout) -> None:
        """Nodes that differ would each read a share of another epoch. Never waits."""
        speaks_for_node = layout.size > layout.per_node and not layout.local_rank
        if speaks_for_node and self._ordinal:
            mine, are_copies = self.fingerprint, bool(self._split)
            _refuse(difference_from_first(mine, self._ordinal, layout.size, are_copies))

    def declare(self) -> None:
        """When the dataset is built, note what the variables say, or else tell the other ranks."""
        variables, at_start = by_variables(), _start_environment()
        changed = any(at_start.get(name) != os.environ.get(name) for name in ("RANK", "WORLD_SIZE"))
        if variables:
            self._adopt(variables, on_purpose=changed)
        elif changed and _world_size_is_one() and self._split is None:
            self._adopt(ALONE, on_purpose=True)
        elif (group := launch.group_of_rank()) and group.store:
            peers.publish_in_group(group)
        elif (layout := _without_a_group()).per_node > 1:
            peers.publish_on_node(layout)

    def _adopt(self, layout: Layout | None, on_purpose: bool) -> None:
        self._on_purpose, self.declared = on_purpose, layout
        if layout and layout.size > 1:
            self.declared = layout._replace(job=_job(launch.group_of_rank()))
            if layout.per_node > 1:
                peers.publish_on_node(self.declared)

    def _is_true(self, declared: Layout) -> bool:
        """A program may number its ranks as it likes. What it merely inherited can be stale."""
        group = launch.group_of_rank()
        if not group or group.size == 1:
            return True
        if declared.size > group.size:
            raise InvalidArgumentError(
                f"WORLD_SIZE is {declared.size}, but torch.distributed has {group.size} ranks, so "
                "samples would be lost. Correct or unset RANK and WORLD_SIZE."
            )
        if declared.size == 1 and self._split is None and _world_size_is_one():
            raise InvalidArgumentError(
                f"WORLD_SIZE is 1, but torch.distributed has {group.size} ranks. {_CHOOSE}"
            )
        if _is_left_from_before_lightning(group):
            self.declared = None
            return False
        return declared.size == group.size or self._on_purpose

    def _check_node(self, layout: Layout, timeout: float) -> Layout:
        if layout.size == 1 or self.is_borrowed:
            return layout
        self._ordinal = self._ordinal or history.start(self.fingerprint)
        _check_number(layout, self._ordinal)
        if layout.per_node > 1 and not self._shares_folders(layout, timeout):
            layout = layout._replace(per_node=1)
        per_node = str(layout.per_node)
        if first_posted(f"ranks-per-node/{self._ordinal}", per_node, layout.size) != per_node:
            raise _uneven_nodes()
        return layout

    def _shares_folders(self, layout: Layout, timeout: float) -> bool:
        """False where the node's ranks have copies of their own, and were told to split them."""
        mine = self.fingerprint

        def is_alike(each: Fingerprint | None) -> bool:
            return bool(each and each.on_node == mine.on_node)

        for records in _watch(peers.publish_on_node(layout), timeout):
            started = [each and each.nth_started(self._ordinal, mine) for each in records]
            lacking = [
                theirs
                for record, theirs in zip(records, started, strict=True)
                if not (is_alike(theirs) or (record and record.may_have_built(is_alike)))
            ]
            if not lacking:
                return True
            others = list(filter(None, lacking))
            self._check_shares(layout, others)
            if others and not self._split:
                raise InvalidArgumentError(
                    "The ranks of this node have different datasets. Give every rank of a node the "
                    f"same `remote` and `local`, or say what is meant. {_CHOOSE}"
                )
            if len(others) == len(lacking):
                self._check_shares(layout._replace(per_node=1), others)
                return False
        raise _nobody_came(timeout)

    def _announce(self) -> tuple[Layout, ReadRecords | None]:
        """The ranks that there are, and their records where those can be reached."""
        group = launch.group_of_rank()
        if not group or group.size == 1:
            layout = _without_a_group()
            if layout.size == 1 and not group:
                if self._ended_group:
                    return self._ended_group, None
                self._check_that_it_is_alone()
            return layout, peers.publish_on_node(layout) if layout.per_node > 1 else None
        layout = Layout(group.rank, group.size, 1, _job(group))
        if group.store:
            return layout, peers.publish_in_group(group)
        if self._split and self._built_in == _process_id.get():
            return layout, None
        raise InvalidArgumentError(
            "A rank's child process cannot compare its dataset with those of the other ranks. "
            f"{_BUILD_IN_THE_RANK} If each rank's workers build the same dataset, pass "
            "split_across_ranks=True."
        )

    def _check_that_it_is_alone(self) -> None:
        """Raise where other ranks may exist, though neither a group nor the variables show any."""
        if launch.is_worker_of_unknown_rank():
            raise InvalidArgumentError(
                "This worker cannot tell whether its parent is one of several ranks: import "
                f"safeclient there before the workers start. {_BUILD_IN_THE_RANK}"
            )
        launched = launch.placement(_start_environment())
        if launched and launched.launcher == "torchrun" and not launch.placement(os.environ):
            raise InvalidArgumentError(
                f"This process was started as one of {launched.size} ranks, but its RANK and "
                "WORLD_SIZE no longer say so. Keep them or join a process group, or pass "
                "split_across_ranks=False if each rank is to read the whole dataset."
            )

    def _discover(self, timeout: float) -> Layout:
        mine, (layout, read) = self.fingerprint, self._announce()
        is_unconfirmed = self._split is None and mine.alone
        if not read:
            if layout.size > 1 and is_unconfirmed:
                raise InvalidArgumentError(
                    f"This is one of {layout.size} tasks, which have no process group to compare "
                    f"their datasets through. {_CHOOSE}"
                )
            return self._settle(layout)
        self._ordinal = self._ordinal or history.start(mine)
        # With streaming's own class one rank could read by itself here. Such a program is to get
        # its error before the other ranks' collectives time out.
        if is_unconfirmed and not (history.has_split or launch.runs_lightning()):
            timeout = min(timeout, _SECONDS_FOR_THE_FIRST_MEETING)
        for records in _watch(self._announce()[1] or read, timeout):
            known = [
                (each.node, started)
                for each in filter(None, records)
                if (started := each.nth_started(self._ordinal, mine))
            ]
            if len(known) == len(records):
                self._check_alike(known)
                layout = layout._replace(per_node=_ranks_per_node(known))
                self._check_shares(layout, [each for _, each in known])
                return self._settle(layout)
        raise _nobody_came(timeout)

    def _check_alike(self, known: list[tuple[str, Fingerprint]]) -> None:
        """`known` has each rank's node and dataset, so all ranks come to the same result."""
        if self._split:
            return
        # Each node may mount the data elsewhere.
        are_copies = len({(each.shards, each.contents) for _, each in known}) == 1
        are_the_same = len({each.data for _, each in known}) == 1
        if not (are_the_same or (are_copies and _agree_on_nodes(known))):
            raise InvalidArgumentError(f"The ranks have different datasets. {_CHOOSE}")
        if not all(each.alone for _, each in known):
            return  # streaming's own class would split it too
        if len({(node, each.folders) for node, each in known}) > len({node for node, _ in known}):
            raise InvalidArgumentError(f"A node's ranks pass different `local` folders. {_CHOOSE}")
        if len({each.order for _, each in known}) > 1:
            raise InvalidArgumentError(f"The ranks {peers.ORDERS_DIFFER}. {_CHOOSE}")

    def _check_shares(self, layout: Layout, started: list[Fingerprint]) -> None:
        """Ranks that share a folder follow their first, and a group compares the others later."""
        mine = self.fingerprint
        for each in started:
            if each.data == mine.data and each.mix != mine.mix:
                _refuse(peers.MIXES_DIFFER)
            if layout.per_node == 1 and not launch.process_group():
                _refuse(mine.difference(each, are_copies=bool(self._split)))

    def _settle(self, layout: Layout) -> Layout:
        if layout.size > 1 and self._split is None and not launch.group_of_rank():
            _log.warning(
                "Splitting the dataset over the launcher's %d tasks, which have no group. %s",
                layout.size,
                _CHOOSE,
            )
        history.has_split |= layout.size > 1
        self._layout = layout
        return layout


def check_still_alone() -> None:
    """For an iterator, or workers, that began when no other rank was to be seen."""
    if (group := launch.process_group()) and group.size > 1:
        raise InvalidArgumentError(
            "This iterator, or its persistent workers, started before the process joined a group "
            f"of {group.size} ranks, so each rank would read the whole dataset. Make the DataLoader"
            " after init_process_group, or pass split_across_ranks=False if that is what you mean."
        )


def job_name() -> str:
    """Equal in the ranks of one job, before and after they have a group."""
    variables, group = launch.job_variables(os.environ), launch.group_of_rank()
    if any(variables):
        return _job(None)
    return _job(group) if group and group.store else _process_id.get()


def _ranks_per_node(known: list[tuple[str, Fingerprint]]) -> int:
    """1 unless the nodes are of one size, and the ranks of each share their folders."""
    runs = [len(list(run)) for _, run in itertools.groupby(node for node, _ in known)]
    is_even = len(set(runs)) == 1 and len(runs) == len({(at, each.folders) for at, each in known})
    return runs[0] if is_even and _agree_on_nodes(known) else 1


def _agree_on_nodes(known: list[tuple[str, Fingerprint]]) -> bool:
    """Whether the ranks of each node name the same data."""
    return len({(node, each.data) for node, each in known}) == len({node for node, _ in known})


def _refuse(difference: str | None) -> None:
    if difference:
        raise InvalidArgumentError(
            f"The ranks {difference}, so their shares would overlap and samples would be lost. "
            "Give every rank the same arguments, or pass split_across_ranks=False if each is to "
            "read the whole of its own. Copies of one dataset need split_across_ranks=True."
        )


def _watch(read: ReadRecords, timeout: float) -> Iterator[list[RankRecord | None]]:
    warning = Deadline(_SECONDS_BEFORE_A_WARNING)
    for _ in polls(timeout):
        yield read()
        if warning.left() <= 0:
            _log.warning("Still waiting for the other ranks to start this dataset. %s", _CHOOSE)
            warning = Deadline(math.inf)


def _start_environment() -> dict[str, str]:
    with ignoring(OSError):
        return launch.start_environment()
    return {}


def _is_left_from_before_lightning(group: Group) -> bool:
    """Lightning sets `WORLD_SIZE` for the ranks that it starts, but leaves a container's `RANK`."""
    at_start, rank = _start_environment(), os.environ.get("RANK")
    if not launch.runs_lightning() or "LOCAL_WORLD_SIZE" in os.environ:
        return False
    has_grown = at_start.get("WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    return (
        rank is not None and at_start.get("RANK") == rank and (has_grown or int(rank) != group.rank)
    )


def _circumstances() -> tuple[Any, ...]:
    group = launch.group_of_rank()
    in_group = group and (group.rank, group.size)
    return in_group, launch.placement(os.environ), launch.job_variables(os.environ)


def _world_size_is_one() -> bool:
    return os.environ.get("WORLD_SIZE", "").strip() == "1"


def _without_a_group() -> Layout:
    found = launch.placement(os.environ)
    # Lightning's first rank knows of no others until `fit`, so they must not know of it either.
    if not found or (found.launcher == "lightning" and launch.runs_lightning()):
        return ALONE
    if found.rank is None or found.rank >= found.size:
        raise InvalidArgumentError(
            f"This is one of {found.size} ranks, but the variables do not say which. Call "
            "torch.distributed.init_process_group before using the dataset, or set RANK."
        )
    per_node = found.size if found.local_size == found.size else 1
    return Layout(found.rank, found.size, per_node, _job(None))


def _job(group: Group | None) -> str:
    """Equal in the ranks of one job. Only a process group is sure to tell two jobs apart."""
    if group and group.store:
        # torchrun keeps its store over a restart.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        return digest(restarts, group.store.compare_set("safeclient/job", "", _process_id.get()))
    # Containers with networks of their own all use the same port.
    network = os.path.realpath("/proc/self/ns/net").rpartition("/")[2]
    return digest(launch.job_variables(os.environ), network)


def _check_number(layout: Layout, dataset: int) -> None:
    group = launch.process_group()
    own = str(group and group.rank)
    if first_posted(f"rank/{dataset}/{layout.rank}", own, layout.size) != own:
        raise InvalidArgumentError(
            f"Two ranks have RANK={layout.rank}, and would read the same samples. Set RANK to "
            "torch.distributed.get_rank(), or unset RANK and WORLD_SIZE."
        )


def _nobody_came(timeout: float) -> NoProgressError:
    return NoProgressError(
        f"Gave up waiting for the other ranks to start this dataset, after {timeout:g} s. To read "
        "the whole of it on some ranks only, build it with split_across_ranks=False. To wait for "
        "slow ranks, pass split_across_ranks=True and a longer epoch_timeout."
    )
