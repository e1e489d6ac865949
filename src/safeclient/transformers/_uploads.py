"""The uploads of one call of `train`. All ranks call each method together.

Invariants:
- One checkpoint is on its way at a time. The next waits for it, which bounds the disk that links
  hold, and means that this job's prunes never meet its own later save.
- The background runs no collective, so an upload also ends if training has raised.
- A rank that finds the save whole after its own part prunes. The last to finish always does.
"""

import functools
import logging
from pathlib import Path

from safeclient._concurrency import at_exit
from safeclient._concurrency.thread_pool import Task
from safeclient._errors import NotFoundError, ObjectChangedError, SafeClientError
from safeclient._interrupts import unless_interrupt
from safeclient._local_files.partial_files import remove_tree
from safeclient.torch._checkpoint.folder import Folder
from safeclient.torch._checkpoint.order import order_after
from safeclient.torch._collectives import gather
from safeclient.transformers import _saves
from safeclient.transformers._disks import Disks
from safeclient.transformers._part import Part
from safeclient.transformers._ranks import in_background
from safeclient.transformers._restore import STATE
from safeclient.transformers._saves import Catalog, Save, step_name

_INCOMPLETE = "checkpoint-is-incomplete.txt"  # Trainer's, during a save on SIGTERM

_log = logging.getLogger("safeclient")


