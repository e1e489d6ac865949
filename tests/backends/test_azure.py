import base64
import contextlib
import datetime
import email.utils
import logging
import pickle
import time

import pytest

import safeclient
from safeclient._fetcher.base import requests_of
from testbed import faults
from testbed.environment import AZURE_ACCOUNT, AZURE_KEY, azure_connection_string
from testbed.messages import Reply, checksum_of
from tests.backends.stores import make_store
from tests.data import noise

LARGE = noise(17 * 2**20 + 5)


@pytest.fixture
def store(request):
    return make_store(request, "az", relayed=True)


def container_of(blob, azurite, root):
    text = "DefaultEndpointsProtocol=http;" + azure_connection_string(azurite.endpoint)
    return blob.ContainerClient.from_connection_string(text, root[5:-1])


def test_an_append_keeps_the_tags(az_root, azurite):
    container = container_of(pytest.importorskip("azure.storage.blob"), azurite, az_root)
    container.upload_blob("log", b"a", tags={"t": "a b", "u": "c"})
    filesystem = pytest.importorskip("safeclient.fsspec").FileSystem(safeclient.Fetcher())
    with filesystem.open(f"{az_root}log", "ab") as file:
        file.write(b"b")
    assert container.download_blob("log").readall() == b"ab"
    assert container.get_blob_client("log").get_blob_tags() == {"t": "a b", "u": "c"}


def test_both_directions_agree_with_azures_sdk(az_root, azurite):
    container = container_of(pytest.importorskip("azure.storage.blob"), azurite, az_root)
    fetcher, metadata = safeclient.Fetcher(), {"a_b": "7", "a1": "8"}
    for name, data in {"a/b c+é%20?#": b"small", "large": LARGE}.items():
        options = {"metadata": metadata, "tags": {"t": "a b"}, "storage_class": "cool"}
        fetcher.put(f"{az_root}ours/{name}", data, content_type="a/b", **options)
        blob = container.get_blob_client(f"ours/{name}")
        assert (blob.get_blob_tags(), blob.get_blob_properties().blob_tier) == (
            {"t": "a b"},
            "Cool",
        )
        fetcher.copy(f"{az_root}ours/{name}", f"{az_root}copy/{name}")
        found = container.download_blob(f"copy/{name}", validate_content=True)
        assert found.readall() == data
        assert container.get_blob_client(f"copy/{name}").get_blob_tags() == {"t": "a b"}
        assert found.properties.content_settings.content_type == "a/b"
        assert metadata.items() <= found.properties.metadata.items()
        container.upload_blob(f"theirs/{name}", data)
        assert fetcher.get(f"{az_root}theirs/{name}") == data
    theirs = [(az_root + blob.name, blob.size, blob.etag) for blob in container.list_blobs()]
    assert [(info.url, info.size, info.etag) for info in fetcher.list(az_root)] == theirs
    kept = container.get_blob_client("ours/large").get_blob_properties().metadata
    container.get_blob_client("ours/large").commit_block_list([], metadata=kept)
    assert fetcher.get(f"{az_root}ours/large") == b""


def test_a_sas_works_and_is_never_shown(az_root, azurite, monkeypatch, caplog):
    blob = pytest.importorskip("azure.storage.blob")
    expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=1)
    sas = blob.generate_container_sas(
        AZURE_ACCOUNT, az_root[5:-1], AZURE_KEY, permission="rcwl", expiry=expiry
    )
    text = azure_connection_string(azurite.endpoint, f"SharedAccessSignature={sas}")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    fetcher = safeclient.Fetcher()
    with caplog.at_level(logging.DEBUG, "safeclient"):
        fetcher.put(az_root + "key", b"value")
        assert [fetcher.get(info.url) for info in fetcher.list(az_root)] == [b"value"]
        with pytest.raises(safeclient.AccessDeniedError) as raised:
            fetcher.delete(az_root + "key")
    assert sas.partition("sig=")[2] not in f"{caplog.text} {raised.value} {pickle.dumps(fetcher)}"


def test_every_way_of_writing_a_url_names_the_same_blob(az_root):
    container, fetcher = az_root[5:-1], safeclient.Fetcher()
    fetcher.put(az_root + "a/key", b"value")
    for root in [
        f"AZ://{container}",
        f"abfs://{container}",
        f"abfss://{container}@{AZURE_ACCOUNT}.dfs.core.windows.net",
        f"azure://{container}",
        f"azure://{AZURE_ACCOUNT}/{container}",
        f"azure://{AZURE_ACCOUNT}.blob.core.windows.net/{container}",
    ]:
        assert fetcher.get(f" {root}/a/key") == b"value"
        assert [info.url for info in fetcher.list(f"{root}/a")] == [f"{root.lower()}/a/key"]


