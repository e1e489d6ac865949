"""Arguments as people type them, and the errors that they get."""

import pickle

import pytest

import safeclient
from safeclient._util.sizes import format_size, parse_size

ERRORS = [getattr(safeclient, name) for name in safeclient.__all__ if name.endswith("Error")]


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_pickles_and_is_built_from_one_string(kind):
    copy = pickle.loads(pickle.dumps(kind("message")))
    assert (type(copy), str(copy)) == (kind, "message")
    assert isinstance(copy, safeclient.SafeClientError)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (5, 5),
        (2e9, 2 * 10**9),
        ("100", 100),
        ("50gb", 50 * 2**30),
        (" 1.5 GiB\n", 3 * 2**29),
        ("2K", 2048),
    ],
)
def test_sizes_are_read_in_powers_of_1024(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    "text", ["", "gb", "-1", -1, "1,5gb", "5 bananas", None, True, float("nan")]
)
def test_other_sizes_are_refused(text):
    with pytest.raises(ValueError, match="50gb"):
        parse_size(text)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("bucket/key", "not an S3 URL"),
        ("https://127.0.0.1:9/key?X-Amz-Signature=secret", "not an S3 URL"),
        ("s3://id:secret@bucket/key", "no valid bucket"),
        ("s3:///key", "no valid bucket"),
        ("s3://my bucket/key", "no valid bucket"),
        ("s3://bucket", "no key"),
        ("s3://bucket/" + "é" * 513, "1,026 bytes"),
        ("s3://bucket/\ud800", "not valid Unicode"),
        (None, "must be a str"),
    ],
    ids=range(9),
)
def test_a_malformed_url_is_refused_before_any_request(scripted, url, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words) as raised:
        safeclient.S3Fetcher().get(url)
    assert "secret" not in str(raised.value)
    assert not scripted.requests


def test_a_password_that_is_not_text_is_refused():
    with pytest.raises(safeclient.InvalidArgumentError, match="must look like") as raised:
        safeclient.Fetcher().get("http://user:secret\udcf7@127.0.0.1:9/key")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"endpoint_url": "127.0.0.1:9"}, "must look like https://host"),
        ({"endpoint_url": "http://id:hunter2@127.0.0.1:9"}, "no keys in it"),
        ({"endpoint_url": "http://127.0.0.1:port"}, "must look like"),
        ({"endpoint_url": "https://127.0.0.1:9", "verify": "absent.pem"}, "absent.pem"),
        ({"profile": "absent"}, "absent"),
        ({"region": "us east"}, "us east"),
        ({"timeout": 0}, "positive number"),
        ({"timeout": None}, "positive number"),
        ({"cache": "folder"}, "safeclient.Cache"),
        ({"aws_access_key_id": "id"}, "pass both"),
        ({"aws_access_key_id": "id", "aws_secret_access_key": b"hunter2"}, "not bytes"),
        ({"anonymous": "false"}, "anonymous must be True or False, not str"),
        ({"requester_pays": "no"}, "requester_pays must be"),
        ({"direct": []}, "direct must be"),
        ({"endpoint_url": 9000}, "endpoint_url must be a URL, not int"),
        ({"profile": 5}, "profile must be"),
        ({"region": ["us-east-1"]}, "region must be"),
        ({"verify": 5}, "verify must be a path"),
        ({"timeout": "60"}, "positive number"),
    ],
)
def test_bad_settings_fail_when_the_fetcher_is_made(arguments, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words) as raised:
        safeclient.S3Fetcher(**arguments)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda fetcher: fetcher.get_many("s3://bucket/key"), "for one, use get"),
        (lambda fetcher: fetcher.get_many([], concurrency=0), "1 to 256"),
        (lambda fetcher: fetcher.get("s3://bucket/key", 1.5), "integers"),
        (lambda fetcher: fetcher.get_many(5), "urls must be an iterable"),
        (lambda fetcher: fetcher.get_many([], return_exceptions="no"), "True or False"),
        (lambda fetcher: fetcher.get_ranges("s3://bucket/key", (0, 5)), "integers"),
        (lambda fetcher: fetcher.get_ranges("s3://bucket/key", None), "ranges must be"),
        (lambda fetcher: fetcher.download_file(None, "file"), "remote must be a path"),
        (lambda fetcher: fetcher.download_file("s3://bucket/key", 5), "local must be a path"),
        (lambda fetcher: fetcher.upload_file(5, "s3://bucket/key"), "local must be a path"),
        (lambda fetcher: fetcher.list(None), "must be a str"),
        (lambda fetcher: fetcher.local_path("s3://bucket/key"), "needs a cache"),
    ],
)
def test_misuse_is_explained(misuse, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words):
        misuse(safeclient.S3Fetcher())
