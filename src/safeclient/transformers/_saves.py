"""Trainer's checkpoints in a store: their marks, which are whole, and removing the old ones.

A save has a part for each rank that uploads. Each part stores a `begun` mark, then its files, then
a `stored` mark. All marks lie in `checkpoint-N/`, and so do the files, unless that folder held
anything when the save began: then they lie in a folder of the save's own below it.

Invariants:
- A save is whole once every part has its `stored` mark, so no rank waits for another to commit.
- No save writes over another's file. Of two that chose the same folder, the second to store a
  `begun` mark sees the first one's, and stops.
- A save's ID begins with its place in the order of saving, which therefore survives a copy.
- Only marks, and files that a mark names, are removed, and only if a later save is whole.
  `stored` marks go first and `begun` marks last, so whoever comes after a kill finds the rest.
"""

import collections
import contextlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeclient._errors import (
    AccessDeniedError,
    AlreadyExistsError,
    IntegrityError,
    InvalidArgumentError,
    TransferError,
)
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import AT_ONCE, Folder

STEP_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
MARK_NAME = re.compile(
    r"safeclient-([0-9a-f]{8})-([0-9a-f]{20})-[0-9]+-of-([0-9]+)\.(begun|stored)\.json"
)
_VERSION = 1
_ORDER_DIGITS = 12


class Content(NamedTuple):
    size: int
    crc32: int


class Save(NamedTuple):
    id: str
    run: str  # shared by a job that began at step 0, and all that were resumed from it
    step: int
    parts: int

    @property
    def order(self) -> int:
        return int(self.id[:_ORDER_DIGITS], 16)

    def mark(self, part: int, kind: str) -> str:
        return f"safeclient-{self.run}-{self.id}-{part}-of-{self.parts}.{kind}.json"


class Manifest(NamedTuple):
    is_nested: bool  # in a folder of the save's own
    best: int | None  # the step of the best checkpoint so far
    files: dict[str, Content]


def step_name(step: int) -> str:
    return f"checkpoint-{step}"


def new_run() -> str:
    return secrets.token_hex(4)


def new_id(order: int) -> str:
    return f"{order:0{_ORDER_DIGITS}x}{secrets.token_hex(4)}"


def is_occupied(root: Folder, step: int) -> bool:
    return bool(root.child(step_name(step)).list())


def folder_of(root: Folder, save: Save, is_nested: bool) -> Folder:
    return root.child(step_name(save.step) + (f"/save-{save.id}" if is_nested else ""))


def begin_part(root: Folder, save: Save, part: int, is_nested: bool, names: Iterable[str]) -> None:
    files = dict.fromkeys(names, Content(0, 0))
    _write_mark(root, save, save.mark(part, "begun"), Manifest(is_nested, None, files))
    for other, marks in () if is_nested else _marks_in(root, save.step).items():
        rivals = _read_marks(root, other, marks) if other != save else []
        if any(each and not each.is_nested for each in rivals):
            raise AlreadyExistsError(
                f"Another job is saving {root / step_name(save.step)}. Give each job its own URL."
            )


def finish_part(root: Folder, save: Save, part: int, manifest: Manifest) -> None:
    _write_mark(root, save, save.mark(part, "stored"), manifest)


def is_committed(root: Folder, save: Save) -> bool:
    marks = _marks_in(root, save.step).get(save, set())
    return all(save.mark(part, "stored") in marks for part in range(save.parts))


def _write_mark(root: Folder, save: Save, name: str, manifest: Manifest) -> None:
    fields = {"version": _VERSION, **manifest._asdict()}
    root.write(f"{step_name(save.step)}/{name}", json.dumps(fields).encode())


def _marks_in(root: Folder, step: int) -> dict[Save, set[str]]:
    marks, start = collections.defaultdict(set), root / f"{step_name(step)}/"
    for info in root.fetcher.list(f"{start}safeclient-", recursive=False):
        if match := MARK_NAME.fullmatch(info.url.removeprefix(start)):
            marks[Save(match[2], match[1], step, int(match[3]))].add(match[0])
    return dict(marks)


def _read_marks(root: Folder, save: Save, names: Iterable[str]) -> list[Manifest | None]:
    """None for one that is damaged, or has just been removed."""
    paths = [f"{step_name(save.step)}/{name}" for name in sorted(names)]
    return fetch_all(lambda path: _parse(root.read(path) or b"", root / path), paths, AT_ONCE)


def _parse(data: bytes, url: str) -> Manifest | None:
    version = _VERSION
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        fields: dict[str, Any] = json.loads(data)
        if (version := int(fields["version"])) == _VERSION:
            files = {name: Content(*map(int, each)) for name, each in fields["files"].items()}
            best = None if fields["best"] is None else int(fields["best"])
            stay_inside = all({"", ".", ".."}.isdisjoint(name.split("/")) for name in files)
            return Manifest(bool(fields["is_nested"]), best, files) if stay_inside else None
    if version > _VERSION:
        raise InvalidArgumentError(f"{url} was saved by a newer safeclient: upgrade it")
    return None


