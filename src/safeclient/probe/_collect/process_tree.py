"""Following a tree of processes as they come and go."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from safeclient.probe._collect import procfs
from safeclient.probe._collect.pid_scanner import PidScanner
from safeclient.probe._collect.redact import redact_command
from safeclient.probe._collect.roles import ProcessInfo, assign_roles
from safeclient.probe._recording import Process

T = TypeVar("T")
_MIN_NEW_DESCRIPTORS = 6


@dataclass
class TrackedProcess:
    process: Process
    info: ProcessInfo
    stat: procfs.Stat
    recorded: Process | None = None
    inspected_threads: int = 0
    inspected_descriptors: int | None = None


class ProcessTree:
    """`root` and its descendants, and the orphans that `subreaper`, if given, adopts from them."""

    def __init__(self, root: int, subreaper: int | None = None, rank: int | None = None) -> None:
        """`rank` is the root's, where it is known better than the environment would tell."""
        self.members: dict[int, TrackedProcess] = {}  # by pid, parents first
        self.outsiders: set[int] = set()  # the subreaper's own children
        self._root = root
        self._subreaper = subreaper
        self._root_rank = rank
        self._scanner = PidScanner()
        self._ids = itertools.count()
        self._stale_roles = True
        self._add(root, procfs.stat(root), None)

    def refresh(self) -> None:
        for pid, member in list(self.members.items()):
            stat = _read_or_none(procfs.stat, pid)
            if not stat or stat.started != member.stat.started:
                del self.members[pid]
                continue
            renamed = (stat.name, stat.forked) != (member.stat.name, member.stat.forked)
            member.stat = stat
            if renamed:
                self._read_info(member)

        for pid, stat in self._scanner.scan():
            if pid in self.members or pid == os.getpid() or pid in self.outsiders:
                continue
            if stat.parent in self.members:
                self._add(pid, stat, self.members[stat.parent])
            elif stat.parent == self._subreaper:
                self._add(pid, stat, self.members.get(self._root))

    def read_details(self, member: TrackedProcess, threads: int, descriptors: int) -> None:
        """Look again at what seldom changes."""
        pid = member.process.pid
        self._read_descriptors(member, descriptors)
        self._read_info(member)
        undecided = not member.info.has_process_group and member.info.name != "pt_data_worker"
        if undecided and member.info.python and threads != member.inspected_threads:
            member.inspected_threads = threads
            if _read_or_none(procfs.has_process_group_threads, pid):
                member.info.has_process_group = True
                self._stale_roles = True

    def follow_descriptors(self, member: TrackedProcess, count: int) -> None:
        """Look again if there are many more. A quick loop may end before its next full sample."""
        known = member.inspected_descriptors
        if known is not None and count - known >= max(_MIN_NEW_DESCRIPTORS, known / 4):
            self._read_descriptors(member, count)

    def set_allocator(self, pid: int, allocator: str) -> None:
        if (member := self.members[pid]).process.allocator != allocator:
            member.process = replace(member.process, allocator=allocator)

    def children(self) -> collections.Counter[int | None]:
        """How many children each process has, by id. A fork server's count as its parent's."""
        counted_under = {
            m.process.id: m.process.parent if m.info.is_multiprocessing_helper else m.process.id
            for m in self.members.values()
        }
        parents = (m.process.parent for m in self.members.values() if m.process.parent is not None)
        # Orphans count under the root, whose id is 0.
        return collections.Counter(counted_under.get(parent, 0) for parent in parents)

    def changes(self) -> Iterator[Process]:
        """The processes that are new, or differ from when they were last given."""
        if self._stale_roles:
            self._stale_roles = False
            roles = assign_roles({m.process.id: m.info for m in self.members.values()})
            alive = roles.keys() | {None}
            for member in self.members.values():
                # Neither a launcher whose ranks have gone nor an orphan becomes something else.
                keeps_role = member.process.role == "launcher" or member.process.parent not in alive
                if not keeps_role or member.info.has_process_group:
                    role, rank = roles[member.process.id]
                    member.process = replace(member.process, role=role, rank=rank)
        for member in self.members.values():
            if member.process != member.recorded:
                member.recorded = member.process
                yield member.process

    def _add(self, pid: int, stat: procfs.Stat, parent: TrackedProcess | None) -> None:
        parent_id = parent.process.id if parent else None
        process = Process(next(self._ids), pid, parent_id, "other", None, stat.name)
        info = ProcessInfo(parent_id, stat.name, "", python=False)
        self.members[pid] = TrackedProcess(process, info, stat)
        self._read_info(self.members[pid])
        self._stale_roles = True

    def _read_descriptors(self, member: TrackedProcess, count: int) -> None:
        pid, member.inspected_descriptors = member.process.pid, count
        member.process = replace(
            member.process,
            descriptor_limit=_read_or_none(procfs.descriptor_limit, pid),
            newest_descriptors=_read_or_none(procfs.newest_descriptors, pid),
        )

    def _read_info(self, member: TrackedProcess) -> None:
        pid, info, stat = member.process.pid, member.info, member.stat
        arguments = _read_or_none(procfs.arguments, pid) or []
        text = " ".join(arguments)
        if not text or (text, stat.name, stat.forked) == (info.arguments, info.name, info.forked):
            return  # no arguments: it is exiting
        info.arguments, info.name, info.forked = text, stat.name, stat.forked
        info.python = bool(_read_or_none(procfs.is_python, pid))
        info.rank = _read_or_none(procfs.rank, pid) if self._root_rank is None else self._root_rank
        command = redact_command(arguments)
        member.process = replace(member.process, command=command, forked=stat.forked)
        self._stale_roles = True


def _read_or_none(read: Callable[[int], T], pid: int) -> T | None:
    with contextlib.suppress(OSError):
        return read(pid)
    return None
