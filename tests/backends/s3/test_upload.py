import datetime
import mmap
import socket
import subprocess
import sys
import threading
import tracemalloc
from unittest import mock

import pytest

import safeclient
from safeclient._backends.s3 import errors, upload
from safeclient._backends.s3.url import S3Url
from safeclient._fetcher.s3 import endpoint_of
from safeclient._http.context import Retries
from testbed import faults
from testbed.messages import Reply, checksum_of
from testbed.servers import KMS_KEY
from tests.data import noise
from tests.memory import start_tracing
from tests.processes import DEADLINE

URL, SMALL = "s3://bucket/key", noise(4500)
LARGE = noise(2**20) * 16 + b"end"
OPTIONS = {
    "content_type": "text/plain;  charset=utf-8",
    "storage_class": "reduced_redundancy",
    "kms_key_id": KMS_KEY,
    "tags": {"the team": "a+b/c"},
    "metadata": {"Step": "12"},
}


def head(bucket, key):
    return bucket.server.client.head_object(Bucket=bucket.name, Key=key, ChecksumMode="ENABLED")


def tags(bucket, key):
    found = bucket.server.client.get_object_tagging(Bucket=bucket.name, Key=key)["TagSet"]
    return {tag["Key"]: tag["Value"] for tag in found}


def operations(scripted):
    return [request.operation for request in scripted.requests]


@pytest.mark.minio
@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_an_upload_has_its_options_and_a_checksum_of_the_whole(tls_bucket, new_fetcher, data):
    fetcher = new_fetcher(tags={"run": "7"}, metadata={"step": "0", "job": "x"}, content_type="a/b")
    fetcher.put(tls_bucket.url("a b+é"), data, **OPTIONS)
    found = head(tls_bucket, "a b+é")
    assert found["ChecksumCRC32"] == checksum_of("crc32", data)
    assert found["ContentType"] == OPTIONS["content_type"]
    assert found["StorageClass"] == "REDUCED_REDUNDANCY"
    assert (found["ServerSideEncryption"], found["SSEKMSKeyId"][-8:]) == ("aws:kms", KMS_KEY)
    assert found["Metadata"] == {"step": "12", "job": "x"}
    assert tags(tls_bucket, "a b+é") == {"the team": "a+b/c", "run": "7"}
    assert fetcher.get(tls_bucket.url("a b+é")) == data


def test_our_reads_verify_an_upload_in_parts(scripted, small_upload_parts, new_fetcher):
    new_fetcher().put(URL, SMALL)
    assert operations(scripted) == ["create", *["part"] * 5, "complete"]
    scripted.always(faults.flip_byte(2000))
    with pytest.raises(safeclient.IntegrityError):
        new_fetcher().get(URL)


@pytest.mark.minio
@pytest.mark.parametrize("part_size", [5 * 2**20, 2**30], ids=["in parts", "at once"])
def test_the_server_makes_a_copy_with_the_sources_properties(
    bucket, new_fetcher, monkeypatch, part_size
):
    monkeypatch.setattr("safeclient._backends.s3.copy._PART_SIZE", part_size)
    properties = {"Metadata": {"a": "1"}, "Tagging": "b=2", "ContentEncoding": "br"}
    url, fetcher = bucket.put("key", LARGE, ContentType="a/b", **properties), new_fetcher()
    fetcher.copy(url, bucket.url("copy"), encryption="aes256", metadata={"c": "3"})
    assert fetcher.stats().bytes == 0
    found = head(bucket, "copy")
    assert (found["ContentType"], found["ContentEncoding"]) == ("a/b", "br")
    assert (found["Metadata"], tags(bucket, "copy")) == ({"a": "1", "c": "3"}, {"b": "2"})
    assert found["ServerSideEncryption"] == "AES256"
    assert ("-4" in found["ETag"]) == (part_size < len(LARGE))
    assert fetcher.get(bucket.url("copy")) == LARGE
    assert "Uploads" not in bucket.server.client.list_multipart_uploads(Bucket=bucket.name)


