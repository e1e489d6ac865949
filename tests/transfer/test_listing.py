"""A listing that is cut into ranges gives what a plain one gives."""

import bisect
import datetime
import functools
import hashlib
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import safeclient
from safeclient._fetcher.base import requests_of
from safeclient._transfer import listing
from testbed import faults

ROOT = "s3://bucket/data/"
SHAPES = {
    "numbered": lambda n: f"image_{n:08}.jpg",
    "unpadded": lambda n: f"{n}.jpg",
    "hashed": lambda n: hashlib.sha256(b"%d" % n).hexdigest(),
    "classes": lambda n: f"n{1440764 + n // 1300 * 2777:08}/{n % 1300 * 7}.JPEG",
    "a folder each": lambda n: f"{n // 2:07}/{'ab'[n % 2]}.png",
}


class Pages:
    """A store in memory, which counts its pages."""

    def __init__(self, keys):
        self.urls, self.count = sorted(ROOT + key for key in keys), 0
        self.backend, self.url = self, ROOT

    def lists_in_order(self, prefix):
        return True

    def list(self, new_context):
        return self.list_after(new_context, "")

    def list_after(self, new_context, url):
        start = bisect.bisect_right(self.urls, url)
        for at in range(start, max(len(self.urls), start + 1), listing.PAGE):
            self.count += 1
            yield from (types.SimpleNamespace(url=u) for u in self.urls[at : at + listing.PAGE])

    def listed(self):
        return [each.url for each in listing.list_in_parallel(lambda: self)]


@settings(max_examples=150)
@given(st.sets(st.text("019af/-.Zé\U0001f600", min_size=1, max_size=7), max_size=150))
def test_no_key_is_lost_or_repeated(keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "PAGE", 1)
        assert (store := Pages(keys)).listed() == store.urls


class FolderByFolder(Pages):
    """Lists `b/0` before `b-c`, as SeaweedFS does, and does not say so."""

    def __init__(self, keys):
        super().__init__(keys)
        self.urls.sort(key=lambda url: url.split("/"))

    def list_after(self, new_context, url):
        return (types.SimpleNamespace(url=u) for u in self.urls if u.split("/") > url.split("/"))


@settings(max_examples=50)
@given(st.sets(st.text("01ab/-.", min_size=1, max_size=5), max_size=150))
def test_no_key_is_lost_where_the_order_is_the_servers_own(keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "PAGE", 1)
        assert (store := FolderByFolder(keys | {"!0", "!1"})).listed() == store.urls


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_usual_names_take_few_rounds_and_few_more_requests(shape, monkeypatch):
    store, in_a_row = Pages(map(shape, range(200_000))), [2]

    def fetch_all(read, ranges, at_once):
        parts = [(before := store.count, read(each), store.count - before) for each in ranges]
        in_a_row.append(max(part[2] for part in parts))
        return [part[1] for part in parts]

    monkeypatch.setattr(listing, "fetch_all", fetch_all)
    assert store.listed() == store.urls
    assert sum(in_a_row) <= 200 / 3 and store.count <= 2 * 200, (sum(in_a_row), store.count)


def test_every_store_gives_the_same_in_parallel(root, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    fetcher = safeclient.Fetcher()
    for key in [*(f"{n:02}" for n in range(40)), "05 +&%/x", "1-", "2é", "~"]:
        fetcher.put(f"{root}data/{key}", b"x")
    fetcher.put(f"{root}data0", b"x")
    contexts = requests_of(fetcher).contexts(f"{root}data/", as_prefix=True)
    assert list(listing.list_in_parallel(contexts)) == list(fetcher.list(f"{root}data/"))


def test_a_range_that_fails_fails_the_listing(scripted, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    [scripted.put(f"data/{n:02}", b"") for n in range(40)]
    scripted.then(None, None, faults.error(403, "AccessDenied"))
    with pytest.raises(safeclient.AccessDeniedError):
        list(listing.list_in_parallel(requests_of(safeclient.S3Fetcher()).contexts(ROOT, True)))


def test_a_page_is_read_as_botocore_reads_it(bucket):
    for key in ["a b+c%2F&<é>", "plain", " spaces "]:
        bucket.put(key, b"data")
    fields = functools.partial(
        map, lambda e: (bucket.url(e["Key"]), e["Size"], e["ETag"].strip('"'), e["LastModified"])
    )
    expected = list(fields(safeclient.client("s3").list_objects_v2(Bucket=bucket.name)["Contents"]))
    found = list(safeclient.S3Fetcher().list(bucket.url()))
    assert [(each.url, each.size, each.etag, each.modified) for each in found] == expected
    assert found[0].modified.tzinfo is datetime.timezone.utc  # so it was not botocore that read it
