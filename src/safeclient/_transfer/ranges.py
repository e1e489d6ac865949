"""Slices of one version of an object: near ones in one request, and the requests in parallel."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from safeclient._backends.base import Context, RangeRequest, Version
from safeclient._concurrency.loop import in_thread, off_loop
from safeclient._concurrency.wait import block_on
from safeclient._errors import ObjectChangedError
from safeclient._look_ahead.window import fetch_all, fetch_all_on_loop, reserve
from safeclient._transfer import download, shortcut
from safeclient._transfer.blocks import read_block
from safeclient._transfer.range_reader import current_version

T = TypeVar("T")
Slice = tuple[int | None, int | None]

_LARGEST_GAP = 512 * 2**10  # reading this much in vain costs less than another request
_OBJECTS_END = 2**63 - 1
_REPLACED = "the object was replaced while it was being read"


async def read_slices(context: Context, slices: Sequence[Slice]) -> list[bytes]:
    start, end = slices[0][0] or 0, slices[0][1] or 0
    is_usual = len(slices) == 1 and 0 <= start < end <= start + shortcut.LARGEST_JOINED
    try:
        if is_usual and (found := await shortcut.read(context, RangeRequest(start, end))):
            return [found[0]]
        return await download.starting_over(context, lambda: _read(context, slices))
    finally:
        if context.sent:
            context.drop_sent()


async def _read(context: Context, slices: Sequence[Slice]) -> list[bytes]:
    known = None
    (start, end), *others = slices
    is_suffix = not others and end is None and -download.ONE_REQUEST_SIZE <= (start or 0) < 0
    if start and is_suffix and context.backend.has_suffix_ranges:
        reserve(-start)
        reading = read_block(context, start)
        is_small = -start <= shortcut.LARGEST_ON_THE_LOOP
        known, first, data, _ = await (reading if is_small else off_loop(reading))
        if first + len(data) == known.size:
            return [data]
    # Counting from the end needs the size, and an empty slice still needs the object.
    from_the_end = any((start or 0) < 0 or (end or 0) < 0 for start, end in slices)
    is_empty = all(end is not None and end <= (start or 0) for start, end in slices)
    known = known or (await current_version(context) if from_the_end or is_empty else None)
    pinned = known if known and known.can_be_pinned else None
    spans = [slice(*each).indices(known.size if known else _OBJECTS_END)[:2] for each in slices]
    results = [b""] * len(spans)

    async def fetch(members: list[int]) -> tuple[int, Version]:
        start, end = spans[members[0]][0], max(spans[each][1] for each in members)
        data, version = await download.read_once(
            context, start, None if end == _OBJECTS_END else end, pinned
        )
        if known and start < known.size != version.size:
            raise context.error(ObjectChangedError, _REPLACED)
        for each in members:
            results[each] = data[spans[each][0] - start : spans[each][1] - start]
        return start, version

    groups = merged(spans, _LARGEST_GAP, download.ONE_REQUEST_SIZE)
    if len(groups) > 1 and not known and not context.backend.always_has_ranges:
        known = await current_version(context)
    if len(groups) > 1 and (not known or known.can_be_split):
        on_loop = not context.backend.blocks
        answers = await in_thread(lambda: _fetch_all(fetch, groups, on_loop))
        if all(version.can_be_pinned for start, version in answers if start < version.size):
            _check_one_version(context, answers)
            return results
    if groups:  # without ETags, only one reply is surely of one version
        await fetch([member for group in groups for member in group])
    return results


def _fetch_all(
    fetch: Callable[[list[int]], Coroutine[Any, Any, T]], groups: list[list[int]], on_loop: bool
) -> list[T]:
    if on_loop:
        return fetch_all_on_loop(fetch, groups, download.PARTS_AT_ONCE)
    return fetch_all(lambda group: block_on(fetch(group)), groups, download.PARTS_AT_ONCE)


def merged(
    spans: Sequence[tuple[int, int]], largest_gap: int, largest_request: int
) -> list[list[int]]:
    """The numbers of the spans that each request serves."""
    groups: list[list[int]] = []
    first = reach = 0
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[number]
        if start >= end:
            continue
        is_near = start - reach <= largest_gap and end - first <= largest_request
        if groups and (start < reach or is_near):
            groups[-1].append(number)
            reach = max(reach, end)
        else:
            groups.append([number])
            first, reach = start, end
    return groups


def _check_one_version(context: Context, answers: list[tuple[int, Version]]) -> None:
    """No request waits for a first one to learn the version, so it is checked afterwards."""
    versions = [version for start, version in answers if start < version.size]
    beyond_the_end = [start for start, version in answers if start >= version.size]
    if any(
        version[:2] != versions[0][:2] or any(start < version.size for start in beyond_the_end)
        for version in versions
    ):
        raise context.error(ObjectChangedError, _REPLACED)
