"""The order of saving. This is stored data: it is part of each save's ID, so every copy has it.

An ID is `_TAG`, 12 hexadecimal digits of order and 12 random ones. The order is a hybrid logical
clock: the time in milliseconds, or else one more than the highest order that the run has. So a
machine's clock decides only between saves that could not see each other. An ID without the tag is
from version 0.1, and is all random.
"""

import dataclasses
import functools
import secrets
import time
from collections.abc import Iterable

from safeclient._backends.base import refuse_to_write
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import AccessDeniedError, TransferError, suppress
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import METADATA, Folder, saves_in
from safeclient.torch._checkpoint.names import PART_DEPTH, is_called_a_step, numbers_in, series_of

_TAG, _DIGITS = "5afec002", 12
_AT_ONCE = 32


@dataclasses.dataclass
class _Seen:
    """What this process knows of one run."""

    highest: int = 0
    folders: set[str] = dataclasses.field(default_factory=set)


_runs: ProcessLocal[dict[str, _Seen]] = ProcessLocal(dict)


def order_of(save_id: str) -> int | None:
    return int(save_id[len(_TAG) :][:_DIGITS], 16) if save_id.startswith(_TAG) else None


def highest_order(save_ids: Iterable[str]) -> int | None:
    return max(filter(None, map(order_of, save_ids)), default=None)


def new_save_id(folder: Folder) -> str:
    """Later than each save of the run that this process may list, live ones included."""
    if folder.backend.is_read_only:
        refuse_to_write(folder.requests.context_for(folder / METADATA))
    run, step, part = _split(folder)
    seen = _runs.get().setdefault(run.url, _Seen())
    peers = _peers(run, step, part, seen)
    found = fetch_all(functools.partial(_highest_in, run), peers, _AT_ONCE)
    seen.folders.update(peers)
    if part and any(found):  # the step before this one may have later parts than this part
        before = peers[found.index(max(found))].partition("/")[0] + "/"
        others = set() if before == step else set(_parts_of(run, before)).difference(peers)
        found += fetch_all(functools.partial(_highest_in, run), others, _AT_ONCE)
    order = max(int(time.time() * 1000), max([seen.highest, *found]) + 1)
    seen.highest = order = min(order, 16**_DIGITS - 1)
    return f"{_TAG}{order:0{_DIGITS}x}{secrets.token_hex(6)}"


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


def _peers(run: Folder, step: str, part: str, seen: _Seen) -> list[str]:
    """The folders to look into. Of a long run, a process looks into each folder once."""
    names = {step}
    with _if_readable(run):
        names = {name for name in run.list() if name.endswith("/")} if step else names
    paths = {name + part for name in names}
    if len(paths) > _AT_ONCE:
        paths = {name + part for name in names if series_of(name) == series_of(step)}
    wanted = paths - seen.folders if len(paths) > _AT_ONCE else paths
    if step in names:
        wanted = wanted | {step + part}
        if part:  # and the step's other parts, which other machines may have saved
            wanted |= set(_parts_of(run, step))
    return sorted(wanted)


def _parts_of(run: Folder, step: str) -> list[str]:
    with _if_readable(run):
        inside = [name for name in run.child(step).head() if name.endswith("/")]
        return [step, *(step + name for name in inside[:_AT_ONCE])]
    return []


def _highest_in(run: Folder, path: str) -> int:
    with _if_readable(run):
        return highest_order(saves_in(run.child(path).head())) or 0
    return 0


def _if_readable(run: Folder) -> suppress:
    """A save needs no right to list, and a neighbour's broken link must not stop it."""
    return (
        suppress(AccessDeniedError, TransferError) if run.is_local else suppress(AccessDeniedError)
    )
