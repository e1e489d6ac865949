"""Over which ranks a dataset is split.

streaming goes by `RANK` and `WORLD_SIZE` alone, at construction. Where those are set and true, so
do we, which keeps its order. Anywhere else the question is put again whenever it matters, since
a dataset is often built before its launcher has forked or joined a group.
"""

import itertools
import logging
import math
import os
import secrets
from collections.abc import Iterator, Sequence

from safeclient._errors import InvalidArgumentError, NoProgressError, suppress
from safeclient._os import launch
from safeclient._os.fork import ProcessLocal
from safeclient._os.launch import Group
from safeclient._os.wait import Deadline, polls
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node import peers
from safeclient.streaming._node.peers import Fingerprint, RankRecord, ReadRecords, history
from safeclient.streaming._node.shared_state import digest

_log = logging.getLogger("safeclient.streaming")

_SECONDS_FOR_A_LENGTH = 10.0
_SECONDS_BEFORE_READING_ALONE = 60.0
_SECONDS_BEFORE_A_WARNING = 120.0
_CHOOSE = (
    "Pass split_across_ranks=True if the ranks share one dataset, or split_across_ranks=False if "
    "each is to read the whole of its own."
)

_BUILD_IN_THE_RANK = (
    "A rank's child process cannot find out how to split this dataset. Build it in the rank, and "
    "make it an attribute of the dataset that the DataLoader gets."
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
        self._ordinal = 0
        self._built_in = self._asked_in = _process_id.get()
        self._circumstances = _circumstances()
        self._layout: Layout | None = None
        self._guess: Layout | None = None
        self.declared: Layout | None = None
        self._on_purpose = False
        if split is not False:
            history.built.append(fingerprint)
            self._declare(seen)

    def arrive(self, in_a_child: bool) -> None:
        """Note a copy from a pickle. A child may be a rank's helper, and so keeps the answer."""
        history.built.append(self.fingerprint)
        if not in_a_child:
            self._forget()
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

    @property
    def is_inferred(self) -> bool:
        """Whether it is split only by our finding: streaming would give each rank the whole."""
        return self._split is None and self.fingerprint.alone and not self.declared

    def locate(self, timeout: float, size_only: bool = False) -> Layout:
        """May wait for the other ranks to come to their datasets, but only once."""
        if not self.is_borrowed:
            here, circumstances = _process_id.get(), _circumstances()
            known = self._layout if here == self._asked_in else None
            if size_only and known and known.size > 1 and not launch.process_group():
                return known  # a last checkpoint may be saved after the group's end
            if (here, circumstances) != (self._asked_in, self._circumstances):
                self._forget()
                if here != self._built_in and self._split is not False:
                    self._adopt(by_variables(), on_purpose=False)
                elif here != self._built_in and any(circumstances[:2]):
                    self._layout = ALONE._replace(job=here)  # a rank counts its own epochs
            self._asked_in, self._circumstances = here, circumstances
        if self._layout or self._split is False:
            return self._layout or ALONE
        if size_only and self._guess:
            return self._guess
        if self.declared and self._is_true(self.declared):
            if size_only:
                return self.declared
            self._layout = self._check_node(self.declared, timeout)
            return self._layout
        return self._guess_size() if size_only else self._discover(timeout)

    def _forget(self) -> None:
        self._layout = self._guess = None
        self._ordinal = 0

    def _declare(self, seen: Layout) -> None:
        variables, at_start = by_variables(), _start_environment()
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
        if _is_left_from_before_lightning(group):
            self.declared = None
            return False
        return declared.size == group.size or self._on_purpose

    def _check_node(self, layout: Layout, timeout: float) -> Layout:
        if layout.size == 1 or self.is_borrowed:
            return layout
        mine, group = self.fingerprint, launch.process_group()
        self._ordinal = self._ordinal or history.start(mine)
        if group and group.store and group.size == layout.size:
            _check_numbering(layout, group, self._ordinal)
        if layout.per_node == 1:
            return layout
        for records in _watch(peers.publish_on_node(layout), timeout):
            started = [each and each.nth_started(self._ordinal, mine) for each in records]
            built = [each and each.built_like(mine) for each in records]
            lacking = [
                pair[0]
                for pair in zip(started, built, strict=True)
                if not any(each and each[:2] == mine[:2] for each in pair)
            ]
            if not lacking:
                return layout
            if any(lacking):
                raise InvalidArgumentError(
                    "The ranks of this node have different datasets. Give every rank of a node the "
                    "same `remote` and `local`, or pass split_across_ranks=False if each is to "
                    "read the whole of its own."
                )
        raise _nobody_came(timeout)

    def _guess_size(self) -> Layout:
        """By what the ranks have built. The first epoch checks it."""
        (layout, read), mine = _announce(), self.fingerprint
        # Ranks that were handed one dataset have nothing to compare.
        must_compare = self._split is None and self._built_in == _process_id.get()
        ours = {each.data for each in history.built}
        for records in _watch(read, _SECONDS_FOR_A_LENGTH) if read and must_compare else ():
            known = [
                (each.node, found)
                for each in filter(None, records)
                for own in [[other for other in each.built if other.data not in ours]]
                if (found := each.built_like(mine) or next(iter(own), None))
            ]
            if self._each_has_its_own(known):
                layout = ALONE
            if layout is ALONE or len(known) == len(records):
                break
        self._guess = layout
        return layout

    def _discover(self, timeout: float) -> Layout:
        mine, (layout, read) = self.fingerprint, _announce()
        if not read:
            if layout.size > 1 and self.is_inferred:
                raise InvalidArgumentError(
                    f"This is one of {layout.size} tasks, which have no process group to compare "
                    f"their datasets through. {_CHOOSE}"
                )
            return self._settle(layout)
        self._ordinal = self._ordinal or history.start(mine)
        # A job that has split nothing yet may be one in which a single rank reads, as it could.
        may_be_alone = self.is_inferred and not (history.has_split or launch.runs_lightning())
        wait = min(timeout, _SECONDS_BEFORE_READING_ALONE) if may_be_alone else timeout
        for records in _watch(_announce()[1] or read, wait):
            if found := self._judge(layout, records):
                return self._settle(found)
        if not may_be_alone:
            raise _nobody_came(timeout)
        history.withdraw()
        ordinal, self._ordinal = self._ordinal, 0
        # One that came just now may have seen this rank's start, and gone by it.
        if any(each and each.nth_started(ordinal, mine) for each in (_announce()[1] or read)()):
            raise _nobody_came(wait)
        _log.warning("Reading the whole dataset, since no other rank has started it. %s", _CHOOSE)
        return self._settle(ALONE)

    def _judge(self, layout: Layout, records: Sequence[RankRecord | None]) -> Layout | None:
        """None until all ranks have started. They then all come to the same layout."""
        mine, present = self.fingerprint, list(filter(None, records))
        if any(mine.data in each.read_alone for each in present) and not history.read_alone:
            raise InvalidArgumentError(
                f"Another rank has waited for this one in vain, and reads all the data. {_CHOOSE}"
            )
        known = [(e.node, found) for e in present if (found := e.nth_started(self._ordinal, mine))]
        if len(known) < len(records):
            return None
        if self._each_has_its_own(known):
            _log.warning(
                "Each of %d ranks reads the whole dataset, since they differ in its remote, local "
                "or shuffle_seed. %s",
                layout.size,
                _CHOOSE,
            )
            return ALONE
        alike = all(each.data == mine.data for _, each in known)
        if not alike and self._split is None:
            raise InvalidArgumentError(f"The ranks have different datasets. {_CHOOSE}")
        runs = [len(list(run)) for _, run in itertools.groupby(node for node, _ in known)]
        even = len(set(runs)) == 1 and len(runs) == len({(at, each.folders) for at, each in known})
        return layout._replace(per_node=runs[0] if even and alike else 1)

    def _each_has_its_own(self, known: list[tuple[str, Fingerprint]]) -> bool:
        nodes, folders = {at for at, _ in known}, {(at, each.folders) for at, each in known}
        differ = len(folders) > len(nodes) or len({(e.data, e.order) for _, e in known}) > 1
        return differ and self._split is None and all(each.alone for _, each in known)

    def _settle(self, layout: Layout) -> Layout:
        if self._guess and self._guess.size != layout.size:
            raise InvalidArgumentError(
                f"len(dataset) was asked before the ranks had met, and was wrong. {_CHOOSE}"
            )
        if layout.size > 1 and self._split is None and not launch.process_group():
            _log.warning(
                "Splitting the dataset over the launcher's %d tasks, which have no group. %s",
                layout.size,
                _CHOOSE,
            )
        elif layout.size == 1 and self._split is None and launch.is_spawned_by_a_rank():
            _log.warning("%s Each rank's workers now read the whole of it.", _BUILD_IN_THE_RANK)
        history.has_split |= layout.size > 1
        self._layout = layout
        return layout


def job_name() -> str:
    """Equal in the ranks of one job, before and after they have a group."""
    variables, group = launch.job_variables(os.environ), launch.process_group()
    if any(variables):
        return _job(None)
    return _job(group) if group and group.store else _process_id.get()


def _announce() -> tuple[Layout, ReadRecords | None]:
    """The ranks that there are, and their records where those can be reached."""
    group = launch.process_group()
    if group and group.size > 1:
        if not group.store:
            raise InvalidArgumentError(_BUILD_IN_THE_RANK)
        return Layout(group.rank, group.size, 1, _job(group)), peers.publish_in_group(group)
    layout = _without_a_group()
    return layout, peers.publish_on_node(layout) if layout.per_node > 1 else None


def _watch(read: ReadRecords, timeout: float) -> Iterator[list[RankRecord | None]]:
    warning = Deadline(_SECONDS_BEFORE_A_WARNING)
    for _ in polls(timeout):
        yield read()
        if warning.left() <= 0:
            _log.warning("Still waiting for the other ranks to start this dataset. %s", _CHOOSE)
            warning = Deadline(math.inf)


def _start_environment() -> dict[str, str]:
    with suppress(OSError):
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
        f"Gave up waiting for the other ranks to start this dataset, after {timeout:g} s. To read "
        "the whole of it on some ranks only, build it with split_across_ranks=False."
    )
