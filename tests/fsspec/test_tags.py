"""What the filesystem writes again through this process keeps its tags."""

import pytest

from safeclient.fsspec import FileSystem


def tags_of(bucket, key):
    return bucket.server.client.get_object_tagging(Bucket=bucket.name, Key=key)["TagSet"]


@pytest.mark.parametrize("size", [0, 1, 2**21])
def test_a_copy_in_a_transaction_and_an_append_keep_the_tags(bucket, size):
    fs, source = FileSystem(), bucket.put("key.bin", bytes(size), Tagging="a=b")
    with fs.transaction:
        fs.copy(source, bucket.url("copy"))
    with fs.open(source, "ab") as file:
        file.write(b"more")
    assert fs.size(source) == size + 4
    assert tags_of(bucket, "copy") == tags_of(bucket, "key.bin") == [{"Key": "a", "Value": "b"}]
