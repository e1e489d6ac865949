"""A file's bytes may be lent, and are then sent from where they lie."""

import itertools
import random

import pytest

import safeclient
from safeclient._transfer.joined import JoinedSource
from safeclient._transfer.writer import lending_to
from tests.backends.stores import WRITABLE, make_store
from tests.data import noise


def test_any_span_of_joined_views_is_read():
    source = JoinedSource([(memoryview(each), None) for each in (b"ab", b"c", b"", b"def")])
    for start, stop in itertools.combinations_with_replacement(range(7), 2):
        assert source.read_at(slice(start, stop)) == b"abcdef"[start:stop]
    assert (b"".join(source.pieces()), source.size) == (b"abcdef", 6)


def test_bytes_that_change_after_they_were_lent_are_not_stored(scripted, no_pauses):
    file, data = safeclient.S3Fetcher().open("s3://bucket/key", "wb"), bytearray(b"ab")
    lending_to(file)(data)
    data[0] = 0
    with pytest.raises(safeclient.SafeClientError, match="BadDigest"):
        file.close()
    assert not scripted.objects


@pytest.mark.parametrize("name", WRITABLE)
def test_lent_and_copied_bytes_keep_their_order_on_each_store(request, name):
    store, chance = make_store(request, name), random.Random(0)
    for size in 100, 11 * 2**20:
        data, url = noise(size), f"{store.root}{size}"
        with store.fetcher.open(url, "wb") as file:
            lend = lending_to(file)
            for start, stop in itertools.pairwise(
                [0, *sorted(chance.sample(range(size), 20)), size]
            ):
                chance.choice([lend, file.write])(data[start:stop])
        assert store.fetcher.get(url) == data