@pytest.mark.parametrize("url", ["az://", "abfs://c@account.dfs.example.com/key", "az://c"])
def test_a_url_that_names_no_blob_of_azures_is_refused(url):
    with pytest.raises(safeclient.InvalidArgumentError):
        requests_of(safeclient.Fetcher()).parse(url)


def test_a_key_is_for_its_own_account_only():
    backend_for = requests_of(safeclient.Fetcher()).backend_for
    other = backend_for("abfs://container@other.dfs.core.windows.net/key")
    assert other.name == "https://other.blob.core.windows.net"
    assert other.credentials_source == "tokens from azure-identity"
    assert backend_for("az://container/key").credentials_source == "the account's key"


@pytest.mark.parametrize(
    "variables",
    [
        {"AZURE_STORAGE_ACCOUNT_NAME": " Name\r", "AZURE_STORAGE_ACCOUNT_KEY": f"{AZURE_KEY}\r"},
        {"AZURE_ACCOUNT_NAME": "name", "AZURE_ACCOUNT_ACCESS_KEY": AZURE_KEY},
        {"AZURE_STORAGE_CONNECTION_STRING": f'"accountname = name; AccountKey={AZURE_KEY};"'},
    ],
)
def test_the_account_comes_from_the_usual_variables(monkeypatch, set_variables, variables):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with pytest.raises(safeclient.InvalidArgumentError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        requests_of(safeclient.Fetcher()).parse("az://container/key")
    set_variables(variables)
    backend = requests_of(safeclient.Fetcher()).backend_for("az://container/key")
    assert backend.name == "https://name.blob.core.windows.net"
    assert backend.credentials_source == "the account's key"


def test_a_wrong_key_and_a_missing_container_are_named(az_root, azurite, monkeypatch):
    with pytest.raises(safeclient.NotFoundError, match="ContainerNotFound") as raised:
        safeclient.Fetcher().get("az://absent/key")
    assert raised.value.code == "NoSuchBucket"
    for key in "d3Jvbmc=", "not base64":
        text = azure_connection_string(azurite.endpoint, f"AccountKey={key}")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        with pytest.raises(safeclient.AccessDeniedError):
            safeclient.Fetcher().get(az_root + "key")


def test_a_wrong_clock_is_put_right(store):
    url, theirs = store.put("key", b"value"), time.time() + 3600
    date = {"Date": email.utils.formatdate(theirs, usegmt=True)}
    store.relay.then(faults.error(403, "AuthenticationFailed", date))
    assert store.fetcher.get(url) == b"value"
    sent = email.utils.parsedate_to_datetime(store.relay.requests[-1].headers["x-ms-date"])
    assert abs(sent.timestamp() - theirs) < 120


def test_the_folders_of_a_data_lake_are_no_objects(store):
    store.fetcher.put(store.root + "folder", b"", metadata={"hdi_isfolder": "true"})
    url = store.put("folder/key", b"value")
    assert [info.url for info in store.fetcher.list(store.root)] == [url]
    assert not store.fetcher.exists(store.root + "folder")


def test_a_folders_mark_may_have_capitals(store):
    def capitalize(request, reply):
        reply.body = reply.body.replace(b"hdi_isfolder", b"Hdi_isfolder")

    store.fetcher.put(store.root + "folder", b"", metadata={"hdi_isfolder": "true"})
    store.relay.always(capitalize)
    assert not list(store.fetcher.list(store.root))


def test_a_listing_follows_its_pages(store):
    urls = [store.put(str(number), b"") for number in range(5)]
    new_context = requests_of(store.fetcher).contexts(store.root, as_prefix=True)
    store.relay.forget()
    assert [info.url for info in new_context().backend.list(new_context, page_size=2)] == urls
    assert len(store.relay.requests) == 3


def test_a_name_in_metadata_that_azure_refuses_is_named(store):
    with pytest.raises(safeclient.InvalidArgumentError, match="run-id"):
        store.fetcher.put(store.root + "key", b"", metadata={"run-id": "7"})


def test_blocks_that_one_tool_leaves_do_not_stop_the_other(az_root, azurite):
    container = container_of(pytest.importorskip("azure.storage.blob"), azurite, az_root)
    with pytest.raises(KeyError), safeclient.Fetcher().open(az_root + "key", "wb") as file:
        file.write(LARGE)
        file._stream._parts.wait()
        raise KeyError
    container._config.max_single_put_size = 2**20
    container.upload_blob("key", LARGE[::-1], overwrite=True)
    assert safeclient.Fetcher().get(az_root + "key") == LARGE[::-1]


def test_a_connection_string_does_not_take_another_accounts_name(set_variables):
    text = "BlobEndpoint=https://bbb.blob.core.windows.net/;SharedAccessSignature=sig=1"
    set_variables({"AZURE_STORAGE_CONNECTION_STRING": text, "AZURE_STORAGE_ACCOUNT": "aaa"})
    for name, source in {"aaa": "tokens from azure-identity", "bbb": "a SAS"}.items():
        found = requests_of(safeclient.Fetcher()).backend_for(f"abfs://c@{name}/key")
        assert (found.name, found.credentials_source) == (
            f"https://{name}.blob.core.windows.net",
            source,
        )


def test_a_connection_strings_sas_comes_before_a_key_in_another_variable(set_variables):
    text = "BlobEndpoint=https://bbb.blob.core.windows.net/;SharedAccessSignature=sig=1"
    set_variables({"AZURE_STORAGE_CONNECTION_STRING": text, "AZURE_STORAGE_KEY": AZURE_KEY})
    found = requests_of(safeclient.Fetcher()).backend_for("az://container/key")
    assert found.credentials_source == "a SAS"


@pytest.mark.parametrize("code", ["BlobArchived", "BlobBeingRehydrated"])
def test_an_archived_blob_exists(store, code):
    store.relay.always(faults.error(409, code))
    assert store.fetcher.exists(store.root + "key")


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (409, "PublicAccessNotPermitted", safeclient.AccessDeniedError),
        (412, "LeaseIdMissing", safeclient.TransferError),
    ],
)
def test_a_code_says_more_than_its_status(store, status, code, expected):
    store.relay.always(faults.error(status, code))
    with pytest.raises(expected, match=code) as raised:
        store.fetcher.put(store.root + "key", b"value")
    assert type(raised.value) is expected


