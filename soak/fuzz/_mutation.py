"""Changes that keep a text's syntax. Those of single bytes seldom get past a JSON parser."""

import random
import re

import atheris

_NUMBERS = b"0 -1 1 0.5 1e-320 1e18 1e308 1e999 NaN 65 99999 4294967296 9223372036854775808".split()
_NUMBERS += [b"9" * 30, b"9" * 400, b"9" * 4400, "²".encode(), "٣".encode()]
_VALUES = [
    *_NUMBERS,
    *rb'null true "" "x" "\ud800" "\u0000" [] [[]] {} {"":0}'.split(),
    b"[" * 2000,
]
_WORDS = b"% %00 %ff %2F + .. / ? # @ : [ ] \\ \xff \xed\xa0\x80 &#13; &#0; &amp; &x; ]]>".split()
_WORDS += [b"", b" ", b"\0", b"\r", b"\n", b"<a/>", b"<!--a-->", b"<?a?>", b"&#%s;" % (b"9" * 4400)]
_SCALAR = rb'(?:"[^"\n]*"|[\w.-]+|\[[^][\n]*\]|\{[^{}\n]*\})'
_LEAF = re.compile(rb"<(\w+)>[^<]*</\1>")
# What to find, and what to put there. None stands for another of the same text's.
_EDITS = [
    (re.compile(pattern), replacements)
    for pattern, replacements in [
        (rb"\d+", _NUMBERS),
        (rb"(?<=[:,\[]) ?" + _SCALAR, _VALUES),
        (rb'"\w+": ?' + _SCALAR + b", ?", [b""]),
        (rb"\w+", _WORDS),
        (rb"\b", _WORDS),
        (rb"\w+", None),
        (rb".*\n", [b""]),
        (rb".*\n", None),
        (rb"(?=>)", [b" ", b' a="b"', b"/"]),
        (rb"(?<=>)[^<]+", _WORDS),
        (rb"<(\w+)>.*?</\1>", [b""]),
        (_LEAF, [b""]),
        (_LEAF, None),
    ]
]


def mutator(is_text):
    def mutate(data, longest, seed):
        chance = random.Random(seed)
        if is_text and not seed % 16 and len(leaves := list(_LEAF.finditer(data))) > 1:
            (a, b), (c, d) = sorted(leaf.span() for leaf in chance.sample(leaves, 2))
            return data[:a] + data[c:d] + data[b:c] + data[a:b] + data[d:]
        for pattern, replacements in chance.sample(_EDITS, 3) if is_text and seed % 3 else ():
            if matches := list(pattern.finditer(data)):
                start, end = chance.choice(matches).span()
                new = chance.choice(replacements or [match[0] for match in matches])
                return (data[:start] + new + data[end:])[:longest]
        return atheris.Mutate(data, longest)

    return mutate
