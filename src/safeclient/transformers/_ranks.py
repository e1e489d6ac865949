"""Work that all of a job's ranks do at one point of training, and that fails on all or on none.

Invariants:
- Only the training thread runs collectives, and every rank runs the same ones.
- The work itself runs in a task. A rank waits for its task a moment at a time, so no collective
  lasts as long as a transfer, which the process group's timeout may not allow.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from safeclient._concurrency.thread_pool import Task
from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import unless_interrupt
from safeclient._job import launch
from safeclient.torch._collectives import gather, on_each_rank

T = TypeVar("T")

_SECONDS_IN_A_ROUND = 1.0
_TOKENS = "hub_token", "push_to_hub_token"


def in_background(work: Callable[[], T]) -> Task[T]:
    return Task(work).start(urgent=True)


class Ranks:
    """`args` is the Trainer's, where it is known."""

    def __init__(self, args: Any = None) -> None:
        group = launch.process_group()
        self.has_hub_token = any(getattr(args, name, None) for name in _TOKENS)
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)
        if args is None and not group and launch.placement(os.environ):
            raise InvalidArgumentError(
                "The ranks cannot agree on a checkpoint before they have a process group. Make the "
                "Trainer first, with callbacks=[checkpoints]."
            )
        if args is not None and args.world_size != self.size:
            raise InvalidArgumentError(
                f"The Trainer has {args.world_size} ranks, and torch.distributed has {self.size}. "
                "Checkpoints in a bucket need all ranks in its default process group."
            )

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. It is also a barrier."""
        task = in_background(work)
        try:
            self.wait(task)
        except BaseException:
            task.scope.cancelled = True
            raise
        return gather(task.result())

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        return self.each(lambda: [] if self.rank else [work()])[0][0]

    def wait(self, task: Task[T]) -> None:
        while not self.have_finished(task, _SECONDS_IN_A_ROUND):
            pass  # each request of a task has a deadline

    def have_finished(self, task: Task[T], seconds: float = 0) -> bool:
        """Whether every rank's task has succeeded. If one has failed, it ends all and raises."""
        is_done = task.wait(seconds) if seconds else task.done
        has_failed = is_done and not task.succeeded
        running, failed = self._sum([not is_done, has_failed])
        if failed:
            task.scope.cancelled = True
            try:
                on_each_rank(task.result if has_failed else lambda: None)
            except unless_interrupt(Exception):
                task.join()
                raise
        return not running

    def _sum(self, flags: list[bool]) -> list[int]:
        if self.size == 1:
            return list(map(int, flags))
        has_cpu = any(name in dist.get_backend() for name in ("gloo", "mpi"))
        device = "cpu" if has_cpu else PartialState().device
        counts = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(counts)
        return counts.tolist()
