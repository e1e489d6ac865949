import pickle

import pytest

import safeclient
from testbed import faults
from tests.data import noise

pytestmark = pytest.mark.usefixtures("no_stalls")
DATA = noise(950_000)


def test_every_kind_of_repository_and_revision_is_read(hub):
    fetcher = safeclient.Fetcher()
    for repository in "owner/model", "datasets/owner/data", "spaces/owner/app":
        for revision in "main", "v1.0", "refs/convert/parquet", "refs/pr/3":
            url = hub.add(repository, "a/b c#.json", f"{repository}@{revision}".encode(), revision)
            assert fetcher.get(url) == f"{repository}@{revision}".encode()
    assert fetcher.get("hf://owner/model@refs%2Fpr%2F3/a/b c#.json") == b"owner/model@refs/pr/3"
    for url in "hf://model/config.json", "hf://datasets/data/file", "hf://buckets/a/b/c":
        with pytest.raises(safeclient.InvalidArgumentError, match="hf://owner/model/path"):
            fetcher.get(url)


def test_a_large_file_is_resolved_once_and_again_when_its_url_expires(hub, small_parts):
    url, fetcher = hub.add("owner/model", "weights", DATA), safeclient.Fetcher()
    assert (fetcher.get(url), len(hub.requests)) == (DATA, 1)
    assert (fetcher.get(url, 5, 9), len(hub.requests)) == (DATA[5:9], 1)
    with fetcher.open(url) as file:
        hub.signature = "secret-signature-2"
        for start in 600_000, 5:
            file.seek(start)
            assert file.read(9) == DATA[start : start + 9]
    assert len(hub.requests) == 3


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_url_resolved_for_one_range_serves_the_others(hub, monkeypatch, is_renamed):
    url, hub.token = hub.add("owner/model", "weights", DATA), "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    if is_renamed:
        url = url.replace("model", "old")
        hub.then(faults.error(307, "", {"Location": "/owner/model/resolve/main/weights"}))
    fetcher = safeclient.Fetcher()
    for start in 5, 600_000, 70:
        assert fetcher.get(url, start, start + 9) == DATA[start : start + 9]
    assert (len(hub.requests), len(hub.storage.requests)) == (1 + is_renamed, 3)


def test_a_file_that_the_hub_serves_itself_is_asked_for_by_range(hub):
    url, fetcher = hub.add("owner/model", "small", b"0123456789"), safeclient.Fetcher()
    assert [fetcher.get(url, start, start + 2) for start in (1, 5)] == [b"12", b"56"]
    assert [each.headers["Range"] for each in hub.requests] == [None, "bytes=1-2", "bytes=5-6"]


def test_a_small_file_is_asked_for_by_range_in_the_hubs_cache(hub):
    def redirect_to_cache(request, reply):
        if "/resolve/" in request.target:
            reply.become_error(307, "", {"Location": "/api/resolve-cache/models/o/n/main/small"})

    url = hub.add("o/n", "small", b"0123456789")
    hub.always(redirect_to_cache)
    assert safeclient.Fetcher().get(url, 1, 3) == b"12"
    assert [each.headers["Range"] for each in hub.requests] == [None, "bytes=1-2"]


def test_a_missing_repository_is_told_only_to_one_who_has_a_token(hub, monkeypatch):
    with pytest.raises(safeclient.AccessDeniedError, match="may not exist"):
        safeclient.Fetcher().get("hf://owner/absent/file")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with pytest.raises(safeclient.NotFoundError) as raised:
        safeclient.Fetcher().get("hf://owner/absent/file")
    assert raised.value.code == "NoSuchBucket"


def test_variables_in_the_tokens_path_are_expanded(hub, set_variables, tmp_path):
    url, hub.token = hub.add("owner/model", "file", b"value"), "hf_secret"
    (tmp_path / "token").write_text(hub.token)
    set_variables({"SCRATCH": str(tmp_path), "HF_TOKEN_PATH": "$SCRATCH/token"})
    assert safeclient.Fetcher().get(url) == b"value"


@pytest.mark.parametrize("source", ["HF_TOKEN", "file"])
def test_the_token_goes_to_the_hub_and_nowhere_else(hub, monkeypatch, tmp_path, source):
    url, hub.token = hub.add("owner/model", "weights", DATA), "hf_secret"
    with pytest.raises(safeclient.AccessDeniedError, match="set HF_TOKEN"):
        safeclient.Fetcher().exists(url)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    monkeypatch.delenv("HF_TOKEN_PATH")
    monkeypatch.setenv(*(("HF_HOME", str(tmp_path)) if source == "file" else (source, "hf_secret")))
    assert (fetcher := safeclient.Fetcher()).get(url) == DATA
    assert [info.url for info in fetcher.list("hf://owner/model")] == [url]
    assert not any("Authorization" in request.headers for request in hub.storage.requests)
    assert b"hf_secret" not in pickle.dumps(fetcher)
    with pytest.raises(safeclient.AccessDeniedError):
        safeclient.Fetcher(anonymous=True).get(url)


def test_a_listing_is_in_order_over_its_pages_and_agrees_with_stat(hub):
    names, root, hub.page_size = ["a-b", "a/b/c", "a/d", "ab", "b"], "hf://datasets/o/n/", 2
    urls = [hub.add("datasets/o/n", name, DATA if name == "b" else b"x") for name in names]
    fetcher = safeclient.Fetcher()
    for prefix, expected in {"": urls, "a": urls[:4], "a/": urls[1:3], "none/": []}.items():
        assert [info.url for info in fetcher.list(root + prefix)] == expected
    level = [info.url for info in fetcher.list(root + "a", recursive=False)]
    assert level == [root + name for name in ("a-b", "a/", "ab")]
    for listed in fetcher.list(root):
        found = fetcher.stat(listed.url)
        assert (listed.size, listed.etag) == (found.size, found.etag)


def test_the_hubs_own_library_reads_the_scripted_hub_alike(hub, monkeypatch, tmp_path):
    library = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    pytest.importorskip("huggingface_hub.utils").reset_sessions()
    for name, data in {"small": b"value", "a/large": DATA}.items():
        url = hub.add("datasets/o/n", name, data)
        path = library.hf_hub_download(
            "o/n", name, repo_type="dataset", endpoint=hub.endpoint, cache_dir=tmp_path
        )
        with open(path, "rb") as file:
            assert file.read() == safeclient.Fetcher().get(url) == data
    theirs = library.HfApi(hub.endpoint).list_repo_files("o/n", repo_type="dataset")
    ours = safeclient.Fetcher().list("hf://datasets/o/n/")
    assert [info.url for info in ours] == [f"hf://datasets/o/n/{name}" for name in theirs]


def test_its_rate_limit_is_waited_for_and_it_is_never_written_to(hub, monkeypatch):
    url, pauses = hub.add("owner/model", "file", b"value"), []

    async def note(pause, deadline):
        pauses.append(pause)

    monkeypatch.setattr("safeclient._http.retry.sleep", note)
    hub.then(faults.error(429, "", {"RateLimit": '"resolvers";r=0;t=17'}))
    fetcher = safeclient.Fetcher()
    assert fetcher.get(url) == b"value"
    assert (int(max(pauses)), fetcher.stats().throttles) == (17, 1)
    for write in fetcher.delete, lambda url: fetcher.put(url, b""), lambda u: fetcher.open(u, "wb"):
        with pytest.raises(safeclient.InvalidArgumentError, match="only read"):
            write(url)
