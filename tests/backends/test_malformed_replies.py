"""Replies that no store would give. Each has to end in one of our errors."""

import json

import pytest

import safeclient
from testbed import faults
from tests.backends.stores import make_store

NESTED = "[" * 60_000
LONG_REFERENCE = f"<Error><Message>&#{'9' * 5000};</Message></Error>"


def gcs_page(size="7", **more):
    item = {"name": "a", "size": size, "generation": "1", "updated": "2015-10-21T07:28:00Z"}
    return json.dumps({"kind": "storage#objects", "items": [item], **more})


def azure_page(size="7", hour="07"):
    return (
        "<EnumerationResults><Blobs><Blob><Name>a</Name><Properties><Etag>1</Etag>"
        f"<Last-Modified>Wed, 21 Oct 2015 {hour}:28:00 GMT</Last-Modified>"
        f"<Content-Length>{size}</Content-Length></Properties></Blob></Blobs></EnumerationResults>"
    )


def hub_page(**changed):
    return json.dumps([{"type": "file", "path": "a", "size": 7, "oid": "1"} | changed])


@pytest.fixture
def answering(request, no_pauses):
    def make(kind, status, body, headers=""):
        store = make_store(request, kind, relayed=True)
        server = request.getfixturevalue("hub") if kind == "hf" else store.relay
        head = f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        server.always(faults.raw((head + body).encode()))
        return store

    return make


@pytest.mark.parametrize(
    ("kind", "page"), [("gs", gcs_page()), ("az", azure_page()), ("hf", hub_page())]
)
def test_the_unchanged_pages_are_listed(answering, kind, page):
    store = answering(kind, 200, page)
    assert [info.size for info in store.fetcher.list(store.root)] == [7]


@pytest.mark.parametrize(
    ("kind", "page"),
    [
        ("gs", gcs_page(nextPageToken="\ud800")),
        ("gs", gcs_page(size=float("inf"))),
        ("gs", gcs_page(size="-1")),
        ("gs", NESTED),
        ("az", azure_page(size="-1")),
        ("az", azure_page(hour="4294967296")),
        ("hf", hub_page(lfs=9)),
        ("hf", hub_page(oid=[])),
        ("hf", hub_page(size=float("inf"))),
        ("hf", hub_page(size=-1)),
        ("hf", NESTED),
    ],
    ids=lambda text: text[:2],
)
def test_a_malformed_page_is_refused(answering, kind, page):
    store = answering(kind, 200, page)
    with pytest.raises(safeclient.TransferError, match="would give"):
        list(store.fetcher.list(store.root))


@pytest.mark.parametrize(
    ("kind", "body"),
    [("gs", '{"error":' + NESTED), *((kind, LONG_REFERENCE) for kind in ["s3", "gs", "az"])],
    ids=lambda text: text[:2],
)
def test_a_malformed_error_body_leaves_the_status(answering, kind, body):
    store = answering(kind, 404, body)
    with pytest.raises(safeclient.NotFoundError):
        store.fetcher.get(store.root + "key")
