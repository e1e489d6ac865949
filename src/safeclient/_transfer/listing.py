"""Listing a wide prefix in parallel, and in order.

Each page names the next, so one listing cannot be hurried. But a listing can start after any key.
The keys seen so far say how densely keys lie, and what is left is cut into ranges of a few pages
each. A wrong guess costs requests and never a key: the ranges always cover all that is left.

That holds only for a server that lists in the order of keys. So each range must be in order, and
begin with the entry that the one before it ended at. If one does not, the rest is listed serially.
"""

import bisect
import functools
import itertools
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safeclient._backends.base import Context, ObjectInfo
from safeclient._look_ahead.window import fetch_all

PAGE = 1000
_RANGES_AT_ONCE = 16
_PAGES_WANTED, _MOST_PAGES = 3, 5  # in a range
_PLACES_BEFORE, _PLACES_AFTER = 6, 3  # around the first character in which keys differ
_ALPHABETS = (
    string.digits,
    string.digits + "abcdef",
    string.digits + "ABCDEF",
    string.ascii_lowercase,
    string.digits + string.ascii_lowercase,
    string.digits + string.ascii_uppercase + string.ascii_lowercase,
)

_NewContext = Callable[[], Context]
_Range = tuple[str, str | None]  # after the first, up to and with the second


class _Part(NamedTuple):
    objects: list[ObjectInfo]
    following: str | None  # the entry after them: "" at the listing's end, and None if not read


class _OutOfStep(Exception):
    """The server lists in an order of its own, or an object has come or gone between two ranges."""


def list_in_parallel(new_context: _NewContext) -> Iterator[ObjectInfo]:
    """What the backend's recursive `list` gives."""
    backend, prefix = new_context().backend, new_context().url
    listing, urls = backend.list(new_context), []
    for each in itertools.islice(listing, 2 * PAGE):
        urls.append(each.url)
        yield each
    is_wide = len(urls) == 2 * PAGE and backend.lists_in_order(prefix) and urls == sorted(urls)
    if not is_wide or backend.list_after(new_context, urls[-1]) is None:
        yield from listing
        return
    last, expected = urls[-1], None
    try:
        for objects, following in _rest(new_context, urls, None):
            if expected not in {None, objects[0].url if objects else following}:
                raise _OutOfStep
            yield from objects
            last, expected = objects[-1].url if objects else last, following
    except _OutOfStep:
        yield from _after(new_context, last)


def _after(new_context: _NewContext, url: str) -> Iterator[ObjectInfo]:
    listing = new_context().backend.list_after(new_context, url)
    assert listing is not None, "the store has skipped ahead before"
    return itertools.dropwhile(lambda each: each.url == url, listing)


def _rest(new_context: _NewContext, seen: list[str], end: str | None) -> Iterator[_Part]:
    """From after the last of `seen`, up to and with `end`."""
    count, seen = len(seen), [*seen[::50], seen[-1]]
    while True:
        cuts = _cuts(seen, count, len(str(new_context().url)))
        wanted = min(count // PAGE * 2, _RANGES_AT_ONCE - 1)
        starts = [seen[-1], *(c for c in itertools.islice(cuts, wanted) if end is None or c < end)]
        ranges = list(zip(starts, [*starts[1:], end], strict=True))
        parts = fetch_all(functools.partial(_read, new_context), ranges, _RANGES_AT_ONCE)
        for (_, last), part in zip(ranges, parts, strict=True):
            yield part
            urls = [each.url for each in part.objects]
            count += len(urls)
            seen += urls[::500] + urls[-1:]
            if last == end and part.following is not None:
                return
            if last != end and part.following is None:
                for further in _rest(new_context, urls, last):
                    count += len(further.objects)
                    yield further
        seen = [*seen[:: len(seen) // 100 + 1], seen[-1]]


def _read(new_context: _NewContext, wanted: _Range) -> _Part:
    """The range's objects, or its first `_MOST_PAGES` pages."""
    (previous, last), objects = wanted, list[ObjectInfo]()
    for each in _after(new_context, previous):
        if each.url <= previous:
            raise _OutOfStep
        if last is not None and each.url > last:
            return _Part(objects, each.url)
        objects.append(each)
        previous = each.url
        if len(objects) == _MOST_PAGES * PAGE:
            return _Part(objects, None)
    return _Part(objects, "")


def _cuts(seen: list[str], count: int, fixed: int) -> Iterator[str]:
    """Rising URLs beyond `seen`, which is a sample of `count`. They keep `fixed` characters.

    The characters around the first that varies are read as a number, which goes on at its pace.
    """
    first, last = seen[0], seen[-1]
    varying = sum(itertools.takewhile(bool, map(str.__eq__, first, last)))
    used = {c for url in seen for c in url[varying:][:_PLACES_AFTER] if c.isalnum()}
    alphabet = next((each for each in _ALPHABETS if used <= set(each)), "".join(sorted(used)))
    places = [at for at in range(fixed, len(last)) if last[at] in alphabet]
    middle, base = bisect.bisect_left(places, varying), len(alphabet)
    places = places[max(middle - _PLACES_BEFORE, 0) : middle + _PLACES_AFTER]

    def number(url: str) -> int:
        digits = (min(bisect.bisect_left(alphabet, url[at : at + 1]), base - 1) for at in places)
        return functools.reduce(lambda value, digit: value * base + digit, digits, 0)

    step = max((number(last) - number(first)) * _PAGES_WANTED * PAGE // count, 1)
    for value in range(number(last) + step, base ** len(places), step):
        cut = list(last[: places[-1] + 1])
        for at in reversed(places):
            value, digit = divmod(value, base)
            cut[at] = alphabet[digit]
        yield "".join(cut)
