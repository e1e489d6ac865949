"""Making one folder like another: list both, compare, copy, and only then delete.

Invariants:
- Each file appears whole, and the next run trusts nothing but the files. So a kill does no harm.
- Nothing is deleted unless both listings are whole and no name was refused.
- What is not in the way of a copy is deleted only once every copy has succeeded.
"""

import dataclasses
import reprlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, cast

from safeclient._backends.base import refuse_to_write
from safeclient._backends.file_source import file_source
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._fetcher.folders.by_size import groups_by_size
from safeclient._fetcher.folders.compare import Listed, are_same, have_one_hash
from safeclient._fetcher.folders.exclude import Excluded
from safeclient._fetcher.folders.plan import Plan, make_plan
from safeclient._fetcher.folders.record import Record
from safeclient._fetcher.folders.tree import Entry, Tree
from safeclient._fetcher.writes import summary
from safeclient._interrupts import unless_interrupt
from safeclient._job import job_counters
from safeclient._job.counter_table import WRITTEN_BYTES
from safeclient._job.job_counters import saving, waiting
from safeclient._look_ahead.window import fetch_all
from safeclient._transfer.bulk import WOULD_FAIL_THE_REST, run_all


@dataclasses.dataclass(frozen=True)
class SyncResult:
    """What `sync` did, or in a dry run would do. Names are below the two folders, and sorted."""

    __module__ = "safeclient"

    copied: list[str]
    """The files that were new or different."""
    deleted: list[str]
    """The files that only the destination had."""
    unchanged: int
    """How many files were the same already."""
    bytes: int
    """The size of the copied files."""

    def __repr__(self) -> str:
        names = f"copied={reprlib.repr(self.copied)}, deleted={reprlib.repr(self.deleted)}"
        return f"SyncResult({names}, unchanged={self.unchanged}, bytes={self.bytes})"


class Watcher:
    """What a sync tells while it runs. All but `advance` are called in the caller's thread."""

    def __init__(self, on_copied: Callable[[int, int], object] | None = None) -> None:
        self.on_copied = on_copied

    def begin(self, stage: str, total_bytes: int) -> None: ...

    def advance(self, size: int) -> None: ...

    def failed(self, error: SafeClientError) -> None: ...


