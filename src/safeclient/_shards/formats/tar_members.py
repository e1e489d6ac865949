"""The headers of a tar archive: v7, ustar, GNU and PAX. `tarfile` is far slower."""

import struct
from collections.abc import Iterator

from zlib_ng.zlib_ng import adler32

from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.streams import Reader

BLOCK = 512
_LONGEST_EXTENSION = 16 * 2**20
_END = bytes(BLOCK)
# The name, size, checksum, type, magic, and the first byte of the name's prefix.
_FIELDS = struct.Struct("100s24x12s12x8sc100x6s82xB")
_CHECKSUM, _PREFIX = slice(148, 156), slice(345, 500)
_ADLER_MODULUS = 65521
_SPACES = 8 * ord(" ")

_FILES = frozenset({b"0", b"\0", b"7"})
_WITHOUT_DATA = frozenset({b"1", b"2", b"3", b"4", b"5", b"6"})  # links, devices and folders
_LONG_NAME, _LONG_LINK, _GLOBAL, _SPARSE = b"L", b"K", b"g", b"S"
_EXTENSIONS = frozenset({b"x", b"X", _LONG_NAME, _LONG_LINK, _GLOBAL})


def files_in(reader: Reader) -> Iterator[tuple[int, str, int]]:
    """Where each regular file's headers start, its name and its size.

    The caller reads or skips exactly that size before it asks for the next file.
    """
    start = position = reader.position
    extended: dict[bytes, bytes] = {}
    while (header := reader.read(BLOCK)) != _END:
        name, size_field, checksum, kind, magic, has_prefix = _FIELDS.unpack_from(header)
        _check(header, checksum, position)
        size = _number(size_field, position)
        if kind in _EXTENSIONS:
            extended.update(_extension(reader, kind, size, position))
            position += BLOCK + size + -size % BLOCK
            continue
        name = name.partition(b"\0")[0]
        if has_prefix and magic == b"ustar\0":  # GNU keeps times there
            name = header[_PREFIX].partition(b"\0")[0] + b"/" + name
        if extended:
            name = extended.get(b"path", name)
            size = int(extended.get(b"size", size))
            extended = {}
        if kind in _WITHOUT_DATA or (kind == b"\0" and name.endswith(b"/")):
            size = 0
        elif kind in _FILES:
            yield start, name.decode("utf-8", "surrogateescape"), size
        elif kind == _SPARSE:
            raise _sparse(position)
        else:
            reader.skip(size)
        padding = -size % BLOCK
        reader.skip(padding)
        start = position = position + BLOCK + size + padding
    if extended or any(piece != bytes(len(piece)) for piece in reader.rest()):
        raise Damaged(
            f"the archive ends at byte {position:,}, before its data does: "
            "a header was wiped, or archives were joined with `cat` and not `tar -A`"
        )


def _check(header: bytes, field: bytes, position: int) -> None:
    """The checksum is the sum of the header's bytes, with spaces in its own place."""
    try:
        stated = int(field.partition(b"\0")[0], 8)
    except ValueError:
        raise _no_header(position) from None
    # The low half of Adler-32 is one more than that sum, and is far quicker than `sum`.
    total = (adler32(header) & 0xFFFF) - (adler32(field) & 0xFFFF) + _SPACES
    if (total - stated) % _ADLER_MODULUS == 0:
        return
    signed = memoryview(header).cast("b")  # as some old programs count
    if sum(signed) - sum(signed[_CHECKSUM]) + _SPACES != stated:
        raise _no_header(position)


def _number(field: bytes, position: int) -> int:
    if field[0] == 0x80:  # base 256, for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    try:
        number = int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        number = -1
    if number < 0:
        raise Damaged(f"the tar header at byte {position:,} has a size that is not valid")
    return number


def _extension(reader: Reader, kind: bytes, size: int, position: int) -> dict[bytes, bytes]:
    """The path and the size, where this header gives them for the next member."""
    if size > _LONGEST_EXTENSION:
        raise Damaged(f"the extended tar header at byte {position:,} claims {size:,} bytes")
    data = reader.read(size + -size % BLOCK)[:size]
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    if kind == _LONG_LINK:
        return {}
    fields = _pax_fields(data, position)
    if kind == _GLOBAL and fields:
        raise Damaged(f"the PAX header at byte {position:,} gives all files one name or size")
    return fields


def _pax_fields(data: bytes, position: int) -> dict[bytes, bytes]:
    """Each field is `LENGTH KEY=VALUE` and a newline, all of which the length counts."""
    fields = {}
    at = 0
    while at < len(data) and data[at]:
        digits = data[at : at + 10].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise Damaged(f"the PAX header at byte {position:,} is not valid")
        if key == b"path":
            fields[key] = value[:-1].rstrip(b"/")
        elif key == b"size":
            if len(value) > 20 or not value[:-1].isdigit():
                raise Damaged(f"the PAX header at byte {position:,} has a size that is not valid")
            fields[key] = value
        elif key.startswith(b"GNU.sparse."):
            raise _sparse(position)
        at = end
    return fields


def _no_header(position: int) -> Damaged:
    if position == 0:
        return Damaged("it does not start with a tar header that has the right checksum")
    return Damaged(f"there is no tar header with the right checksum at byte {position:,}")


def _sparse(position: int) -> Damaged:
    return Damaged(f"the member at byte {position:,} is sparse: pack it without `--sparse`")
