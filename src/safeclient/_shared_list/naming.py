"""One rank builds a named list, and the others attach. One that cannot says so."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterator

from safeclient._job.launch import current_scope
from safeclient._shared_list import build_lock, discovery
from safeclient._shared_list.buffer import Buffer

_uses: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def attach_or_build(name: str, build: Callable[[str], Buffer]) -> tuple[Buffer, bool]:
    """The list, and whether this process built it by calling `build(label)`."""
    scope = current_scope()
    # A process's nth list of a name is every other rank's nth, so a name can be used again.
    stem = f"safeclient-list-{_digest(scope.launcher, name, next(_uses[name]))}"
    label = stem + _digest(scope.settings)
    with build_lock.acquire(label, label, f"SharedList {name!r}"):
        # Rank 0 may have built it before it chose the settings and started the other ranks.
        found = next(discovery.finished(stem, scope.rank_zero), None) if scope.rank_zero else None
        found = found or next(discovery.finished(label), None)
        if found or not build_lock.is_announced(label):
            if not found and scope.doubt:
                _warn_of_copy(name, scope.doubt)
            buffer = discovery.remember(found or build(label))
            build_lock.announce(buffer)
            return buffer, not found
    # Outside the lock, since each of the other ranks may have to do the same.
    _warn_of_copy(name, "another rank holds it, but /proc does not let this one open its files")
    return build(label), True


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _warn_of_copy(name: str, reason: str) -> None:
    build_lock.log.warning(
        "This rank builds its own copy of SharedList %r: %s. To share one copy, start a node's"
        " ranks from one launcher, such as torchrun, inside one container.",
        name,
        reason,
    )
