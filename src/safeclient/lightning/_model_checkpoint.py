"""`ModelCheckpoint`, for either package. Lightning decides when a save is due and what to keep.

Invariants:
- The callback's state names only checkpoints of its own run, in its own folder, so it replaces and
  removes no others. A `best_model_path` from before a fork lies elsewhere, and is never removed.
- A checkpoint is removed only after the one that replaces it is stored. That one names it, so a
  resume can finish the removal. While a removal fails, each later checkpoint names it too.
- Only rank 0 touches the store, and all ranks get its answer or its error. The exception is
  `ckpt_path="last"`, which Lightning resolves before the ranks have met. They compare in `setup`.
"""

# ruff: noqa: SLF001  # a trainer's callbacks of this class work together
import logging
import os
import secrets
from typing import Any

from safeclient._errors import InvalidArgumentError, SafeClientError, TransferError
from safeclient._fetcher.base import BaseFetcher
from safeclient._interrupts import unless_interrupt
from safeclient.fsspec import FileSystem
from safeclient.lightning import _stock_strategies as stock
from safeclient.lightning._found import as_listed
from safeclient.lightning._saved import (
    OUTSIDE_FIT,
    RECORD,
    VERSION,
    Naming,
    Saved,
    last_of,
    name_in,
    names_in,
    record_of,
    saved_in,
)
from safeclient.lightning._storage import CheckpointIO, Stored, WithFetcher, fetcher_for, is_remote
from safeclient.torch._checkpoint.folder import LEASE, Folder, saves_with
from safeclient.torch._checkpoint.lease import dead_saves, remove_unneeded, server_time
from safeclient.torch._checkpoint.order import order_after
from safeclient.torch._collectives import on_each_rank, on_rank_zero

_log = logging.getLogger("safeclient")