@pytest.mark.minio
@pytest.mark.parametrize(
    ("data", "overwrite"), [(b"1", True), (b"1", False), (b"", False)], ids=["copy", "parts", "put"]
)
def test_each_way_to_copy_keeps_the_contents_headers(bucket, new_fetcher, data, overwrite):
    headers = {
        "CacheControl": "no-cache",
        "ContentLanguage": "de",
        "ContentType": "a/b",
        "Expires": datetime.datetime(2040, 1, 2, tzinfo=datetime.timezone.utc),
    }
    new_fetcher().copy(bucket.put("key", data, **headers), bucket.url("copy"), overwrite=overwrite)
    found = head(bucket, "copy")
    assert {name: found.get(name) for name in headers} == headers


@pytest.mark.parametrize("overwrite", [True, False], ids=["copy", "parts"])
def test_a_copy_keeps_the_bytes_of_a_header_that_is_not_ascii(bucket, new_fetcher, overwrite):
    source = bucket.put("key", b"1", ContentDisposition="voilà 日本")
    new_fetcher().copy(source, bucket.url("copy"), overwrite=overwrite)
    assert head(bucket, "copy")["ContentDisposition"].encode("latin-1").decode() == "voilà 日本"


@pytest.mark.parametrize("key", ["a b+c%20?versionId=1#", "größe/~日本"])
def test_an_odd_name_is_copied_and_deleted_as_typed(bucket, new_fetcher, key):
    fetcher, source = new_fetcher(), bucket.put(key, b"1", Metadata={"note": "two  spaces"})
    fetcher.copy(source, f"{source} copy")
    fetcher.delete(source)
    assert [each.url for each in fetcher.list(bucket.url())] == [f"{source} copy"]
    assert head(bucket, f"{key} copy")["Metadata"] == {"note": "two  spaces"}


def test_a_small_copy_and_a_deletion_need_no_botocore(bucket, monkeypatch):
    monkeypatch.delattr("safeclient._backends.s3.via_botocore.send")
    fetcher = safeclient.S3Fetcher()
    fetcher.copy(bucket.put("key", SMALL), bucket.url("copy"))
    fetcher.delete(bucket.url("key"))
    assert (fetcher.get(bucket.url("copy")), fetcher.exists(bucket.url("key"))) == (SMALL, False)


def test_a_small_source_is_not_copied_by_range(scripted):
    """S3 allows a range only of a source that is over 5 MB."""
    xml = Reply.xml("CopyPartResult", '<ETag>"00"</ETag>')
    scripted.always(
        faults.on("part", lambda request, reply: vars(reply).update(vars(xml))),
        faults.on("complete", faults.error(403, "AccessDenied")),
    )
    with pytest.raises(safeclient.AccessDeniedError):
        safeclient.S3Fetcher().copy(scripted.put("source", SMALL), URL, overwrite=False)
    [part] = [request for request in scripted.requests if request.operation == "part"]
    assert "x-amz-copy-source-range" not in part.headers


@pytest.mark.parametrize("bucket_name", ["bucket", "b--euw1-az1--x-s3"])
def test_unfinished_uploads_are_found_on_any_page_and_in_a_directory_bucket(
    scripted, monkeypatch, bucket_name
):
    uploads = [("run/other", "1"), ("run/key", "2"), ("run/key2", "3"), ("run/key", "4")]
    is_directory, aborted = bucket_name != "bucket", []

    async def perform(endpoint, context, operation, **given):
        if operation == "abort_multipart_upload":
            return aborted.append((given["Key"], given["UploadId"]))
        assert given["Prefix"] == ("run/" if is_directory else "run/key")
        at = int(given.get("KeyMarker", 0))
        assert given.get("UploadIdMarker") == (None if is_directory or not at else f"id{at}")
        return {
            "Uploads": [dict(zip(["Key", "UploadId"], uploads[at], strict=True))],
            "IsTruncated": at + 1 < len(uploads),
            "NextKeyMarker": str(at + 1),
            "NextUploadIdMarker": f"id{at + 1}",
        }

    monkeypatch.setattr(upload, "perform", perform)
    upload.abort_all(
        endpoint_of(safeclient.S3Fetcher()), lambda: mock.Mock(url=S3Url(bucket_name, "run/key"))
    )
    assert aborted == [uploads[1], uploads[3]]


