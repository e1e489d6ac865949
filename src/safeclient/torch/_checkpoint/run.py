"""What lies under a run's prefix: its steps and their parts, at one short listing for each.

Nothing here decides which step is the latest. Metadata is read only when a caller asks whether a
part is whole, or when the names in a folder do not tell which save it holds.
"""

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import AccessDeniedError, IntegrityError, SafeClientError
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint import names
from safeclient.torch._checkpoint.folder import (
    AT_ONCE,
    DATA,
    INDEX,
    LEASE,
    SIDE_FILE,
    STOCK_DATA,
    Folder,
    Listing,
    commit_in,
    is_by_rank,
    is_of_a_save,
    own_name,
    save_ids_in,
    saves_in,
    saves_with,
    written_at,
)
from safeclient.torch._checkpoint.order import highest_order
from safeclient.torch._checkpoint.side_file import find_side_file

UNKNOWN_RANKS = "torch's writer saved it with use_collectives=False, so ranks may be missing"
_MOST_REMEMBERED = 10_000


class Contents(NamedTuple):
    flaw: str | None  # why it is not whole
    order: int | None = None
    files: frozenset[str] = frozenset()  # the data files that the metadata names
    has_its_own_times: bool = False  # it lies where it was saved, so its times are the save's


# By folder and a hash of its listing, so that a job's prunes read each kept checkpoint once.
_whole: ProcessLocal[dict[tuple[str, int], Contents]] = ProcessLocal(dict)


class Changed(Exception):
    """A folder is not as its short listing said. A thorough look at the run will settle it."""


class Part:
    """A folder with the files of a save."""

    def __init__(self, folder: Folder, head: Listing, thorough: bool) -> None:
        self.folder, self.head, self.commit = folder, head, commit_in(head)
        self.order = highest_order(self._committed_saves(thorough))
        self.time = written_at(head[self.commit]) if self.commit else 0.0
        self._contents: Contents | None = None

    def _committed_saves(self, thorough: bool) -> set[str]:
        if not self.commit:
            return set()
        saves, is_stock = saves_in(self.head), any(map(STOCK_DATA.fullmatch, self.head))
        is_ours = len(saves) == 1 and saves_with(SIDE_FILE, self.head) and not is_stock
        if not thorough and (is_ours or (is_stock and not saves)):
            return saves
        return save_ids_in(self.folder.read(self.commit) or b"")

    @property
    def has_a_lease(self) -> bool:
        return bool(saves_with(LEASE, self.head))

    @property
    def contents(self) -> Contents:
        """Without its files. Raises `Changed` if another save has been committed here."""
        # Before Python 3.12, `cached_property` would hold one lock for all threads meanwhile.
        self._contents = self._contents or self._examine()
        return self._contents

    def _examine(self) -> Contents:
        listing, known = self.folder.list() if self.commit else {}, _whole.get()
        key = self.folder.url, hash(frozenset(listing.values()))
        contents = known.get(key) or examine(self.folder, listing)._replace(files=frozenset())
        if self.commit and not self.is_still_in(listing):
            raise Changed
        if contents.flaw:
            # A save that has replaced this one since the listing makes it look broken.
            if self.commit and not self.is_still_in(self.folder.head()):
                raise Changed
            return contents
        if contents.order != self.order:
            raise Changed
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[key] = contents
        return contents

    def is_still_in(self, listing: Listing) -> bool:
        """Whether a later listing has the same commit, or still none."""
        commit = commit_in(listing)
        return commit == self.commit and (not commit or listing[commit] == self.head[commit])


