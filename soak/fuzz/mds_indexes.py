"""The index.json of an MDS dataset."""

import json
import posixpath

from safeclient import InvalidArgumentError
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.mds import Mds

_SHARD = {
    "column_encodings": ["int", "ndarray:uint8:2,3", "str"],
    "column_names": ["a", "b", "c"],
    "column_sizes": [8, 6, None],
    "compression": None,
    "format": "mds",
    "raw_data": {"basename": "part/shard.0.mds", "bytes": 9000, "hashes": {"md5": "00"}},
    "samples": 100,
    "version": 2,
    "zip_data": None,
}
_PACKED = {"compression": "zstd:3", "zip_data": {"basename": "a.zstd", "bytes": 9, "hashes": {}}}


def seeds():
    for shards in [_SHARD], [{**_SHARD, **_PACKED}, _SHARD]:
        yield json.dumps({"shards": shards, "version": 2}).encode()


def check(data):
    try:
        shards = Mds().shards_in(data, lambda total: max(total // 100, 1), lambda name: True)
    except (Damaged, InvalidArgumentError):
        return False
    for name, size, layout in shards:
        assert posixpath.normpath(posixpath.join("/folder", name)).startswith("/folder/")
        assert all(type(each) is int and 0 <= each < 2**63 for each in (size, *layout.samples))
        Mds().decoder(json.loads(json.dumps(layout.details)))
    return True
