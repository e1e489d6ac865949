"""An MDS shard with a column of each kind, read without its index."""

import gzip
import itertools
import json
import struct

from safeclient._shards.formats.mds import Mds
from soak.fuzz._shards import samples_of

IS_TEXT = False
_IMAGE = struct.pack("<III", 2, 1, 1) + b"Lab"
_VALUES = {
    "int": bytes(8),
    "float16": bytes(2),
    "str": "é".encode(),
    "str_decimal": b"1.5",
    "json": b'{"a": [1]}',
    "ndarray": bytes([16, 2 << 2, 1, 2]) + b"abcd",
    "ndarray:uint8:1,2": b"ab",
    "pil": _IMAGE,
    "list[pil]": struct.pack("<III", 0, 1, len(_IMAGE)) + _IMAGE,
}


def seeds():
    for encoding, value in _VALUES.items():
        columns = {
            "column_names": ["a", "b"],
            "column_encodings": [encoding, "uint8"],
            "column_sizes": [None, 1],
        }
        settings = json.dumps({"format": "mds", "version": 2, **columns}).encode()
        sample = struct.pack("<I", len(value)) + value + b"\7"
        offsets = itertools.accumulate([len(sample)] * 3, initial=20 + len(settings))
        shard = struct.pack("<5I", 3, *offsets) + settings + sample * 3
        yield shard
    yield gzip.compress(shard)


def check(data):
    return samples_of(Mds(), data) is not None
