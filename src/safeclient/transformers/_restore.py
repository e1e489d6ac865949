"""Bringing a stored checkpoint to every disk of a job. All ranks call each function together.

Invariants:
- Rank 0 alone chooses, so ranks agree whatever is saved or pruned meanwhile.
- A local file is used only if it has the stored file's bytes, and a folder gets its name only once
  it is whole.
"""

import json
import logging
import math
from pathlib import Path

from safeclient._concurrency.wait import block_on
from safeclient._errors import IntegrityError, NotFoundError, ObjectChangedError, TransferError
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.folders.compare import Listed, are_same
from safeclient._fetcher.folders.tree import Tree
from safeclient._local_files.local_tree import file_name
from safeclient._local_files.partial_files import remove_tree
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import Folder, written_at
from safeclient.transformers._disks import ARGUMENTS, Disks, files_in
from safeclient.transformers._files import FILES_AT_ONCE, content_of, link_or_copy
from safeclient.transformers._saves import MARK_NAME, Catalog, Manifest, Save, folder_of, step_name

STATE = "trainer_state.json"

_log = logging.getLogger("safeclient")


def restore(root: Folder, disks: Disks, step: int | None) -> tuple[Save | None, int | None]:
    """The latest whole save, of that step or of any, and the best step, which it brings too."""
    if not (found := bring_whole(root, disks, step)):
        if step is None:
            disks.ranks.each(lambda: _refuse_to_start_over(root, disks))
        return None, None
    save, best = found[0], found[1].best
    if best not in (None, save.step) and not bring_whole(root, disks, best, save.run, False):
        if not disks.ranks.rank:
            _log.warning("The best checkpoint, of step %s, is no longer in %r", best, root.url)
        best = None
    if found[1].best is not None:
        disks.ranks.each(lambda: _point_to_best(disks, save.step, best))
    return save, best


def _refuse_to_start_over(root: Folder, disks: Disks) -> None:
    paths = [disks.given / step_name(step) for step in disks.steps_of_another_job()]
    if paths := [path for path in paths if (path / STATE).exists()]:
        raise TransferError(
            f"{root.url} has no checkpoint, but {paths[-1]} is one. To go on from it, pass "
            f"resume_from_checkpoint={str(paths[-1])!r} until the job has saved again. To start "
            "afresh, use an empty output_dir."
        )


def bring_whole(
    root: Folder, disks: Disks, step: int | None, run: str | None = None, is_needed: bool = True
) -> tuple[Save, Manifest] | None:
    """With `is_needed`, None means that nothing was ever saved, and damage is an error."""
    flaws: dict[Save, str] = {}
    while True:
        found = disks.ranks.first(lambda: _choose(Catalog(root), step, run, flaws, is_needed))
        if not found:
            return None
        try:
            disks.ranks.each(lambda found=found: _bring(root, disks, *found))  # type: ignore[misc]
        except (IntegrityError, NotFoundError, ObjectChangedError) as error:
            if not disks.ranks.rank:
                _pass_over(found[0], error, flaws)
        else:
            return found


def _choose(
    catalog: Catalog, step: int | None, run: str | None, flaws: dict[Save, str], is_needed: bool
) -> tuple[Save, Manifest] | None:
    for save in catalog.committed:
        is_wanted = step in (None, save.step) and run in (None, save.run) and save not in flaws
        # A damaged later save of a lower step was made after a rollback.
        is_abandoned = any(each.run == save.run and each.step < save.step for each in flaws)
        if is_wanted and not is_abandoned:
            try:
                manifest = catalog.manifest(save)
            except IntegrityError as error:
                _pass_over(save, error, flaws)
            else:
                if step is None:
                    _refuse_to_go_back(catalog, save)
                return save, manifest
    root = catalog.root
    if (again := Catalog(root)).committed != catalog.committed:  # a live job has saved and pruned
        return _choose(again, step, run, flaws, is_needed)
    if flaws and is_needed:
        raise IntegrityError(
            f"No checkpoint under {root.url} is whole: {flaws[max(flaws)]}. If a copy is under "
            "way, let it finish. To start afresh, use another URL."
        )
    others = [each for each in catalog.other_steps if is_needed and step in (None, each)]
    if folder := _latest_with_files(root, others):
        raise TransferError(_about_unmarked(folder))
    if is_needed and step is None and catalog.lacks_its_marks:
        raise IntegrityError(
            f"{root.url} has several checkpoints of a run, and none is marked as stored. If a "
            "copy is under way, let it finish. To start afresh, use another URL."
        )
    return None


