"""The user's running jobs on this node, read from outside: their counters, memory and CPU."""

import dataclasses
import os
import re
import time
from collections.abc import Iterator
from typing import Literal

import psutil

from safeclient._interrupts import ignoring
from safeclient._job import counter_table
from safeclient._job.counter_table import NO_PARENT, CounterTable, RowReading
from safeclient._job.launch import launcher_of

Role = Literal["training", "worker", "background"]


@dataclasses.dataclass(frozen=True)
class ProcessReading:
    job: str
    program: str
    family: int  # the inode of its table
    rank: int | None
    role: Role
    row: RowReading
    time: float
    memory: int | None  # PSS, so that the processes add up
    cpu_seconds: float | None  # of its main thread


def read_node() -> list[ProcessReading]:
    """Ended processes too, whose counts stay. A job is left out until it has read or written."""
    return [reading for table in counter_table.tables_on_node() for reading in _read_table(table)]


def _read_table(table: CounterTable) -> Iterator[ProcessReading]:
    rows, now = table.read(), time.monotonic()
    oldest = next((row.pid for row in rows if row.pid), None)
    counts = counter_table.total(rows)
    counts[counter_table.LOADER_WAIT_SECONDS] = 0  # a loader may read nothing of ours
    if not oldest or not any(counts):
        return
    job, program = launcher_of(oldest), _program(oldest)
    ranks: dict[int, int | None] = {NO_PARENT: None}
    for row in rows:
        # A spawned worker has no process group, and may have its launcher's variables.
        is_own = row.rank is not None and (row.worker is None or ranks[row.parent] is None)
        rank = ranks[row.number] = row.rank if is_own else ranks[row.parent]
        is_helper = row.reads_in_a_thread or (row.parent != NO_PARENT and rank == ranks[row.parent])
        role: Role = "background" if is_helper else "training"
        if row.worker is not None:
            role = "worker"
        yield ProcessReading(
            job, program, table.identity[1], rank, role, row, now, *_usage(row.pid)
        )


def _usage(pid: int | None) -> tuple[int | None, float | None]:
    with ignoring(psutil.Error, OSError):
        if pid:
            process = psutil.Process(pid)
            cpu = sum(t.user_time + t.system_time for t in process.threads() if t.id == pid)
            return process.memory_full_info().pss, cpu
    return None, None


def _program(pid: int) -> str:
    with ignoring(psutil.Error, OSError):
        process = psutil.Process(pid)
        name = str(process.name())
        return script_in(process.cmdline()[1:]) or name if "python" in name.lower() else name
    return "?"


def script_in(arguments: list[str]) -> str | None:
    """Of Python's arguments, the script's or module's name alone: the rest may hold secrets."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return os.path.basename(word)
        if not (option := re.fullmatch(r"-(?=.)[bBdEiIOPqsSuvx]*(?:([mWX])(.*))?", word)):
            break  # code, standard input, or an option that we do not know
        value = option[1] and (option[2] or next(words, None))
        if option[1] == "m":
            return value
    return None