class Checkpointing(WithFetcher):
    _last_checkpoint_saved: str | None
    _last_global_step_saved: int
    _defer_save_until_validation: bool

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *arguments: Any,
        fetcher: BaseFetcher | None = None,
        **options: Any,
    ) -> None:
        super().__init__(None, *arguments, fetcher=fetcher, **options)
        self.dirpath = _spelled_alike(dirpath, fetcher) if dirpath else None
        self._run, self._order = secrets.token_hex(8), 0
        self._saved: list[Saved] | None = None  # the folder, until this stage saves
        self._last: str | None = None  # what `ckpt_path="last"` has come to
        self._is_last_behind = False  # `last.ckpt` is older than what the run resumed from
        self._held: set[str] = set()  # the names in the state, as of the latest save or load
        self._saving: dict[str, Any] | None = None  # the record's part about this save
        self._unfinished: list[str] = []
        self._unremoved: list[str] = []  # the store has refused, in the order of the next tries
        self._is_last_due = False
        self._deferred_step = 0  # of the latest `last.ckpt` that did not wait for a score

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _check_trainer(self, trainer)
        self.dirpath = trainer.strategy.broadcast(self._root(trainer).url)
        stock.refuse_a_url(trainer, self.dirpath)
        if is_remote(self.dirpath):
            if self.save_last == "link":
                raise InvalidArgumentError("a bucket has no links: pass save_last=True")
            self._fs = FileSystem(fetcher_for(trainer, self.dirpath))  # type: ignore[arg-type]
        if len(found := set(on_each_rank(lambda: self._last))) > 1:
            raise TransferError(
                f'the ranks disagree on ckpt_path="last": {sorted(map(str, found))}. Give '
                "ModelCheckpoint a dirpath that all nodes share, and that no other job saves to."
            )
        self._is_last_due, self._deferred_step = False, 0
        if stage == "fit":
            saved = self._survey(trainer)
            self._order = max([self._order, *(each.order for each in saved)])
            self._unfinished = [each.url for each in saved if each.is_unfinished]

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._saved, self._last, self._is_last_behind = None, None, False

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            if trainer.state.fn == "fit":  # a test's weights may be any checkpoint's
                super().on_exception(trainer, pl_module, exception)
        finally:
            self._saved, self._last, self._is_last_behind = None, None, False

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        # Lightning puts off a save until there is a score, which `last.ckpt` does not need.
        was_deferred, self._defer_save_until_validation = self._defer_save_until_validation, False
        super().on_train_batch_end(trainer, *arguments, **options)
        is_deferred = self._defer_save_until_validation
        self._defer_save_until_validation |= was_deferred
        if not is_deferred or self.monitor in trainer.callback_metrics:  # or validation is next
            return
        step, saved_step = trainer.global_step, self._last_global_step_saved
        if step != self._deferred_step and not self._should_skip_saving_checkpoint(trainer):
            self._is_last_due, self._deferred_step = True, step
            self._save_last_if_due(trainer)
            self._last_global_step_saved = saved_step  # this step may yet be among the best

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._save_last_if_due(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        self._save_last_if_due(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        is_saved = self._last_checkpoint_saved and self._should_skip_saving_checkpoint(trainer)
        self._is_last_due = not is_saved and not trainer.fast_dev_run
        self._save_last_if_due(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # A run that was killed before its final `last.ckpt` has nothing left to train.
        if self._is_last_behind and not self._last_checkpoint_saved:
            self._last_checkpoint_saved = self._last
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self is (callbacks := _ours(trainer))[0]:
            self._order = order_after(max(each._order for each in callbacks))
            record = {"version": VERSION, "run": self._run, "order": self._order}
            checkpoint[RECORD] = record | {"name": None, "callback": None, "replaces": []}
            if not _is_fitting(trainer) and not any(each._saving for each in callbacks):
                checkpoint[RECORD][OUTSIDE_FIT] = True
        if self._saving:
            checkpoint[RECORD] |= self._saving

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning is about to load the state, which has to fit the folder as it is now.
        record = record_of(checkpoint, "the checkpoint")
        self._order = max(self._order, record.get("order", 0))
        own: dict[str, Saved] = {}
        if is_continued := _is_continued(trainer, checkpoint):
            self._run = record.get("run", self._run)
            found = (
                each for each in self._survey(trainer) if each.run in {None, record.get("run")}
            )
            own = {str(name_in(self.dirpath, each.url)): each for each in found}
        else:
            self._run = secrets.token_hex(8)
        if state := checkpoint["callbacks"].get(self.state_key):
            best = name_in(state.get("dirpath"), state["best_model_path"])
            state |= self._paths_here(state, own, is_continued)
            is_lost = is_continued and best and best not in names_in(state)
            if is_lost and self.monitor and trainer.is_global_zero:
                message = 'The best checkpoint, %r, is no longer in %r: "best" is now another'
                _log.warning(message, best, self.dirpath)
            self._held = names_in(state)
        if trainer.state.fn != "fit" or not self._last:
            return
        lasts = (each.step for each in own.values() if each.last_version is not None)
        self._is_last_behind = checkpoint["global_step"] not in lasts
        if record.get("callback") == self.state_key:
            for name in sorted((own.keys() & record["replaces"]) - self._held):
                if own[name].order < record["order"]:
                    self._remove_checkpoint(trainer, own[name].url)

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        return on_rank_zero(self._stored(trainer, filepath).exists)

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """The first of our callbacks answers for all, since Lightning would compare their times."""
        if self is not (callbacks := _ours(trainer))[0]:
            return set()
        has_a_new_folder = any(_gets_a_new_folder(each, trainer) for each in callbacks)
        found: dict[Saved, Folder] = {}
        for each in callbacks:
            each._saved = saved_in(root := each._root(trainer), each._naming())
            found |= dict.fromkeys(each._saved, root)
        if not (last := last_of(found)):
            if has_a_new_folder:
                raise InvalidArgumentError(
                    'ckpt_path="last" would start afresh, since the logger gives each run a new '
                    "folder. Pass ModelCheckpoint(dirpath=...), or give the logger a version."
                )
            return set()
        for each in callbacks:
            each._last = last.url
        return {as_listed(last.url, last.time) if is_remote(last.url) else last.url}

    def _save_topk_checkpoint(self, trainer: Any, monitor_candidates: Any) -> None:
        """Lightning calls it at each interval, but goes on to `last.ckpt` only if it has saved."""
        super()._save_topk_checkpoint(trainer, monitor_candidates)
        self._is_last_due = True

    def _save_last_if_due(self, trainer: Any) -> None:
        if self._is_last_due:
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: Any) -> None:
        is_due, self._is_last_due = self._is_last_due, False
        has_no_target = is_due and self._last_global_step_saved != trainer.global_step
        if self.save_last == "link" and has_no_target:
            self._last_checkpoint_saved = ""  # so Lightning saves in place of linking
            if link := self.last_model_path:  # a save through it would replace its target
                on_rank_zero(lambda: os.unlink(link) if os.path.islink(link) else None)
        super()._save_last_checkpoint(trainer, monitor_candidates)

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        if trainer.interrupted and filepath in self.best_k_models:
            # `save_on_exception` would put weights that have no score in a scored one's place.
            candidates = self._monitor_candidates(trainer)
            filepath = self._get_metric_interpolated_filepath_name(candidates, trainer)
        held = names_in(self.state_dict())
        removable = self._should_remove_checkpoint
        self._unremoved = [
            url
            for url in self._unremoved
            if name_in(self.dirpath, url) not in held and removable(trainer, url, filepath)
        ]
        dropped = [] if self.save_top_k == -1 else sorted(self._held - held)
        dropped += [str(name_in(self.dirpath, url)) for url in self._unremoved]
        self._saving = {
            "name": name_in(self.dirpath, filepath),
            "callback": self.state_key,
            "replaces": [n for n in dropped if removable(trainer, f"{self.dirpath}/{n}", filepath)],
        }
        save = super()._save_checkpoint

        def save_on_this_rank() -> None:
            earlier = self._last_global_step_saved, self._last_checkpoint_saved
            try:
                save(trainer, filepath)
            except unless_interrupt(Exception):
                if earlier == (self._last_global_step_saved, self._last_checkpoint_saved):
                    trainer.strategy.barrier()  # the one at the end of Lightning's save
                raise

        try:
            on_each_rank(save_on_this_rank)
        finally:
            self._saving = None
        self._held, self._saved = held, None
        while self._unremoved:
            if self._try_to_remove(trainer, url := self._unremoved.pop(0)):
                self._unremoved.append(url)
                break  # so a role that may never delete pays one try for each save
        if self._unfinished:
            self._unfinished = on_rank_zero(lambda: self._remove_dead_saves(trainer, filepath))

    def _should_remove_checkpoint(self, trainer: Any, previous: str, current: str) -> bool:
        """One that the program resumed from by its name stays, as a restart will ask for it too."""
        if previous == current or not name_in(self.dirpath, previous):
            return False
        return bool(self._last) or previous != _resumed_from(trainer)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        if (why := self._try_to_remove(trainer, filepath)) and filepath not in self._unremoved:
            self._unremoved.append(filepath)
            if trainer.is_global_zero:
                _log.warning("Could not remove %r, and will try again later: %s", filepath, why)

    def _try_to_remove(self, trainer: Any, filepath: str) -> str | None:
        """Returns why it has failed."""

        def remove() -> str | None:
            try:
                trainer.strategy.remove_checkpoint(filepath)
            except (SafeClientError, OSError) as error:
                return f"{type(error).__name__}: {error}"
            return None

        return on_rank_zero(remove)

    def _paths_here(
        self, state: dict[str, Any], own: dict[str, Saved], is_continued: bool
    ) -> dict[str, Any]:
        def here(path: str) -> str:
            saved = own.get(name_in(state.get("dirpath"), path) or "")
            return saved.url if saved and (not saved.flaw or saved.has_only_weights) else ""

        scores = {here(path): score for path, score in state.get("best_k_models", {}).items()}
        scores.pop("", None)
        ranked = sorted(scores, key=lambda path: float(scores[path]), reverse=self.mode == "max")
        best = state["best_model_path"]
        is_inherited = not is_continued or not name_in(state.get("dirpath"), best)
        if not is_inherited or name_in(self.dirpath, best):
            best = here(best)
        # The run's first `last.ckpt` is stored after the checkpoint that would name it.
        lasts = [each for each in own.values() if each.run and each.last_version is not None]
        newest = max(lasts, key=lambda each: each.order).url if lasts else ""
        return {
            "dirpath": self.dirpath,
            "best_k_models": scores,
            "best_model_path": ranked[0] if ranked else best,
            "best_model_score": scores[ranked[0]] if ranked else None,
            "kth_best_model_path": ranked[-1] if ranked else "",
            "kth_value": scores[ranked[-1]] if ranked else self.kth_value,
            "last_model_path": here(state.get("last_model_path", "")) or newest,
        }

    def _remove_dead_saves(self, trainer: Any, just_saved: str) -> list[str]:
        """Returns the folders whose saves may be live: one on a lost machine takes a while."""
        remaining = []
        now = server_time(
            self._root(trainer).list(), self._stored(trainer, just_saved).folder.head()
        )
        for url in self._unfinished:
            folder = self._stored(trainer, url).folder
            begun = saves_with(LEASE, listing := folder.list())
            try:
                remove_unneeded(folder, listing, dead := dead_saves(folder, begun, now))
                folder.remove_if_empty()
            except (SafeClientError, OSError) as error:  # the next resume finds it again
                _log.warning("Could not remove what a killed save left in %r: %s", url, error)
                continue
            if len(dead) < len(begun):
                remaining.append(url)
        return remaining

    def _survey(self, trainer: Any) -> list[Saved]:
        """As rank 0 sees it."""
        known = self._saved
        self._saved = on_rank_zero(
            lambda: saved_in(self._root(trainer), self._naming()) if known is None else known
        )
        return self._saved

    def _root(self, trainer: Any) -> Folder:
        dirpath = self._ModelCheckpoint__resolve_ckpt_dir(trainer)
        fetcher = fetcher_for(trainer, dirpath)
        return Folder(_spelled_alike(dirpath, fetcher), fetcher)

    def _naming(self) -> Naming:
        name = self._format_checkpoint_name(
            self.filename, {}, auto_insert_metric_name=self.auto_insert_metric_name
        )
        last, join = self.CHECKPOINT_NAME_LAST, self.CHECKPOINT_JOIN_CHAR
        return Naming(last, self.FILE_EXTENSION, join, name.count("/"))

    def _stored(self, trainer: Any, path: Any) -> Stored:
        return Stored(path, fetcher_for(trainer, path))


def _ours(trainer: Any) -> list[Checkpointing]:
    return [each for each in trainer.callbacks if isinstance(each, Checkpointing)]


def _is_fitting(trainer: Any) -> bool:
    """Also in the `on_exception` hooks, after which Lightning clears the stage."""
    state = trainer.state
    is_running = state.status == "running" or (state.status == "interrupted" and state.stage)
    return bool(state.fn == "fit" and is_running)


def _spelled_alike(path: Any, fetcher: BaseFetcher | None) -> str:
    """So that paths can be compared as text."""
    folder = Folder(path, fetcher if is_remote(path) else None)
    return os.path.realpath(os.path.expanduser(folder.url)) if folder.is_local else folder.url


def _resumed_from(trainer: Any) -> str | None:
    if not (path := trainer.ckpt_path):
        return None
    try:
        return _spelled_alike(path, fetcher_for(trainer, path))
    except InvalidArgumentError:  # it is in no folder that we save to, such as a signed URL
        return None


def _is_continued(trainer: Any, checkpoint: dict[str, Any]) -> bool:
    """Whether the run goes on in its own folders, where they were or as a copy. Else it forks."""
    path = _resumed_from(trainer)
    for each in _ours(trainer):
        state = checkpoint["callbacks"].get(each.state_key, {})
        if str(state.get("dirpath")).rstrip("/") == each.dirpath:
            return True
        if any(saved.url == path and not saved.flaw for saved in each._survey(trainer)):
            return True
    return False


def _gets_a_new_folder(callback: Checkpointing, trainer: Any) -> bool:
    """Whether the logger has numbered this run by itself, after earlier ones."""
    if callback.dirpath or getattr(trainer.logger, "_version", "given") is not None:
        return False
    return isinstance(trainer.logger.version, int) and trainer.logger.version > 0


def _check_trainer(callback: Checkpointing, trainer: Any) -> None:
    if stock.package_of(callback) != stock.package_of(trainer):
        raise InvalidArgumentError(
            f"This Trainer is {stock.package_of(trainer)}'s. Write "
            f"`from {stock.our_module_for(trainer)} import ModelCheckpoint`."
        )
    if stock.saving_class(trainer.strategy) == "DeepSpeedStrategy":
        raise InvalidArgumentError("With DeepSpeed, use Lightning's own ModelCheckpoint")
    if not CheckpointIO.attach(trainer):
        raise InvalidArgumentError(
            f"safeclient's ModelCheckpoint stores and removes checkpoints by itself. Take "
            f"{type(trainer.strategy.checkpoint_io).__name__} out of the Trainer's plugins."
        )