def test_a_lost_reply_is_no_failure_where_reads_ask_for_no_checksum(
    scripted, small_upload_parts, monkeypatch
):
    monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
    scripted.always(faults.on("complete", faults.reset()))
    safeclient.S3Fetcher().put(URL, SMALL)
    assert safeclient.S3Fetcher().get(URL) == SMALL


@pytest.mark.parametrize("has_a_winner", [True, False])
def test_a_completion_that_ends_in_a_conflict_looks_for_the_winner(
    scripted, small_upload_parts, new_fetcher, monkeypatch, has_a_winner
):
    def conflict(request, reply):
        if has_a_winner:
            scripted.put("key", b"another's")
        reply.become_error(409, "ConditionalRequestConflict")

    monkeypatch.delitem(errors._BY_CODE, "ConditionalRequestConflict")  # no second try
    scripted.always(faults.on("complete", conflict))
    with pytest.raises(safeclient.AlreadyExistsError if has_a_winner else safeclient.TransferError):
        new_fetcher().put(URL, SMALL, overwrite=False)
    assert not scripted.writes.unfinished


def test_a_source_that_is_replaced_is_copied_anew(scripted):
    source = scripted.put("source", b"first")
    scripted.then(lambda request, reply: scripted.put("source", b"second"))
    safeclient.S3Fetcher().copy(source, URL)
    assert operations(scripted) == ["head", "copy"] * 2
    assert safeclient.S3Fetcher().get(URL) == b"second"


@pytest.mark.parametrize("failing", ["part", "complete"])
def test_a_failed_upload_leaves_no_parts_and_keeps_the_old_object(
    scripted, small_upload_parts, new_fetcher, failing
):
    scripted.put("key", b"earlier")
    scripted.always(faults.on(failing, faults.error(403, "AccessDenied")))
    with pytest.raises(safeclient.AccessDeniedError, match=URL):
        new_fetcher().put(URL, SMALL)
    assert not scripted.writes.unfinished
    assert new_fetcher().get(URL) == b"earlier"


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("last", ["put", "complete"])
def test_a_lost_reply_is_no_failure(scripted, small_upload_parts, new_fetcher, last, overwrite):
    scripted.always(faults.on(last, faults.reset()))
    new_fetcher().put(URL, data := SMALL[: 10 if last == "put" else None], overwrite=overwrite)
    assert operations(scripted).count(last) == 2
    assert new_fetcher().get(URL) == data


@pytest.mark.parametrize("overwrite", [True, False])
def test_anothers_object_is_not_taken_for_ours(scripted, small_upload_parts, overwrite):
    def intrude(request, reply):
        scripted.put("key", SMALL[::-1] if overwrite else SMALL)
        scripted.writes.unfinished.clear()

    scripted.always(faults.on("complete", faults.together(intrude, faults.unheard(faults.reset()))))
    with pytest.raises(safeclient.NotFoundError if overwrite else safeclient.AlreadyExistsError):
        safeclient.S3Fetcher().put(URL, SMALL, overwrite=overwrite)


def test_a_large_create_only_upload_fails_before_its_first_part(scripted, small_upload_parts):
    scripted.put("key", b"")
    with pytest.raises(FileExistsError) as raised:
        safeclient.S3Fetcher().put(URL, SMALL, overwrite=False)
    assert (raised.value.url, operations(scripted)) == (URL, ["head"])


@pytest.mark.parametrize("refuses", [True, False], ids=["refuses", "ignores"])
def test_a_server_without_whole_checksums_still_takes_uploads(
    scripted, small_upload_parts, new_fetcher, caplog, refuses
):
    scripted.writes.keeps_full_checksums = False
    scripted.always(
        faults.on("create", refuses and faults.error(501, "NotImplemented")),
        faults.on("complete", faults.reset()),
    )
    new_fetcher().put(URL, SMALL)
    assert new_fetcher().get(URL) == SMALL
    assert "reads of such objects go unverified" in caplog.text


