import concurrent.futures
import gzip
import json
import threading

import pytest

import safeclient
from safeclient._backends.base import WriteOptions
from safeclient._concurrency.wait import polls
from safeclient._fetcher.base import requests_of
from safeclient._http.source import UploadSource
from testbed import faults
from testbed.messages import Reply
from tests.backends.stores import make_store
from tests.data import noise

LARGE = noise(17 * 2**20 + 5)
PART = 300_000
SIX_PARTS = noise(6 * PART - 7)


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
    store.fetcher.put(store.root + "key", LARGE, overwrite=False)
    assert store.fetcher.get(store.root + "key") == LARGE


@pytest.mark.parametrize("overwrite", [True, False])
def test_an_upload_that_is_damaged_on_its_way_stores_nothing(store, overwrite, no_pauses):
    def damage(request, reply):
        if request.method == "PUT" and len(request.body) > 2**20:
            request.body = b"!!" + bytes(request.body[2:])

    store.relay.always(damage)
    with pytest.raises(safeclient.IntegrityError):
        store.fetcher.put(store.root + "key", LARGE, overwrite=overwrite)
    assert not store.fetcher.exists(store.root + "key")
    assert not store.relay.uploads
    assert not any(session["data"] for session in store.relay.sessions.values())


@pytest.fixture
def tiny_parts(monkeypatch):
    monkeypatch.setattr("safeclient._transfer.stream._STAGES", [(PART, 8)])


def stream(store, data=SIX_PARTS, **options):
    with store.fetcher.open(url := store.root + "a/b c+é%20?#&", "wb", **options) as file:
        file.write(data)
    return url


def test_a_streams_parts_travel_at_once_and_keep_its_options(store, tiny_parts, no_stalls):
    together = threading.Barrier(6, timeout=60)
    store.relay.always(lambda request, reply: request.operation == "part" and together.wait())
    url = stream(store, content_type="a/b", metadata={"run": "7"}, kms_key_id="projects/key")
    assert store.fetcher.get(url) == SIX_PARTS
    info = store.fetcher.stat(url)
    assert (info.content_type, info.metadata) == ("a/b", {"run": "7"})
    assert store.relay.requests[0].headers["x-goog-encryption-kms-key-name"] == "projects/key"
    # A role that can only create, or a retention policy, would refuse anything else.
    writes = {each.operation for each in store.relay.requests if each.method != "GET"}
    assert writes == {"create", "part", "complete"}


@pytest.mark.parametrize(
    "options",
    [{"overwrite": False}, {"storage_class": "archive"}, {"metadata": {"empty": ""}}],
    ids=["create-only", "cold", "no header"],
)
def test_what_a_multipart_upload_cannot_do_is_sent_in_order(store, tiny_parts, options):
    assert store.fetcher.get(stream(store, **options)) == SIX_PARTS
    assert store.relay.sessions
    assert not any("uploads" in request.query for request in store.relay.requests)


@pytest.mark.parametrize(
    "fault",
    [faults.error(403, "AccessDenied"), faults.error(501, "NotImplemented"), None],
    ids=["a narrow role", "a gateway", "the emulator"],
)
def test_without_multipart_uploads_the_parts_go_in_order(store, tiny_parts, fault):
    seen_early = []

    def look(request, reply):
        if request.method == "PUT":
            listing = store.relay.forward("GET", f"/storage/v1/b/{store.root[5:]}o", {})
            seen_early.extend(json.loads(listing.body).get("items") or ())

    store.relay.offers_multipart = False
    store.relay.then(fault)
    store.relay.always(look)
    assert store.fetcher.get(stream(store)) == SIX_PARTS
    assert not seen_early


def test_parts_that_wait_for_their_turn_share_a_request(store, no_stalls):
    new_context = requests_of(store.fetcher).contexts(url := store.root + "key")
    upload = new_context().backend.new_upload(new_context, WriteOptions(overwrite=False))
    whole = UploadSource.of(SIX_PARTS)
    upload.begin()
    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        later = [
            threads.submit(upload.send_part, n + 1, n * PART, whole.part(n * PART, PART))
            for n in range(1, 6)
        ]
        assert any(len(upload._unsent) == 5 for _ in polls(60))
        upload.send_part(1, 0, whole.part(0, PART))
    assert [each.result() for each in later] == [None] * 5
    upload.commit()
    assert store.fetcher.get(url) == SIX_PARTS
    assert max(len(request.body) for request in store.relay.requests) > 5 * PART


