import collections
import logging
import pickle
import threading
import time
import types

import pytest

import safeclient
from testbed import faults
from tests.data import noise
from tests.processes import eventually, in_background

pytestmark = pytest.mark.usefixtures("no_stalls")
DATA = noise(950_000)


def test_every_kind_of_repository_and_revision_is_read(hub):
    fetcher = safeclient.Fetcher()
    for repository in "owner/model", "datasets/owner/data", "spaces/owner/app", "kernels/o/n":
        for revision in "main", "v1.0", "é@x=1", "refs", "refs/convert/parquet-v2.1", "refs/pr/3":
            url = hub.add(repository, "a/b@ c#.json", f"{repository}@{revision}".encode(), revision)
            assert fetcher.get(url) == f"{repository}@{revision}".encode()
    for root in "owner/model@refs%2Fpr%2F3", "models//owner/model@refs/pr/3":
        assert fetcher.get(f"hf://{root}/a/b@ c#.json") == b"owner/model@refs/pr/3"
    for ownerless in "gpt2", "datasets/squad":
        assert fetcher.get(url := hub.add(ownerless, "a/b", b"old", "abc")) == b"old"
        assert [info.url for info in fetcher.list(url[:-3])] == [url]


@pytest.mark.parametrize(
    "rest",
    ["model/config.json", "dataset/o/n/file", "buckets/a/b@main/c", "o/n@/a", "hf_secret@o/n/a"],
)
def test_a_url_that_names_no_repository_is_refused(rest):
    with pytest.raises(safeclient.InvalidArgumentError, match="hf://owner/model/path") as raised:
        safeclient.Fetcher().get(f"hf://{rest}")
    assert "hf_secret" not in str(raised.value)


def test_a_bucket_is_read_and_listed(hub):
    files = {hub.add("buckets/o/n", name, name.encode()): name for name in ("a/b/c d", "a/e", "f")}
    fetcher = safeclient.Fetcher()
    assert {url: fetcher.get(url).decode() for url in files} == files
    assert [info.url for info in fetcher.list("hf://buckets/o/n/a/b/")] == list(files)[:1]
    listed = [(info.url, info.etag) for info in fetcher.list("hf://buckets/o/n")]
    assert listed == [(url, fetcher.stat(url).etag) for url in files]


