import gzip
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeclient._shards.formats import json_values, jsonl, libraries
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.jsonl import JsonLines
from tests.shards.formats.memory import MemoryFile, blocks_of, load, read, records_of

BOM = b"\xef\xbb\xbf"
ROWS = [{"id": n, "text": "é\u2028\x85\n" + "x" * (n * 7 % 90)} for n in range(60)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
PLAIN = b"\n".join(LINES) + b"\n"
FORMS = {
    "plain": PLAIN,
    "crlf": b"\r\n".join(LINES) + b"\r\n",
    "no last newline": PLAIN[:-1],
    "bom": BOM + PLAIN,
    "bom and a blank line": BOM + b"\r\n" + PLAIN,
    "joined files with boms": b"".join(BOM + line + b"\n" for line in LINES),
    "blank lines": b"\n\n" + b"\n \t\r\n\n".join(LINES) + b"\n\n  ",
    "indented": b"".join(b"  " + line + b" \n" for line in LINES),
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_samples(form):
    for block_size in 1, 500, 2**20:
        assert read(JsonLines(), FORMS[form], block_size) == ROWS
    assert read(JsonLines(), gzip.compress(FORMS[form]), 500) == ROWS


def test_a_compressed_shard_is_one_block_and_counts_its_plain_size():
    layout = JsonLines().scan(MemoryFile(gzip.compress(PLAIN)), 100)
    assert layout == ([60], [0], len(PLAIN), None)


def test_the_layout_does_not_depend_on_the_pieces():
    data = FORMS["blank lines"]
    layouts = [JsonLines().scan(MemoryFile(data, piece_size=n), 500) for n in (1, 77, 10**6)]
    assert layouts[0] == layouts[1] == layouts[2]
    assert len(layouts[0].samples) > 5


def test_a_block_is_one_request():
    file = MemoryFile(PLAIN)
    layout = JsonLines().scan(file, 500)
    file.requests.clear()
    records_of(JsonLines(), file, layout)
    assert len(file.requests) == len(layout.samples)
    assert file.downloaded < len(PLAIN) + len(layout.samples)


@pytest.mark.parametrize("data", [b"", b"\n", BOM, b" \r\n ", gzip.compress(b"", mtime=0)])
def test_an_empty_shard_has_no_blocks(data):
    assert JsonLines().scan(MemoryFile(data), 100).samples == []


def test_columns_that_a_line_lacks_are_left_out():
    data = b'{"a": 1, "b": 2, "c": 3}\n{"b": 4}\n'
    assert read(JsonLines(["b", "a"]), data) == [{"b": 2, "a": 1}, {"b": 4}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PLAIN.decode().encode("utf-16"), "UTF-16"),
        (PLAIN.decode().encode("utf-16-be"), "UTF-16"),
        (gzip.compress(PLAIN.decode().encode("utf-32")), "UTF-32"),
        (json.dumps(ROWS).encode(), "JSON array"),
        (BOM + json.dumps(ROWS, indent=2).encode(), "JSON array"),
        (json.dumps(ROWS[0], indent=2).encode(), "several lines"),
        (b"\r".join(LINES), "CR alone"),
        ('{"a": "é"}\n'.encode("latin-1"), "not UTF-8"),
        (b"id,text\n1,a\n", "first line, 'id,text', is not valid JSON"),
        (b"1\n2\n", "not an object"),
        (PLAIN[:-5], "cut short"),
        (gzip.compress(PLAIN)[:-5], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_json_lines_is_named(data, message):
    with pytest.raises(Damaged, match=message):
        JsonLines().scan(MemoryFile(data), 500)


def test_an_endless_line_is_not_kept(monkeypatch):
    monkeypatch.setattr(jsonl, "LONGEST_LINE", 5000)
    with pytest.raises(Damaged, match="a line of more than"):
        read(JsonLines(), b'{"a": "' + b"x" * 9000)


@pytest.mark.parametrize(
    "line", [b"{bad", b"[1]", b"{} {}", b'{"a": "\xff"}', b"[" * 10**5], ids=range(5)
)
def test_a_bad_line_is_one_bad_sample(line):
    file, format = MemoryFile(b"{}\n" + line + b"\n{}\n"), JsonLines()
    first, bad, last = records_of(format, file, format.scan(file, 100))
    decode = format.decoder(None)
    assert decode(first) == decode(last) == {}
    with pytest.raises(ValueError, match="the line"):
        decode(bad)


def test_a_block_that_is_not_where_the_index_says():
    file = MemoryFile(PLAIN)
    block = list(blocks_of(JsonLines().scan(file, 500)))[1]
    for wrong in {"start": block.start + 1}, {"end": block.end - 1}, {"end": 10**9}:
        with pytest.raises(Damaged, match="its index"):
            load(JsonLines(), file, None, block._replace(**wrong))


@settings(max_examples=60)
@given(st.lists(VALUES, max_size=5), st.booleans(), st.integers(1, 200), st.integers(1, 50))
def test_values_are_those_of_the_json_module(values, is_ascii, block_size, piece_size):
    lines = [json.dumps({"v": value}, ensure_ascii=is_ascii) for value in values]
    file = MemoryFile("\n".join(lines).encode(), piece_size=piece_size)
    assert repr(read(JsonLines(), file, block_size)) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize("has_msgspec", [True, False])
def test_what_only_python_writes(has_msgspec, monkeypatch):
    line = rb'{"a": NaN, "b": "\ud83d", "c": 1e999, "d": 123456789012345678901234567890}'
    if not has_msgspec:
        libraries.library.cache_clear()
        monkeypatch.setitem(sys.modules, "msgspec", None)
    assert repr(json_values.json_parser.__wrapped__()(line)) == repr(json.loads(line))
