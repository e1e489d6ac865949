import mmap
import time

import botocore.exceptions
import pytest

import safeclient
from safeclient._backends.s3.via_botocore import perform
from safeclient._fetcher.base import requests_of
from testbed import faults
from tests.data import noise

DATA = noise(33 * 2**20)


@pytest.fixture
def spoil_parts(bucket, monkeypatch):
    """Runs `fault(request)` before each part leaves."""
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", bucket.name)  # a client that no other test shares
    fetcher = safeclient.S3Fetcher()

    def install(fault):
        events = fetcher._endpoint.client(bucket.name).meta.events
        events.register("before-send.s3.UploadPart", lambda request, **_: fault(request))
        return fetcher

    return install


def test_a_part_that_fails_midway_is_sent_again(bucket, spoil_parts):
    failed = []

    def fail_once(request):
        if not failed:
            failed.append(request.body.read(1000))
            raise botocore.exceptions.ConnectionClosedError(endpoint_url=request.url)

    fetcher = spoil_parts(fail_once)
    fetcher.put(bucket.url("key"), DATA)
    assert fetcher.stats().retries == 1
    assert fetcher.get(bucket.url("key")) == DATA


@pytest.mark.minio
def test_a_failed_upload_leaves_no_parts_and_keeps_the_old_object(bucket, spoil_parts):
    def spoil_the_last(request):
        if "partNumber=3" in request.url:
            request.headers["Authorization"] += b"0"

    url, fetcher = bucket.put("key", b"earlier"), spoil_parts(spoil_the_last)
    with pytest.raises(PermissionError, match=url):
        fetcher.put(url, DATA)
    uploads = bucket.server.client.list_multipart_uploads(Bucket=bucket.name, Prefix="key")
    assert not uploads.get("Uploads")
    assert fetcher.get(url) == b"earlier"


def test_bad_sources_are_named(bucket, tmp_path):
    fetcher = safeclient.S3Fetcher()
    with pytest.raises(safeclient.NotFoundError, match="absent"):
        fetcher.upload_file(tmp_path / "absent", bucket.url("key"))
    with pytest.raises(ValueError, match="not a regular file"):
        fetcher.upload_file(tmp_path, bucket.url("key"))
    with pytest.raises(ValueError, match="put takes bytes, not str"):
        fetcher.put(bucket.url("key"), "text")
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        fetcher.put("s3://absent/key", b"")


def test_a_refused_upload_does_not_spoil_the_next(bucket):
    fetcher = safeclient.S3Fetcher()
    with pytest.raises(safeclient.NotFoundError):
        fetcher.put("s3://no-such-bucket/key", b"")  # no body, so the connection is kept
    fetcher.put(bucket.url("key"), b"value")
    assert fetcher.get(bucket.url("key")) == b"value"


def test_an_upload_drops_the_cached_copy(bucket, tmp_path):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path / "cache", "10mb"))
    url = bucket.put("key", b"first")
    assert fetcher.get(url) == b"first"
    fetcher.put(url, b"second")
    assert fetcher.get(url) == b"second"
    (tmp_path / "file").write_bytes(b"third")
    fetcher.upload_file(tmp_path / "file", url)
    assert fetcher.get(url) == b"third"


def test_a_completion_may_outlast_the_timeout_while_it_sends_spaces(scripted):
    """As AWS does while it joins the parts."""
    body = b" " * 1200 + b"<Result><Key>key</Key></Result>"
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
    scripted.always(faults.raw(head + body, rate=1000))
    fetcher = safeclient.S3Fetcher(timeout=0.6)
    events = fetcher._endpoint.client("bucket", 0.6).meta.events
    # The scripted server knows only GET.
    events.register("before-send.s3", lambda request, **_: setattr(request, "method", "GET"))
    target = fetcher._endpoint, requests_of(fetcher).context_for("s3://bucket/key")
    assert perform(*target, "complete_multipart_upload", Key="key", UploadId="1")["Key"] == "key"
    assert len(scripted.requests) == 1


def test_a_failed_put_lets_go_of_the_callers_buffer(scripted):
    scripted.always(faults.error(403, "AccessDenied"))
    with pytest.raises(safeclient.AccessDeniedError), mmap.mmap(-1, 1000) as memory:
        safeclient.S3Fetcher().put("s3://bucket/key", memory)


def test_time_spent_sending_counts_against_the_timeout(scripted):
    scripted.always(faults.error(503, "SlowDown"))
    fetcher = safeclient.S3Fetcher(timeout=1.5)
    events = fetcher._endpoint.client("bucket", 1.5).meta.events
    events.register("before-send.s3", lambda **_: time.sleep(1))
    with pytest.raises(safeclient.NoProgressError):
        fetcher.put("s3://bucket/key", b"data")
    assert len(scripted.requests) <= 3
