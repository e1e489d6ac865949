"""Following a tree of processes as they come and go."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from safeclient.probe import _procfs
from safeclient.probe._masking import masked_command
from safeclient.probe._newcomers import Newcomers
from safeclient.probe._recording import Process
from safeclient.probe._roles import Traits, assign_roles

T = TypeVar("T")


@dataclass
class Member:
    process: Process
    traits: Traits
    stat: _procfs.Stat
    announced: Process | None = None
    inspected_threads: int = 0


class Tree:
    """`root` and its descendants, and the orphans that `adopter`, if given, inherits from them."""

    def __init__(self, root: int, adopter: int | None = None, rank: int | None = None) -> None:
        """`rank` is the root's, where it is known better than the environment would tell."""
        self.members: dict[int, Member] = {}  # by pid, parents first
        self._root = root
        self._adopter = adopter
        self._root_rank = rank
        self._newcomers = Newcomers()
        self._ids = itertools.count()
        self._stale_roles = True
        self._admit(root, _procfs.stat(root), None)

    def refresh(self) -> None:
        for pid, member in list(self.members.items()):
            stat = _attempt(_procfs.stat, pid)
            if not stat or stat.started != member.stat.started:
                del self.members[pid]
                continue
            renamed = (stat.name, stat.forked) != (member.stat.name, member.stat.forked)
            member.stat = stat
            if renamed:
                self._identify(member)

        for pid, stat in self._newcomers.find():
            if pid in self.members or pid == os.getpid():
                continue
            if stat.parent in self.members:
                self._admit(pid, stat, self.members[stat.parent])
            elif stat.parent == self._adopter:
                self._admit(pid, stat, self.members.get(self._root))

    def inspect(self, member: Member, threads: int) -> None:
        """Look again at what seldom changes."""
        pid = member.process.pid
        member.process = dataclasses.replace(
            member.process,
            descriptor_limit=_attempt(_procfs.descriptor_limit, pid),
            newest_descriptors=_attempt(_procfs.newest_descriptors, pid),
        )
        self._identify(member)
        undecided = not member.traits.collectives and member.traits.name != "pt_data_worker"
        if undecided and member.traits.python and threads != member.inspected_threads:
            member.inspected_threads = threads
            if _attempt(_procfs.runs_collectives, pid):
                member.traits = dataclasses.replace(member.traits, collectives=True)
                self._stale_roles = True

    def children(self) -> dict[int | None, int]:
        """How many children each process has, by id. A fork server's count as its parent's."""
        servers = {
            member.process.id: member.process.parent
            for member in self.members.values()
            if member.traits.serves_multiprocessing
        }
        living = {member.process.id for member in self.members.values()}
        counts: dict[int | None, int] = {}
        for member in self.members.values():
            parent = member.process.parent
            if parent is not None:
                parent = servers.get(parent, parent) if parent in living else 0  # 0 is the root
                counts[parent] = counts.get(parent, 0) + 1
        return counts

    def changes(self) -> Iterator[Process]:
        """The processes that are new, or differ from when they were last given."""
        if self._stale_roles:
            self._stale_roles = False
            roles = assign_roles({m.process.id: m.traits for m in self.members.values()})
            living = roles.keys() | {None}
            for member in self.members.values():
                # Neither a launcher whose ranks have gone nor an orphan becomes something else.
                settled = member.process.role == "launcher" or member.process.parent not in living
                if not settled or member.traits.collectives:
                    role, rank = roles[member.process.id]
                    member.process = dataclasses.replace(member.process, role=role, rank=rank)
        for member in self.members.values():
            if member.process != member.announced:
                member.announced = member.process
                yield member.process

    def _admit(self, pid: int, stat: _procfs.Stat, parent: Member | None) -> None:
        parent_id = parent.process.id if parent else None
        process = Process(next(self._ids), pid, parent_id, "other", None, stat.name)
        self.members[pid] = Member(process, Traits(parent_id, stat.name, "", python=False), stat)
        self._identify(self.members[pid])
        self._stale_roles = True

    def _identify(self, member: Member) -> None:
        pid, before = member.process.pid, member.traits
        arguments = _attempt(_procfs.arguments, pid) or []
        text = " ".join(arguments)
        seen = text, member.stat.name, member.stat.forked
        if not text or seen == (before.arguments, before.name, before.forked):
            return  # no arguments: it is exiting
        member.traits = dataclasses.replace(
            before,
            name=member.stat.name,
            arguments=text,
            python=bool(_attempt(_procfs.is_python, pid)),
            forked=member.stat.forked,
            rank=_attempt(_procfs.rank, pid) if self._root_rank is None else self._root_rank,
        )
        member.process = dataclasses.replace(
            member.process, command=masked_command(arguments), forked=member.stat.forked
        )
        self._stale_roles = True


def _attempt(read: Callable[[int], T], pid: int) -> T | None:
    with contextlib.suppress(OSError):
        return read(pid)
    return None
