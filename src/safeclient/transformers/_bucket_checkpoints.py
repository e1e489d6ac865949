"""`BucketCheckpoints`: which of `Trainer`'s hooks does what."""

import hashlib
import numbers
import os
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from safeclient._errors import InvalidArgumentError, NotFoundError, SafeClientError
from safeclient._fetcher.base import BaseFetcher
from safeclient._job import counter_table
from safeclient._job.job_counters import own_row, saving, waiting
from safeclient._local_files.partial_files import remove_tree
from safeclient._util.arguments import check_local_path
from safeclient._util.output_dir import check_output_dir
from safeclient.torch._checkpoint.folder import Folder
from safeclient.torch._collectives import gather
from safeclient.transformers import _export, _resuming
from safeclient.transformers._disks import Disks
from safeclient.transformers._ranks import Ranks
from safeclient.transformers._restore import bring_whole, restore
from safeclient.transformers._saves import STEP_NAME, Save, step_name
from safeclient.transformers._uploads import Uploads, step_of


class BucketCheckpoints(TrainerCallback):  # type: ignore[misc]
    """A callback that stores each of `Trainer`'s checkpoints under `url`, whole or not at all.

    Uploads run in the background, one checkpoint at a time. `train` returns only after the last
    one, and raises on every rank if one fails. With `keep`, only that many of the run's latest
    checkpoints stay under `url`, and the best one. Every rank needs the callback, and has to make
    each call of its methods.
    """

    __module__ = "safeclient.transformers"

    def __init__(
        self,
        url: str | os.PathLike[str],
        keep: int | None = None,
        fetcher: BaseFetcher | None = None,
    ) -> None:
        self._keep = None if keep is None else _whole_number("keep", keep, 1)
        self._root = _folder_at(url, fetcher)
        self._args: Any = None
        self._restored: Save | None = None
        self._uploads: Uploads | None = None
        self._surplus: _resuming.SurplusStep | None = None
        self._was_preempted = False
        self._last_hook = time.monotonic()

    def latest(self, folder: str | os.PathLike[str] | None = None) -> str | None:
        """Download the whole checkpoint that was saved last, and return its path, or else None.

        Pass the result as `resume_from_checkpoint`. It arrives once on each of the job's disks,
        with the best checkpoint, in `folder` or else in the Trainer's `output_dir`. It raises if
        the run's checkpoints are all damaged, or if only that folder has any.
        """
        return self._download(None, folder)

    def download(self, step: int, folder: str | os.PathLike[str] | None = None) -> str:
        """As `latest`, for the checkpoint of one step. Resuming from it rolls the run back."""
        if path := self._download(_whole_number("step", step, 0), folder):
            return path
        raise NotFoundError(f"{self._root.url} has no whole {step_name(step)}")

    def export(self, trainer: Any, url: str | os.PathLike[str] | None = None) -> str:
        """Store what `trainer.save_model` writes under `url`, and return that URL.

        The default is `final` under the checkpoints' URL.
        """
        destination = _folder_at(self._root / "final" if url is None else url, self._root.fetcher)
        if self._was_preempted:
            raise SafeClientError(
                f"SIGTERM stopped training at step {trainer.state.global_step}, so there is no "
                "final model yet. Its checkpoint is stored: start the job again."
            )
        if STEP_NAME.fullmatch(destination.url.removeprefix(self._root / "").partition("/")[0]):
            raise InvalidArgumentError(f"{destination.url} is a checkpoint's: export elsewhere")
        _export.export(trainer, destination)
        return destination.url

    def __repr__(self) -> str:
        return f"BucketCheckpoints({self._root.url!r}, keep={self._keep})"

    @waiting
    def _download(self, step: int | None, folder: str | os.PathLike[str] | None) -> str | None:
        if self._uploads:
            self._uploads.wait()
        is_own = folder is None and self._args is None
        if is_own:  # `add_callback` tells a callback nothing of its Trainer
            folder = f"checkpoints-{hashlib.sha256(os.fsencode(self._root.url)).hexdigest()[:12]}"
        folder = self._args.output_dir if folder is None else folder
        disks = self._disks(check_local_path("folder", folder, "leave it out"))
        save, best = restore(self._root, disks, step)
        self._restored = save
        if save and is_own and disks.leads_disk:  # no Trainer rotates this folder
            for earlier in set(disks.steps()) - {save.step, best}:
                remove_tree(disks.folder / step_name(earlier))
        disks.tidy()
        _resuming.allow_loading_on_cpu_ranks()
        return str(disks.given / step_name(save.step)) if save else None

    def _disks(self, folder: str) -> Disks:
        if os.path.realpath(folder) == self._root.place:
            raise InvalidArgumentError(
                f"{self._root.url} is where Trainer saves. Give BucketCheckpoints another place."
            )
        return Disks(Ranks(self._args), folder)

    def on_init_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        check_output_dir(args.output_dir)
        _resuming.follow_streaming_datasets()
        _resuming.allow_loading_on_cpu_ranks()
        self._args = args

    def on_train_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        check_output_dir(args.output_dir)
        if state.is_hyper_param_search:
            raise InvalidArgumentError(
                "The trials of a search would share one URL. Remove BucketCheckpoints for it."
            )
        earlier, self._uploads, self._args = self._uploads, None, args
        if earlier:  # of a `train` that raised
            earlier.wait()
        step, restored, disks = state.global_step, self._restored, self._disks(args.output_dir)

        def clear_the_way() -> None:
            # Trainer would save among their files, or rotate a new checkpoint away before them.
            for later in disks.steps() if disks.leads_disk else ():
                if later > step and (later <= state.max_steps or args.save_total_limit):
                    disks.set_aside(later)

        run = restored.run if restored and restored.step == step else None
        self._uploads = Uploads(self._root, self._keep, disks, step, run)
        disks.ranks.each(clear_the_way)
        self._surplus, self._was_preempted = None, False
        if step >= state.max_steps:
            self._surplus = _resuming.SurplusStep(state, named["model"], named["optimizer"])

    def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._surplus:
            self._surplus.undo(state, control)
        if self._uploads:
            self._note_sigterm(state, control)
            self._uploads.poll()
        self._last_hook = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._last_hook = time.monotonic()

    on_evaluate = on_log

    def on_epoch_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._surplus:
            self._surplus.undo(state, control)
        self._note_sigterm(state, control)
        if (uploads := self._uploads) and control.should_training_stop and not control.should_save:
            saving(uploads.add_unseen)(state.global_step, _agree_on_best(uploads.disks, state))
            self._share_the_best(args, state, control)
        self._last_hook = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        # No hook comes before a save, so Trainer's own writing is timed from the hook before it.
        own_row.get().words[counter_table.SAVE_WAIT_SECONDS] += time.monotonic() - self._last_hook
        if uploads := self._uploads:
            saving(uploads.add)(state.global_step, _agree_on_best(uploads.disks, state))
            self._share_the_best(args, state, control)
        self._last_hook = time.monotonic()

    def on_train_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        uploads, self._uploads, self._surplus = self._uploads, None, None
        if uploads:
            saving(uploads.finish)()

    def _note_sigterm(self, state: Any, control: Any) -> None:
        """Before a regular save that is due too, which would hide the save on SIGTERM."""
        if self._uploads and control.should_training_stop and state.global_step < state.max_steps:
            saves_on_sigterm = getattr(self._args, "enable_jit_checkpoint", False)
            self._was_preempted |= self._uploads.has_unseen(state.global_step, saves_on_sigterm)

    def _share_the_best(self, args: Any, state: Any, control: Any) -> None:
        """Trainer is about to load it on every rank, though each disk has only its own files."""
        uploads = self._uploads
        is_due = args.load_best_model_at_end and control.should_training_stop
        if uploads and is_due and uploads.disks.count > 1:
            best = step_of(_agree_on_best(uploads.disks, state))
            saving(uploads.wait)()
            if best is not None and bring_whole(
                self._root, uploads.disks, best, uploads.run, False
            ):
                state.best_model_checkpoint = str(uploads.disks.given / step_name(best))


def _agree_on_best(disks: Disks, state: Any) -> Path | None:
    """This rank's folder for rank 0's best checkpoint: Trainer names only one that its disk has."""
    own = Path(state.best_model_checkpoint) if state.best_model_checkpoint else None
    step = gather(step_of(own))[0]
    if step is None:
        return None
    return own if step_of(own) == step else disks.folder / step_name(step)


def _folder_at(url: Any, fetcher: BaseFetcher | None) -> Folder:
    folder = Folder(url, fetcher)
    if folder.is_local:  # the program may change its directory
        return Folder(os.path.abspath(folder.url), fetcher)
    return folder


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} must be a whole number, {least} or more: {value!r}")
    return int(value)