@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_a_file_too_large_for_one_reply_is_read_in_ranges(hub, monkeypatch, tmp_path, scheme):
    monkeypatch.setattr("safeclient._backends.web._RANGE_OF_A_HUGE_FILE", 100_000)
    url, hub.longest_reply = hub.add("o/n", "weights", DATA), 100_000
    if scheme == "http":
        url = f"{hub.endpoint}/o/n/resolve/main/weights"
    assert safeclient.Fetcher().get(url) == DATA
    assert scheme == "http" or len(hub.requests) == 2  # not one for each range
    assert safeclient.Fetcher().get(url, 5) == DATA[5:]
    with safeclient.Fetcher().open(url) as file:
        assert file.read() == DATA
    safeclient.Fetcher().download_file(url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("status", [401, 404])
@pytest.mark.parametrize("first", ["hf_old", None])
def test_a_token_is_read_again_after_a_refusal(hub, monkeypatch, tmp_path, first, status):
    def refuse_as_asked(request, reply):
        if reply.status == 404 and status == 401:
            reply.become_error(401, "")

    url, hub.token = hub.add("o/n", "file", b"value"), first
    monkeypatch.setenv("HF_TOKEN_PATH", str(path := tmp_path / "token"))
    if first:
        path.write_text(first)
    hub.always(refuse_as_asked)
    fetcher = safeclient.Fetcher()
    assert fetcher.get(url) == b"value"
    hub.token = "hf_second"
    path.write_text(hub.token)
    assert list(fetcher.get_many([url] * 5)) == [b"value"] * 5
    hub.token = "hf_third"
    path.write_text(hub.token)
    assert [info.url for info in fetcher.list("hf://o/n/")] == [url]
    hub.token = "hf_never_written"
    with pytest.raises(safeclient.AccessDeniedError if status == 401 else safeclient.NotFoundError):
        fetcher.get(url)


def test_a_token_file_that_is_being_rewritten_is_waited_for(hub, monkeypatch, tmp_path):
    def write_after_the_first_look(seconds):
        yield
        path.write_text(hub.token)
        yield

    url = hub.add("o/n", "file", b"value")
    monkeypatch.setenv("HF_TOKEN_PATH", str(path := tmp_path / "token"))
    path.write_text("hf_old")
    assert (fetcher := safeclient.Fetcher()).get(url) == b"value"
    hub.token = "hf_new"
    path.write_text("")
    monkeypatch.setattr("safeclient._auth.hub_token.polls", write_after_the_first_look)
    assert fetcher.get(url) == b"value"
    assert all("Authorization" in request.headers for request in hub.requests)


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH"])
def test_the_hubs_variable_keeps_the_token_back(hub, set_variables, tmp_path, source):
    url, hub.token = hub.add("o/n", "file", b"value"), "hf_secret"
    (tmp_path / "token").write_text(hub.token)
    set_variables({source: hub.token if source == "HF_TOKEN" else str(tmp_path / "token")})
    set_variables({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes"})
    with pytest.raises(safeclient.AccessDeniedError, match="unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        safeclient.Fetcher().get(url)
    assert not any("Authorization" in request.headers for request in hub.requests)
    set_variables({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"})
    assert safeclient.Fetcher().get(url) == b"value"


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


@pytest.fixture
def clock(monkeypatch):
    """That of this thread's deadlines, in which its pauses take no real time."""
    skipped, own = collections.defaultdict(float), threading.get_ident()

    def now(thread=None):
        return time.monotonic() + skipped[thread or threading.get_ident()]

    def sleep(seconds):
        if threading.get_ident() == own:
            skipped[own] += seconds
        else:
            time.sleep(seconds)

    fake = types.SimpleNamespace(monotonic=now, sleep=sleep)
    monkeypatch.setattr("safeclient._concurrency.wait.time", fake)
    monkeypatch.setattr("safeclient._http.context.time", fake)
    monkeypatch.setattr("safeclient._http.context._announced_until", 0.0)
    return lambda: now(own)


@pytest.mark.parametrize("call", ["get", "list", "get over HTTP"])
def test_a_window_of_five_minutes_is_waited_out(hub, clock, call, caplog):
    url, fetcher = hub.add("o/n", "file", b"value"), safeclient.Fetcher()
    hub.always(faults.rate_limit(ends_at := clock() + 300, clock))
    if call == "list":
        assert [info.url for info in fetcher.list("hf://o/n/")] == [url]
    else:
        assert fetcher.get(url if call == "get" else f"{hub.endpoint}/o/n/resolve/main/file")
    assert (clock() > ends_at, fetcher.stats().throttles) == (True, 1)
    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "for a rate limit" in warning


@pytest.mark.parametrize(("seconds", "most_waited"), [(300, 1200), (86400, 300)])
def test_a_limit_that_never_ends_is_not_waited_for_for_ever(hub, clock, seconds, most_waited):
    url, began = hub.add("o/n", "file", b"value"), clock()
    hub.always(faults.error(429, "", {"RateLimit": f'"resolvers";r=0;t={seconds}'}))
    with pytest.raises(safeclient.NoProgressError, match="429"):
        safeclient.Fetcher().get(url)
    assert clock() < began + most_waited


@pytest.mark.long
def test_a_caches_other_readers_wait_with_the_download(hub, tmp_path):
    url, cache = hub.add("o/n", "file", b"value"), safeclient.Cache(tmp_path, "10mb")
    hub.always(faults.rate_limit(time.monotonic() + 14))
    first = in_background(safeclient.Fetcher(cache=cache).get, url)
    eventually(lambda: hub.requests)
    second = safeclient.Fetcher(cache=cache, timeout=10)
    assert (second.get(url), first.result()) == (b"value", b"value")
    assert second.stats().throttles == 0


def test_it_is_never_written_to(hub):
    url, fetcher = hub.add("owner/model", "file", b"value"), safeclient.Fetcher()
    for write in fetcher.delete, lambda url: fetcher.put(url, b""), lambda u: fetcher.open(u, "wb"):
        with pytest.raises(safeclient.InvalidArgumentError, match="only read"):
            write(url)
