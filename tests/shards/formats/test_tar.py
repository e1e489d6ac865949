import gzip
import io
import random
import shutil
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.tar import Tar, split_name
from tests.shards.formats.memory import (
    MemoryFile,
    blocks_of,
    changed,
    flipped,
    load,
    read,
    records_of,
)

webdataset = pytest.importorskip("webdataset")
tariterators = pytest.importorskip("webdataset.tariterators")

URL = "s3://bucket/shard"
FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


def theirs(data):
    files = tariterators.tar_file_expander([{"url": URL, "stream": io.BytesIO(data)}])
    return list(tariterators.group_by_keys(files))


def archive(members, format=tarfile.GNU_FORMAT, **options):
    """A member is a name, or a name and attributes of its header."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format, **options) as tar:
        for number, member in enumerate(members):
            name, attributes = (member, {}) if isinstance(member, str) else member
            info = tarfile.TarInfo(name)
            data = random.Random(number).randbytes(number * 256 % 1100)
            for key, value in attributes.items():
                setattr(info, key, value)
            info.size = len(data) if info.isreg() or info.type == b"Z" else 0
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def with_field(data, at, value, total=sum):
    """The first header with other bytes, and a checksum to match."""
    data = changed(changed(data, at, value), 148, b" " * 8)
    return changed(data, 148, b"%06o\0 " % total(data[:512]))


PAIRS = archive(f"{n:03}.{extension}" for n in range(20) for extension in ("jpg", "cls"))


@pytest.mark.parametrize("compress", [False, "gz", "bz2", "xz"])
def test_webdatasets_own_files(compress):
    out = io.BytesIO()
    with webdataset.TarWriter(out, compress=compress) as writer:
        for n in range(30):
            writer.write({"__key__": f"a/{n}", "bin": bytes(n * 99), "cls": n, "x.json": {"n": n}})
    expected = theirs(out.getvalue())
    assert len(expected) == 30
    for block_size in 1, 9000, 2**20:
        assert read(Tar(), out.getvalue(), block_size) == expected
    blocks = len(Tar().scan(MemoryFile(out.getvalue()), 1).samples)
    assert blocks == (1 if compress else 30)


@pytest.mark.parametrize("format", FORMATS)
def test_odd_members(format):
    members = [
        ("folder.d", {"type": tarfile.DIRTYPE}),
        "README",
        "folder.d/a.JPG",
        "__meta__/a.txt",
        ("folder.d/a.lnk", {"type": tarfile.SYMTYPE, "linkname": "a.JPG"}),
        ("folder.d/a.hard", {"type": tarfile.LNKTYPE, "linkname": "a.JPG"}),
        ("folder.d/a.odd", {"type": b"Z"}),
        "folder.d/a.seg.png",
        ("b.txt", {"mtime": 1.5}),
        "folder.d/a.again",
        ".hidden",
        "sub/.hidden",
        "é\udcff.txt",
        "long/" * 25 + "name.txt",
        ("c.", {"type": tarfile.CONTTYPE}),
        "__index__",
    ]
    if format != "ustar":
        members += [f"{'n' * 3000}.a", f"{'n' * 3000}.b", f"{'n' * 2999}.a"]
        members += [("l.lnk", {"type": tarfile.SYMTYPE, "linkname": "t" * 200}), "z.txt"]
    data = archive(members, FORMATS[format], pax_headers={"comment": "path=x"})
    for block_size in 1, 3000, 2**20:
        assert read(Tar(), data, block_size) == theirs(data)


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("format", ["v7", "oldgnu", "gnu", "ustar", "posix"])
def test_files_from_gnu_tar(format, tmp_path):
    for n in range(6):
        (tmp_path / f"{n // 2}.{n}").write_bytes(bytes([n]) * 300 * n)
    command = ["tar", "-c", f"--format={format}", "--sort=name", "-C", tmp_path, "."]
    data = subprocess.check_output(command)
    assert len(theirs(data)) == 3
    assert read(Tar(), data, 1) == theirs(data)


@settings(max_examples=300)
@given(st.text("a._/B", max_size=9))
def test_names_are_split_as_webdataset_does(name):
    key, extension = tariterators.base_plus_ext(name)
    if key is None or tariterators.re.match("__[^/]*__($|/)", name):
        assert split_name(name)[0] is None
    else:
        assert split_name(name) == (key, extension.lower())


def test_sizes_in_base_256_or_in_pax_and_a_signed_checksum():
    data = archive([("folder", {"type": tarfile.DIRTYPE}), "é.txt"])[512:]
    signed = with_field(data, 0, b"", lambda header: sum(memoryview(header).cast("b")))
    base_256 = with_field(data, 124, b"\x80" + (256).to_bytes(11, "big"))
    pax = archive([("a", {"pax_headers": {"size": "256"}})], tarfile.PAX_FORMAT)[:1024]
    for form in signed, base_256, pax + with_field(data, 124, b"0" * 11):
        assert read(Tar(), form) == theirs(form) == theirs(data)


def test_columns_choose_extensions_and_leave_the_layout_alone():
    assert Tar(["cls"]).scan(MemoryFile(PAIRS), 3000) == Tar().scan(MemoryFile(PAIRS), 3000)
    assert Tar(["cls"]).records_key != Tar().records_key
    expected = theirs(PAIRS)
    for sample in expected:
        del sample["jpg"]
    assert read(Tar(["cls", "png"]), PAIRS, 3000) == expected


def test_a_block_is_one_request_and_the_size_is_about_right():
    file = MemoryFile(PAIRS)
    layout = Tar().scan(file, 8000)
    file.requests.clear()
    records = records_of(Tar(), file, layout)
    assert len(file.requests) == len(layout.samples) > 3
    assert layout.size == pytest.approx(sum(map(len, records)), rel=0.05)


def test_an_empty_archive_has_no_blocks():
    assert Tar().scan(MemoryFile(archive([])), 100).samples == []


def test_every_truncation_is_damage():
    data = archive(["a.x", "a.y", f"{'b' * 200}.x"])
    end = -(-len(data.rstrip(b"\0")) // 512) * 512
    for size in range(0, end + 512, 64):
        with pytest.raises(Damaged, match="cut short"):
            read(Tar(), data[:size])


PAX = archive([("a.x", {"pax_headers": {"size": "0"}})], tarfile.PAX_FORMAT)
DAMAGE = {
    "does not start with a tar header": b"<html>" * 200,
    "checksum at byte 512": flipped(PAIRS, 520),
    "a header was wiped": changed(PAIRS, 512, bytes(512)),
    "joined with `cat`": PAIRS + PAIRS,
    "two files that end in 'jpg'": archive(["a.jpg", "a.JPG"]),
    "two files that end in '__key__'": archive(["a.__key__"]),
    "cut short": with_field(PAIRS, 124, b"\x80" + b"\x7f" * 11),
    "size that is not valid": with_field(PAIRS, 124, b"-0000001000"),
    "is sparse": with_field(PAIRS, 156, b"S"),
    "claims": with_field(PAX, 124, b"77777777777"),
    "PAX header at byte 0 is not valid": changed(PAX, 512, b"0"),
    "PAX header at byte 0 has a size": PAX.replace(b"size=0", b"size=-"),
    "one name or size": archive(["a.x"], tarfile.PAX_FORMAT, pax_headers={"path": "b.x"}),
    "gz data": flipped(gzip.compress(PAIRS), -6),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    with pytest.raises(Damaged, match=message):
        Tar().scan(MemoryFile(DAMAGE[message]), 3000)


def test_a_block_that_is_not_where_the_index_says():
    file = MemoryFile(PAIRS)
    block = list(blocks_of(Tar().scan(file, 8000)))[1]
    with tarfile.open(fileobj=io.BytesIO(PAIRS)) as tar:
        inside_the_last_sample = max(info.offset for info in tar if info.offset < block.end)
    for end in inside_the_last_sample, block.end - 1, block.end + 512, None, 10**9:
        with pytest.raises(Damaged):
            load(Tar(), file, None, block._replace(end=end))
    for start in block.start + 1, block.start - 512, file.size - 1024, 10**9:
        with pytest.raises(Damaged):
            load(Tar(), file, None, block._replace(start=start))


def test_a_short_record_is_a_bad_sample():
    file = MemoryFile(PAIRS)
    record = records_of(Tar(), file, Tar().scan(file, 8000))[0]
    for size in range(len(record)):
        with pytest.raises(ValueError, match="damaged"):
            Tar().decoder(None)(record[:size])
