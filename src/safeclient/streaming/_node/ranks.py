"""Over which ranks a dataset is split.

streaming goes by `RANK` and `WORLD_SIZE` alone, at construction. Where those are set and true, so
do we, which keeps its order. Anywhere else the question is put again whenever it matters, since
a dataset is often built before its launcher has forked or joined a group.
"""

import itertools
import logging
import os
import secrets
from collections.abc import Sequence

from safeclient._errors import InvalidArgumentError, NoProgressError, suppress
from safeclient._os import launch
from safeclient._os.fork import ProcessLocal
from safeclient._os.launch import Group
from safeclient._os.wait import polls
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node import peers
from safeclient.streaming._node.peers import Fingerprint, RankRecord
from safeclient.streaming._node.shared_state import digest

_log = logging.getLogger("safeclient.streaming")

_SECONDS_FOR_A_LENGTH = 10.0
_SECONDS_WITHOUT_A_GROUP = 120.0  # such tasks may have nothing to do with each other
_CHOOSE = (
    "Pass split_across_ranks=True if the ranks share one dataset, or split_across_ranks=False if "
    "each is to read the whole of its own."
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
    """One dataset's answer. `seen` is what streaming made of the variables when it was built."""

    def __init__(self, seen: Layout, fingerprint: Fingerprint, split: bool | None) -> None:
        self._split, self.fingerprint = split, fingerprint
        self._ordinal = peers.note_built(fingerprint)
        self._built_in = self._asked_in = _process_id.get()
        self._circumstances = _circumstances()
        self._layout: Layout | None = None
        self._guess: Layout | None = None
        self.declared: Layout | None = None
        self._on_purpose = False
        if split is not False:
            self._declare(seen)

    def arrive(self, in_a_child: bool) -> None:
        """Note a copy from a pickle. A child may be a rank's helper, and so keeps the answer."""
        self._ordinal = peers.note_built(self.fingerprint)
        if not in_a_child:
            self._layout = self._guess = None
            self._asked_in, self._circumstances = "", ()

    def overrule(self, layout: Layout) -> None:
        """Follow a subclass that has set streaming's idea of the ranks itself."""
        self._built_in, self._layout = _process_id.get(), None
        self._adopt(layout, on_purpose=True)

    @property
    def is_borrowed(self) -> bool:
        """Whether this is a rank's helper process, which goes by that rank's answer."""
        group = launch.process_group()
        moved = self._asked_in != _process_id.get()
        return moved and not (group and group.store) and self._circumstances == _circumstances()

    def locate(self, timeout: float, size_only: bool = False) -> Layout:
        """May wait for the other ranks to build their datasets, but only once."""
        if self._split is False:
            return ALONE
        if not self.is_borrowed:
            here, circumstances = _process_id.get(), _circumstances()
            if (here, circumstances) != (self._asked_in, self._circumstances):
                self._layout = self._guess = None
                if here != self._built_in:
                    self._adopt(by_variables(), on_purpose=False)
            self._asked_in, self._circumstances = here, circumstances
        if self._layout:
            return self._layout
        if size_only and self._guess:
            return self._guess
        if self.declared and self._is_true(self.declared):
            if size_only:
                return self.declared
            self._layout = self._check_node(self.declared, timeout)
            return self._layout
        return self._discover(timeout, size_only)

    def _declare(self, seen: Layout) -> None:
        variables = by_variables()
        at_start: dict[str, str] = {}
        with suppress(OSError):
            at_start = launch.start_environment()
        changed = any(at_start.get(name) != os.environ.get(name) for name in ("RANK", "WORLD_SIZE"))
        if variables:
            self._adopt(seen, on_purpose=changed or seen != variables)
        elif seen.rank < seen.size != _world_size_variable():
            self._adopt(seen, on_purpose=True)  # streaming's own detection has been replaced
        elif changed and seen.size == 1 and _hides_other_ranks(at_start):
            self._adopt(ALONE, on_purpose=True)
        elif (group := launch.process_group()) and group.store:
            peers.publish_in_group(group)
        elif (layout := _without_a_group()).per_node > 1:
            peers.publish_on_node(layout)

    def _adopt(self, layout: Layout | None, on_purpose: bool) -> None:
        self._on_purpose, self.declared = on_purpose, layout
        if layout and layout.size > 1:
            self.declared = layout._replace(job=_job(launch.process_group()))
            if layout.per_node > 1:
                peers.publish_on_node(self.declared)

    def _is_true(self, declared: Layout) -> bool:
        """A program may number its ranks as it likes. What it merely inherited can be stale."""
        group = launch.process_group()
        if not group or group.size == 1:
            return True
        if declared.size > group.size:
            raise InvalidArgumentError(
                f"WORLD_SIZE is {declared.size}, but torch.distributed has {group.size} ranks, so "
                "samples would be lost. Correct or unset RANK and WORLD_SIZE."
            )
        return declared.size == group.size or self._on_purpose

    def _check_node(self, layout: Layout, timeout: float) -> Layout:
        group = launch.process_group()
        if group and group.store and group.size == layout.size > 1:
            _check_numbering(layout, group, self._ordinal)
        if layout.per_node == 1 or self.is_borrowed:
            return layout
        read = peers.publish_on_node(layout)
        for _ in polls(timeout):
            lacking = [record for record in read() if not (record and self._is_in(record))]
            if not lacking:
                return layout
            if any(record and record.built >= self._ordinal for record in lacking):
                raise InvalidArgumentError(
                    "The ranks of this node have different datasets. Give every rank of a node the "
                    "same `remote` and `local`, or pass split_across_ranks=False if each is to "
                    "read the whole of its own."
                )
        raise _nobody_came(timeout)

    def _is_in(self, record: RankRecord) -> bool:
        known = [*record.latest, record.nth(self._ordinal, self.fingerprint)]
        return any(each and each[:2] == self.fingerprint[:2] for each in known)

    def _discover(self, timeout: float, size_only: bool) -> Layout:
        group = launch.process_group()
        if group and group.size > 1:
            if not group.store:
                raise InvalidArgumentError(
                    "A rank's child process cannot find out how to split this dataset. Build it in "
                    "the rank, and make it an attribute of the dataset that the DataLoader gets."
                )
            layout = Layout(group.rank, group.size, 1, _job(group))
            read = peers.publish_in_group(group)
        else:
            layout = _without_a_group()
            if layout.per_node == 1:
                return self._settle(layout)
            read = peers.publish_on_node(layout)
            timeout = min(timeout, _SECONDS_WITHOUT_A_GROUP)
        if size_only:
            # Ranks that were handed one dataset have nothing to compare.
            must_compare = self._split is None and self._built_in == _process_id.get()
            timeout = _SECONDS_FOR_A_LENGTH if must_compare else 0
        for _ in polls(timeout):
            if found := self._judge(layout, read()):
                return self._settle(found)
        if not size_only:
            raise _nobody_came(timeout)
        self._guess = layout
        return layout

    def _judge(self, layout: Layout, records: Sequence[RankRecord | None]) -> Layout | None:
        """The layout that the records so far prove, if any. All ranks come to the same one."""
        mine, known = self.fingerprint, []
        for record in filter(None, records):
            theirs = record.nth(self._ordinal, mine)
            if not theirs or theirs.data != mine.data:
                # Some rank has built a dataset that the others have not.
                elsewhere = [each for each in record.latest if each.data == mine.data]
                if theirs and elsewhere and self._split is None:
                    raise InvalidArgumentError(f"The ranks build different datasets. {_CHOOSE}")
                theirs = elsewhere[-1] if elsewhere else theirs
            if theirs:
                known.append((record.node, theirs))
        folders = {(node, each.folders) for node, each in known}
        apart = len(folders) > len({node for node, _ in known})
        if self._split is None:
            other_data = any(each.data != mine.data for _, each in known)
            other_order = any(each.order != mine.order for _, each in known)
            if all(each.alone for _, each in known) and (other_data or other_order or apart):
                _log.warning(
                    "Each of %d ranks reads the whole dataset, since they differ in its remote, "
                    "local or shuffle_seed. %s",
                    layout.size,
                    _CHOOSE,
                )
                return ALONE
            if other_data:
                raise InvalidArgumentError(f"The ranks have different datasets. {_CHOOSE}")
        if len(known) < len(records):
            return None
        runs = [len(list(run)) for _, run in itertools.groupby(node for node, _ in known)]
        even = len(set(runs)) == 1 and len(runs) == len(folders)
        alike = all(each.data == mine.data for _, each in known)
        return layout._replace(per_node=runs[0] if even and alike else 1)

    def _settle(self, layout: Layout) -> Layout:
        if self._guess and self._guess.size != layout.size:
            raise InvalidArgumentError(
                f"len(dataset) was asked before all ranks had one, and was wrong. {_CHOOSE}"
            )
        if layout.size > 1 and self._split is None and not launch.process_group():
            _log.warning(
                "Splitting the dataset over the launcher's %d tasks, which have no group. %s",
                layout.size,
                _CHOOSE,
            )
        self._layout = layout
        return layout


def _circumstances() -> tuple[object, ...]:
    group = launch.process_group()
    in_group = group and (group.rank, group.size)
    return in_group, launch.placement(os.environ), launch.job_variables(os.environ)


def _world_size_variable() -> int:
    size, per_node = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    return size // per_node * per_node


def _hides_other_ranks(at_start: dict[str, str]) -> bool:
    """Whether the program has set or removed the variables so as to look like a job of one."""
    launched = launch.placement(at_start)
    return "WORLD_SIZE" in os.environ or bool(launched and launched.launcher == "torchrun")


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


def _check_numbering(layout: Layout, group: Group, dataset: int) -> None:
    def is_first_or_same(key: str, value: int) -> bool:
        return bool(int(group.store.compare_set(f"safeclient/{key}", "", str(value))) == value)

    if not is_first_or_same(f"rank/{dataset}/{layout.rank}", group.rank):
        raise InvalidArgumentError(
            f"Two ranks have RANK={layout.rank}, and would read the same samples. Set RANK to "
            "torch.distributed.get_rank(), or unset RANK and WORLD_SIZE."
        )
    if not is_first_or_same(f"ranks-per-node/{dataset}", layout.per_node):
        raise _uneven_nodes()


def _nobody_came(timeout: float) -> NoProgressError:
    return NoProgressError(
        f"Gave up waiting for the other ranks to build this dataset, after {timeout:g} s. To read "
        "the whole of it on some ranks only, build it with split_across_ranks=False."
    )
