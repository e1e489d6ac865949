import pickle
import subprocess
import sys

import pytest

from safeclient import InvalidArgumentError
from safeclient._shards.formats.names import format_of, new_format
from safeclient._shards.formats.tokens import Tokens

NAMES = {
    "tar": ["a.tar", "A.TAR.GZ", "a.tgz", "a.b/c.tar.zst", "https://host/a.tar?download=1.x"],
    "parquet": ["a.parquet", "part-0.snappy.parquet", "a.gz.parquet", "what?.parquet"],
    "jsonl": ["a.jsonl", "a.ndjson", "a.json.gz", "a.jsonl.zstd", "a.json.zst", "a.jsonl.xz"],
    "mds": ["shard.00000.mds", "shard.00000.mds.zstd", "shard.00000.mds.br"],
    None: ["index.json", "a.bin", "a.npy", "tar", "a.gz", "a.tar/b", "a.tar.idx", "a.parquet.crc"],
}


def test_the_format_of_a_name():
    for format, names in NAMES.items():
        assert [format_of(name) for name in names] == [format] * len(names)


@pytest.mark.parametrize("name", ["mds", "tar", "parquet", "jsonl"])
def test_a_format_is_made_by_name_and_pickles(name):
    format = new_format(name, {"b", "a"}, None, False)
    copy = pickle.loads(pickle.dumps(format))
    assert (copy.name, copy.columns, copy.records_key) == (name, ("a", "b"), format.records_key)
    assert copy.layout_key == new_format(name, None, None, False).layout_key


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["csv"], "format must be"),
        ([Tokens], r"Tokens\(dtype, length\)"),
        ([Tokens("uint16", 8), ["a"]], "columns does not apply"),
        (["tar", "jpg"], "a list of names, not str"),
        (["tar", [1]], "a str, not int"),
        (["parquet", []], "columns is empty"),
        (["tar", None, "md5"], "validate_hash is only for MDS"),
        (["jsonl", None, None, True], "allow_unsafe_types is only for MDS"),
        (["mds", None, True], "validate_hash must be None or one of"),
        (["mds", None, None, "no"], "True or False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        new_format(*arguments)


def test_no_optional_library_is_imported_unasked():
    code = "import sys, safeclient._shards.formats.names; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "streaming", "pyarrow", "PIL", "msgspec", "cramjam", "xxhash"}