@pytest.mark.parametrize("can_read", [True, False])
def test_a_commit_whose_reply_was_lost_is_looked_for(store, tiny_parts, can_read):
    lose_the_reply = faults.on("complete", faults.reset())
    if can_read:
        store.relay.always(lose_the_reply)
        assert store.fetcher.get(stream(store)) == SIX_PARTS
    else:
        store.relay.always(lose_the_reply, faults.on("get", refusal(403, "forbidden", "No")))
        with pytest.raises(safeclient.TransferError, match="unknown whether"):
            stream(store)


def test_an_older_object_is_not_taken_for_a_lost_commit(store, tiny_parts):
    def drop_the_upload(request, reply):
        store.relay.uploads.clear()
        faults.unheard(faults.reset())(request, reply)

    stream(store, SIX_PARTS[::-1])
    store.relay.always(faults.on("complete", drop_the_upload))
    with pytest.raises(safeclient.TransferError):
        stream(store)


def test_the_checksum_of_the_joined_parts_is_compared(store, tiny_parts):
    def swap_two_parts(request, reply):
        [(_, parts)] = store.relay.uploads.values()
        parts["1"], parts["2"] = (parts["1"][0], parts["2"][1]), (parts["2"][0], parts["1"][1])

    store.relay.always(faults.on("complete", swap_two_parts))
    with pytest.raises(safeclient.IntegrityError, match="write it again"):
        stream(store)


def test_a_killed_writers_parts_are_found_and_removed(store):
    store.relay.page_size, contexts = 2, requests_of(store.fetcher).contexts
    for name in "key", "key", "key", "key-2":
        new_context = contexts(store.root + name)
        (backend := new_context().backend).new_upload(new_context, WriteOptions()).begin()
    backend.abort_uploads(contexts(store.root + "key"))
    assert {begun.key for begun, _ in store.relay.uploads.values()} == {"key-2"}


def test_an_emulator_without_multipart_uploads_has_none_to_remove(gs_root):
    fetcher = safeclient.Fetcher()
    fetcher.put(url := gs_root + "key", b"value")
    new_context = requests_of(fetcher).contexts(url)
    new_context().backend.abort_uploads(new_context)
    assert fetcher.get(url) == b"value"


def test_googles_sdk_can_use_the_scripted_multipart_upload(store, tmp_path):
    storage = pytest.importorskip("google.cloud.storage")
    manager = pytest.importorskip("google.cloud.storage.transfer_manager")
    credentials = pytest.importorskip("google.auth.credentials").AnonymousCredentials()
    client = storage.Client("p", credentials, client_options={"api_endpoint": store.relay.endpoint})
    (path := tmp_path / "file").write_bytes(SIX_PARTS)
    blob = client.bucket(store.root[5:-1]).blob("a/b c+é%20?#&")
    manager.upload_chunks_concurrently(str(path), blob, chunk_size=PART, worker_type="thread")
    assert store.fetcher.get(store.root + blob.name) == SIX_PARTS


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


@pytest.mark.parametrize(("status", "overwrite"), [(404, True), (404, False), (410, False)])
def test_a_lost_upload_is_no_missing_object(store, status, overwrite):
    store.relay.then(None, refusal(status, "notFound", "No such upload"))
    with pytest.raises(safeclient.TransferError, match="No such upload") as raised:
        store.fetcher.put(store.root + "key", LARGE, overwrite=overwrite)
    assert raised.value.status == status


def test_a_lost_copy_is_no_missing_object(store):
    url = store.put("key", b"value")
    store.relay.then(None, refusal(410, "gone", "The token has expired"))
    with pytest.raises(safeclient.TransferError, match="expired"):
        store.fetcher.copy(url, url + "-copy")
