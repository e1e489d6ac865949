import gzip
import json

import pytest

import safeclient
from testbed import faults
from testbed.messages import Reply
from tests.backends.stores import make_store
from tests.data import noise

LARGE = noise(17 * 2**20 + 5)


@pytest.fixture
def store(request):
    return make_store(request, "gs", relayed=True)


def answer(status, body):
    """In place of the server's, which never gets the request."""
    given = Reply(status, {"Content-Length": len(body)}, body)
    return lambda request, reply: vars(reply).update(vars(given))


def refusal(status, reason, message):
    error = {"message": message, "errors": [{"reason": reason}]}
    return answer(status, json.dumps({"error": error}).encode())


def test_both_directions_agree_with_googles_sdk(gs_root, fake_gcs):
    storage = pytest.importorskip("google.cloud.storage")
    credentials = pytest.importorskip("google.auth.credentials").AnonymousCredentials()
    client = storage.Client("p", credentials, client_options={"api_endpoint": fake_gcs.endpoint})
    bucket, fetcher = client.bucket(gs_root[5:-1]), safeclient.Fetcher()
    for name, data in {"a/b c+é%20?#": b"small", "large": LARGE}.items():
        fetcher.put(f"{gs_root}ours/{name}", data, content_type="a/b", metadata={"run": "7"})
        fetcher.copy(f"{gs_root}ours/{name}", f"{gs_root}copy/{name}", metadata={"more": "8"})
        blob = bucket.get_blob(f"copy/{name}")
        assert blob.download_as_bytes(checksum="crc32c") == data
        assert (blob.content_type, blob.metadata) == ("a/b", {"run": "7", "more": "8"})
        (blob := bucket.blob(f"theirs/{name}")).upload_from_string(data)
        assert fetcher.get(f"{gs_root}theirs/{name}") == data
        assert fetcher.stat(f"gcs://{bucket.name}/theirs/{name}").etag == str(blob.generation)
    theirs = [(gs_root + blob.name, blob.size, blob.updated) for blob in bucket.list_blobs()]
    assert [(info.url, info.size, info.modified) for info in fetcher.list(gs_root)] == theirs
    (blob := bucket.blob("zipped")).content_encoding = "gzip"
    blob.upload_from_string(stored := gzip.compress(noise(5000)))
    assert [fetcher.get(gs_root + "zipped", start) for start in (None, 9)] == [stored, stored[9:]]


def test_an_upload_goes_on_from_what_the_server_kept(store):
    store.relay.most_kept = 2**20
    store.fetcher.put(store.root + "key", LARGE)
    assert store.fetcher.get(store.root + "key") == LARGE


def test_an_upload_that_is_damaged_on_its_way_stores_nothing(store):
    def damage(request, reply):
        if request.method == "PUT" and len(request.body) > 2**20:
            request.body = b"!!" + bytes(request.body[2:])

    store.relay.always(damage)
    with pytest.raises(safeclient.IntegrityError):
        store.fetcher.put(store.root + "key", LARGE)
    assert not store.fetcher.exists(store.root + "key")
    assert [session["data"] for session in store.relay.sessions.values()] == [b""]


def test_a_copy_goes_on_until_the_server_is_done(store):
    def unfinished(count):
        progress = {"done": False, "rewriteToken": "t", "totalBytesRewritten": count}
        return answer(200, json.dumps(progress).encode())

    url = store.put("key", b"value")
    store.relay.then(None, unfinished("1"), unfinished("2"))
    store.fetcher.copy(url, url + "-copy")
    assert store.relay.requests[-1].query["rewriteToken"] == "t"
    assert store.fetcher.get(url + "-copy") == b"value"


def test_a_listing_follows_its_pages(store):
    urls = [store.put(str(number), b"") for number in range(5)]

    def in_pages_of_two(request, reply):
        page, first = json.loads(reply.body), int(request.query.get("pageToken", 0))
        page["items"] = everything[first : first + 2]
        page["nextPageToken"] = str(first + 2) if first < 3 else None
        reply.body = json.dumps(page).encode()
        reply.headers["Content-Length"] = len(reply.body)

    listing = store.relay.forward("GET", f"/storage/v1/b/{store.root[5:]}o", {})
    everything = json.loads(listing.body)["items"]
    store.relay.always(in_pages_of_two)
    assert [info.url for info in store.fetcher.list(store.root)] == urls


def test_a_missing_bucket_has_the_same_code_as_in_s3(store):
    store.relay.then(answer(404, b"The specified bucket does not exist."))
    with pytest.raises(safeclient.NotFoundError) as raised:
        store.fetcher.get("gs://absent/key")
    assert raised.value.code == "NoSuchBucket"


def test_tags_are_refused_before_anything_is_sent(store):
    store.relay.always(faults.reset())
    with pytest.raises(safeclient.InvalidArgumentError, match="no tags"):
        store.fetcher.put(store.root + "key", b"", tags={"a": "b"})


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("orgPolicyConstraintFailed", "Request violates an OrgPolicy constraint."),
        ("conditionNotMet", "Request violates constraint 'constraints/gcp.restrictNonCmek'"),
    ],
)
def test_a_policys_refusal_is_no_sign_of_an_existing_object(store, reason, message, overwrite):
    store.relay.always(refusal(412, reason, message))
    with pytest.raises(safeclient.AccessDeniedError, match="violates"):
        store.fetcher.put(store.root + "key", b"value", overwrite=overwrite)


@pytest.mark.parametrize("status", [404, 410])
def test_a_lost_upload_is_no_missing_object(store, status):
    store.relay.then(None, refusal(status, "notFound", "No such upload"))
    with pytest.raises(safeclient.TransferError, match="No such upload") as raised:
        store.fetcher.put(store.root + "key", LARGE)
    assert raised.value.status == status


def test_a_lost_copy_is_no_missing_object(store):
    url = store.put("key", b"value")
    store.relay.then(None, refusal(410, "gone", "The token has expired"))
    with pytest.raises(safeclient.TransferError, match="expired"):
        store.fetcher.copy(url, url + "-copy")
