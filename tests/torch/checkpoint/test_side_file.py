import pytest

from safeclient import IntegrityError
from safeclient.torch._checkpoint.side_file import SideFile, crc_of


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"7",
        b"{}",
        pytest.param(b"[" * 100_000, id="nested"),
        b'{"version":1}',
        b'{"version":1,"ranks":0,"metadata":7,"items":{}}',
        b'{"version":1,"ranks":"2","metadata":7,"items":{}}',
        b'{"version":1,"ranks":2,"metadata":7,"items":{"file":[]}}',
        b'{"version":1,"ranks":2,"metadata":7,"items":{"file":{"0":null}}}',
    ],
)
def test_other_content_under_a_matching_checksum_is_damage(line):
    with pytest.raises(IntegrityError, match="not a checkpoint's side file"):
        SideFile.decode(b"%s\n%08x\n" % (line, crc_of(line)), "s3://bucket/side")
