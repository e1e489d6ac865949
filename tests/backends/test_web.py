import base64
import hashlib
import logging
import pickle
import traceback

import pytest

import safeclient
from testbed import faults
from testbed.scripted import ScriptedS3
from tests.data import noise
from tests.processes import in_child

pytestmark = pytest.mark.usefixtures("no_stalls")
DATA = noise(2_500_000)


@pytest.fixture
def other():
    with ScriptedS3() as running:
        running.put("key", DATA)
        yield running


def at(server, rest=""):
    return f"{server.endpoint}/bucket/key{rest}"


def redirect(location, status=302):
    return faults.error(status, "Found", {"Location": location})


@pytest.mark.parametrize("lack", ["no-ranges", "no-etag"])
def test_a_server_without_ranges_or_etags_is_read_as_one_stream(nginx, small_parts, lack):
    (nginx.files / "plain").write_bytes(DATA)
    url, fetcher = f"{nginx.endpoint}/{lack}/plain", safeclient.Fetcher()
    assert (fetcher.get(url), fetcher.stats().requests) == (DATA, 1)
    pairs = [(5, 9), (2_000_000, 2_000_100), (-7, None)]
    assert fetcher.get_ranges(url, pairs) == [DATA[start:end] for start, end in pairs]
    assert [fetcher.get(url, *pair) for pair in pairs] == [DATA[start:end] for start, end in pairs]
    with fetcher.open(url) as file:
        file.seek(1_500_000)
        assert in_child(file.read) == file.read() == DATA[1_500_000:]


