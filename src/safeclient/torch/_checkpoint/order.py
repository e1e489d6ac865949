"""The order of saving. This is stored data: it is part of each save's ID, so every copy has it.

An ID is `_TAG`, 12 hexadecimal digits of order and 12 random ones. The order is a hybrid logical
clock: the time in milliseconds, or else one more than the highest order that the run has. So a
machine's clock decides only between saves that could not see each other. An ID without the tag is
from version 0.1, and is all random.

So that finding the order costs a save no round trip, the save starts under an ID from the clock
while a search of the run checks it, and the search lists at once all that it expects to need.
"""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple

from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.thread_pool import Task
from safeclient._errors import AccessDeniedError, TransferError
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import Folder, saves_in
from safeclient.torch._checkpoint.names import PART_DEPTH, is_called_a_step, numbers_in, series_of

_TAG, _DIGITS = "5afec002", 12
_AT_ONCE = 64
_LONG_RUN = 32  # folders


@dataclasses.dataclass
class _Seen:
    """What this process knows of one run."""

    highest: int = 0
    folders: set[str] = dataclasses.field(default_factory=set)  # counted in `highest`
    # For each part, the folders that its next search is likely to need.
    expected: dict[str, set[str]] = dataclasses.field(default_factory=dict)


class _Found(NamedTuple):
    order: int  # the highest in a folder, or 0
    subfolders: list[str]


_runs: ProcessLocal[dict[str, _Seen]] = ProcessLocal(dict)


def order_of(save_id: str) -> int | None:
    return int(save_id[len(_TAG) :][:_DIGITS], 16) if save_id.startswith(_TAG) else None


def highest_order(save_ids: Iterable[str]) -> int | None:
    return max(filter(None, map(order_of, save_ids)), default=None)


def order_after(highest: int) -> int:
    """For the checkpoints of Lightning and of transformers too."""
    return min(max(int(time.time() * 1000), highest + 1), 16**_DIGITS - 1)


def _new_id(seen: _Seen) -> str:
    seen.highest = order = order_after(seen.highest)
    return f"{_TAG}{order:0{_DIGITS}x}{secrets.token_hex(6)}"


class OrderSearch:
    """Finds an ID that is later than each save of the run that may be listed, live ones too."""

    def __init__(self, folder: Folder) -> None:
        self._run, self._step, self._part = _split(folder)
        self._seen = _runs.get().setdefault(self._run.url, _Seen())
        self._found: dict[str, _Found] = {}
        self.likely_id = _new_id(self._seen)
        self.has_listed = False
        """Whether the role may list the save's own folder. It is known after `final_id`."""
        self._searching = Task(self._search).start()

    def final_id(self) -> str:
        """Waits for the search. The ID is `likely_id`, unless the run is ahead of the clock."""
        highest = self._searching.join().result()
        return self.likely_id if (order_of(self.likely_id) or 0) > highest else _new_id(self._seen)

    def _search(self) -> int:
        seen, step, part = self._seen, self._step, self._part
        listing_steps = Task(self._steps).start()
        self._look_into({step, step + part, *seen.expected.get(part, ())})
        needed = self._peers(listing_steps.join().result())
        self._look_into(needed)
        if part:  # the step before this one may have later parts than this part
            latest = max(sorted(needed), key=lambda path: self._found[path].order)
            needed |= self._parts_of(latest.partition("/")[0] + "/")
            self._look_into(needed)
        highest = max(self._found[path].order for path in needed)
        seen.highest = max(seen.highest, highest)
        # Other machines may yet save into this step, so the next search looks into it again.
        seen.folders |= needed - {step + part}
        seen.expected[part] = needed if len(needed) < _AT_ONCE else set()
        for expected in list(seen.expected.values()):
            if len(expected) < _AT_ONCE:
                expected |= {step, step + part}
        return highest

    def _steps(self) -> set[str]:
        if self._step:
            with _if_readable(self._run):
                return {name for name in self._run.list() if name.endswith("/")}
        return set()

    def _peers(self, steps: set[str]) -> set[str]:
        """The folders to look into. Of a long run, a process looks into each folder once."""
        step, part = self._step, self._part
        paths = {name + part for name in steps}
        if len(paths) > _LONG_RUN:
            paths = {name + part for name in steps if series_of(name) == series_of(step)}
        if len(paths) > _LONG_RUN:
            paths -= self._seen.folders
        # Other machines may have saved this step's other parts.
        return paths | {step + part} | (self._parts_of(step) if part else set())

    def _parts_of(self, step: str) -> set[str]:
        self._look_into({step})
        return {step, *(step + name for name in self._found[step].subfolders)}

    def _look_into(self, paths: set[str]) -> None:
        new = sorted(paths - self._found.keys())
        self._found.update(zip(new, fetch_all(self._read, new, _AT_ONCE), strict=True))

    def _read(self, path: str) -> _Found:
        with _if_readable(self._run):
            head = self._run.child(path).head()
            if path == self._step + self._part:
                self.has_listed = True
            order = highest_order(saves_in(head) - {self.likely_id})
            return _Found(order or 0, [name for name in head if name.endswith("/")][:_LONG_RUN])
        return _Found(0, [])


def _split(folder: Folder) -> tuple[Folder, str, str]:
    """The run, the step's name in it and the part's path in that. A name ends in "/" or is ""."""
    if folder.is_local:
        root, names = "", folder.place.split("/")[1:]
    else:
        key = folder.backend.parse(folder / "", as_prefix=True).key
        root, names = (folder / "").removesuffix(f"/{key}"), key.split("/")[:-1]
    inner_first = range(len(names))[::-1][: PART_DEPTH + 1]
    if not inner_first:
        return folder, "", ""
    steps = [at for at in inner_first if is_called_a_step(names[at])]
    numbered = [at for at in inner_first if numbers_in(names[at])]
    at = (steps or numbered or inner_first)[0]
    run = Folder("/".join([root, *names[:at], ""]), folder.fetcher)
    return run, f"{names[at]}/", "".join(f"{name}/" for name in names[at + 1 :])


def _if_readable(run: Folder) -> contextlib.suppress:
    """A save needs no right to list, and a neighbour's broken link must not stop it."""
    if run.is_local:
        return contextlib.suppress(AccessDeniedError, TransferError)
    return contextlib.suppress(AccessDeniedError)
