"""A cache whose ledger is overwritten, cut, or partly as it was earlier. It has to repair itself.

An input is a byte that says whether the cache is open meanwhile, and then edits of 12 bytes each.
"""

import shutil
import struct
import tempfile
from pathlib import Path

from safeclient import Cache
from safeclient._cache import maintenance
from safeclient._cache.entry import RECORD
from safeclient._cache.layout import BLOCK
from safeclient._cache.ledger import header
from tests.cache.support import audit, content, fill, get, ledger_of, pin, prefetch

IS_TEXT = False
_EDIT = struct.Struct("<BHB8s")  # kind, offset, length and bytes
_LIMIT, _SIZE = 160 * 1024, 100
_folder = Path(tempfile.mkdtemp())
_original = Cache(_folder / "original", _LIMIT)
_names = fill(_original, 10, _SIZE)
_earlier = ledger_of(_original).read_bytes()
_names += fill(_original, 20, _SIZE, "later")
prefetch(_original, "ahead", _SIZE)


def seeds():
    record = header.TABLE_AT + RECORD.size
    for is_open in range(2):
        for kind in range(5):
            for offset in 0, 8, 16, header.SIZE, header.SIZE + 16, record, record + 96:
                yield bytes([is_open]) + _EDIT.pack(kind, offset, 7, b"\xff" * 8)


def check(data):
    shutil.rmtree(folder := _folder / "damaged", ignore_errors=True)
    shutil.copytree(_original.directory, folder)
    cache = Cache(folder, _LIMIT)
    ledger = bytearray(ledger_of(cache).read_bytes())
    for at in range(1, min(len(data) - _EDIT.size + 1, 200), _EDIT.size):
        _edit(ledger, *_EDIT.unpack_from(data, at))
    ledger_of(cache).write_bytes(ledger)
    if not sum(data[:1]) % 2:
        cache = Cache(folder, _LIMIT)
    for name in (*_names[::2], "ahead", "new", "newer"):
        get(cache, name, _SIZE, timeout=1)
    prefetch(cache, "further ahead", _SIZE)
    with pin(cache, "large", _LIMIT // 4, timeout=1) as path:
        assert path.read_bytes() == content("large", _LIMIT // 4)
    cache.stats()
    assert all(maintenance.verify(cache._store))
    audit(cache)
    return True


def _edit(ledger, kind, offset, length, noise):
    offset %= len(ledger) + 1
    page = slice(start := offset - offset % BLOCK, start + BLOCK)
    match kind % 5:
        case 0:
            ledger[offset : offset + length % 8 + 1] = noise[: length % 8 + 1]
        case 1:
            ledger[offset : offset + 16 * length] = noise * 2 * length
        case 2:
            del ledger[offset:]
        case 3:
            ledger[page] = _earlier[page].ljust(BLOCK, b"\0")
        case 4:  # a record in another's place
            source = header.TABLE_AT + length * RECORD.size
            offset -= offset % BLOCK % RECORD.size
            ledger[offset : offset + RECORD.size] = ledger[source : source + RECORD.size]