class Step:
    """A folder directly under the prefix. Its parts go by their paths in it, and it may be one."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, self.numbers = folder, name, names.numbers_in(name)
        self.parts: dict[str, Part] = {}
        self.committed: dict[str, Part] = {}
        self.order: int | None = None  # of the first part that has one
        self.time = 0.0  # of its first commit
        self.goes_deeper = False  # it has folders that were not looked into
        self.other_weights: dict[str, float] = {}  # a few files of other formats, with their times

    def add(self, path: str, listing: Listing, thorough: bool) -> None:
        if any(map(is_of_a_save, listing)):
            self._add_part(path, Part(self.folder.child(path), listing, thorough))
            return
        prefix = f"{self.name}/" if self.name else ""
        for name, info in listing.items():
            is_file = not name.endswith("/") and len(self.other_weights) < AT_ONCE
            if is_file and names.may_be_weights(prefix + path + name):
                self.other_weights[path + name] = written_at(info)

    def _add_part(self, path: str, part: Part) -> None:
        self.parts[path] = part
        if part.commit:
            self.committed[path] = part
            self.rank_by(None)

    def rank_by(self, paths: frozenset[str] | None) -> None:
        """The first of these parts gives the step its place, so a later export cannot move it."""
        parts = [part for path, part in self.committed.items() if not paths or path in paths]
        if parts:
            self.order = min((part.order for part in parts if part.order), default=None)
            self.time = min(part.time for part in parts)


def read_step(
    root: Folder,
    name: str,
    thorough: bool = False,
    nested: bool = False,
    depth: int = names.PART_DEPTH,
) -> Step:
    """With `nested`, it also looks for parts inside a folder that is a part itself."""
    step = Step(root.child(name), name.removesuffix("/"))
    paths = [""]
    for path in paths:
        folder = step.folder.child(path)
        try:
            listing = folder.head()
            is_a_part = any(map(is_of_a_save, listing))
            inside = {} if is_a_part else listing
            if is_a_part and nested:
                inside = folder.list()
        except AccessDeniedError:
            if step.numbers:
                raise
            continue  # such as lost+found
        step.add(path, listing, thorough)
        folders = [path + each for each in inside if each.endswith("/") and each != "/"]
        if path.count("/") < depth:
            paths += folders
        elif folders:
            step.goes_deeper = True
    return step


def has_other_parts(root: Folder, step: Step) -> bool:
    """Inside its parts, such as a copy that somebody keeps there."""
    return read_step(root, f"{step.name}/", nested=True).parts.keys() > step.parts.keys()


class Run:
    def __init__(self, root: Folder, thorough: bool) -> None:
        self.root, self._thorough = root, thorough
        self.listing, self.links = root.list(), root.links()
        self.itself = Step(root, "")
        self.itself.add("", self.listing, thorough)
        folders = {name for name in self.listing if name.endswith("/") and name != "/"}
        # A link to a step beside it is only another name for that step.
        places = {root.child(name).place for name in folders - self.links.keys() if self.links}
        folders |= self.links.keys()
        folders -= {name for name, target in self.links.items() if target in places}
        self._unnumbered = sorted(name for name in folders if not names.numbers_in(name))
        self._unnumbered_steps: list[Step] | None = None
        self.numbered = self._read_numbered(folders.difference(self._unnumbered))

    def _read_numbered(self, folders: set[str]) -> list[Step]:
        read = functools.partial(read_step, self.root, thorough=self._thorough)
        steps = fetch_all(read, sorted(folders, key=names.numbers_in), AT_ONCE)
        # Finding a part inside a part takes a whole listing, so a few steps speak for all.
        with_a_save = [step for step in steps if "" in step.parts]
        latest = sorted(with_a_save, key=lambda step: (step.order or 0, step.time))[-2:]
        samples = {f"{step.name}/" for step in with_a_save[-2:] + latest}
        read = functools.partial(read, nested=True)
        if any(len(step.parts) > 1 for step in fetch_all(read, samples, AT_ONCE)):
            return fetch_all(read, [f"{step.name}/" for step in steps], AT_ONCE)
        return steps

    @property
    def unnumbered(self) -> list[Step]:
        """Read only on demand, since logs and data lie in such folders too."""
        if self._unnumbered_steps is None:
            read = functools.partial(read_step, self.root, thorough=self._thorough)
            self._unnumbered_steps = fetch_all(read, self._unnumbered, AT_ONCE)
        return self._unnumbered_steps

    def unnumbered_parts(self) -> Iterator[Part]:
        """Those directly under the prefix, at one listing each."""

        def look(name: str) -> Part | None:
            try:
                head = self.root.child(name).head()
            except AccessDeniedError:
                return None
            return Part(self.root.child(name), head, False) if saves_in(head) else None

        return filter(None, fetch_all(look, set(self._unnumbered) - self.links.keys(), AT_ONCE))

    def is_linked(self, step: Step) -> bool:
        """Whether the step is a link, or a link beside it, such as `best`, leads into it."""
        inside = f"{step.folder.place}/" if self.links else ""
        return any(f"{target}/".startswith(inside) for target in self.links.values())


def examine(folder: Folder, listing: Listing) -> Contents:
    """Whether the folder holds a whole checkpoint. None of its pickle's code runs."""
    commit = commit_in(listing)
    if not commit or (data := folder.read(commit)) is None:
        return Contents("it has no metadata")
    order = highest_order(save_ids_in(data))
    if (parsed := _parse(data)) is None:
        return Contents("its metadata is damaged, or is not torch's", order)
    sizes, saved_to = parsed
    needed = dict(sizes)
    try:
        save_id, side = find_side_file(folder, commit, data)
    except IntegrityError:
        return Contents("its metadata or its side file is damaged", order)
    if is_by_rank(commit, listing):
        if not side:
            return Contents("it lacks its side file" if save_id else UNKNOWN_RANKS, order)
        for rank in range(side.ranks):
            for kind in DATA, SIDE_FILE, INDEX:
                needed.setdefault(own_name(kind, save_id, rank), 0)
    for name, size in needed.items():
        if name not in listing or listing[name].size < size:
            return Contents(f"it lacks {name}, or part of it", order)
    # A save stores its metadata last. A copy back to the same place seldom does.
    is_last = all(written_at(listing[name]) <= written_at(listing[commit]) for name in sizes)
    return Contents(None, order, frozenset(sizes), is_last and _is_at(folder, saved_to))


def _is_at(folder: Folder, url: str) -> bool:
    with contextlib.suppress(SafeClientError):
        return Folder(url, folder.fetcher).place == folder.place
    return False


def _parse(metadata: bytes) -> tuple[dict[str, int], str] | None:
    """The least size of each file that it names, and where it was saved. None if not torch's."""
    try:
        fields = _InertUnpickler(io.BytesIO(metadata)).load().state
        sizes: dict[str, int] = {}
        for place in (each.state for each in fields["storage_data"].values()):
            end, name = place["offset"] + place["length"], place["relative_path"]
            sizes[name] = max(sizes.get(name, 0), end)
        saved_to = meta.state.get("checkpoint_id") if (meta := fields.get("storage_meta")) else ""
        if isinstance(saved_to, _Inert):  # a `Path`
            saved_to = os.path.join("", *map(str, saved_to.arguments))
    except unless_interrupt(Exception):
        return None
    return (sizes, str(saved_to or "")) if b"torch.distributed.checkpoint" in metadata else None


class _Inert:
    """Stands for any class or function that a pickle names."""

    state: Any = None
    arguments: tuple[object, ...] = ()

    def __init__(self, *arguments: object, **named: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    __call__ = __setitem__ = append = extend = __init__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert
