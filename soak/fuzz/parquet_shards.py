"""Parquet. pyarrow parses it, but must not abort the process or raise errors of its own."""

import datetime
import decimal
import io

import pyarrow as pa
import pyarrow.parquet as pq

from safeclient._shards.formats.parquet import Parquet
from soak.fuzz._shards import samples_of

IS_TEXT = False
_ROW = {
    "n": 1,
    "s": ["a", None],
    "t": {"at": datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)},
    "d": decimal.Decimal("1.5"),
}


def seeds():
    for options in {}, {"use_dictionary": False, "data_page_version": "2.0"}:
        out = io.BytesIO()
        table = pa.Table.from_pylist([_ROW] * 3)
        pq.write_table(table, out, 2, compression="none", store_schema=False, **options)
        yield out.getvalue()


def check(data):
    return samples_of(Parquet(), data) is not None
