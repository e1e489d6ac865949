"""A shard and its records in memory, and the reading of a whole shard through a format."""

import itertools
import json

from safeclient._shards.formats.base import Block, Damaged


class MemoryFile:
    def __init__(self, data, url="s3://bucket/shard", piece_size=1000, others=None):
        self.data, self.url, self.size = bytes(data), url, len(data)
        self.piece_size = piece_size
        self.others = others or {}
        self.requests = []
        self.open_replies = 0

    def read(self, start, end):
        assert 0 <= start < end <= self.size
        self.requests.append((start, end))
        return self.data[start:end]

    def pieces(self, start, end):
        data = self.read(start, end)
        self.open_replies += 1
        try:
            for at in range(0, len(data), self.piece_size):
                yield data[at : at + self.piece_size]
        finally:
            self.open_replies -= 1

    def beside(self, suffix):
        return MemoryFile(self.others[suffix]) if suffix in self.others else None

    @property
    def downloaded(self):
        return sum(end - start for start, end in self.requests)


class MemoryRecords:
    def __init__(self, expected):
        self.expected = expected
        self.data = bytearray()
        self.ends = []

    def add(self, record):
        self.write(record)
        self.end_at([len(self.data)])

    def write(self, data):
        self.data += data

    def end_at(self, ends):
        self.ends.extend(map(int, ends))
        if len(self.ends) > self.expected:
            raise Damaged("too many records")

    def finish(self):
        if len(self.ends) != self.expected:
            raise Damaged("too few records")
        assert self.ends == sorted(self.ends) and self.ends[-1] == len(self.data)
        return [bytes(self.data[start:end]) for start, end in itertools.pairwise([0, *self.ends])]


def blocks_of(layout):
    assert len(layout.samples) == len(layout.starts)
    assert all(type(count) is int and count > 0 for count in layout.samples)
    first, total = 0, sum(layout.samples)
    for count, start, end in zip(
        layout.samples, layout.starts, [*layout.starts[1:], None], strict=False
    ):
        yield Block(first, count, start, end, total)
        first += count


def load(format, file, details, block):
    records = MemoryRecords(block.samples)
    try:
        format.load(file, details, block, records)
    finally:
        assert file.open_replies == 0
    return records.finish()


def records_of(format, file, layout):
    details = json.loads(json.dumps(layout.details))
    blocks = list(blocks_of(layout))
    if format.reads_whole_shards and blocks:
        total = sum(layout.samples)
        blocks = [Block(0, total, layout.starts[0], None, total)]
    return [record for block in blocks for record in load(format, file, details, block)]


def read(format, file, block_size=2**20, layout=None):
    if not isinstance(file, MemoryFile):
        file = MemoryFile(file)
    if layout is None:
        layout = format.scan(file, block_size)
    decode = format.decoder(json.loads(json.dumps(layout.details)))
    return [decode(record) for record in records_of(format, file, layout)]


def changed(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def flipped(data, at):
    return changed(data, at, bytes([data[at] ^ 0x55]))
