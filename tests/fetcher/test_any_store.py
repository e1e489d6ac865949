import gzip
import inspect
import itertools
import pickle
from pathlib import Path

import pytest

import safeclient
from tests.data import noise
from tests.pickles import names_in


def test_it_has_every_argument_of_s3fetcher():
    ours, theirs = (
        inspect.signature(k).parameters for k in (safeclient.Fetcher, safeclient.S3Fetcher)
    )
    assert [each for each in ours.values() if each.name in theirs] == list(theirs.values())


def test_one_call_takes_the_urls_of_many_stores(s3_root, gs_root, az_root, local_root, hub):
    fetcher, data = safeclient.Fetcher(), noise(6 * 2**20)
    urls = [root + "key" for root in (s3_root, gs_root, az_root, local_root)]
    fetcher.put(urls[0], data, content_type="a/b")
    for source, destination in itertools.pairwise(urls):
        fetcher.copy(source, destination, overwrite=False)
    assert fetcher.open(urls[2]).raw.version.headers["content-type"] == "a/b"
    others = [Path(urls[3]), f"file://{urls[3]}", hub.add("owner/model", "key", data)]
    assert list(fetcher.get_many(urls + others)) == [data] * 7
    fetcher.delete(urls)
    assert not any(map(fetcher.exists, [*urls, local_root]))


@pytest.mark.parametrize(
    "url", ["gs://b/k", "az://c/k", "http://127.0.0.1:9/k", "hf://o/n/k", "/k"]
)
def test_s3fetcher_goes_on_refusing_them(url):
    with pytest.raises(safeclient.InvalidArgumentError, match="not an S3 URL"):
        safeclient.S3Fetcher().get(url)


def test_a_store_that_is_set_up_wrongly_troubles_no_other(scripted, set_variables):
    names = "STORAGE_EMULATOR_HOST", "HF_ENDPOINT", "AZURE_STORAGE_CONNECTION_STRING"
    set_variables(dict.fromkeys(names, "http://me:hunter2@"))
    fetcher = safeclient.Fetcher()
    assert fetcher.get(scripted.put("key", b"value")) == b"value"
    for url in "gs://bucket/key", "hf://owner/model/key", "az://container/key":
        with pytest.raises(safeclient.InvalidArgumentError) as raised:
            fetcher.get(url)
        assert "hunter2" not in f"{raised.value} {fetcher} {pickle.dumps(fetcher)}"


def test_the_addressing_style_can_be_chosen(scripted):
    endpoint = scripted.endpoint.replace("127.0.0.1", "localhost")
    for style, host in {"path": "localhost", " Virtual": "bucket.localhost"}.items():
        fetcher = safeclient.Fetcher(endpoint, addressing_style=style)
        assert fetcher._endpoint.route("bucket").address.host == host


def test_a_stored_pickle_still_loads():
    stored = Path(__file__).with_name("fetcher-v4.pickle").read_bytes()
    fetcher = pickle.loads(stored)
    assert repr(fetcher).count("http://127.0.0.1:9") == 4
    assert fetcher.__getstate__()["ignore_signatures"] == ("token",)
    assert (
        names_in(stored)
        == names_in(pickle.dumps(fetcher, 4))
        == {"safeclient.Fetcher", "builtins.dict"}
    )


def test_a_broken_aws_profile_troubles_only_s3(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    fetcher = pickle.loads(pickle.dumps(safeclient.Fetcher()))
    assert not fetcher.exists(tmp_path / "file")
    for call in (
        lambda: fetcher.get("s3://bucket/key"),
        lambda: safeclient.Fetcher(profile="absent"),
    ):
        with pytest.raises(safeclient.InvalidArgumentError, match="absent"):
            call()


def test_a_path_lists_its_own_folder_with_what_it_links_to(tmp_path):
    for name in "train/a/0", "train_old/0", "elsewhere/0":
        safeclient.Fetcher().put(tmp_path / name, b"")
    (tmp_path / "train/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "train/a/loop").symlink_to(tmp_path / "train")
    for recursive, names in {True: ["a/0", "b/0"], False: ["a/"]}.items():
        listed = safeclient.Fetcher().list(tmp_path / "train", recursive)
        assert [info.url for info in listed] == [f"{tmp_path}/train/{name}" for name in names]


def test_a_copy_through_the_client_keeps_the_contents_headers(bucket, gs_root, az_root):
    data, fetcher = gzip.compress(b"{}"), safeclient.Fetcher()
    first = bucket.put("first", data, ContentEncoding="gzip", CacheControl="no-cache")
    urls = [first, az_root + "a", az_root + "b", gs_root + "c", bucket.url("last")]
    for source, destination in itertools.pairwise(urls):
        fetcher.copy(source, destination)
    found = bucket.server.client.get_object(Bucket=bucket.name, Key="last")
    assert (found["Body"].read(), found["ContentEncoding"]) == (data, "gzip")


@pytest.mark.parametrize("local", ["s3://bucket/copy", Path("gs://bucket/copy"), "file:///copy"])
def test_a_url_is_refused_where_a_local_path_belongs(scripted, tmp_path, monkeypatch, local):
    monkeypatch.chdir(tmp_path)
    url = scripted.put("key", b"data")
    for download in safeclient.download_file, safeclient.Fetcher().download_file:
        with pytest.raises(safeclient.InvalidArgumentError, match=r"not a URL.*copy\("):
            download(url, local)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_is_refused_where_an_object_belongs(root, tmp_path):
    fetcher, folder = safeclient.Fetcher(), f"{root}folder/"
    fetcher.put(f"{folder}a", b"data")
    with pytest.raises(safeclient.InvalidArgumentError, match=r"folder.*fetcher\.list"):
        fetcher.delete(folder)
    for source in folder, folder.rstrip("/"):
        with pytest.raises(safeclient.SafeClientError):
            fetcher.copy(source, f"{root}other")
        with pytest.raises(safeclient.SafeClientError):
            fetcher.download_file(source, tmp_path / "file")
    assert [each.url for each in fetcher.list(root)] == [f"{folder}a"]


def test_a_folders_marker_can_be_deleted_alone(bucket):
    for key in "folder/", "folder/a":
        bucket.put(key, b"")
    safeclient.Fetcher().delete([bucket.url("folder/"), bucket.url("absent/")])
    assert [each.url for each in safeclient.Fetcher().list(bucket.url())] == [
        bucket.url("folder/a")
    ]


def test_stat_gives_back_the_content_type_and_the_metadata(root):
    fetcher, options = safeclient.Fetcher(), {"content_type": "a/b", "metadata": {"step": "7"}}
    fetcher.put(root + "new", b"123", overwrite=False, **options)  # which adds an ID of ours
    info, (listed,) = fetcher.stat(root + "new"), fetcher.list(root)
    expected = ("a/b", {"step": "7"}) if "://" in root else (None, {})
    assert (info.content_type, info.metadata) == expected
    assert (listed.content_type, listed.metadata) == (None, None)
    assert (info.size, info.etag) == (listed.size, listed.etag)
    assert {info} == {safeclient.ObjectInfo(info.url, 3, info.etag, info.modified)}
