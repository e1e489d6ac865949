"""Parquet's values that a plain record cannot hold: times, decimals and the like.

Each is stored as a tuple of `...`, a tag and plain parts. No value of pyarrow's looks like that.
"""

import datetime
import decimal
import functools
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.libraries import library

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.timezone.utc)


def arrow() -> Any:
    return library("pyarrow", "Parquet shards")


def is_plain(kind: Any) -> bool:
    """Whether all values of an Arrow type can be stored as they are."""
    types = arrow().types
    if isinstance(kind, arrow().BaseExtensionType):
        return False
    if types.is_dictionary(kind):
        return is_plain(kind.value_type)
    if kind.num_fields:
        return all(is_plain(kind.field(number).type) for number in range(kind.num_fields))
    return not (types.is_temporal(kind) or types.is_decimal(kind) or types.is_float16(kind))


def to_plain(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list or kind is tuple:
        return kind(map(to_plain, value))
    if kind is dict:
        return {key: to_plain(each) for key, each in value.items()}
    return (..., *_tagged(value))


def from_plain(value: Any) -> Any:
    kind = type(value)
    if kind is tuple and value and value[0] is ...:
        return _MAKERS[value[1]](*value[2:])
    if kind is list or kind is tuple:
        return kind(map(from_plain, value))
    if kind is dict:
        return {key: from_plain(each) for key, each in value.items()}
    return value


def _tagged(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is datetime.datetime:
        since = value - (_UTC_EPOCH if value.tzinfo else _EPOCH)
        return "datetime", since.days, since.seconds, since.microseconds, _zone_name(value.tzinfo)
    if kind is datetime.date:
        return "date", value.toordinal()
    if kind is datetime.time:
        return "time", value.hour, value.minute, value.second, value.microsecond
    if kind is datetime.timedelta:
        return "timedelta", value.days, value.seconds, value.microseconds
    if kind is decimal.Decimal:
        return "decimal", str(value)
    if kind is uuid.UUID:
        return "uuid", value.bytes
    if kind is np.float16:
        return "float16", float(value)
    # pyarrow gives pandas' subclasses for nanoseconds.
    if issubclass(kind, datetime.datetime):
        return "pandas.Timestamp", value.value, _zone_name(value.tzinfo)
    if issubclass(kind, datetime.timedelta):
        return "pandas.Timedelta", value.value
    raise InvalidArgumentError(
        f"Parquet values of the type {kind.__name__} cannot be read: leave them out of columns"
    )


def _zone_name(zone: datetime.tzinfo | None) -> str | None:
    return None if zone is None else _name_of(zone)


@functools.lru_cache(maxsize=64)
def _name_of(zone: datetime.tzinfo) -> str:
    return str(arrow().lib.tzinfo_to_string(zone))


@functools.lru_cache(maxsize=64)
def _zone(name: str, unit: str) -> Any:
    """The object that pyarrow would use, which is zoneinfo's or pytz's."""
    return arrow().scalar(0, arrow().timestamp(unit, name)).as_py().tzinfo


def _datetime(days: int, seconds: int, microseconds: int, zone: str | None) -> datetime.datetime:
    since = datetime.timedelta(days, seconds, microseconds)
    if zone is None:
        return _EPOCH + since
    return (_UTC_EPOCH + since).astimezone(_zone(zone, "us"))


def _pandas_timestamp(nanoseconds: int, zone: str | None) -> Any:
    return _pandas().Timestamp(nanoseconds, tz=zone and _zone(zone, "ns"), unit="ns")


def _pandas_timedelta(nanoseconds: int) -> Any:
    return _pandas().Timedelta(nanoseconds, unit="ns")


def _pandas() -> Any:
    return library("pandas", "Parquet's nanoseconds")


_MAKERS: dict[str, Callable[..., Any]] = {
    "datetime": _datetime,
    "date": datetime.date.fromordinal,
    "time": datetime.time,
    "timedelta": datetime.timedelta,
    "decimal": decimal.Decimal,
    "uuid": lambda data: uuid.UUID(bytes=data),
    "float16": np.float16,
    "pandas.Timestamp": _pandas_timestamp,
    "pandas.Timedelta": _pandas_timedelta,
}