def test_checksums_can_be_turned_off(scripted, small_upload_parts, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    for data in SMALL, b"short":
        safeclient.S3Fetcher().put(URL, data)
    assert len(scripted.requests) == 8
    for request in scripted.requests:
        assert not any("checksum" in name.lower() for name in request.headers)
        assert request.headers["x-amz-content-sha256"] != "UNSIGNED-PAYLOAD"


def test_a_server_that_got_other_bytes_is_sent_them_again(scripted, new_fetcher, no_pauses):
    scripted.always(faults.header("x-amz-checksum-crc32", "AAAAAA=="))
    with pytest.raises(safeclient.IntegrityError, match="AAAAAA=="):
        new_fetcher().put(URL, SMALL)
    assert operations(scripted) == ["put"] * 3


@pytest.mark.parametrize("ending", ["hang", "close", "reset"])
def test_a_refusal_before_the_body_is_read_is_heard(tls_scripted, ending):
    def refuse(request):
        reply = Reply.error(403, "AccessDenied")
        reply.ending = ending
        return reply

    tls_scripted.on_head = refuse
    with pytest.raises(safeclient.AccessDeniedError):
        safeclient.S3Fetcher(timeout=DEADLINE).put(URL, LARGE[: 15 * 2**20])


def test_a_server_that_stops_reading_is_tried_again_and_then_given_up(scripted):
    def stop_reading(request):
        released.wait(DEADLINE)
        return Reply.error(500, "Late")

    def only_once(request):
        scripted.on_head = None
        return stop_reading(request)

    released, fetcher = threading.Event(), safeclient.S3Fetcher(timeout=9)
    scripted.on_head = only_once
    fetcher.put(URL, LARGE[: 15 * 2**20])
    assert fetcher.stats().retries >= 1
    scripted.on_head = stop_reading
    with pytest.raises(safeclient.NoProgressError):
        safeclient.S3Fetcher(timeout=0.6).put(URL, LARGE[: 15 * 2**20])
    released.set()


def test_a_slow_upload_may_outlast_the_timeout(scripted, monkeypatch):
    # One attempt may be silent for the whole timeout, since a busy server can be for a third of it.
    monkeypatch.setattr(
        "safeclient._backends.s3.operations.Retries",
        lambda context, _: Retries(context, context.timeout),
    )
    # What the server's kernel has taken shows no more progress.
    scripted.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    scripted.upload_rate, fetcher = 2**20, safeclient.S3Fetcher(timeout=4)
    fetcher.put(URL, LARGE[: 5 * 2**20])
    assert fetcher.stats().retries == 0


def test_sending_the_same_bytes_again_is_no_progress(scripted, new_fetcher):
    scripted.always(faults.error(503, "SlowDown"))
    with pytest.raises(safeclient.NoProgressError):
        new_fetcher(timeout=0.5).put(URL, LARGE[: 8 * 2**20])


def test_a_completion_may_outlast_the_timeout_while_it_sends_spaces(
    scripted, small_upload_parts, new_fetcher
):
    """As AWS does while it joins the parts."""
    body = b" " * 1200 + b"<Result><ETag>etag</ETag></Result>"
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    scripted.always(faults.on("complete", faults.raw(reply, rate=400)))
    new_fetcher(timeout=2.5).put(URL, SMALL)
    assert operations(scripted).count("complete") == 1


def test_put_copies_nothing(bucket):
    fetcher = safeclient.S3Fetcher()
    fetcher.put(bucket.url("key"), b"")
    start_tracing()
    try:
        fetcher.put(bucket.url("key"), LARGE)
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20
    finally:
        tracemalloc.stop()


def test_a_failed_put_lets_go_of_the_callers_buffer(scripted, small_upload_parts):
    scripted.always(
        *(faults.on(each, faults.error(403, "AccessDenied")) for each in ["put", "part"])
    )
    for size in 1000, 9000:
        with pytest.raises(safeclient.AccessDeniedError), mmap.mmap(-1, size) as memory:
            safeclient.S3Fetcher().put(URL, memory)


@pytest.mark.parametrize("new", [SMALL[:4000], SMALL[::-1] * 2], ids=["shorter", "longer"])
def test_a_file_that_is_rewritten_while_it_is_sent_is_not_stored(
    scripted, small_upload_parts, tmp_path, new
):
    (path := tmp_path / "file").write_bytes(SMALL)
    scripted.then(lambda request, reply: path.write_bytes(new))
    with pytest.raises(safeclient.ObjectChangedError, match="written to"):
        safeclient.S3Fetcher().upload_file(path, URL)
    assert not scripted.objects and not scripted.writes.unfinished


def test_a_log_that_grows_is_stored_up_to_its_first_size(scripted, small_upload_parts, tmp_path):
    (path := tmp_path / "file").write_bytes(SMALL)
    scripted.then(lambda request, reply: path.write_bytes(SMALL * 2))
    safeclient.S3Fetcher().upload_file(path, URL)
    assert safeclient.S3Fetcher().get(URL) == SMALL


def test_bad_sources_and_destinations_are_named(bucket, tmp_path):
    fetcher, url = safeclient.S3Fetcher(), bucket.put("key", b"x")
    with pytest.raises(safeclient.NotFoundError, match="absent"):
        fetcher.upload_file(tmp_path / "absent", url)
    with pytest.raises(ValueError, match="not a regular file"):
        fetcher.upload_file(tmp_path, url)
    with pytest.raises(ValueError, match="put takes bytes, not str"):
        fetcher.put(url, "text")
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        fetcher.put("s3://absent/key", b"")
    for write in [
        lambda to: fetcher.upload_file(__file__, to),
        lambda to: fetcher.copy(url, to),
        lambda to: fetcher.open(to, "wb").write(b"x"),
    ]:
        with pytest.raises(safeclient.InvalidArgumentError, match="names a folder"):
            write(bucket.url("run/"))
    fetcher.put(bucket.url("run/"), b"")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contenttype": "a"}, "no option 'contenttype'; there are content_type"),
        ({"content_type": "a\r\nx-amz-acl: public-read"}, "one line of ASCII"),
        ({"metadata": {"a: b": "c"}}, "a name in metadata"),
        ({"metadata": {"a": "é"}}, "one line of ASCII"),
        ({"metadata": {"step": 5}}, "must be a str, not int"),
        ({"tags": "a=b"}, "a dict of strings"),
        ({"encryption": "kms"}, "one of AES256"),
        ({"encryption": "AES256", "kms_key_id": "key"}, "needs encryption='aws:kms'"),
        ({"overwrite": "no"}, "True or False"),
    ],
)
def test_a_bad_option_is_named_before_any_request(scripted, options, message):
    with pytest.raises(safeclient.InvalidArgumentError, match=message):
        safeclient.S3Fetcher().put(URL, b"", **options)
    assert not scripted.requests


