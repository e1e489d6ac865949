"""The checkpoints in a `ModelCheckpoint`'s folder, and which of them was saved last.

Each checkpoint holds a record of its run and of its place in the order of saving. So the record is
stored with it or not at all, and is in every copy. `torch/_checkpoint/order.py` gives the order.
"""

import contextlib
import io
import logging
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from safeclient._backends.base import ObjectInfo
from safeclient._errors import NotFoundError, SafeClientError, TransferError
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.window import fetch_all
from safeclient.lightning._storage import META_FILE, Stored
from safeclient.torch._checkpoint.folder import (
    AT_ONCE,
    LEASE,
    STOCK_DATA,
    Folder,
    commit_in,
    is_of_a_save,
    saves_with,
    written_at,
)
from safeclient.torch._checkpoint.run import _InertUnpickler, examine

RECORD, VERSION = "safeclient", 1
OUTSIDE_FIT = "outside_fit"  # in the record, only where it is true
_log = logging.getLogger("safeclient")


class Naming(NamedTuple):
    last: str
    extension: str
    join: str
    depth: int  # how many folders the callback's `filename` has

    def version_of_last(self, name: str) -> int | None:
        """0 for `last.ckpt`, 1 for `last-v1.ckpt`, and None for any other name."""
        last, join, extension = map(re.escape, (self.last, self.join, self.extension))
        match = re.fullmatch(rf"{last}(?:{join}v(\d+))?{extension}", name)
        return int(match[1] or 0) if match else None


class Saved(NamedTuple):
    url: str
    time: float = 0.0
    is_folder: bool = False
    flaw: str | None = None  # why it is no checkpoint to go on from
    is_unfinished: bool = False  # a save of ours that is under way, or was killed
    last_version: int | None = None
    step: int = 0
    order: int = 0  # 0 without a record
    run: str | None = None
    is_at_home: bool = False  # it lies where it was saved, so its time is the save's
    has_only_weights: bool = False
    is_outside_fit: bool = False  # so its weights may not be those of its step


def saved_in(root: Folder, naming: Naming) -> list[Saved]:
    """No pickle of Lightning's is run, and no tensor is read."""

    def look(entry: tuple[str, ObjectInfo | None]) -> Saved | None:
        with contextlib.suppress(NotFoundError):  # removed since the listing
            return _look_at(root, naming, *entry)
        return None

    return list(filter(None, fetch_all(look, list(_entries(root, naming, "")), AT_ONCE)))


def _entries(root: Folder, naming: Naming, path: str) -> Iterator[tuple[str, ObjectInfo | None]]:
    folder = root.child(path)
    for name, info in (dict.fromkeys(folder.links()) | folder.list()).items():
        is_folder = name.endswith("/")
        if name.removesuffix("/").endswith(naming.extension):
            yield path + name.removesuffix("/"), None if is_folder else info
        elif is_folder and name != "/" and path.count("/") < naming.depth:
            yield from _entries(root, naming, path + name)


def _look_at(root: Folder, naming: Naming, name: str, file: ObjectInfo | None) -> Saved | None:
    saved = Saved(root / name, is_folder=not file, last_version=naming.version_of_last(name))
    if file:
        with root.fetcher.open(saved.url) as stream:
            return _described(saved._replace(time=written_at(file)), root, name, _peek(stream))
    folder = root.child(name)
    head = folder.head()
    if not (commit := commit_in(head)):
        saved = saved._replace(flaw="it has no metadata")
        saved = saved._replace(is_unfinished=bool(saves_with(LEASE, head)))
        return saved if any(map(is_of_a_save, head)) else None
    # Beside shards of torch's writer, the file may be of a save that ours has replaced.
    data = None if any(map(STOCK_DATA.fullmatch, head)) else folder.read(META_FILE)
    if not data:
        if flaw := examine(folder, folder.list()).flaw:
            return saved._replace(flaw=flaw)
        data = Stored(saved.url, root.fetcher).read_metadata()
    saved = saved._replace(time=written_at(head[commit]))
    return _described(saved, root, name, _peek(io.BytesIO(data or b"")))


class _Unpickler(_InertUnpickler):
    def persistent_load(self, storage: object) -> None:
        """A tensor's data stays where it is."""


def _peek(stream: IO[bytes]) -> Any:
    """The plain values in what `torch.save` wrote, or None."""
    try:
        with zipfile.ZipFile(stream) as archive:
            name = next(each for each in archive.namelist() if each.endswith("/data.pkl"))
            unpickler: pickle.Unpickler = _Unpickler(io.BytesIO(archive.read(name)))
            return unpickler.load()
    except unless_interrupt(Exception) as error:
        for cause in error, error.__context__:  # zipfile calls a failed read a bad file
            if isinstance(cause, SafeClientError) and isinstance(cause, OSError):
                raise cause from None
        return None


