"""What the targets for the formats of shards have in common."""

from safeclient import InvalidArgumentError
from safeclient._shards.formats.base import Damaged
from tests.shards.formats.memory import MemoryFile, records_of


def samples_of(format, data, **options):
    """None if the shard is refused. Neither its blocks nor its pieces may change the outcome."""
    small = _read(format, MemoryFile(data, piece_size=61, **options), 40)
    large = _read(format, MemoryFile(data, piece_size=2**20, **options), 2**30)
    assert small is None or large is None or list(map(_shown, small)) == list(map(_shown, large))
    assert (small is None) == (large is None)
    return large


def _read(format, file, block_size):
    try:
        layout = format.scan(file, block_size)
        assert 0 <= layout.size < 2**63
        records = records_of(format, file, layout)
    except (Damaged, InvalidArgumentError):
        return None
    decode = format.decoder(layout.details)
    return [_decoded(decode, record) for record in records]


def _decoded(decode, record):
    try:
        return decode(record)
    except ValueError:
        return ValueError


def _shown(value):
    if isinstance(value, dict):
        return {key: _shown(each) for key, each in value.items()}
    return repr(value).partition(" at 0x")[0]