def _refuse_to_go_back(catalog: Catalog, save: Save) -> None:
    """A later step's files that were there before this save are what the run has left behind."""
    later = [each for each in catalog.other_steps if each > save.step]
    if folder := _latest_with_files(catalog.root, later, since=save.order / 1000):
        raise TransferError(
            f"{_about_unmarked(folder)} To give up its work, resume from "
            f"checkpoints.download({save.step}) until the job has saved."
        )


def _latest_with_files(root: Folder, steps: list[int], since: float = -math.inf) -> Folder | None:
    for step in sorted(steps, reverse=True):
        folder = root.child(step_name(step))
        files = [each for each in root.fetcher.list(folder / "") if not each.url.endswith("/")]
        # A live job may have begun to save there since the catalog's listing.
        has_a_mark = any(MARK_NAME.fullmatch(each.url.removeprefix(folder / "")) for each in files)
        if not has_a_mark and any(written_at(each) > since for each in files):
            return folder
    return None


def _about_unmarked(folder: Folder) -> str:
    return (
        f"{folder.url} was not stored by BucketCheckpoints, or is still being copied, so it "
        "may not be whole. To resume from it, copy it to every node with `safeclient sync "
        f"{folder.url} FOLDER`, and pass resume_from_checkpoint=FOLDER until the job has saved."
    )


def _pass_over(save: Save, error: Exception, flaws: dict[Save, str]) -> None:
    _log.warning("%s is passed over: %s", step_name(save.step), error)
    flaws[save] = str(error)


def _bring(root: Folder, disks: Disks, save: Save, manifest: Manifest) -> None:
    if not disks.leads_disk:
        return
    source = folder_of(root, save, manifest.is_nested)
    folder, incoming = disks.folder / step_name(save.step), disks.work / "incoming"
    present = files_in(folder)
    ours = _listed(Tree(default_for_any_store(), str(folder)))
    theirs = _listed(Tree(root.fetcher, source.url)) if ours else {}

    def is_on_the_disk(name: str) -> bool:
        own, stored, content = ours.get(name), theirs.get(name), manifest.files[name]
        if not (own and stored and own.entry.size == stored.entry.size == content.size):
            return False
        if content_of(Path(own.url)) != content:
            return False
        return not content.size or block_on(are_same(own, stored))  # an edit can keep a CRC

    def fetch(name: str) -> bool:
        """True if the disk had it."""
        path, content = incoming / file_name(name), manifest.files[name]
        if is_on_the_disk(name):
            link_or_copy(present[name], path)
            return True
        root.fetcher.download_file(source / name, path)
        if content_of(path) != content:
            raise IntegrityError(f"{source / name} does not have the checksum that was saved")
        return False

    remove_tree(incoming)
    try:
        reused = fetch_all(fetch, manifest.files, FILES_AT_ONCE)
        same = {name for name, is_same in zip(manifest.files, reused, strict=True) if is_same}
        # The state differs from node to node, and after `_point_to_best`.
        if present.keys() - same - {STATE, ARGUMENTS} or folder.is_symlink():
            disks.set_aside(save.step)
        remove_tree(folder)
        incoming.rename(folder)
    finally:
        remove_tree(incoming)


def _listed(tree: Tree) -> dict[str, Listed]:
    files = tree.contents(follow_links=True).files
    return {name: Listed(tree, tree.url(name), entry) for name, entry in files.items()}


def _point_to_best(disks: Disks, step: int, best: int | None) -> None:
    """The state has the path at which the job that saved it had the best checkpoint."""
    if not disks.leads_disk:
        return
    path: Path = disks.folder / step_name(step) / STATE
    state = json.loads(path.read_bytes())
    if best is None:  # so that the best of those to come is loaded at the end
        state.update(best_model_checkpoint=None, best_global_step=None, best_metric=None)
    else:
        state["best_model_checkpoint"] = str(disks.given / step_name(best))
    path.unlink()  # it may have another link
    path.write_text(json.dumps(state, indent=2, sort_keys=True) + "\n")