def _described(saved: Saved, root: Folder, name: str, checkpoint: Any) -> Saved:
    if not isinstance(checkpoint, dict) or "global_step" not in checkpoint:
        return saved._replace(flaw="it is damaged, or is not Lightning's")
    record = record_of(checkpoint, saved.url)
    states = [each for each in checkpoint.get("callbacks", {}).values() if isinstance(each, dict)]
    saved = saved._replace(
        step=checkpoint["global_step"],
        order=record.get("order", 0),
        run=record.get("run"),
        is_at_home=any(str(each.get("dirpath")).rstrip("/") == root.url for each in states),
        has_only_weights="callbacks" not in checkpoint,
        is_outside_fit=record.get(OUTSIDE_FIT, False),
    )
    if record:  # it has no name if the program saved it by itself
        has_its_name = record["name"] in {None, name}
    else:
        has_its_name = any(name in names_in(each) for each in states)
    if has_its_name or saved.last_version is not None:
        return saved
    why = "it has only weights" if saved.has_only_weights else "it was saved under another name"
    return saved._replace(flaw=why)


def record_of(checkpoint: dict[str, Any], url: Any) -> dict[str, Any]:
    record: dict[str, Any] = checkpoint.get(RECORD, {})
    if record and record["version"] != VERSION:
        raise TransferError(f"{url} was saved by a later version of safeclient: upgrade it")
    return record


def names_in(state: dict[str, Any]) -> set[str]:
    """The checkpoints that a `ModelCheckpoint`'s state holds on to, from its folder."""
    paths = [state.get("best_model_path"), state.get("last_model_path")]
    paths += list(state.get("best_k_models", ())) if "dirpath" in state else []
    return set(filter(None, (name_in(state.get("dirpath"), path) for path in paths)))


def name_in(dirpath: Any, path: Any) -> str | None:
    prefix = f"{str(dirpath).rstrip('/')}/"
    return str(path).removeprefix(prefix) if str(path).startswith(prefix) else None


def last_of(found: dict[Saved, Folder]) -> Saved | None:
    """None only if there is at most a first save that has not ended. Each comes with its root."""
    candidates = [each for each in found if not each.flaw]
    flawed = [each for each in found if each.flaw and not each.is_unfinished]
    last = None
    while candidates and not last:
        of_a_fit = [each for each in candidates if not each.is_outside_fit] or candidates
        last = _latest([each for each in of_a_fit if not each.has_only_weights] or of_a_fit)
        folder = Folder(last.url, found[last].fetcher) if last.is_folder else None
        if folder and (flaw := examine(folder, folder.list()).flaw):
            candidates.remove(last)
            flawed.append(last._replace(flaw=flaw))
            last = None
    if flawed and not last:
        raise TransferError(
            f'ckpt_path="last" finds nothing to go on from. As for {flawed[0].url}, '
            f"{flawed[0].flaw}. If a copy is under way, let it finish. Otherwise pass a "
            "checkpoint's URL as ckpt_path, or give the run a dirpath of its own."
        )
    for each in flawed:
        if not each.has_only_weights:
            _log.warning('ckpt_path="last" passes over %r: %s', each.url, each.flaw)
    return last


def _latest(candidates: list[Saved]) -> Saved:
    """Without a record, the store's times count where they are the saves' own, or fit the steps."""
    if ours := [each for each in candidates if each.order]:
        # `last.ckpt` has the order of another only as a link to it, or a copy.
        newest = max(ours, key=lambda each: (each.order, each.last_version is None))
        others = [each for each in candidates if not each.order and each.step > newest.step]
        candidates = [newest, *(each for each in others if each.time > newest.time)]
        if len(candidates) == 1:
            return newest
    by_time = max(candidates, key=lambda each: (each.time, each.step))
    if all(each.is_at_home for each in candidates):
        return by_time
    by_step = max(candidates, key=lambda each: (each.step, each.last_version or 0, each.time))
    lasts = [each for each in candidates if each.last_version is not None]
    newest_last = max(lasts, key=lambda each: each.last_version or 0, default=by_time)
    if not ours and newest_last.step == by_step.step:
        return by_step
    rival = newest if ours else newest_last
    raise TransferError(
        f'ckpt_path="last" cannot tell whether {by_step.url} or {rival.url} was saved last, since '
        "Lightning's own ModelCheckpoint records no order and the run has been moved. Remove the "
        "one that you do not want, or pass the other's URL as ckpt_path until it has saved again."
    )