class Uploads:
    def __init__(
        self, root: Folder, keep: int | None, disks: Disks, step: int, run: str | None
    ) -> None:
        """`step` is where training begins, and `run` is that checkpoint's, if it is known."""
        self._root, self._keep, self.disks, self._ranks = root, keep, disks, disks.ranks
        self._links = disks.work / "uploading"
        self._task: Task[bool] | None = None
        self._step, self._on_their_way = step, set[int]()
        self._best: Path | None = None
        self._is_second_try = self._has_saved = False
        self._state_time = self._time_of_state(step)
        self.run, self._order, self._steps = self._ranks.first(lambda: self._look(step, run))
        self._ranks.each(lambda: remove_tree(self._links) if disks.leads_disk else None)
        self._ranks.each(lambda: disks.mark_fresh_start(not step))

    def _look(self, step: int, run: str | None) -> tuple[str, int, set[int]]:
        catalog = Catalog(self._root)
        committed = catalog.committed
        if committed and not step:
            _log.warning(
                "Training begins at step 0, though %r has checkpoints. Those stay, but latest() "
                "will give the new run's. To resume, write "
                "trainer.train(resume_from_checkpoint=checkpoints.latest()).",
                self._root.url,
            )
        elif committed and not run:
            run = next((save for save in committed if save.step == step), committed[0]).run
        run = run or _saves.new_run()
        order = catalog.saves[0].order if catalog.saves else 0
        return run, order, {save.step for save in committed if save.run == run}

    def add(self, step: int, best: Path | None) -> None:
        """Returns once the checkpoint is safe from Trainer's rotation. `best` is a local folder."""
        if not self._wait() and self._step != step:
            _log.warning("%s was written to during its upload", step_name(self._step))
        self._is_second_try = False
        self._start(step, best)
        self._state_time = self._time_of_state(step)

    def poll(self) -> None:
        """Raises if the upload has failed on any rank."""
        if self._task and self._have_finished(self._task) and not self._wait():
            self._try_again()

    def wait(self) -> None:
        while not self._wait():
            self._try_again()

    def has_unseen(self, step: int, may_be_repeated: bool) -> bool:
        """Trainer's save on SIGTERM calls no callback, and may repeat the save before it."""
        gather(None)  # all have written
        has_changed = self._time_of_state(self._step) not in (None, self._state_time)
        is_repeated = may_be_repeated and has_changed
        return self._ranks.first(lambda: is_repeated or bool(self._saved_unseen(step)))

    def add_unseen(self, step: int, best: Path | None) -> None:
        gather(None)  # all have written
        if unseen := self._ranks.first(lambda: self._saved_unseen(step)):
            self.add(unseen[-1], best)

    def finish(self) -> None:
        self.wait()
        if not self._has_saved:  # the job before this one may have been killed in its last prune
            self._ranks.first(self._prune)
        at_exit.first.get().discard(self._finish_at_exit)
        self.disks.mark_fresh_start(False)
        self.disks.tidy()

    def _saved_unseen(self, last: int) -> list[int]:
        folders = {step: self.disks.folder / step_name(step) for step in self.disks.steps()}
        return [
            step
            for step, folder in folders.items()
            if self._step < step <= last
            and (folder / STATE).exists()
            and not (folder / _INCOMPLETE).exists()
        ]

    def _time_of_state(self, step: int) -> int | None:
        try:
            return (self.disks.folder / step_name(step) / STATE).stat().st_mtime_ns
        except FileNotFoundError:
            return None

    def _have_finished(self, task: Task[bool]) -> bool:
        try:
            return self._ranks.have_finished(task)
        except BaseException:
            self._task = None
            raise

    def _wait(self) -> bool:
        """False if the files changed under the upload, which is then not whole."""
        task, self._task = self._task, None
        if not task:
            return True
        self._ranks.wait(task)
        if is_whole := all(gather(task.result())):
            self._steps |= self._on_their_way
            self.disks.mark_fresh_start(False)
        return is_whole

    def _try_again(self) -> None:
        if self._is_second_try:
            raise ObjectChangedError(
                f"The files of {self.disks.folder / step_name(self._step)} keep changing while "
                "they are uploaded. Keep logs and the like outside a checkpoint's folder."
            )
        self._is_second_try = True
        self._start(self._step, self._best)

    def _start(self, step: int, best: Path | None) -> None:
        parts, best_step = list[Part](), step_of(best)
        self._step, self._best, self._has_saved, self._on_their_way = step, best, True, {step}
        self._order = gather(order_after(self._order))[0]  # and all have written
        # A best one from before this URL was in use gets the first place in the order.
        is_new = best_step not in {step, *self._steps}
        if best and best_step and is_new and self._hold(best, best_step, 0, best_step, parts):
            self._on_their_way.add(best_step)
        folder = self.disks.folder / step_name(step)
        if not self._hold(folder, step, self._order, best_step, parts):
            raise NotFoundError(f"Trainer has saved {step_name(step)}, but {folder} has no {STATE}")
        self._task = in_background(functools.partial(self._store, parts))
        at_exit.first.get().add(self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        if self._task and (error := self._task.join().error):
            _log.error("%s was not stored: %s", step_name(self._step), error)

    def _hold(
        self, folder: Path, step: int, order: int, best: int | None, parts: list[Part]
    ) -> bool:
        """Adds this rank's part, if it has one. False if no rank has that checkpoint."""
        ranks, shares = self._ranks, self.disks.share_out(folder)
        if not any(STATE in names for names in shares.values()):
            return False
        id, is_nested = ranks.first(
            lambda: (_saves.new_id(order), _saves.is_occupied(self._root, step))
        )

        def hold() -> None:
            if ranks.rank in shares:
                save = Save(id, self.run, step, len(shares))
                parts.append(Part(save, sorted(shares).index(ranks.rank), is_nested, best))
                parts[-1].hold(folder, shares[ranks.rank], self._links)

        ranks.each(hold)
        return True

    def _store(self, parts: list[Part]) -> bool:
        try:
            is_stored = all(part.store(self._root) for part in parts)
        finally:
            for part in parts:
                part.release()
        if self.disks.leads_disk:
            self.disks.drop_set_aside(self._step)
        if parts and is_stored:
            self._prune(parts[-1].save)
        return is_stored

    def _prune(self, after: Save | None = None) -> None:
        try:
            if not after or _saves.is_committed(self._root, after):
                Catalog(self._root).prune(self.run, self._keep)
        except unless_interrupt(SafeClientError) as error:
            _log.warning("Old checkpoints stay in %r until a later save: %s", self._root.url, error)


def step_of(folder: Path | None) -> int | None:
    match = _saves.STEP_NAME.fullmatch(folder.name) if folder else None
    return int(match[1]) if match else None
