import json
import time

import pytest

from safeclient import Fetcher, IntegrityError
from safeclient.torch._checkpoint import lease
from safeclient.torch._checkpoint.folder import LEASE, Folder, own_name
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
        b'{"version":1,"ranks":4294967296,"metadata":7,"items":{}}',
        b'{"version":1,"ranks":"2","metadata":7,"items":{}}',
        b'{"version":1,"ranks":2,"metadata":7,"items":{"file":[]}}',
        b'{"version":1,"ranks":2,"metadata":7,"items":{"file":{"0":null}}}',
    ],
)
def test_other_content_under_a_matching_checksum_is_damage(line):
    with pytest.raises(IntegrityError, match="not a checkpoint's side file"):
        SideFile.decode(b"%s\n%08x\n" % (line, crc_of(line)), "s3://bucket/side")


@pytest.mark.parametrize(
    "text",
    [
        '{"ranks":1e999}',
        '{"ranks":1e18}',
        json.dumps({"machine": "HERE", "pid": 2**32, "ranks": 0}),
        "[" * 100_000,
    ],
    ids=["infinite", "huge", "pid", "nested"],
)
def test_a_malformed_lease_is_judged_by_its_age(tmp_path, text):
    folder, save_id = Folder(str(tmp_path), Fetcher()), "0" * 32
    folder.write(own_name(LEASE, save_id), text.replace("HERE", lease._machine()).encode())
    assert lease.ranks_if_dead(folder, save_id, time.time()) is None
    assert lease.ranks_if_dead(folder, save_id, time.time() + 2 * lease.EXPIRY_SECONDS) == 0