class Catalog:
    """One look at the saves under a URL, at a listing for each step."""

    def __init__(self, root: Folder) -> None:
        self.root = root
        if any(map(MARK_NAME.fullmatch, listing := root.list())):
            raise InvalidArgumentError(
                f"{root.url} is one checkpoint. Give BucketCheckpoints the URL above it, and "
                "call download(step)."
            )
        names = (STEP_NAME.fullmatch(name[:-1]) for name in listing if name.endswith("/"))
        steps = [int(match[1]) for match in names if match]
        found = fetch_all(lambda step: _marks_in(root, step), steps, AT_ONCE)
        self._marks = {save: marks for each in found for save, marks in each.items()}
        self.saves = sorted(self._marks, reverse=True)
        """The latest first."""
        self.committed = [save for save in self.saves if len(self._stored(save)) == save.parts]
        self.other_steps = [step for step, each in zip(steps, found, strict=True) if not each]

    @property
    def lacks_its_marks(self) -> bool:
        """A job begins its second upload only after the first, so no kill leaves that."""
        steps = {(save.run, save.step) for save in self.saves if save.order}
        return not self.committed and len(steps) > len({run for run, _ in steps})

    def _stored(self, save: Save) -> set[str]:
        return {name for name in self._marks[save] if name.endswith(".stored.json")}

    def manifest(self, save: Save) -> Manifest:
        """Of a committed save. Raises `IntegrityError` unless all its files are there."""
        parts = list(filter(None, _read_marks(self.root, save, self._stored(save))))
        if len(parts) < save.parts:
            raise IntegrityError(f"a mark in {self.root / step_name(save.step)} is damaged")
        files = {name: content for part in parts for name, content in part.files.items()}
        folder = folder_of(self.root, save, parts[0].is_nested)
        sizes = {info.url: info.size for info in self.root.fetcher.list(folder / "")}
        for name, content in files.items():
            if sizes.get(folder / name) != content.size:
                raise IntegrityError(f"{folder / name} is missing, or is not of the size saved")
        return parts[0]._replace(files=files)

    def whole(self, run: str, step: int | None = None) -> Iterator[tuple[Save, Manifest]]:
        for save in self.committed:
            if save.run == run and step in (None, save.step):
                with contextlib.suppress(IntegrityError):
                    yield save, self.manifest(save)

    def prune(self, run: str, keep: int | None) -> None:
        """Remove the run's old and replaced saves, and what any killed upload or prune has left."""
        whole = self.whole(run)
        if not (found := next(whole, None)):
            return
        latest, best = found[0], found[1].best
        kept = {latest.step: latest}
        while keep and len(kept) < keep and (found := next(whole, None)):
            if found[0].step < min(kept):  # or else a rollback has abandoned it
                kept[found[0].step] = found[0]
        oldest = min(kept.values()) if len(kept) == keep else None
        committed = set(self.committed)
        counts = collections.Counter(save.step for save in committed if save.run == run)
        # Of a step that was saved again, the latest whole save stays.
        for step in {best, *(step for step, count in counts.items() if count > 1)} - kept.keys():
            is_wanted = step is not None and (step == best or not oldest)
            if is_wanted and (found := next(self.whole(run, step), None)):
                kept[found[0].step] = found[0]
        for save in reversed(self.saves):
            if save >= latest or save == kept.get(save.step):
                continue
            if save in committed:
                is_replaced = save < kept.get(save.step, save)
                is_old = oldest is not None and save < oldest and save.step != best
                is_spent = save.run == run and (is_replaced or is_old)
            else:  # other ranks may still be storing a best one that the store lacked
                is_spent = (save.run, save.step) != (run, best) or best in kept
            if is_spent:
                self._remove(save)

    def _remove(self, save: Save) -> None:
        stored, marks = self._stored(save), self._marks.pop(save)
        step = self.root.child(step_name(save.step))
        urls = self._files_of(save, marks)
        for other in self._marks:
            if other.step == save.step:  # two that began at once name the same files
                urls -= self._files_of(other, self._marks[other])
        step.delete(stored)
        if len(stored) < save.parts:
            fetch_all(self._abort_uploads, urls, AT_ONCE)
        self.root.fetcher.delete(urls)
        step.delete(marks - stored)
        folders = {step.url} | {url[:at] for url in urls for at in _slashes(url, len(step.url))}
        for url in sorted(folders, reverse=True):
            Folder(url, self.root.fetcher).remove_if_empty()

    def _files_of(self, save: Save, marks: set[str]) -> set[str]:
        parts = filter(None, _read_marks(self.root, save, marks))
        folders = [folder_of(self.root, save, is_nested) for is_nested in (False, True)]
        return {folders[part.is_nested] / name for part in parts for name in part.files}

    def _abort_uploads(self, url: str) -> None:
        # Listing uploads needs a right of its own.
        with contextlib.suppress(AccessDeniedError, TransferError):
            self.root.backend.abort_uploads(self.root.requests.contexts(url))


def _slashes(url: str, start: int) -> list[int]:
    return [at for at in range(start, len(url)) if url[at] == "/"]
