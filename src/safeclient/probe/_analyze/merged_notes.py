"""The notes of several nodes or ranks as one list, in which each is told once."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from safeclient.probe._analyze.wording import format_host
from safeclient.probe._recording import Recording

_MAX_NAMES = 3
# What differs from node to node in one kind of note. An exit status or a signal is not among it.
_FIGURE = re.compile(
    r"\d[\d.,]*(%| (B|[KMGT]iB|s|steps|minutes|hours|days)\b)|\b(rank|pid|step) \d+"
)


def name_recordings(recordings: Sequence[Recording]) -> list[str]:
    """By their hosts. Those that share a host name are told apart by their ranks or their order."""
    hosts = collections.Counter(recording.host for recording in recordings)
    first_ranks = [_first_rank(recording) for recording in recordings]
    ranks_differ = None not in first_ranks and len(set(first_ranks)) == len(recordings)
    names = []
    for number, (recording, rank) in enumerate(zip(recordings, first_ranks, strict=True), 1):
        name = format_host(recording.host)
        if hosts[recording.host] > 1:
            name = f"rank {rank} on {name}" if ranks_differ else f"recording {number} of {name}"
        names.append(name)
    return names


def merge_notes(notes: Iterable[tuple[str, str]]) -> Iterator[str]:
    """From pairs of a name and a note. Of notes that differ only in figures, the first is given."""
    kinds: dict[str, list[tuple[str, str]]] = {}
    for name, note in notes:
        kinds.setdefault(_FIGURE.sub("", note), []).append((name, note))
    for kind in kinds.values():
        first = kind[0][1]
        names = _list_names(name for name, note in kind if note == first)
        if others := _list_names(name for name, note in kind if note != first):
            names += f" (similar for {others})"
        yield f"{names}: {first}"


def _first_rank(recording: Recording) -> int | None:
    ranks = (process.rank for process in recording.processes.values())
    return min((rank for rank in ranks if rank is not None), default=None)


def _list_names(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = len(unique) - _MAX_NAMES
    return ", ".join(unique[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