class Sync:
    def __init__(self, source: Tree, destination: Tree, watcher: Watcher) -> None:
        if destination.backend.is_read_only:
            refuse_to_write(destination.requests.contexts(destination.root, as_prefix=True)())
        if source.overlaps(destination):
            raise InvalidArgumentError(
                f"cannot sync {source.root} to {destination.root}: one lies in the other"
            )
        self._source, self._destination, self._watcher = source, destination, watcher
        self._record = Record(source, destination)
        self.failures: dict[str, SafeClientError] = {}  # by the URL of the file

    def run(self, exclude: Any, delete: bool, dry_run: bool) -> SyncResult:
        """One file's failure goes into `failures`, and the rest go on."""
        is_download = self._destination.is_local and not self._source.is_local
        return (waiting if is_download else saving)(self._run)(exclude, delete, dry_run)

    def _run(self, exclude: Any, delete: bool, dry_run: bool) -> SyncResult:
        source, destination, excluded = self._source, self._destination, Excluded(exclude)
        trees = [source, destination]
        ours, theirs = fetch_all(lambda tree: tree.contents(tree is source), trees, 2)
        plan = make_plan(source, ours, destination, theirs, excluded, delete)
        for url, error in plan.refused.items():
            self._fail(url, error)
        names = self._differing(plan, dry_run)
        unchanged, deleted = len(plan.wanted) - len(names), set[str]()

        def remove(chosen: set[str]) -> None:
            deleted.update(chosen & plan.extra)
            if not dry_run:
                destination.delete(chosen & plan.extra)
                destination.remove_if_empty(chosen & plan.extra_folders)

        if delete and not self.failures:
            remove(plan.in_the_way)
        if not dry_run:
            names = self._copy_all(plan, names)
        if delete and not self.failures:
            remove((plan.extra | plan.extra_folders) - plan.in_the_way)
        size = sum(plan.wanted[name].size for name in names)
        return SyncResult(sorted(names), sorted(deleted), unchanged, size)

    def raise_failures(self, result: SyncResult) -> None:
        if self.failures:
            total = len(self.failures) + len(result.copied) + result.unchanged
            raise summary(self.failures, total, "files were not synced")

    def _differing(self, plan: Plan, dry_run: bool) -> list[str]:
        record, differing, unknown = self._record, [], []
        for name, entry in plan.wanted.items():
            other = plan.present.get(name)
            if not other or other.size != entry.size or not (entry.etag and other.etag):
                differing.append(name)
            elif entry.size and not (have_one_hash(entry, other) or record.has(name, entry, other)):
                unknown.append(name)

        same: set[str] = set()

        async def compare(name: str) -> None:
            ours = Listed(self._source, self._source.url(name), plan.wanted[name])
            theirs = Listed(self._destination, self._destination.url(name), plan.present[name])
            if await are_same(ours, theirs):
                same.add(name)

        def note(name: str, error: SafeClientError | None) -> None:
            self._watcher.advance(plan.wanted[name].size)
            if name in same:
                record.add(name, plan.wanted[name], plan.present[name])
            else:  # also if one cannot be read: the copy then mends that, or reports it
                differing.append(name)

        try:
            self._watcher.begin("Comparing", sum(plan.wanted[name].size for name in unknown))
            _run_each(compare, plan, unknown, note)
        finally:
            if not dry_run:
                record.save()
        return differing

    def _copy_all(self, plan: Plan, names: list[str]) -> list[str]:
        copied, done, total = [], 0, sum(plan.wanted[name].size for name in names)

        def note(name: str, error: SafeClientError | None) -> None:
            nonlocal done
            if error:
                return self._fail(self._source.url(name), error)
            copied.append(name)
            done += plan.wanted[name].size
            if self._watcher.on_copied:
                self._watcher.on_copied(done, total)

        self._watcher.begin("Copying", total)
        try:
            _run_each(lambda name: self._copy(name, plan.wanted[name]), plan, names, note)
        finally:
            self._record.save()
        return copied

    async def _copy(self, name: str, entry: Entry) -> None:
        source, url = self._source.url(name), self._destination.url(name)
        writes, advance = self._destination.writes, self._watcher.advance
        if self._destination.is_local:
            context = self._source.requests.context_for(source)
            context.on_progress = advance
            try:
                await self._record.download(name, entry, context, url)
            finally:
                await writes.forget(url)
            if self._source.is_local:
                job_counters.add(WRITTEN_BYTES, entry.size)
        elif self._source.is_local:
            with file_source(source) as opened:
                etag = await writes.upload(url, opened, writes.defaults, advance)
            self._record.add_upload(name, entry, source, etag)
        else:
            await writes.copy(source, url, writes.defaults)
            advance(entry.size)

    def _fail(self, url: str, error: Exception) -> None:
        self.failures[url] = cast(SafeClientError, error)
        self._watcher.failed(self.failures[url])


def _run_each(
    job: Callable[[str], Awaitable[None]],
    plan: Plan,
    names: Iterable[str],
    on_end: Callable[[str, SafeClientError | None], None],
) -> None:
    async def run(name: str) -> tuple[str, SafeClientError | None]:
        try:
            await job(name)
        except WOULD_FAIL_THE_REST:
            raise
        except unless_interrupt(SafeClientError) as error:
            return name, error.with_traceback(None)
        return name, None

    for group, at_once in groups_by_size(names, lambda name: plan.wanted[name].size):
        run_all(run, group, at_once, lambda outcome: on_end(*outcome), uses_disk=True)
