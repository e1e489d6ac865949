"""Habits of servers other than MinIO, and of Pythons other than ours."""

import gzip
import subprocess
import sys

import pytest

import safeclient
from testbed import faults
from tests.data import noise

pytestmark = pytest.mark.usefixtures("no_stalls")
WRONG_CRC = faults.header("x-amz-checksum-crc32", "AAAAAA==")
GCS = {"x-goog-stored-content-encoding": "gzip"}


@pytest.mark.parametrize("place", ["variable", "profile"])
def test_checksums_can_be_switched_off(scripted, new_fetcher, monkeypatch, tmp_path, place):
    url = scripted.put("key", b"value")
    if place == "variable":
        monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "WHEN_REQUIRED")
    else:
        (tmp_path / "config").write_text("[default]\nresponse_checksum_validation = when_required")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    scripted.always(WRONG_CRC)
    scripted.then(faults.cut(2))
    assert new_fetcher().get(url) == b"value"
    assert [request.headers["x-amz-checksum-mode"] for request in scripted.requests] == [None] * 2


def test_a_mistyped_checksum_setting_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "never")
    with pytest.raises(safeclient.InvalidArgumentError, match="when_required: 'never'"):
        safeclient.S3Fetcher()


def test_a_ranged_replys_checksum_counts_only_if_it_is_of_the_full_object(scripted, new_fetcher):
    url = scripted.put("key", b"value")
    scripted.always(WRONG_CRC)
    assert new_fetcher().get(url, 0, 100) == b"value"
    scripted.always(WRONG_CRC, faults.header("x-amz-checksum-type", "FULL_OBJECT"))
    assert new_fetcher().get(url, 0, 2) == b"va"
    with pytest.raises(safeclient.IntegrityError):
        new_fetcher().get(url, 0, 100)


@pytest.mark.parametrize(
    "habits", [{}, {"headers": GCS}, {"headers": GCS, "sized": True}], ids=["R2", "GCS", "sized"]
)
def test_an_object_that_the_server_would_unzip_comes_as_stored(
    scripted, new_fetcher, small_parts, tmp_path, habits
):
    stored = gzip.compress(noise(1_100_000), 1)
    url, fetcher = scripted.put("key", stored), new_fetcher()
    scripted.always(faults.unzip_unless_accepted(stored, **habits))
    scripted.then(None, None, faults.cut(1000))
    assert fetcher.get(url) == stored
    assert fetcher.get(url, 5, 50) == stored[5:50]
    assert fetcher.get(url, -8) == stored[-8:]
    assert fetcher.stat(url).size == len(stored)
    with fetcher.open(url) as file:
        assert file.read() == stored
    cached = new_fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    with cached.local_path(url) as path:
        assert path.read_bytes() == stored
    assert not any("accept-encoding" in r.headers["Authorization"] for r in scripted.requests)


def test_no_proxy_is_invited_to_compress_an_ordinary_object(scripted, new_fetcher):
    url = scripted.put("key", b"value")
    scripted.then(faults.together(faults.header("Content-Length", None), faults.cut(5)))
    assert new_fetcher().get(url) == b"value"
    assert {request.headers["Accept-Encoding"] for request in scripted.requests} == {"identity"}


def test_namespaces_keep_tenants_apart_in_one_cache(scripted, tmp_path):
    cache = safeclient.Cache(tmp_path, "10mb")
    tenants = {name: safeclient.S3Fetcher(cache=cache, cache_namespace=name) for name in "ab"}
    tenants["none"] = safeclient.S3Fetcher(cache=cache)
    for name, fetcher in tenants.items():
        url = scripted.put("key", name.encode() * 2)
        assert fetcher.get(url) == name.encode() * 2
    tenants["b"].put(url, b"drops only its own copy")
    del tenants["b"]
    scripted.forget()
    for name, fetcher in tenants.items():
        with fetcher.local_path(url) as path:
            assert path.read_bytes() == fetcher.get(url) == fetcher.get(url, 0) == name.encode() * 2
    assert not scripted.requests
    assert tenants["none"]._request_factory.origin(url).name == f"{scripted.endpoint}\0bucket\0key"
    for bad in ["", "a\0b", 5]:
        with pytest.raises(safeclient.InvalidArgumentError, match="cache_namespace"):
            safeclient.S3Fetcher(cache_namespace=bad)


UNDER_FIPS = """
import hashlib, sys

def refuse(*arguments, **keywords):
    raise ValueError("unsupported under FIPS")

def new(name, *arguments, new=hashlib.new, **keywords):
    refused = name.lower().startswith(("md5", "blake"))
    return (refuse if refused else new)(name, *arguments, **keywords)

hashlib.blake2b = hashlib.blake2s = hashlib.md5 = refuse
hashlib.new = new
import safeclient

safeclient.download_file("s3://bucket/key", sys.argv[1])
safeclient.S3Fetcher().put("s3://bucket/copy", b"value")
safeclient.client("s3").head_object(Bucket="bucket", Key="key")
"""


def test_a_python_that_refuses_blake2_and_md5_works(scripted, tmp_path):
    scripted.put("key", b"value", checksum="md5")
    command = [sys.executable, "-c", UNDER_FIPS, tmp_path / "file"]
    assert "refuses MD5" in subprocess.run(command, capture_output=True, text=True).stderr
    assert (tmp_path / "file").read_bytes() == b"value"
    assert [request.method for request in scripted.requests] == ["GET", "PUT", "HEAD"]
