import contextlib
import datetime
import io
import os
import pickle
import random
import threading
import time
import uuid
from decimal import Decimal

import numpy as np
import pytest

from safeclient import InvalidArgumentError, TransferError
from safeclient._shards.formats import parquet
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.parquet import Parquet
from tests.shards.formats.memory import (
    MemoryFile,
    blocks_of,
    changed,
    flipped,
    load,
    read,
    records_of,
)

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

MOMENT = datetime.datetime(2021, 10, 31, 1, 30, 0, 5000)  # in UTC, an hour that Paris repeats
PAIR = pa.struct([("at", pa.timestamp("ms", "UTC")), ("n", pa.list_(pa.decimal128(5, 2)))])
TYPES = [
    (pa.null(), None),
    (pa.bool_(), True),
    (pa.int8(), -128),
    (pa.uint64(), 2**64 - 1),
    (pa.float16(), np.float16(1.5)),
    (pa.float32(), 0.1),
    (pa.float64(), float("nan")),
    (pa.string(), "é\U0001f600"),
    (pa.large_string(), ""),
    (pa.binary(), b"\0\xff"),
    (pa.binary(2), b"ab"),
    (pa.date32(), datetime.date(1, 1, 1)),
    (pa.date64(), datetime.date(2020, 2, 29)),
    (pa.time32("ms"), datetime.time(23, 59, 59, 1000)),
    (pa.time64("us"), datetime.time(1, 2, 3, 4)),
    (pa.timestamp("us"), datetime.datetime.max),
    (pa.timestamp("ms", "Europe/Paris"), MOMENT),
    (pa.timestamp("us", "-03:30"), MOMENT),
    (pa.timestamp("ns"), 1_600_000_000_123_456_789),
    (pa.timestamp("ns", "Asia/Tokyo"), -1),
    (pa.duration("us"), datetime.timedelta(-3, 4, 5)),
    (pa.duration("ns"), 1001),
    (pa.decimal128(10, 3), Decimal("-1.200")),
    (pa.decimal256(60, 0), Decimal(10**55)),
    (pa.dictionary(pa.int32(), pa.string()), "word"),
    (pa.list_(pa.int32()), [1, 2, 3]),
    (pa.list_(pa.int64()), [2**60, None]),
    (pa.large_list(pa.float32()), [0.1, -0.0]),
    (pa.list_(pa.list_(pa.string())), [["a", None], [], None]),
    (pa.struct([("bytes", pa.binary()), ("path", pa.string())]), {"bytes": b"x", "path": None}),
    (pa.list_(PAIR), [{"at": MOMENT, "n": [Decimal("1.50"), None]}, None]),
    (pa.map_(pa.string(), pa.int8()), [("a", 1), ("b", None)]),
    (pa.map_(pa.date32(), pa.duration("s")), [(MOMENT.date(), datetime.timedelta(1))]),
]


def written(table, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **options)
    return out.getvalue()


def theirs(data, columns=None):
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False).to_pylist()


def wide(rows=40):
    rng = random.Random(0)
    blobs = [rng.randbytes(20_000) for _ in range(rows)]
    return pa.table({"id": range(rows), "blob": blobs, "text": [f"row {n}" for n in range(rows)]})


WIDE = written(wide(), row_group_size=10)


@pytest.mark.parametrize("group_size", [1, 3, 100])
def test_every_type_gives_what_pyarrow_gives(group_size):
    columns = {str(kind): pa.array([value, None, value, value], kind) for kind, value in TYPES}
    columns["fixed"] = pa.array([[1.5, 2]] * 4, pa.list_(pa.float32(), 2))
    columns["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4, 2, 2)))
    columns["uuid"] = pa.array([uuid.UUID(int=5).bytes] * 4, pa.uuid())
    data = written(pa.table(columns), row_group_size=group_size)
    for sample, expected in zip(read(Parquet(), data), theirs(data), strict=True):
        assert list(sample) == list(expected)
        for name in expected:
            assert repr(sample[name]) == repr(expected[name]), name


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
def test_codecs_and_groups_of_several_batches(compression):
    lists = [None if n % 700 == 699 else list(range(n % 5)) for n in range(2500)]
    table = pa.table({"n": range(2500), "list": lists})
    data = written(table, compression=compression, data_page_version="2.0", data_page_size=999)
    assert read(Parquet(), data) == table.to_pylist()


def test_only_the_chosen_columns_are_downloaded():
    file, format = MemoryFile(WIDE), Parquet(["text", "id"])
    layout = format.scan(file, 1)
    assert layout == Parquet().scan(MemoryFile(WIDE), 2**30)
    assert (layout.samples, len(file.requests)) == ([10] * 4, 1)
    file.requests.clear()
    assert repr(read(format, file, layout=layout)) == repr(theirs(WIDE, ["text", "id"]))
    assert len(file.requests) == 8
    assert file.downloaded < 3000


def test_a_group_is_one_request_and_a_copy_reads_the_footer_once():
    file, format = MemoryFile(WIDE), Parquet()
    layout = format.scan(file, 1)
    file.requests.clear()
    records = records_of(pickle.loads(pickle.dumps(format)), file, layout)
    assert len(file.requests) == 1 + 4
    assert layout.size == pytest.approx(sum(map(len, records)), rel=0.1)


def test_a_name_with_a_dot_is_no_path():
    data = written(pa.table({"a": [{"b": 1, "c": 2}], "a.b": [3]}))
    assert read(Parquet(["a.b"]), data) == [{"a.b": 3}]
    assert read(Parquet(["a"]), data) == [{"a": {"b": 1, "c": 2}}]


def test_an_unknown_column_lists_the_real_ones():
    details = Parquet().scan(MemoryFile(WIDE), 1).details
    format = Parquet(["txet"])
    for refused in lambda: format.scan(MemoryFile(WIDE), 1), lambda: format.decoder(details):
        with pytest.raises(InvalidArgumentError, match=r"'txet'.*'id', 'blob', 'text'"):
            refused()


def test_empty_groups_are_no_blocks():
    table, out = pa.table({"n": [1, 2]}), io.BytesIO()
    with pq.ParquetWriter(out, table.schema) as writer:
        for part in table[:0], table, table[:0], table, table[:0]:
            writer.write_table(part)
    assert Parquet().scan(MemoryFile(out.getvalue()), 1).starts == [1, 3]
    assert read(Parquet(), out.getvalue()) == table.to_pylist() * 2
    assert read(Parquet(), written(table[:0])) == []


def test_a_long_footer_takes_a_second_request():
    file = MemoryFile(written(pa.table({"n": range(1500)}), row_group_size=1))
    assert len(Parquet().scan(file, 1).samples) == 1500
    assert len(file.requests) == 2


@pytest.fixture
def large_group(monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_HELD", 100_000)
    monkeypatch.setattr(parquet, "_SMALLEST_BUFFER", 100_000)
    return MemoryFile(written(wide(), use_dictionary=False, write_batch_size=1, data_page_size=1))


def test_a_large_group_is_read_in_parts(large_group):
    assert read(Parquet(), large_group) == theirs(large_group.data)
    assert max(end - start for start, end in large_group.requests) < 150_000


@pytest.mark.parametrize("error", [TransferError("lost"), KeyboardInterrupt()], ids=repr)
def test_a_failed_download_is_not_damage(large_group, error):
    format = Parquet()
    layout = format.scan(large_group, 1)

    def fail(start, end):
        raise error

    large_group.read = fail
    with pytest.raises(type(error)):
        records_of(format, large_group, layout)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_wait_for_a_download(large_group):
    format, real_read = Parquet(), large_group.read
    layout = format.scan(large_group, 1)
    is_reading, has_forked = threading.Event(), threading.Event()

    def slow_read(start, end):
        is_reading.set()
        has_forked.wait(20)
        return real_read(start, end)

    large_group.read = slow_read
    thread = threading.Thread(target=records_of, args=(format, large_group, layout))
    thread.start()
    assert is_reading.wait(20)
    started = time.monotonic()
    if (child := os.fork()) == 0:
        try:
            os._exit(len(read(format, WIDE)))
        finally:
            os._exit(1)
    waited = time.monotonic() - started
    has_forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 40
    assert waited < 10


def summary():
    collected, out = [], io.BytesIO()
    written(wide(2), metadata_collector=collected)
    collected[0].set_file_path("part-0.parquet")
    collected[0].write_metadata_file(out)
    return out.getvalue()


DAMAGE = {
    "not Parquet": b"",
    "cut short": WIDE[:-1],
    "encrypted": WIDE[:-1] + b"E",
    "footer claims": WIDE[:-8] + b"\xff\xff\xff\x7fPAR1",
    "footer is wrong": WIDE[:4] + WIDE[700_000:],
    "pyarrow cannot read it": changed(WIDE, 4, b"\xff" * 20),
    "CRC": flipped(written(wide(), write_page_checksum=True), 50_000),
    "other files": summary(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    with pytest.raises(Damaged, match=message):
        read(Parquet(), DAMAGE[message])


def test_a_block_that_the_shard_lacks():
    layout = Parquet().scan(MemoryFile(WIDE), 1)
    block = next(blocks_of(layout))
    for wrong in {"start": 4, "end": None}, {"end": 9}, {"samples": 9}, {"samples": 11}:
        with pytest.raises(Damaged):
            load(Parquet(), MemoryFile(WIDE), layout.details, block._replace(**wrong))


def test_any_changed_byte_gives_rows_or_damage():
    table = pa.table({"n": [1, None], "s": [["a"], ["b"]], "t": [MOMENT] * 2})
    data = written(table, store_schema=False)
    for at in range(len(data)):
        with contextlib.suppress(Damaged):
            read(Parquet(), flipped(data, at))