AT_THE_END = """
import atexit, os, signal, sys, threading
import safeclient

def save(*_):
    fetcher = safeclient.S3Fetcher()
    fetcher.put(sys.argv[1] + "put", bytes(17 * 2**20))
    with fetcher.open(sys.argv[1] + "file", "wb") as file:
        file.write(bytes(17 * 2**20))

if sys.argv[2] == "atexit":
    atexit.register(save)
elif sys.argv[2] == "thread":
    threading.Thread(target=lambda: save(threading.main_thread().join())).start()
else:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(save()))
    with safeclient.S3Fetcher().open(sys.argv[1] + "interrupted", "wb") as file:
        file.write(bytes(11 * 2**20))
        signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize("when", ["atexit", "thread", "SIGTERM"])
def test_a_last_save_is_stored(scripted, when):
    command = [sys.executable, "-c", AT_THE_END, "s3://bucket/", when]
    job = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    lost = "'s3://bucket/interrupted' is not stored: SystemExit left its block\n"
    assert (job.returncode, job.stderr) == (0, lost if when == "SIGTERM" else "")
    sizes = {key: len(stored.data) for (_, key), stored in scripted.objects.items()}
    assert sizes == {"put": 17 * 2**20, "file": 17 * 2**20}
    assert not scripted.writes.unfinished
