import contextlib
import json
import pickle
import struct
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeclient import InvalidArgumentError
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.mds import Mds
from safeclient._shards.formats.mds_encodings import decoder_of
from tests.shards.formats.memory import MemoryFile, changed, flipped, read, records_of

streaming = pytest.importorskip("streaming")
encodings = pytest.importorskip("streaming.base.format.mds.encodings")
Image = pytest.importorskip("PIL.Image")

COLUMNS = {"id": "int", "text": "str", "data": "bytes"}
ROWS = [{"id": n, "text": "é" * n, "data": bytes([n]) * (n * 13 % 200)} for n in range(50)]
PICTURE = Image.frombytes("RGB", (5, 3), bytes(range(45)))
JPEG = encodings.mds_encode("jpeg", PICTURE)
NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
VALUES = {
    **dict.fromkeys(NUMBERS, (0, 127)),
    **dict.fromkeys(["float16", "float32", "float64"], (-1.5, float("inf"))),
    "bytes": (b"", b"\0\xff"),
    "str": ("", "é\U0001f600"),
    "int": (-(2**63), 7),
    "str_int": (-(10**30), 0),
    "str_float": (1e-300, float("nan")),
    "str_decimal": (Decimal("1.10"), Decimal("-1E+30")),
    "json": ({"a": [1, None, 2**70]}, float("nan")),
    "pkl": ({1, 2}, None),
    "ndarray": (np.ones((2, 300), "float16"), np.arange(70_000, dtype="int32")),
    "ndarray:uint16": (np.ones((1, 2, 3), "uint16"), np.arange(3, dtype="uint16")),
    "ndarray:float64:2,3": (np.ones((2, 3)), np.zeros((2, 3))),
    "pil": (PICTURE, PICTURE.convert("1")),
    "jpeg": (PICTURE, PICTURE.convert("L")),
    "png": (PICTURE, PICTURE.convert("RGBA")),
    "jpeg_array": ([JPEG], [JPEG, JPEG]),
    "jpegarray": ([JPEG], [JPEG, JPEG]),
    "list[pil]": ([], [PICTURE.convert("F"), PICTURE.convert("I;16")]),
    "list[jpeg]": ([], [PICTURE, PICTURE]),
    "list[png]": ([], [PICTURE, PICTURE]),
}


def write(folder, columns=COLUMNS, rows=ROWS, **options):
    with streaming.MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)
    return folder


def shards_of(folder, format, block_size=2**20):
    index = (folder / "index.json").read_bytes()
    return format.shards_in(index, lambda _: block_size, lambda name: (folder / name).exists())


def ours(folder, format, block_size=2**20):
    samples = []
    for name, size, layout in shards_of(folder, format, block_size):
        file = MemoryFile((folder / name).read_bytes())
        assert file.size == size
        samples += read(format, file, layout=layout)
    return samples


def comparable(value):
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plain"), hashes=["sha1", "xxh64"])


def test_every_encoding_gives_what_streaming_gives(tmp_path):
    assert encodings.get_mds_encodings() <= set(VALUES)
    rows = [{name: values[n] for name, values in VALUES.items()} for n in range(2)]
    write(tmp_path, {name: name for name in VALUES}, rows)
    expected = streaming.LocalDataset(str(tmp_path))
    samples = ours(tmp_path, Mds(allow_unsafe_types=True), 1)
    for number, sample in enumerate(samples):
        assert list(sample) == list(expected[number])
        for name, value in expected[number].items():
            assert comparable(sample[name]) == comparable(value), name
    assert samples[1]["ndarray"].flags.writeable and samples[1]["ndarray"].flags.aligned


@pytest.mark.parametrize("compression", [None, "br:2", "bz2", "gz:1", "snappy", "zstd:7"])
def test_every_codec_with_and_without_the_index(compression, tmp_path):
    write(tmp_path, compression=compression, size_limit=3000, hashes=["md5"])
    for block_size in 1, 700, 2**20:
        assert ours(tmp_path, Mds(), block_size) == ROWS
    assert ours(tmp_path, Mds(validate_hash="md5"), 700) == ROWS
    for name, _, layout in shards_of(tmp_path, Mds(), 700):
        assert len(layout.samples) == 1 or not compression
        scanned = Mds().scan(MemoryFile((tmp_path / name).read_bytes(), name), 700)
        del layout.details["hashes"]
        assert scanned == layout


def test_a_folder_that_holds_only_the_decompressed_files(tmp_path):
    write(tmp_path, compression="gz", hashes=["sha1"])
    packed = tmp_path / "shard.00000.mds.gz"
    raw = streaming.base.compression.decompress("gz", packed.read_bytes())
    packed.unlink()
    assert shards_of(tmp_path, Mds())[0][0] == packed.name  # the file to report as missing
    packed.with_suffix("").write_bytes(raw)
    assert ours(tmp_path, Mds(), 700) == ours(tmp_path, Mds(validate_hash="sha1")) == ROWS


def test_a_merged_index_with_differing_columns(tmp_path):
    write(tmp_path / "a", compression="zstd")
    write(tmp_path / "b", {"id": "uint8"}, [{"id": 9}])
    indexes = [str(tmp_path / part / "index.json") for part in "ab"]
    streaming.base.util.merge_index(indexes, str(tmp_path), keep_local=True)
    assert ours(tmp_path, Mds()) == [*ROWS, {"id": 9}]
    assert ours(tmp_path, Mds(["id"])) == [{"id": n} for n in (*range(50), 9)]
    with pytest.raises(InvalidArgumentError, match=r"no column 'text'\. It has: 'id'"):
        shards_of(tmp_path, Mds(["text"]))