@pytest.mark.parametrize("key", ["../other/key", "a/../../other/key", "a\\..\\key", "a/.."])
def test_a_key_cannot_climb_out_of_its_folder(key):
    parse = requests_of(safeclient.Fetcher()).parse
    with pytest.raises(safeclient.InvalidArgumentError, match="parent folder"):
        parse(f"az://container/{key}")
    assert parse("az://container/a..b/..c").key == "a..b/..c"


def test_a_url_of_another_cloud_is_not_sent_to_the_public_one(monkeypatch):
    for name in "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_SERVICE_ENDPOINT":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "acct")
    backend_for = requests_of(safeclient.Fetcher()).backend_for  # which sends nothing
    assert "chinacloudapi" in backend_for("abfs://c@acct.dfs.core.chinacloudapi.cn/key").name
    assert "windows.net" in backend_for("az://c/key").name


@pytest.mark.parametrize("key", ["a\\b", "a."])
def test_a_key_that_azure_would_change_is_refused(key):
    with pytest.raises(safeclient.InvalidArgumentError, match="another blob"):
        requests_of(safeclient.Fetcher()).parse(f"az://container/{key}")


@pytest.mark.parametrize("tells_crc64", [True, False])
def test_a_damaged_block_is_sent_again(store, monkeypatch, no_pauses, no_stalls, tells_crc64):
    """Azure answers with a block's CRC64, and Azurite does not."""
    monkeypatch.setattr("safeclient._transfer.stream._STAGES", [(1000, 2)])
    data, damaged = noise(3500), set()

    def damage_each_first_try(request, reply):
        if (block := request.query.get("blockid")) is None:
            return
        if request.key.endswith("damaged") and block not in damaged:
            damaged.add(block)
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
        digest = base64.b64decode(checksum_of("crc64nvme", request.body))
        crc64, md5 = base64.b64encode(digest[::-1]).decode(), checksum_of("md5", request.body)
        if request.headers.get("Content-MD5", md5) != md5:
            reply.become_error(400, "Md5Mismatch")
        elif tells_crc64 and "Content-MD5" not in request.headers:
            reply.headers["x-ms-content-crc64"] = crc64

    store.relay.always(damage_each_first_try)
    with store.fetcher.open(url := store.root + "damaged", "wb") as file:
        file.write(data)
    assert store.fetcher.get(url) == data
    store.relay.requests.clear()
    with store.fetcher.open(store.root + "sound", "wb") as file:
        file.write(data)
    blocks = [each for each in store.relay.requests if "blockid" in each.query]
    assert {"Content-MD5" in each.headers for each in blocks} == {not tells_crc64}


def test_a_block_that_is_refused_halfway_keeps_the_blobs_checksum(store, no_pauses):
    early = [Reply.error(503, "ServerBusy") for _ in range(3)]
    for reply in early:
        reply.ending = "close"

    def refuse_unread(request):
        with contextlib.suppress(IndexError):
            return early.pop() if "blockid" in request.query else None

    store.relay.on_head = refuse_unread
    store.fetcher.put(url := store.root + "key", LARGE)
    assert store.fetcher.get(url) == LARGE
    [commit, *_] = (each for each in store.relay.requests if each.query.get("comp") == "blocklist")
    expected = f"{len(LARGE)}:{checksum_of('crc32', LARGE)}"
    assert commit.headers["x-ms-meta-safeclient_crc32"] == expected
