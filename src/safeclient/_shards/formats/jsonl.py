"""JSON Lines. A record is a line as it is, with any blank lines before it."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from safeclient._shards.formats.base import (
    Block,
    Damaged,
    Format,
    Integers,
    Layout,
    Records,
    ShardFile,
)
from safeclient._shards.formats.codecs import unpacked
from safeclient._shards.formats.columns import check_columns
from safeclient._shards.formats.cutting import Cutter
from safeclient._shards.formats.json_values import BLANK, json_parser
from safeclient._shards.formats.streams import Reader, download, peek

LONGEST_LINE = 256 * 2**20
_NEWLINE, _BRACE = b"\n{"
_ADVICE = "JSON Lines has one object on each line"


class JsonLines(Format):
    name = "jsonl"
    layout_key = "jsonl 1"
    records_key = "jsonl 1"
    scans_whole_shards = True

    def __init__(self, columns: Iterable[str] | None = None) -> None:
        self.columns = check_columns(columns)

    def scan(self, file: ShardFile, block_size: int) -> Layout:
        with download(file, 0, file.size) as pieces:
            codec, contents = unpacked(pieces)
            cutter = Cutter(None if codec else block_size)
            position, has_samples = 0, False
            for text in _whole_lines(_with_checked_start(contents)):
                ends = _ends_of_samples(text)
                if len(ends) and not has_samples:
                    _check_first_line(text[: ends[0]])
                    has_samples = True
                if len(ends) and not text.endswith(b"\n"):
                    _check_last_line(text)
                cutter.add(ends + position)
                position += len(text)
        return cutter.layout(position)

    def load(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        end = file.size if block.end is None else block.end
        if not 0 <= block.start < end <= file.size:
            raise Damaged(f"it has no bytes {block.start:,} to {end:,}, where its index has lines")
        with download(file, max(block.start - 1, 0), end) as pieces:
            if block.start:
                reader = Reader(pieces, block.start - 1)
                if reader.read(1) != b"\n":
                    raise Damaged(f"no line starts at byte {block.start:,}, as its index says")
                contents = reader.rest()
            else:
                _, contents = unpacked(pieces)
            written = 0
            for text in _whole_lines(contents):
                if block.end is not None and not text.endswith(b"\n"):
                    raise Damaged(f"no line ends at byte {end:,}, as its index says")
                ends = _ends_of_samples(text)
                if len(ends):
                    records.write(memoryview(text)[: ends[-1]])
                    records.end_at(ends + written)
                    written += int(ends[-1])

    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        parse, columns = json_parser(), self.columns

        def decode(record: bytes) -> dict[str, Any]:
            try:
                sample = parse(record)
            except ValueError as error:
                raise ValueError(f"the line {_shown(record)} is {error}") from None
            if type(sample) is not dict:
                raise ValueError(f"the line {_shown(record)} is not an object")
            if columns is None:
                return sample
            return {name: sample[name] for name in columns if name in sample}

        return decode


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Runs of whole lines. A last line that has no newline comes alone."""
    parts: list[bytes | memoryview] = []
    waiting = 0
    for piece in pieces:
        end = piece.rfind(b"\n") + 1
        if end:
            yield b"".join([*parts, memoryview(piece)[:end]])
            parts, waiting = [], 0
        parts.append(piece[end:])
        waiting += len(piece) - end
        if waiting > LONGEST_LINE:
            raise Damaged(f"it has a line of more than {LONGEST_LINE >> 20} MiB. {_ADVICE}")
    if waiting:
        yield b"".join(parts)


def _ends_of_samples(text: bytes) -> Integers:
    """Where each line that is not blank ends."""
    codes = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(codes == _NEWLINE) + 1
    if not len(ends):
        ends = np.array([len(text)])
    starts = np.concatenate(([0], ends[:-1]))
    is_sample = codes[starts] == _BRACE
    if is_sample.all():
        return ends
    # No line is looked at in Python for being empty, since a file may have any number of those.
    for line in np.flatnonzero(~is_sample & (codes[starts] != _NEWLINE)).tolist():
        is_sample[line] = bool(text[starts[line] : ends[line]].strip(BLANK))
    samples: Integers = ends[is_sample]
    return samples


def _with_checked_start(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Refuse another kind of file before its first line, which may be all of it, is in memory."""
    start, pieces = peek(pieces, 64)
    if json.detect_encoding(start).startswith(("utf-16", "utf-32")) and start.strip(b"\0"):
        raise Damaged("it is UTF-16 or UTF-32 text, and JSON Lines is UTF-8: `iconv` converts it")
    if start.lstrip(BLANK).startswith(b"["):
        raise Damaged(f"it starts with a JSON array. {_ADVICE}: `jq -c '.[]'` converts an array")
    return pieces


def _check_first_line(line: bytes) -> None:
    """A later line that is bad is one bad sample. The first tells what kind of file this is."""
    line = line.lstrip(BLANK).rstrip()
    try:
        sample = json_parser()(line)
    except ValueError as error:
        if b"}\r" in line:
            raise Damaged("its lines end with CR alone. JSON Lines needs LF or CRLF") from None
        if line.startswith(b"{") and line.endswith((b"{", b"[", b",")):
            raise Damaged(
                f"it is JSON that is spread over several lines. {_ADVICE}: `jq -c .` converts it"
            ) from None
        raise Damaged(f"its first line, {_shown(line)}, is {error}. {_ADVICE}") from None
    if not isinstance(sample, dict):
        raise Damaged(f"its first line, {_shown(line)}, is not an object. {_ADVICE}")


def _check_last_line(line: bytes) -> None:
    try:
        json_parser()(line)
    except ValueError as error:
        raise Damaged(f"it is cut short: its last line has no newline, and is {error}") from None


def _shown(line: bytes) -> str:
    line = line.strip()
    text = line[:40].decode(errors="replace")
    return repr(text + "..." if len(line) > 40 else text)
