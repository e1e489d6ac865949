"""Certificate authorities in a folder, wherever a bundle can be named."""

import shutil
import subprocess

import pytest

import safeclient
from testbed.environment import azure_connection_string
from testbed.scripted import ScriptedS3
from testbed.tls import Certificates


@pytest.fixture
def folder(certificates, tmp_path):
    (folder := tmp_path / "authorities").mkdir()
    shutil.copy(certificates.ca, folder)
    subprocess.run(["openssl", "rehash", folder], check=True)
    return str(folder)


@pytest.fixture
def urls(certificates, set_variables, monkeypatch):
    """One of each store, all on one server with a private certificate, and none there."""
    for name in "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR":
        monkeypatch.delenv(name, raising=False)
    with ScriptedS3(certificates) as server:
        names = "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT"
        set_variables(dict.fromkeys(names, server.endpoint))
        set_variables({"AZURE_STORAGE_CONNECTION_STRING": azure_connection_string(server.endpoint)})
        yield ["s3://bucket/a", "gs://b/a", "az://box/a", "hf://o/n/a", f"{server.endpoint}/b/a"]


@pytest.mark.parametrize("way", ["verify", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"])
def test_every_store_trusts_a_folder(urls, folder, monkeypatch, way):
    if way != "verify":
        monkeypatch.setenv(way, f"/absent:{folder}" if way == "SSL_CERT_DIR" else folder)
    fetcher = safeclient.Fetcher(verify=folder if way == "verify" else None)
    assert not any(map(fetcher.exists, urls))


def test_aws_ca_bundle_may_be_a_folder(urls, folder, monkeypatch, new_fetcher):
    monkeypatch.setenv("AWS_CA_BUNDLE", folder)
    assert not new_fetcher().exists(urls[0])
    assert safeclient.client("s3").list_objects_v2(Bucket="bucket")["KeyCount"] == 0


def test_openssls_folder_adds_to_its_file_but_not_to_a_named_bundle(
    urls, folder, set_variables, tmp_path
):
    stranger = Certificates(tmp_path / "stranger").ca
    set_variables({"SSL_CERT_DIR": folder, "SSL_CERT_FILE": stranger})
    assert not any(map(safeclient.Fetcher().exists, urls))
    named = shutil.copy(stranger, tmp_path / "named.pem")
    for url in urls:
        with pytest.raises(safeclient.TransferError, match="CERTIFICATE_VERIFY_FAILED"):
            safeclient.Fetcher(verify=str(named)).exists(url)


def test_a_folder_that_openssl_cannot_search_is_named(urls, certificates):
    with pytest.raises(safeclient.InvalidArgumentError, match="openssl rehash"):
        safeclient.Fetcher(verify=str(certificates.folder)).exists(urls[0])
