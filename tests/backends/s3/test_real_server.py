"""The happy paths, against a server that checks signatures."""

import datetime
import os
import pickle

import pytest

import safeclient
from safeclient._concurrency.wait import block_on
from safeclient._fetcher.base import requests_of
from safeclient._transfer import download
from testbed.messages import checksum_of
from tests.data import noise
from tests.processes import START_METHODS, in_child

KEYS = ["a", "a#1.jpg", "a?b", "a%20b", "a b", "a+b", "é/日本", "a=&;:@$,'()*!~", "a\tb", " a "]
LONGEST_KEY = "/".join(["k" * 204] * 5)


@pytest.fixture(params=["bucket", "tls_bucket"])
def any_bucket(request):
    return request.getfixturevalue(request.param)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [0, 1, 100_000, 9 * 2**20 + 1])
def test_every_way_of_reading_gives_the_bytes(any_bucket, new_fetcher, tmp_path, size):
    data = noise(size)
    url = any_bucket.put("key", data)
    fetcher = new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "20mb"))
    fetcher.download_file(url, tmp_path / "new/folder/file")
    assert (tmp_path / "new/folder/file").read_bytes() == data
    assert os.listdir(tmp_path / "new/folder") == ["file"]
    with fetcher.local_path(url) as path, fetcher.open(url) as file:
        assert path.read_bytes() == file.read() == data
    assert new_fetcher().get(url) == fetcher.get(url) == data
    assert list(new_fetcher().get_many([url] * 3)) == [data] * 3


def test_a_range_is_a_slice(bucket, new_fetcher, tmp_path):
    cached = new_fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    for data in [b"", b"0123456789"]:
        url = bucket.put(f"key{len(data)}", data)
        cached.get(url)
        for start in [None, -20, -3, 0, 4, 10, 20]:
            for end in [None, -3, 0, 4, 10, 20]:
                assert new_fetcher().get(url, start, end) == data[start:end], (start, end)
                assert cached.get(url, start, end) == data[start:end], (start, end)
    with pytest.raises(FileNotFoundError):
        new_fetcher().get(bucket.url("absent"), 3, 3)


@pytest.mark.minio
def test_each_key_gives_its_own_bytes(bucket, new_fetcher):
    urls = {key: bucket.put(key, key.encode()) for key in [*KEYS, LONGEST_KEY]}
    fetcher = new_fetcher()
    for key, url in urls.items():
        assert fetcher.get(url) == fetcher.get(url.replace("s3://", "S3A://")) == key.encode()
    assert {info.url for info in fetcher.list(bucket.url())} == set(urls.values())


@pytest.mark.minio
@pytest.mark.parametrize("algorithm", ["crc32", "crc32c", "crc64nvme", "sha1", "sha256"])
def test_minios_stored_checksums_are_found_and_agree(bucket, new_fetcher, algorithm):
    data = noise(9 * 2**20)
    stated = {f"Checksum{algorithm.upper()}": checksum_of(algorithm, data)}
    url, fetcher = bucket.put("key", data, **stated), new_fetcher()
    got, version = block_on(download.read(requests_of(fetcher).context_for(url)))
    assert (got, version.checksum.algorithm) == (data, algorithm)


@pytest.mark.minio
def test_errors_name_the_url_the_endpoint_and_the_code(bucket, new_fetcher, no_stalls):
    url = bucket.put("key", b"")
    wrong_secret = {"aws_access_key_id": "dummy-access-key", "aws_secret_access_key": "wrong"}
    for fetcher, target, kind, code in [
        (new_fetcher(), url + "2", FileNotFoundError, "NoSuchKey"),
        (new_fetcher(), "s3://absent/key", FileNotFoundError, "NoSuchBucket"),
        (new_fetcher(anonymous=True), url, PermissionError, "AccessDenied"),
        (new_fetcher(**wrong_secret), url, PermissionError, "SignatureDoesNotMatch"),
    ]:
        with pytest.raises(kind, match=f"{target} at {bucket.endpoint}.*{code}") as raised:
            fetcher.get(target)
        assert isinstance(raised.value, safeclient.SafeClientError)
        assert fetcher.stats().requests == 1


@pytest.mark.minio
def test_a_clock_that_is_an_hour_off_is_corrected(bucket, new_fetcher):
    url, fetcher = bucket.put("key", b"value"), new_fetcher()
    for read in [lambda: fetcher.get(url), lambda: list(fetcher.list(url))]:
        fetcher._endpoint.clock_offset = 3600.0
        assert read()
        assert abs(fetcher._endpoint.clock_offset) < 60


def test_an_unknown_ca_is_refused_at_once(
    tls_bucket, new_fetcher, certificates, monkeypatch, no_stalls
):
    url = tls_bucket.put("key", b"value")
    monkeypatch.delenv("AWS_CA_BUNDLE")
    fetcher = new_fetcher()
    with pytest.raises(safeclient.TransferError, match=r"CERTIFICATE_VERIFY_FAILED.*AWS_CA_BUNDLE"):
        fetcher.get(url)
    assert fetcher.stats().retries == 0
    assert new_fetcher(verify=certificates.ca).get(url) == b"value"


@pytest.mark.parametrize("method", START_METHODS)
def test_a_used_fetcher_works_in_a_worker(tls_bucket, tmp_path, method):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    assert fetcher.get(tls_bucket.put("one", b"1")) == b"1"
    assert in_child(fetcher.get, tls_bucket.put("two", b"2"), method=method) == b"2"
    with pytest.raises(FileNotFoundError, match="absent"):
        in_child(fetcher.get, tls_bucket.url("absent"), method="fork")
    assert fetcher.cache.stats().misses >= 2
    assert pickle.loads(pickle.dumps(fetcher)).stats().requests == 0


def test_stat_and_list_agree(bucket, new_fetcher):
    urls = [bucket.put("folder/empty", b""), bucket.put("folder/full", b"12345")]
    bucket.put("other", b"")
    fetcher = new_fetcher()
    listed = list(fetcher.list(bucket.url("folder/")))
    assert [(info.url, info.size) for info in listed] == list(zip(urls, [0, 5], strict=True))
    assert listed[1].etag == "827ccb0eea8a706c4c34a16891f84e7b"
    for info in listed:
        stated = fetcher.stat(info.url)
        assert (stated.url, stated.size, stated.etag) == (info.url, info.size, info.etag)
        assert abs(stated.modified - info.modified) <= datetime.timedelta(seconds=1)


@pytest.mark.parametrize("size", [0, 5, 33 * 2**20])
def test_uploads_arrive_whole(any_bucket, tmp_path, size):
    data, fetcher = noise(size), safeclient.S3Fetcher()
    (tmp_path / "file").write_bytes(data)
    fetcher.put(any_bucket.url("put"), data)
    fetcher.upload_file(tmp_path / "file", any_bucket.url("file"))
    for key in ["put", "file"]:
        assert fetcher.get(any_bucket.url(key)) == data
        assert fetcher.stat(any_bucket.url(key)).etag.count("-") == (size > 5)
