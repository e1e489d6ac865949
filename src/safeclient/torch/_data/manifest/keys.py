"""Telling a sample's row from a title, a comment, a second header or a total.

Nothing is dropped on the strength of this but what stands above the table. A doubtful row within
the table is an error.
"""

import re
from collections.abc import Iterator

from safeclient.torch._data.manifest.table import BadManifest, Layout, Row, quoted_for_message

_EXTENSION = re.compile(r"[^\s.]\.\d?[A-Za-z]\w{0,7}\Z")
_PATH = re.compile(r"[A-Za-z][\w+.-]*://.*|[^\s/\\]*[/\\]\S+")
_SUMMARY = re.compile(
    r"(.*\s)?((sub-?)?totals?|sum|summe|gesamt(ergebnis|summe)?|totale|totaal|average|合计|合計|итого)"
    r"([\s:(].*)?",
    re.IGNORECASE,
)


def looks_like_a_key(text: str) -> bool:
    return bool(_EXTENSION.search(text[-16:]) or _PATH.fullmatch(text))


def is_comment(cell: str) -> bool:
    """A key such as `#1.jpg` is none."""
    text = cell.lstrip("#/")
    is_marked = cell.startswith(("#", "//"))
    return is_marked and (text[:1].isspace() or not looks_like_a_key(text))


def not_a_sample(line: int, key: str, what: str) -> BadManifest:
    return BadManifest(
        f"{quoted_for_message(key)} looks like {what}. Remove the row, or pass skip_lines=[{line}]."
        " If it is an object's key, write ./ before it",
        line,
    )


def only_samples(rows: Iterator[Row], layout: Layout, has_header: bool) -> Iterator[Row]:
    """The same rows, or an error at one that is probably no sample."""
    count = bare_words = 0
    odd_one: Row | None = None
    for row in rows:
        count += 1
        key = row[1]
        if isinstance(key, str) and key:
            if key[0] == "#" and is_comment(key):
                raise not_a_sample(row[0], key, "a comment")
            is_plainly_a_key = " " not in key and ("." in key or "/" in key)
            if not (is_plainly_a_key or key.startswith("./") or looks_like_a_key(key)):
                _check_bare_word(row[0], key, layout)
                bare_words += 1
                odd_one, odd_place = row, count
        yield row
    # Totals and footers come in any language, but they stand last, and titles first.
    if odd_one and bare_words == 1 and count > 2:
        if odd_place == count:
            raise not_a_sample(odd_one[0], odd_one[1], "a total or a footer, unlike the other keys")
        if odd_place == 1 and not has_header:
            raise not_a_sample(odd_one[0], odd_one[1], "a title or a header, unlike the other keys")


def _check_bare_word(line: int, key: str, layout: Layout) -> None:
    if "/" not in key and _SUMMARY.fullmatch(key[:200]):
        raise not_a_sample(line, key, "a total")
    if layout.names_the_urls(key):
        raise not_a_sample(line, key, "a second header")
