"""Ceph names another tenant's bucket `tenant:bucket`."""

import pytest

import safeclient
from safeclient._cli.main import main
from tests.data import noise

DATA = noise(4500)


@pytest.mark.parametrize("name", ["team_1:bucket", ":bucket"])
def test_a_tenants_bucket_takes_every_call(scripted, small_upload_parts, new_fetcher, name):
    fetcher, root = new_fetcher(), f"s3://{name}/"
    fetcher.put(root + "a", DATA, overwrite=False)
    fetcher.copy(root + "a", root + "b")
    assert [each.url for each in fetcher.list(root)] == [root + "a", root + "b"]
    assert fetcher.get(root + "b") == DATA
    fetcher.delete(root + "a")
    assert list(scripted.objects) == [(name, "b")]


def test_a_tenants_bucket_stays_in_the_path(scripted, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert safeclient.S3Fetcher().get(scripted.put("key", b"1", bucket="team:data")) == b"1"


def test_the_filesystem_and_the_commands_take_a_tenants_bucket(scripted, tmp_path):
    pytest.importorskip("fsspec")
    from safeclient.fsspec import FileSystem

    url = scripted.put("d/key", b"1", bucket="team:data")
    assert FileSystem().glob("s3://team:data/d/k*") == ["team:data/d/key"]
    assert FileSystem().cat("team:data/d/key") == b"1"
    assert main(["get", url, str(tmp_path / "file")]) == 0
    assert (tmp_path / "file").read_bytes() == b"1"


@pytest.mark.parametrize(
    "url", ["s3://localhost:9000/bucket/key", "s3://AKIAIOSFODNN7EXAMPLE:hush/hush@bucket/key"]
)
def test_a_port_or_a_secret_is_not_taken_for_a_bucket(scripted, url):
    with pytest.raises(safeclient.InvalidArgumentError, match="no valid bucket") as raised:
        safeclient.S3Fetcher().get(url)
    assert "hush" not in str(raised.value)
