"""Tar files, as they are and under checksums that match, beside the tarfile module."""

import gzip
import io
import tarfile

from safeclient._shards.formats.tar import Tar, split_name
from soak.fuzz._shards import samples_of

IS_TEXT = False


def seeds():
    for format in tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", format=format) as tar:
            for name in "a.x", "a.y", "long/" * 22 + "b.x":
                info = tarfile.TarInfo(name)
                info.size, info.pax_headers = 3, {"size": "3"}
                tar.addfile(info, io.BytesIO(b"abc"))
            data = out.getvalue() + bytes(512)
        yield data
    yield gzip.compress(data)


def check(data):
    is_accepted = samples_of(Tar(), data) is not None
    data = _with_checksums(data)
    samples = samples_of(Tar(), data)
    if samples is not None and (expected := _contents(data)) is not None:
        found = [value for sample in samples for value in sample.values() if type(value) is bytes]
        assert found == expected
    return is_accepted


def _with_checksums(data):
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def _contents(data):
    """None where tarfile gives up, as it does for fields that we have no use for."""
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            files = [each for each in tar if each.isreg()]
            if any(data[tar.offset :]):
                return None
            for each in files:
                header = data[each.offset_data - 512 : each.offset_data]
                if header[345] and header[257:263] != b"ustar\0":
                    return None  # tarfile takes GNU's times for the name's prefix
            return [tar.extractfile(each).read() for each in files if split_name(each.name)[0]]
    except (tarfile.TarError, ValueError):
        return None