def test_shards_share_their_details_and_options_change_no_layout(plain, tmp_path):
    shards = shards_of(write(tmp_path, size_limit=2000), Mds())
    assert len({json.dumps(layout.details) for _, _, layout in shards}) == 1 < len(shards)
    format = pickle.loads(pickle.dumps(Mds(["id"], "sha1", True)))
    assert shards_of(plain, format, 700) == shards_of(plain, Mds(), 700)
    assert format.reads_whole_shards and format.records_key != Mds().records_key


@pytest.mark.parametrize(("block_size", "requests_each"), [(700, 2), (2**20, 1)])
def test_requests_for_a_block(plain, block_size, requests_each):
    [(name, size, layout)] = shards_of(plain, Mds(), block_size)
    file = MemoryFile((plain / name).read_bytes())
    records_of(Mds(), file, layout)
    assert len(file.requests) == requests_each * len(layout.samples)
    assert file.downloaded <= size


def test_pickles_need_consent_unless_they_are_left_out(tmp_path):
    write(tmp_path, {"id": "int", "thing": "pkl"}, [{"id": 1, "thing": {2}}])
    [(_, _, layout)] = shards_of(tmp_path, Mds(allow_unsafe_types=True))
    for refused in lambda: shards_of(tmp_path, Mds()), lambda: Mds().decoder(layout.details):
        with pytest.raises(InvalidArgumentError, match=r"'thing'.*allow_unsafe_types=True"):
            refused()
    assert ours(tmp_path, Mds(["id"])) == [{"id": 1}]


@pytest.mark.parametrize("algorithm", ["sha1", "xxh64"])
def test_a_hash_finds_a_changed_value(plain, algorithm):
    format = Mds(validate_hash=algorithm)
    [(name, _, layout)] = shards_of(plain, format)
    with pytest.raises(Damaged, match=f"its {algorithm} hash is"):
        read(format, flipped((plain / name).read_bytes(), -200), layout=layout)


def test_a_hash_that_the_index_lacks(plain):
    with pytest.raises(InvalidArgumentError, match="sha1, xxh64"):
        shards_of(plain, Mds(validate_hash="md5"))
    with pytest.raises(InvalidArgumentError, match="name the folder"):
        Mds(validate_hash="md5").scan(MemoryFile(b""), 1)


@pytest.mark.parametrize("writer", ["JSONWriter", "CSVWriter", "TSVWriter"])
def test_streamings_other_formats_are_refused_by_name(writer, tmp_path):
    with getattr(streaming, writer)(out=str(tmp_path), columns={"id": "int"}) as out:
        out.write({"id": 1})
    with pytest.raises(InvalidArgumentError, match=f"'{writer[:-6].lower()}' format"):
        shards_of(tmp_path, Mds())


def with_entry(plain, **fields):
    index = json.loads((plain / "index.json").read_bytes())
    index["shards"][0].update(fields)
    return Mds().shards_in(json.dumps(index).encode(), lambda _: 700, lambda _: True)


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/a", "s3://b/a", "..\\a", "", "a/", "\0"])
def test_names_that_leave_the_folder(plain, name):
    with pytest.raises(Damaged, match="in the index's folder"):
        with_entry(plain, raw_data={"basename": name, "bytes": 9999, "hashes": {}})


def test_an_index_with_wrong_fields(plain):
    keys = "samples", "raw_data", "version", "format", "column_names", "column_sizes"
    for key in keys:
        for value in None, -1, 10**12, "x", [], [[], [], []], {}, True:
            with pytest.raises(Damaged, match="shard 0"):
                with_entry(plain, **{key: value})
    for text in b"", b"[]", b"{}", b"\xff", b"[" * 10**5:
        with pytest.raises(Damaged):
            Mds().shards_in(text, lambda _: 1, lambda _: True)
    with pytest.raises(InvalidArgumentError, match="unknown encoding 'mine'"):
        with_entry(plain, column_encodings=["mine", "int", "str"])


@pytest.mark.parametrize("block_size", [700, 2**20])
def test_a_damaged_shard(plain, block_size):
    [(name, _, layout)] = shards_of(plain, Mds(), block_size)
    data = (plain / name).read_bytes()
    forms = [data[:size] for size in (0, 3, 100, 500, len(data) - 1)] + [data + b"x"]
    for at in 0, 4, 40, 204:
        forms += [changed(data, at, struct.pack("<I", value)) for value in (0, 49, 2**32 - 1)]
    for form in forms:
        with pytest.raises(Damaged):
            records_of(Mds(), MemoryFile(form), layout)
        with pytest.raises(Damaged):
            read(Mds(), form, block_size)


def test_a_record_whose_sizes_do_not_add_up(plain):
    [(name, _, layout)] = shards_of(plain, Mds())
    record = records_of(Mds(), MemoryFile((plain / name).read_bytes()), layout)[5]
    for wrong in b"", record[:5], record[:-1], record + b"x", flipped(record, 0):
        with pytest.raises(ValueError, match="do not add up"):
            Mds(["id"]).decoder(layout.details)(wrong)


@settings(max_examples=400)
@given(st.sampled_from(sorted(set(VALUES) - {"pkl"})), st.integers(0, 24), st.binary(max_size=4))
def test_a_damaged_value_raises_only_value_error(encoding, at, new):
    data = encodings.mds_encode(encoding, VALUES[encoding][1])
    for form in changed(data, at, new), data[:at]:
        with contextlib.suppress(ValueError):
            decoder_of(encoding)(form)


@pytest.mark.parametrize("encoding", ["int", "uint8", "ndarray", "pil", "list[png]", "jpeg_array"])
def test_a_value_of_another_size_is_refused(encoding):
    data = encodings.mds_encode(encoding, VALUES[encoding][1])
    for wrong in data[:-1], data + b"\0":
        with pytest.raises(ValueError):
            decoder_of(encoding)(wrong)