@pytest.mark.parametrize("framing", ["chunked", "close"])
def test_a_reply_without_a_length_is_read_to_its_end(other, tmp_path, framing):
    reply = b"HTTP/1.1 200 OK\r\n\r\n" + DATA
    if framing == "chunked":
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        reply = b"%s%x\r\n%s\r\n0\r\n\r\n" % (head, len(DATA), DATA)
    other.always(faults.raw(reply))
    other.then(faults.raw(reply[: 9999 if framing == "chunked" else None]))
    (fetcher := safeclient.Fetcher()).download_file(at(other), tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == fetcher.open(at(other)).read() == DATA
    assert fetcher.get(at(other), 5, 9) == DATA[5:9]


@pytest.mark.parametrize(
    ("name", "form", "algorithm"),
    [
        ("Content-MD5", "{}", "md5"),
        ("x-goog-hash", "md5={}", "md5"),
        ("Repr-Digest", "sha-256=:{}:", "sha256"),
    ],
)
def test_a_checksum_that_the_server_gives_is_checked(other, name, form, algorithm):
    digest = base64.b64encode(hashlib.new(algorithm, DATA).digest()).decode()
    other.always(faults.header(name, form.format(digest)))
    other.then(faults.flip_byte())
    assert (safeclient.Fetcher().get(at(other)), len(other.requests)) == (DATA, 2)
    other.always(faults.header(name, form.format(digest)), faults.flip_byte())
    with pytest.raises(safeclient.IntegrityError):
        safeclient.Fetcher().open(at(other)).read()


def test_redirects_are_bounded(other):
    other.then(*[redirect("key", status) for status in (301, 302, 303, 307, 308) * 2])
    assert safeclient.Fetcher().get(at(other)) == DATA
    other.forget()
    other.always(redirect("/bucket/key"))
    with pytest.raises(safeclient.TransferError, match="more than 10"):
        safeclient.Fetcher().get(at(other))
    assert len(other.requests) == 11


def test_credentials_stay_with_the_first_host(scripted, other):
    scripted.put("key", b"value")
    scripted.then(redirect("key?again"), redirect(at(other).replace("//", "//in:jected@")))
    other.then(redirect(at(scripted)))
    assert safeclient.Fetcher().get(at(scripted).replace("//", "//me:p%40ss@")) == b"value"
    sent = [request.headers["Authorization"] for request in scripted.requests + other.requests]
    assert sent == [f"Basic {base64.b64encode(b'me:p@ss').decode()}"] * 2 + [None] * 2


def test_a_redirect_never_steps_down_to_http_or_leaves_the_web(tls_scripted, other, certificates):
    for location in at(other, "?sig=hunter2hunter2"), "file:///etc/hostname", "http://[":
        tls_scripted.then(redirect(location))
        with pytest.raises(safeclient.TransferError, match="redirects to") as raised:
            safeclient.Fetcher(verify=certificates.ca).get(at(tls_scripted))
        assert "hunter2hunter2" not in str(raised.value)
    assert not other.requests


def test_a_query_or_a_password_never_appears_in_a_message(other, caplog, tmp_path, no_pauses):
    url = at(other, "?Id=a@b&X-Amz-Signature=hunter2hunter2").replace("//", "//me:hunter2hunter2@")
    fetcher = safeclient.Fetcher(cache=safeclient.Cache(tmp_path / "cache", "64kb"))
    shown = [fetcher.stat(url), fetcher.open(url).name]
    calls = [fetcher.get, fetcher.delete, fetcher.list, lambda url: fetcher.put(url, b"")]
    calls += [lambda url: fetcher.copy(url, url), lambda url: fetcher.get(f"x{url}")]
    calls += [lambda url: fetcher.download_file(url, tmp_path), safeclient.S3Fetcher().get]
    calls += [lambda url: fetcher.get(url.replace("/bucket", "x/bucket")), fetcher.open]
    calls += [
        lambda url: fetcher.upload_file(url, "file"),
        lambda url: fetcher.get(f"az://c/k?sig={url}"),
    ]
    with caplog.at_level(logging.DEBUG, "safeclient"):
        with pytest.raises(safeclient.NoSpaceError) as raised, fetcher.local_path(url):
            pass
        shown.append(raised.value)
        other.always(faults.error(403, "Denied", Message=url))
        other.then(faults.error(500, "Oops", Message=url))
        for call in calls:
            with pytest.raises(safeclient.SafeClientError) as raised:
                call(url)
            shown += [traceback.format_exception(raised.value), pickle.dumps(raised.value)]
    assert "/bucket/key?..." in caplog.text
    assert "hunter2hunter2" not in f"{shown} {caplog.text}"
    assert other.requests[0].query == {"Id": "a@b", "X-Amz-Signature": "hunter2hunter2"}


@pytest.mark.parametrize(
    ("ignored", "query", "requests"),
    [
        (False, "X-Amz-Date={0}&X-Amz-Signature={0}", 4),
        (True, "X-Amz-Date={0}&X-Amz-Signature={0}", 2),
        (True, "X-Goog-Date={0}&X-Goog-Signature={0}", 2),
        (True, "se={0}&sig={0}", 2),
        (True, "skdutid={0}&sduoid={0}&srh={0}&srq={0}&sig={0}", 2),
        (True, "Expires={0}&Signature={0}&Key-Pair-Id=1", 2),
        (True, "se={0}", 4),
        ([" Token "], "token={0}", 2),
    ],
)
def test_a_new_signature_keeps_the_cache_warm_if_asked(other, tmp_path, ignored, query, requests):
    fetcher = safeclient.Fetcher(
        cache=safeclient.Cache(tmp_path, "20mb"), ignore_signatures=ignored
    )
    for signature in 1, 2:
        for version in 1, 2:
            url = at(other, f"?versionId={version}&{query.format(signature)}")
            assert pickle.loads(pickle.dumps(fetcher)).get(url) == DATA
    assert sum("If-None-Match" not in each.headers for each in other.requests) == requests


@pytest.mark.minio
def test_a_presigned_url_is_read_in_parts(bucket, small_parts):
    bucket.put("a b", DATA)
    url = bucket.server.client.generate_presigned_url(
        "get_object", {"Bucket": bucket.name, "Key": "a b"}
    )
    assert (fetcher := safeclient.Fetcher()).get(url) == DATA
    assert fetcher.stats().requests >= 25


def test_an_s3_gateway_that_redirects_works(scripted, other, new_fetcher, small_parts):
    scripted.always(redirect(at(other, "?Signature=hunter2hunter2")))
    other.then(faults.error(403, "Expired"))
    assert new_fetcher().get("s3://bucket/key") == DATA
    sent = {name.lower() for request in other.requests for name in request.headers}
    assert not [name for name in sent if name.startswith(("authorization", "x-amz-"))]
    other.always(faults.error(403, "Denied", Message="Signature=hunter2hunter2"))
    with pytest.raises(safeclient.AccessDeniedError) as raised:
        new_fetcher().get("s3://bucket/key")
    assert "hunter2hunter2" not in str(raised.value)
